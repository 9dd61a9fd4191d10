"""Kernel launches and memory on an H100, from XLA's compiler. Nothing runs."""

from functools import partial

import gpu_workloads as workloads
import h100
import jax
import jax.numpy as jnp
import numpy as np
import products
import pytest
from jax import lax

import gradkit as gk
from gradkit import nn

pytestmark = pytest.mark.default_xla
F32 = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)


def test_the_counter():
    def loop(count, x):
        return lax.fori_loop(0, count, lambda _, x: jnp.sort(x @ x), x)

    x = F32((64, 64))
    short, long = (h100.count(partial(loop, n), x) for n in (10, 110))
    assert h100.count(jnp.sin, x).launches == 1 and not long.open_loops
    assert (long.launches - short.launches) in (300, 400)  # a product, a sort, the counter, a copy
    assert h100.count(loop, jnp.int32(0), x).open_loops == 1


@pytest.mark.parametrize(
    ("name", "method", "most"),
    [
        ("minGRU", "auto", 300),
        ("Spiking layer", "auto", 700),
        ("Spiking layer", "kernel", 50),
        ("LSTM language model", "auto", 2000),
    ],
)
def test_targets_for_loops(name, method, most):
    loss, args = workloads.loop(name)
    scans = partial(gk.scan, method=method), lax.scan
    ours, plain = (h100.count(jax.grad(partial(loss, scan)), *args) for scan in scans)
    assert ours.launches <= most and not ours.open_loops
    assert ours.megabytes <= 1.5 * plain.megabytes + 16
    assert ("mosaic_gpu" in ours.text) == (method == "kernel")


@pytest.mark.parametrize("law", ["uniform", "skewed"])
def test_targets_for_the_sparse_product(law):
    *both, args = workloads.sparse_gradients(*products.make(*workloads.SPARSE_SIZE, law))
    ours, bcoo = (h100.count(fn, *args) for fn in both)
    assert ours.launches <= 25 and not ours.open_loops
    assert ours.megabytes <= 1.25 * bcoo.megabytes

    def adds_atomically(text):
        return any(" scatter(" in x and "unique_indices=true" not in x for x in text.splitlines())

    assert adds_atomically(bcoo.text) and not adds_atomically(ours.text)


def gates_apart(w, carry, x):
    i, f, g, o = (x @ w[n] + carry[0] @ w[n + 4] for n in range(4))
    c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    return (jax.nn.sigmoid(o) * jnp.tanh(c), c), c


def noisy(w, carry, x):
    key, own = jax.random.split(carry[1])
    return (carry[0] + jnp.sin(carry[0]) * w[0, 0] + jax.random.normal(own, x.shape), key), x


# Each has a step, a function from one x to the first carry, and a length.
STEPS = {
    "one weight for each gate": (gates_apart, lambda x: (x, x), 48),
    "normalised": (lambda w, h, x: (jax.nn.standardize(h * w[0, 0] + x),) * 2, lambda x: x, 53),
    "random": (noisy, lambda x: (x, jax.random.key(0)), 40),
    "short": (lambda w, h, x: (nn.relu(h @ w[0] + x @ w[1]),) * 2, lambda x: x, 5),
    "sorted": (lambda w, h, x: (jnp.sort(h + x @ w[0]), h), lambda x: x, 32),
}


@pytest.mark.parametrize("name", STEPS)
def test_no_more_launches_than_an_unrolled_scan(name):
    step, first, length = STEPS[name]

    def loss(scan, w, xs):
        carry, ys = scan(partial(step, w), first(xs[0]), xs)
        return jax.tree.leaves(carry)[0].sum() + (ys**2).sum()

    args = np.zeros((8, 64, 64), "f"), F32((length, 16, 64))
    scans = gk.scan, workloads.unrolled
    ours, theirs = (h100.count(jax.grad(partial(loss, scan), (0, 1)), *args) for scan in scans)
    assert ours.launches <= theirs.launches and not ours.open_loops
