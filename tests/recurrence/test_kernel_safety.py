"""Generated code under caches, export, threads and meshes, and without what it needs."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradkit as gk
from gradkit.recurrence import explain
from gradkit.recurrence._backends.cpu_kernel import _jit
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.needs_kernels
RNG = np.random.default_rng(0)
W, XS = normal(RNG, 3, scale=0.5), normal(RNG, 400, 70, 3)
HANDLER = "gradkit_run_kernel"


def loss(scan, w, xs):
    def step(carry, x):
        h = jnp.tanh(carry[0] * w[None] + x[:, ::-1])
        return (h, carry[1] + 1), (h**2).mean() * carry[1]

    return scan(step, (xs[0], 0), xs)[1].mean()


def gradient(scan=gk.scan):
    return jax.jit(jax.grad(partial(loss, scan)))


def test_an_exported_program_calls_no_kernel():
    assert HANDLER in gradient().lower(W, XS).as_text()
    for method in ("auto", "kernel"):
        exported = export.export(gradient(partial(gk.scan, method=method)))(W, XS)
        assert "@gradkit" not in exported.mlir_module()
    assert_close(exported.call(W, XS), gradient(lax.scan)(W, XS))


def test_each_device_of_shard_map_runs_a_kernel_and_a_partitioned_program_none():
    mesh = Mesh(jax.devices()[:2], "rows", axis_types=(jax.sharding.AxisType.Auto,))
    w, xs = np.asarray(W), jax.device_put(XS, NamedSharding(mesh, P(None, "rows")))
    want = gradient(lax.scan)(W, XS)

    @partial(jax.shard_map, mesh=mesh, in_specs=(P(), P(None, "rows")), out_specs=P())
    def mapped(w, xs):
        return lax.pmean(loss(gk.scan, w, xs), "rows")

    for fn, calls in [(jax.jit(jax.grad(mapped)), True), (gradient(), False)]:
        lowered = fn.lower(w, xs)
        assert (HANDLER in lowered.as_text()) == calls
        assert_close(jax.device_get(lowered.compile()(w, xs)), want)


def test_several_threads_compile_and_run_at_once(kernels):
    shared = gradient()

    def work(rows):
        own = gradient()(W, XS[:, :rows])
        return own, [np.asarray(shared(W, XS)) for _ in range(10)]

    sizes = [17, 18, 17, 18]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, sizes))
    assert len({call.key for call in kernels}) == 6
    for rows, (own, _) in zip(sizes[:2], results, strict=False):
        assert_close(own, gradient(lax.scan)(W, XS[:, :rows]))
    assert len({x.tobytes() for _, repeats in results for x in repeats}) == 1


def test_no_name_from_the_program_is_in_the_generated_text(monkeypatch):
    texts, register = [], _jit.register
    monkeypatch.setattr(_jit, "register", lambda m, n: texts.append(m.text) or register(m, n))
    name = 'zebra") } @zebra\n'

    def step(carry, x):
        with jax.named_scope(name):
            return {name: jax.jit(jax.named_call(jnp.sin, name=name))(carry[name] + x)}, None

    gk.scan(step, {name: XS[0]}, XS, method="kernel")
    assert texts and "zebra" not in texts[0] and "test_kernel" not in texts[0]


def test_without_llvmlite_xla_runs_the_loop_and_explain_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    monkeypatch.setattr(_jit, "_compiler", _jit._compiler.__wrapped__)
    assert HANDLER not in gradient().lower(W, XS).as_text()
    assert_close(gradient()(W, XS), gradient(lax.scan)(W, XS))
    assert "declined, since llvmlite cannot be loaded" in explain(partial(loss, gk.scan), W, XS)
    with pytest.raises(ValueError, match="since llvmlite cannot be loaded"):
        loss(partial(gk.scan, method="kernel"), W, XS)


def test_without_the_native_library_explain_says_why(monkeypatch):
    monkeypatch.setenv("GRADKIT_NATIVE", "0")
    assert "@gradkit" not in gradient().lower(W, XS).as_text()
    assert "not in use (GRADKIT_NATIVE is 0)" in explain(partial(loss, gk.scan), W, XS)


def test_a_large_gradient_begins_as_zeros_from_the_native_library():
    def final(scan, w):
        return scan(lambda h, _: (jnp.tanh(h @ w), None), w[:2], length=3)[0].sum()

    w = normal(RNG, 1030, 1030, scale=0.03)
    ours, theirs = (jax.jit(jax.grad(partial(final, scan))) for scan in (gk.scan, lax.scan))
    assert "gradkit_allocate" in ours.lower(w).as_text()
    for _ in range(2):  # the second run may get the memory of the first
        assert_close(ours(w), theirs(w))


PROGRAM = """
import os, sys
if sys.argv[2] == "one core":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, jax.numpy as jnp, numpy as np, gradkit as gk
assert "llvmlite" not in sys.modules
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))

def loss(w, xs):
    step = lambda h, x: (jnp.tanh(h @ w + x), None)
    return gk.scan(step, xs[0], xs, method="kernel")[0][0, 0] + gk.scan(
        lambda h, x: (h + (x * w[0]).sum() * w[0, 0], None), 0.0, xs, method="kernel")[0]

rng = np.random.default_rng(0)
args = (rng.normal(size=shape).astype("f") / 4 for shape in [(5, 5), (300, 200, 5)])
out = jax.jit(jax.value_and_grad(loss))(*args)
print(any(hits), b"".join(np.asarray(x).tobytes() for x in out).hex())
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="sets the process's cores")
def test_a_cached_program_and_one_core_give_the_same_bits(tmp_path):
    def run(cache, cores):
        command = [sys.executable, "-c", PROGRAM, str(tmp_path / cache), cores]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    first, cached, confined = run("a", "all"), run("a", "all"), run("b", "one core")
    assert [first[0], cached[0], confined[0]] == ["False", "True", "False"]
    assert first[1] == cached[1] == confined[1]
