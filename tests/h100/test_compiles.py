"""Every op, transform and method compiles for an H100, on one card and on a mesh of two."""

from functools import partial

import h100
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradkit as gk
from tests.helpers import score
from tests.recurrence.test_pallas import every_operation, spiking
from tests.recurrence.test_parallel import lru, oscillator
from tests.test_hardware import BY_ROW, CALLS, EXAMPLES, XS, W, with_gradient

ROWS = P(None, "rows")


def mesh():
    return Mesh(np.array(h100.devices(2)), ("rows",), axis_types=(AxisType.Auto,))


def on_mesh(fn, *args):
    """Compiles a function of a weight and of a sequence whose batch is sharded."""
    return h100.count(fn, *args, shardings=[NamedSharding(mesh(), spec) for spec in (P(), ROWS)])


def together(names):
    """One program for several calls, since most of the time for a small one is overhead."""
    return lambda w, xs: [with_gradient(CALLS[name])(w, xs) for name in names]


PARTS = [list(CALLS)[part::4] for part in range(4)]


@pytest.mark.parametrize("names", PARTS, ids=", ".join)
def test_ops_and_transforms(names):
    count = h100.count(together(names), W, XS)
    assert count.launches and not [kind for kind in count.kinds if "gradkit" in kind]


@pytest.mark.parametrize("names", PARTS, ids=", ".join)
def test_ops_and_transforms_on_a_mesh(names):
    assert "all-reduce" in on_mesh(together(names), W, XS).text


def test_under_shard_map():
    def everything(w, xs):
        return [CALLS[name](w, xs) for name in BY_ROW if name not in ("Last", "Sliding")]

    mapped = jax.shard_map(everything, mesh=mesh(), in_specs=(P(), ROWS), out_specs=ROWS)
    assert "all-reduce" in on_mesh(with_gradient(mapped), W, XS).text


@pytest.mark.parametrize("cards", [1, 2])
def test_sparse_ops(cards):
    functions, args = zip(*(make() for make in EXAMPLES.values()), strict=True)
    shardings = [NamedSharding(mesh(), P())] * len(args) if cards == 2 else None

    def everything(*args):
        return [with_gradient(fn)(*own) for fn, own in zip(functions, args, strict=True)]

    count = h100.count(everything, *args, shardings=shardings)
    assert count.launches and not [kind for kind in count.kinds if "gradkit" in kind]


def scanned(method, step, first):
    return lambda w, xs: gk.scan(partial(step, w[0]), first(xs[0]), xs, method=method)[1]


METHODS = {
    "sequential": scanned("sequential", lru, lambda x: x + 0j),
    "parallel": scanned("parallel", lru, lambda x: x + 0j),
    "parallel, blocks": scanned("parallel", oscillator, lambda x: (x, x)),
    "newton": scanned("newton", lambda w, h, x: (jnp.tanh(h @ jnp.diag(w) + x), h), lambda x: x),
    "kernel": lambda w, xs: spiking(partial(gk.scan, method="kernel"), w[0], xs)[1],
}
WIDE = np.ones((40, 40), "f"), np.ones((20, 4, 40), "f")


@pytest.mark.parametrize("where", ["one card", "mesh", "shard_map"])
@pytest.mark.parametrize("method", METHODS)
def test_methods(method, where, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    fn = METHODS[method]
    if where == "shard_map":
        fn = jax.shard_map(fn, mesh=mesh(), in_specs=(P(), ROWS), out_specs=ROWS)
    count = (h100.count if where == "one card" else on_mesh)(with_gradient(fn), *WIDE)
    assert "all-gather" not in count.text
    # XLA cannot partition a kernel, so its own loop runs in that case.
    assert ("mosaic_gpu" in count.text) == (method == "kernel" and where != "mesh")
    assert bool(count.open_loops) == (method in ("parallel, blocks", "newton"))


def test_every_operation_of_a_kernel():
    run = partial(every_operation, partial(gk.scan, method="kernel"))
    assert "mosaic_gpu" in h100.count(run, np.ones((9, 300), "f")).text


def test_derivatives_of_a_kernel_under_vmap():
    def loss(w, xs):
        def step(h, x):
            return jnp.tanh(h * w + x), h

        return score(gk.scan(step, xs[0], xs, method="kernel", reverse=True))

    def curvature(w, xs):
        return jax.jvp(lambda w: jax.grad(loss)(w, xs), (w,), (lax.full_like(w, 1),))[1]

    assert "mosaic_gpu" in h100.count(jax.vmap(curvature, (0, None)), *WIDE).text
