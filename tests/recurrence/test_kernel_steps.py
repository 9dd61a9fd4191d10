"""Generated kernels against `lax.scan` on random steps. GRADKIT_SEEDS=200 tries more of them."""

import ctypes
import mmap
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from gradkit import _native
from gradkit.recurrence._backends.cpu_kernel import _jit
from gradkit.recurrence._backends.cpu_kernel._loops import Machine
from tests.helpers import assert_close, default_jit, score, x64
from tests.recurrence.kernel_steps import random_problem
from tests.recurrence.test_random_steps import FORWARD, MODES

pytestmark = [pytest.mark.needs_kernels, pytest.mark.rank_promotion]
SEEDS = int(os.environ.get("GRADKIT_SEEDS", 2))
KERNEL = partial(gk.scan, method="kernel")


def seeds(first, quick):
    """`quick` seeds for every run, and as many again and two more among the slow tests."""
    slow = range(first + quick, first + 2 * quick + 2)
    return [*range(first, first + quick), *(pytest.param(n, marks=pytest.mark.slow) for n in slow)]


def compare(mode, seed, kernels, dtype=np.float32, tolerance=2e-4):
    run, args = random_problem(seed, mode not in FORWARD, dtype)
    fns = (partial(MODES[mode], partial(run, scan)) for scan in (KERNEL, lax.scan))
    got, want = (default_jit(fn)(args) for fn in fns)
    assert len({call.key for call in kernels}) >= (1 if mode in ("values", "jvp") else 2)
    assert_close(got, want, tolerance)


@pytest.mark.default_xla
@pytest.mark.parametrize("seed", seeds(0, SEEDS))
def test_values(seed, kernels):
    compare("values", seed, kernels)


@pytest.mark.default_xla
@pytest.mark.parametrize("seed", seeds(1000, 2 * SEEDS))
def test_gradients(seed, kernels):
    compare("grad", seed, kernels)


@pytest.mark.default_xla
@pytest.mark.parametrize("seed", seeds(2000, SEEDS // 2))
def test_hessian_vector_products(seed, kernels):
    compare("hvp", seed, kernels, tolerance=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3000, 3000 + SEEDS // 2))
@pytest.mark.parametrize("mode", ["jvp", "vmap of grad", "grad of vmap", "grad of checkpoint"])
def test_other_transforms(mode, seed, kernels):
    compare(mode, seed + 100 * len(mode), kernels)


@pytest.mark.default_xla
@pytest.mark.parametrize("seed", seeds(4000, SEEDS // 2))
def test_float64(seed, kernels):
    with x64():
        compare("grad", seed, kernels, np.float64, 1e-11)


@pytest.mark.parametrize("seed", seeds(5000, SEEDS // 2))
@pytest.mark.parametrize("machine", [Machine(16, 16), Machine(64, 32)], ids=["128", "512"])
def test_other_vector_widths(machine, seed, kernels, monkeypatch):
    """LLVM cuts vectors that are wider than the processor's, so any machine can run both."""
    monkeypatch.setattr(_jit, "host", lambda: machine)
    compare("grad", seed + machine.vector_bytes * 100, kernels)


@pytest.mark.default_xla
@pytest.mark.parametrize("seed", seeds(6000, SEEDS))
def test_nan_and_infinity_reach_the_same_entries(seed, kernels):
    run, (weights, h, x) = random_problem(seed)
    rng = np.random.default_rng(seed)
    x = x.at[tuple(rng.integers(x.shape))].set([np.nan, np.inf, -np.inf][seed % 3])
    got, want = (default_jit(partial(run, scan))(weights, h, x) for scan in (KERNEL, lax.scan))
    assert kernels
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4)


def fenced(size, at_end, rng):
    """A mapping, and in it the address of random bytes that touch a page which nothing may use."""
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, room + 2 * mmap.PAGESIZE)
    memory.write(rng.bytes(len(memory)))
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for page in (start, start + mmap.PAGESIZE + room):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, 0)
    return memory, start + mmap.PAGESIZE + (room - size if at_end else 0)


@pytest.mark.parametrize("seed", seeds(7000, SEEDS))
def test_no_index_leaves_its_buffer(seed, kernels, monkeypatch):
    """Calls the machine code itself, on random bytes, so that a stray access is a crash."""
    table, register = {}, _native.register_kernel
    monkeypatch.setattr(_jit, "_registered", set())
    monkeypatch.setattr(
        _native, "register_kernel", lambda key, *rest: register(key, *table.setdefault(key, rest))
    )
    run, args = random_problem(seed)
    jax.jit(jax.grad(lambda args: score(run(KERNEL, *args)))).lower(args)
    rng, pointer = np.random.default_rng(seed), ctypes.c_void_p
    assert len(kernels) >= 2
    for call in kernels:
        address, tiles, scratch = table[call.key]
        kernel = ctypes.CFUNCTYPE(None, pointer, pointer, ctypes.c_int64, pointer)(address)
        sizes = [x.size * x.dtype.itemsize for x in (*call.operands, *call.results)]
        for at_end in (False, True):
            buffers = [fenced(size, at_end, rng) for size in (*sizes, scratch)]
            *addresses, space = (address for _, address in buffers)
            (ctypes.c_int32 * 2).from_address(addresses[0])[:] = 0, call.steps
            operands, results = np.split(np.array(addresses, np.uintp), [len(call.operands)])
            for task in range(tiles + 1):
                kernel(operands.ctypes.data, results.ctypes.data, task, space)


def test_long_loops_run_in_blocks_and_on_threads(kernels, plans):
    """Products leave the loop here, and neither the tiles nor the blocks divide it evenly."""
    rng = np.random.default_rng(0)
    w, xs = (jnp.asarray(rng.normal(size=s), "f") for s in [(2, 70, 70), (601, 27, 70)])

    def loss(scan, w, xs):
        def step(h, x):
            h = jnp.tanh((x @ w[0] + h @ w[1]) / 10)
            return h, (h, (h**2).mean())

        hs, sizes = scan(step, xs[0], xs, reverse=True)[1]
        return ((hs - xs) ** 2).mean() + jnp.sin(sizes).mean()

    got, want = (jax.jit(jax.value_and_grad(partial(loss, s), (0, 1))) for s in (KERNEL, lax.scan))
    for a, b in zip(*(jax.tree.leaves(f(w, xs)) for f in (got, want)), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4 * np.abs(b).max())
    assert all(len(xs) % plan.block for plan in plans) and len(kernels) == 4
