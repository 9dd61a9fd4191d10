"""Maxima, minima and means over rows, against dense arithmetic and loops."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from gradkit import sparse
from gradkit.sparse._matmul import _portable
from tests.helpers import assert_close, normal, score, temp_bytes, x64
from tests.sparse.cases import HOSTILE_KINDS, random_indices

rng = np.random.default_rng(0)


def by_loop(indices, values, x, rows, mode):
    """The extremes, and the gradients of their sum, with ties going to the first entry."""
    out, d_values, dx = np.zeros((rows, x.shape[1]), x.dtype), 0 * values, 0 * x
    for i in np.unique(indices[:, 0]):
        own, k = np.flatnonzero(indices[:, 0] == i), np.arange(x.shape[1])
        p = own[getattr(np, f"arg{mode}")(values[own, None] * x[indices[own, 1]], 0)]
        out[i] = values[p] * x[indices[p, 1], k]
        np.add.at(d_values, p, x[indices[p, 1], k])
        np.add.at(dx, (indices[p, 1], k), values[p])
    return out, (d_values, dx)


@pytest.mark.parametrize(
    ("kind", "mode", "nnz", "width", "dtype"),
    [
        ("static", "max", 9000, 67, "f"),
        ("dynamic", "min", 9000, 40, "d"),
        ("static", "min", 20, 1, "f"),
        ("dynamic", "max", 0, 3, "f"),
    ],
)
def test_against_a_loop_with_many_ties(path, monkeypatch, kind, mode, nnz, width, dtype):
    monkeypatch.setattr(_portable, "_CPU_CHUNK", 2**16)
    shape = (1000, 50)
    indices = random_indices(rng, shape, nnz)
    values, x = (rng.integers(-2, 3, size).astype(dtype) for size in (nnz, (50, width)))

    def run(*args):
        def reduce(values, x):
            return sparse.aggregate(HOSTILE_KINDS[kind](indices, values, shape), x, mode)

        out, pullback = jax.vjp(reduce, *args)
        return out, pullback(jnp.ones_like(out))

    with x64():
        lowered = jax.jit(run).lower(values, x)
        assert_close(lowered.compile()(values, x), by_loop(indices, values, x, 1000, mode), 0)
    for kernel in ("gradkit_extrema", "gradkit_winning_terms"):
        assert (f"@{kernel}" in lowered.as_text()) == (path == "native") or not nnz


@pytest.mark.parametrize(
    ("kind", "mode", "axes"),
    [("static", "max", (0, None)), ("dynamic", "min", (None, 0)), ("dynamic", "mean", (0, 0))],
)
def test_two_orders_under_vmap(path, kind, mode, axes):
    shape = (5, 4)
    indices = random_indices(rng, (4, 4), 9)
    member = (indices[:, 0] == np.arange(5)[:, None])[..., None, None]

    def ours(values, x):
        return sparse.aggregate(HOSTILE_KINDS[kind](indices, values, shape), x, mode)

    def theirs(values, x):
        terms = jnp.broadcast_to(values[:, None, None] * x[indices[:, 1]], (5, 9, 2, 3))
        if mode == "mean":
            return (terms * member).sum(1) / member.sum(1).clip(1)
        terms = jnp.where(member, terms, -99 if mode == "max" else 99)
        return getattr(jnp, mode)(terms, 1) * member.any(1)

    def derived(reduce, *args):
        gradient = jax.value_and_grad(lambda *args: score(jax.vmap(reduce, axes)(*args)), (0, 1))
        return jax.jvp(gradient, args, args)

    args = normal(rng, *[2] * (axes[0] == 0), 9), normal(rng, *[2] * (axes[1] == 0), 4, 2, 3)
    assert_close(*(jax.jit(partial(derived, reduce))(*args) for reduce in (ours, theirs)))
    if path == "portable":
        assert export.export(jax.jit(partial(derived, ours)), platforms=["tpu", "cuda"])(*args)


def test_infinities_nan_and_other_dtypes(path):
    matrix = sparse.from_dense([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 0, 0]])
    x = np.array([[-np.inf, 1, np.inf], [-np.inf, np.nan, 2], [3, 4, 5]])
    want = [x[0], np.max(x[:2], 0), np.max(x, 0), np.zeros(3)]
    np.testing.assert_array_equal(jax.jit(sparse.aggregate)(matrix, x), want)
    for dtype in (jnp.uint8, jnp.bool_, jnp.bfloat16):
        got = jax.jit(lambda a, x: sparse.aggregate(a.astype(x.dtype), x, "min"))
        assert_close(got(matrix, np.array([1, 1, 0], dtype)), np.array([1, 1, 0, 0], dtype))


def test_no_array_of_entries_by_features(path):
    nnz, width = 200_000, 64
    matrix = sparse.DynamicTensor(rng.integers(2000, size=(nnz, 2)), np.ones(nnz), (2000, 2000))

    def loss(values, x, matrix):
        return (sparse.aggregate(matrix.with_values(values), x) ** 2).sum()

    x = np.ones((2000, width), "f")
    assert temp_bytes(jax.grad(loss, (0, 1)), matrix.values, x, matrix) < nnz * width * 4 / 4


@pytest.mark.parametrize(("mode", "dtype"), [("max", jnp.float32), ("min", jnp.bfloat16)])
def test_segment_extremes_have_row_gradients(path, mode, dtype):
    table, ids, bags = normal(rng, 30, 3).astype(dtype), np.array([4, 9, 2, 9, 30]), [0, 0, 2, 2, 3]

    def ours(table):
        return score(sparse.segment_reduce(table, ids, bags, 3, mode=mode))

    def theirs(table):
        first, last = getattr(jnp, mode)(table[ids[:4].reshape(2, 2)], 1)
        return score(jnp.stack([first, 0 * first, last]))

    value, rows = jax.jit(sparse.value_and_row_grad(ours))(table)
    assert len(rows.values) <= 5
    assert_close((value, rows.todense()), jax.jit(jax.value_and_grad(theirs))(table), 1e-2)


@pytest.mark.parametrize("make", HOSTILE_KINDS.values(), ids=HOSTILE_KINDS)
def test_messages_on_edges(make):
    indices, values = random_indices(rng, (4, 5), 8), normal(rng, 8)

    def ours(values, sources, targets):
        graph = make(indices, values, (4, 5))
        messages = sparse.gather_edges(graph, sources) * sparse.gather_edges(
            graph, targets, "target"
        )
        return score(sparse.aggregate_edges(graph, jnp.log(jnp.abs(messages) + 1)))

    def theirs(values, sources, targets):
        messages = jnp.log(jnp.abs(sources[indices[:, 1]] * targets[indices[:, 0]]) + 1)
        return score(jax.ops.segment_sum(values[:, None] * messages, indices[:, 0], 4))

    args = values, normal(rng, 5, 3), normal(rng, 4, 3)
    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*args) for f in (ours, theirs)))


def test_maxima_match_pytorch():
    torch = pytest.importorskip("torch")
    indices, x = random_indices(rng, (30, 20), 90), rng.normal(size=(20, 5)).astype("f")
    rows = torch.tensor(indices[:, :1]).expand(-1, 5)
    want = torch.zeros(30, 5).scatter_reduce(
        0, rows, torch.tensor(x[indices[:, 1]]), "amax", include_self=False
    )
    assert_close(
        sparse.aggregate(sparse.SparseTensor(indices, np.ones(90), (30, 20)), x), want.numpy()
    )
