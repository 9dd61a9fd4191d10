"""Tensors as pytrees and parameters, the five ops, and conversions."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO, BCSR

import gradkit as gk
from gradkit import sparse
from gradkit._jaxpr import kinds
from tests.helpers import assert_close, normal, score
from tests.sparse.cases import KINDS, dense, one_hot, random_indices

RNG = np.random.default_rng(0)
INDICES, V = random_indices(RNG, (5, 7), 12), normal(RNG, 12)


@pytest.fixture(params=KINDS)
def a(request):
    return KINDS[request.param](INDICES, V, (5, 7))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 3), max_size=4), st.integers(0, 9), st.booleans())
@pytest.mark.long
def test_any_rank_against_dense_arithmetic(shape, nnz, traced):
    rng, nnz = np.random.default_rng(nnz), nnz * all(shape)
    indices, values = random_indices(rng, shape, nnz), normal(rng, nnz)
    empty = one_hot(indices, shape).sum(0) == 0

    def ours(values, default):
        given = jnp.asarray(indices) + 0 if traced else indices
        a = sparse.make_sparse_tensor(given, values, shape)
        assert type(a) is KINDS["dynamic" if traced else "static"]
        assert sparse.get_dense_shape(a) == tuple(shape)
        parts = sparse.get_indices(a), sparse.get_values(a), a.shape
        return score([a.T.todense(), sparse.sparse_to_dense(*parts, default)])

    def theirs(values, default):
        full = dense(indices, values, shape)
        return score([full.T, jnp.where(empty, default, full)])

    def derivatives(f):
        return jax.jit(lambda *x: (jax.value_and_grad(f, (0, 1))(*x), jax.hessian(f)(*x)))

    assert_close(*(derivatives(f)(values, jnp.float32(0.5)) for f in (ours, theirs)))


def test_the_five_ops_are_on_custom_vjp(a):
    calls = {
        "MakeSparseTensor": ((INDICES, V), {"dense_shape": (5, 7)}),
        "SparseTensorGetIndices": ((a,), {}),
        "SparseTensorGetValues": ((a,), {}),
        "SparseTensorGetDenseShape": ((a,), {}),
        "SparseToDense": ((INDICES, V, 0.0), {"dense_shape": (5, 7)}),
    }
    for name, (args, attributes) in calls.items():
        op = gk.registry()[name]
        program = jax.make_jaxpr(lambda *args, op=op, kw=attributes: op(*args, **kw))(*args)
        assert any(eqn in kinds.CUSTOM_VJP for eqn in program.eqns)

    def through_integers(v):
        names = "SparseTensorGetIndices", "SparseTensorGetDenseShape"
        return v.sum() * sum(gk.registry()[name](a.with_values(v)).sum() for name in names)

    assert jax.grad(through_integers)(V).tolist() == [INDICES.sum() + 12] * 12


def test_todense_has_a_forward_rule(a):
    assert_close(jax.jacfwd(lambda v: a.with_values(v).todense().T)(V).T, one_hot(INDICES, (5, 7)))


def test_order_and_attributes(a):
    assert (a.shape, a.ndim, a.nnz, a.dtype) == ((5, 7), 2, 12, np.float32)
    assert (a.indices.tolist(), a.values.tolist()) == (INDICES.tolist(), V.tolist())
    assert repr(a).endswith("Tensor(shape=(5, 7), nnz=12, dtype=float32)")
    assert jax.tree.structure(a.T.T) == jax.tree.structure(a)
    for twin in (copy.deepcopy(a), pickle.loads(pickle.dumps(a))):
        assert_close(twin, a)


def test_changing_the_callers_arrays_changes_nothing():
    for make in KINDS.values():
        indices, values = np.int32([[0, 1]]), np.float32([2])
        a = make(indices, values, (2, 2))
        indices[:], values[:] = 0, 0
        assert a.todense().tolist() == [[0, 2], [0, 0]]


def test_an_optimiser_changes_the_values_alone():
    params = {"a": sparse.make_sparse_tensor([[100, 3], [0, 100]], [1.0, 1.0], (101, 101))}
    assert len(jax.tree.leaves(params)) == 1

    def loss(params, x):
        return ((params["a"] @ x - 3) ** 2).sum()

    fitted = gk.fit(loss, params, optax.adamw(0.1), [jnp.ones(101)] * 200, progress=False).params
    assert fitted["a"].indices.tolist() == [[100, 3], [0, 100]]
    assert_close(fitted["a"].values, jnp.full(2, 3.0), 1e-2)


def test_tensors_as_carry_and_output_of_scan_and_vmap(a):
    def step(a, scale):
        return a.with_values(a.values * scale), a

    _, stack = gk.scan(step, a, jnp.array([2.0, 3.0]))
    assert_close(jax.vmap(lambda a: a.todense())(stack), jnp.stack([a.todense(), 2 * a.todense()]))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["known", "traced"])
def test_csr(a, transform):
    indptr, columns, values = transform(lambda a: a.to_csr())(a)
    matrix = scipy.sparse.csr_array((values, columns, indptr), shape=a.shape)
    assert matrix.has_sorted_indices
    assert_close(matrix.toarray(), dense(INDICES, V, a.shape))
    back = transform(lambda *parts: sparse.from_csr(*parts, a.shape))(indptr, columns, values)
    assert_close(back.todense(), a.todense())


def test_padding_is_in_no_result():
    a = sparse.DynamicTensor(INDICES, V, (5, 7), nnz=15)
    a, want = a.with_values(a.values + (jnp.arange(15) >= 12)), dense(INDICES, V, (5, 7))
    by_csr = jax.jit(lambda a: sparse.from_csr(*a.to_csr(), a.shape))(a)
    again = sparse.DynamicTensor(a.indices, jnp.pad(V, (0, 3)), a.shape, nnz=20)
    for b in (a, a.T.T, by_csr, again, sparse.from_bcoo(a.to_bcoo())):
        assert_close(b.todense(), want)
    assert a.to_scipy().nnz == 12


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "dia", "dok", "lil"])
def test_scipy(a, layout):
    want = dense(INDICES, V, a.shape)
    assert_close(sparse.from_scipy(a.to_scipy().asformat(layout)).todense(), want)
    assert_close(sparse.from_scipy(scipy.sparse.coo_matrix(want).asformat(layout)).todense(), want)


def test_bcoo_and_dense():
    full = dense(INDICES, V, (5, 7))
    count = np.count_nonzero(full)
    for array in (
        BCOO.fromdense(full, nse=30),
        BCOO.fromdense(full, n_batch=1),
        BCSR.fromdense(full),
    ):
        assert_close(sparse.from_bcoo(array).todense(), full)
        assert_close(jax.jit(sparse.from_bcoo)(array).todense(), full)
    assert sparse.from_bcoo(BCOO.fromdense(full, nse=30)).nnz == count
    assert sparse.from_dense(full).nnz == count
    for array in (full, full > 0, full.reshape(1, 7, 5), full[0, 0], full[:0]):
        assert_close(sparse.from_dense(array).todense(), array)


def test_a_shape_with_more_elements_than_int32_can_count():
    a = sparse.make_sparse_tensor([[99_999, 1], [5, 99_999]], [2.0, 3.0], (100_000, 100_000))
    out = a @ jnp.arange(100_000.0)
    assert (out[99_999], out[5], out.sum()) == (2, 299_997, 299_999)
    assert a.to_csr()[1].tolist() == [99_999, 1]
