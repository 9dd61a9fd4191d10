"""Sparse @ sparse against dense arithmetic and SciPy."""

import gc
import tracemalloc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from gradkit import sparse
from gradkit.sparse._matmul import _spgemm
from tests.helpers import assert_close, normal, score, temp_bytes
from tests.sparse.cases import dense, densified, random_indices


@pytest.mark.parametrize(
    ("m", "k", "n", "nnz"), [(5, 7, 4, 12), (1, 9, 1, 5), (6, 1, 6, 4), (3, 4, 2, 0), (0, 0, 2, 0)]
)
def test_against_dense_arithmetic(m, k, n, nnz):
    rng = np.random.default_rng(m)
    first, second = random_indices(rng, (m, k), nnz), random_indices(rng, (k, n), 2 * nnz)

    def derived(make):
        def product(v, w):
            a = make(first, v, (m, k))
            return densified([a @ make(second, w, (k, n)), a.T @ a])

        def loss(v, w):
            return score(jax.vmap(product, (0, None))(v, w))

        def run(*args):
            return jax.jvp(jax.value_and_grad(loss, (0, 1)), args, args)

        return jax.jit(run)

    args = normal(rng, 2, nnz), normal(rng, 2 * nnz)
    assert_close(derived(sparse.SparseTensor)(*args), derived(dense)(*args))
    assert export.export(derived(sparse.SparseTensor), platforms=["tpu", "cuda"])(*args).out_avals


def test_memory_follows_the_multiplications_and_not_the_shape():
    rng, n = np.random.default_rng(0), 2**31 - 1
    nodes = np.sort(rng.choice(n, 5000, replace=False))
    small = sparse.SparseTensor(
        rng.integers(5000, size=(40_000, 2)), rng.random(40_000), (5000,) * 2
    )
    a = sparse.SparseTensor(nodes[small.indices], small.values, (n, n))
    count = np.bincount(small.indices[:, 0], minlength=5000)[small.indices[:, 1]].sum()
    tracemalloc.start()
    jax.eval_shape(lambda a: a @ a, a)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * count
    assert temp_bytes(jax.grad(lambda a: ((a @ a).values ** 2).sum()), a) < 60 * count

    got, want = jax.jit(lambda a: a @ a)(a), (small.to_scipy() @ small.to_scipy()).sorted_indices()
    np.testing.assert_array_equal(got.indices, nodes[np.stack(want.tocoo().coords, 1)])
    assert_close(got.values, want.data)


def test_the_pattern_is_worked_out_once_and_freed_with_its_operands(monkeypatch):
    calls, pair_up = [], _spgemm._pair_up
    monkeypatch.setattr(_spgemm, "_pair_up", lambda *p: calls.append(1) or pair_up(*p))
    a, b = sparse.from_dense([[1.0, 2], [0, 3]]), sparse.from_dense([[0.0, 1, 0, 7], [1, 0, 0, 0]])
    assert jax.grad(lambda a, b: (a @ b).sum())(a, b).values.tolist() == [8, 1, 1]
    result = weakref.ref((a @ b)._pattern)
    assert len(calls) == 1
    del b
    jax.clear_caches()
    gc.collect()
    assert result() is None


def test_dtypes():
    ones, line = jnp.ones(1000, jnp.bfloat16), np.stack([np.zeros(1000, int), np.arange(1000)], 1)
    a = sparse.SparseTensor(line, ones, (1, 1000))
    assert_close((a @ a.T).values, jnp.array([1000], jnp.bfloat16))
    edges = np.eye(4, k=1, dtype=bool)
    assert_close((sparse.from_dense(edges) @ sparse.from_dense(edges)).todense(), edges @ edges)


def filled(rng, blocks, size):
    """The shuffled indices, with repeats, of blocks on a diagonal that are about half full."""
    corners = size * rng.integers(blocks, size=(blocks * size * size * 2 // 3, 1))
    return corners + rng.integers(size, size=(len(corners), 2))


@pytest.mark.parametrize(
    ("blocks", "is_linked", "parts"),
    [(1, False, 1), (20, False, 20), (20, True, None)],
    ids=["as dense", "as a dense stack", "in blocks"],
)
def test_filled_matrices_against_dense_arithmetic(monkeypatch, blocks, is_linked, parts):
    monkeypatch.setattr(_spgemm, "_SHORT_LIST", 0)
    rng, shape = np.random.default_rng(0), (35 * blocks,) * 2
    first, second = filled(rng, blocks, 35), filled(rng, blocks, 35)
    if is_linked:
        first[:blocks] = 35 * np.c_[np.zeros(blocks, int), np.arange(blocks)]
    else:  # the parts need not lie along the diagonal, nor be square
        i, k, j = (rng.permutation(shape[0]) for _ in range(3))
        second = second[second[:, 1] % 35 < 30]
        first, second = (
            np.c_[i[first[:, 0]], k[first[:, 1]]],
            np.c_[k[second[:, 0]], j[second[:, 1]]],
        )
    a, b = (sparse.SparseTensor(own, normal(rng, len(own)), shape) for own in (first, second))
    stacks = _spgemm._plan(a, b).stacks
    assert (stacks and stacks[1][0][0]) == parts

    def derived(convert, *args):
        def loss(a, b):
            return score(densified(convert(a) @ convert(b)))

        return jax.jvp(jax.value_and_grad(loss, (0, 1)), args, args)

    got, want = (jax.jit(partial(derived, f))(a, b) for f in (lambda a: a, densified))
    assert_close(got, want, 1e-3)
    # An infinity reaches only the entries that it is multiplied into.
    both = jax.tree.map(lambda v: jnp.stack([v, v.at[0].set(np.inf)]), abs(a))
    got = jax.jit(jax.vmap(lambda a: (a @ abs(b)).values))(both)[1]
    want = jax.tree.map(lambda v: v[1], both).to_scipy() @ abs(b).to_scipy()
    np.testing.assert_allclose(got, want.sorted_indices().data, rtol=1e-4)


@pytest.mark.parametrize(("blocks", "size"), [(1, 400), (20, 100)])
def test_memory_follows_the_entries_of_filled_matrices(blocks, size):
    indices = filled(np.random.default_rng(0), blocks, size)
    a = sparse.SparseTensor(indices, np.ones(len(indices)), (blocks * size,) * 2)
    tracemalloc.start()
    entries = 2 * a.nnz + jax.eval_shape(lambda a: a @ a, a).nnz
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * entries
    assert temp_bytes(jax.grad(lambda a: ((a @ a).values ** 2).sum()), a) < 50 * entries
