"""SciPy's everyday functions, against SciPy on random matrices with repeats and empty rows."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.stats

from gradkit import sparse
from tests.helpers import assert_close, score
from tests.sparse.cases import HOSTILE_KINDS, densified, random_indices

# The first has zeros in every row, and the second has none.
CASES = [((5, 7), 14), ((2, 1), 12), ((6, 4), 0), ((1, 9), 6), ((8, 8), 70)]


def calls(lib, a, b, rng):
    """The results of every function, in gradkit's spelling or SciPy's, which are the same."""
    (m, n), k = a.shape, int(rng.integers(-3, 4))
    rows, columns = rng.integers(-m, m, 6), rng.integers(-n, n, 6)
    block = rng.integers(3, size=(m, 2)).astype("f")
    indexed = a if lib is sparse else a.tocsr()
    return {
        "stacks": [lib.hstack([a, block, b]), lib.vstack([a, b]), lib.block_diag([a, block, b.T])],
        "kron": [lib.kron(a, b.T), lib.kron(block, a)],
        "triangles": [lib.tril(a, k), lib.triu(a, k), lib.tril(a)],
        "diagonals": [a.diagonal(k), a.diagonal()],
        "means": [a.mean(), a.mean(0), a.mean(-1)],
        "extremes": [a.max(), a.max(1), a.min(0), b.min()],
        "shapes": [a.reshape(n, m), a.reshape((-1, m), order="F"), a.reshape(m * n), a.toarray()],
        "values": [abs(a), a**2, abs(a) ** 1.5, (a * 1j).conj(), a.astype(np.int32)],
        "elements": [indexed[rows, columns], indexed[np.ix_(rows, columns)]],
    }


def operands(make, case, values):
    shape, nnz = CASES[case]
    rng = np.random.default_rng(case)
    return [make(random_indices(rng, shape, nnz), own, shape) for own in values]


def in_scipy(case, values):
    def make(indices, values, shape):
        return scipy.sparse.coo_array((values, tuple(indices.T)), shape)

    a, b = operands(make, case, values)
    a.sum_duplicates()
    results = calls(scipy.sparse, a, b, np.random.default_rng(case))
    return jax.tree.map(lambda x: np.asarray(x.toarray() if hasattr(x, "nnz") else x), results)


@pytest.mark.parametrize("kind", HOSTILE_KINDS)
@pytest.mark.parametrize(
    "case", [0, *(pytest.param(k, marks=pytest.mark.long) for k in range(1, len(CASES)))]
)
def test_values_and_gradients(kind, case):
    values, direction = np.random.default_rng(case).normal(size=(2, 2, CASES[case][1])) * 2

    def ours(values):
        tensors = operands(HOSTILE_KINDS[kind], case, values)
        results = calls(sparse, *tensors, np.random.default_rng(case))
        assert type(results["kron"][1]) is type(results["elements"][1]) is type(tensors[0])
        return densified(results)

    def weighted(results):
        flat = jnp.concatenate([x.ravel() for x in jax.tree.leaves(results)])
        return (flat * np.exp(1j * np.arange(len(flat)))).real.sum(), results

    gradient, got = jax.jit(jax.grad(lambda v: weighted(ours(v)), has_aux=True))(values)
    assert_close(got, in_scipy(case, values))
    ahead, behind = (jax.tree.leaves(in_scipy(case, values + h * direction)) for h in (1e-6, -1e-6))
    slopes = [(x - y) / 2e-6 for x, y in zip(ahead, behind, strict=True)]
    np.testing.assert_allclose((gradient * direction).sum(), weighted(slopes)[0], 1e-3, 1e-3)


@pytest.mark.parametrize("kind", HOSTILE_KINDS)
def test_other_ranks_and_traced_indices(kind):
    rng, shape = np.random.default_rng(0), (3, 4, 2)
    indices, values = random_indices(rng, shape, 30), rng.normal(size=30).astype("f")
    full = np.zeros(shape, "f")
    np.add.at(full, tuple(indices.T), values)

    def results(a, i):
        some = [a.max((0, 2), keepdims=True), a.mean(1), a.reshape(2, -1), a[i, i, -1]]
        return [*some, a[i[0], 0, 1], a[i[:, None], i[None], 0], a.astype(bool).mean()]

    i = np.array([2, -3, 1])
    got = jax.jit(lambda v, i: densified(results(HOSTILE_KINDS[kind](indices, v, shape), i)))
    assert_close(got(values, i), results(full, i))


@pytest.mark.parametrize(
    "args",
    [
        ([[1.0, 2, 3], [4, 5], [6]], [0, -1, 2]),
        ([1.0, -2, 1], np.array([-1, 0, 1]), (4, 5)),
        ([1.0, 2, 3], 1),
        (np.arange(1.0, 5), -1, (5, 4)),
        ([[1.0, 2]], [0]),
        (np.ones((2, 4)), [0, 1], (4, 4)),
        ([3.0], 1, (2, 3)),
    ],
)
def test_diags(args):
    assert_close(sparse.diags(*args).todense(), scipy.sparse.diags(*args).toarray())


@pytest.mark.parametrize("seed", range(4))
def test_diags_and_eye_on_random_shapes_and_offsets(seed):
    rng = np.random.default_rng(seed)
    m, n = rng.integers(1, 9, 2).tolist()
    offsets = rng.permutation(np.arange(1 - m, n))[: rng.integers(1, 5)].tolist()
    diagonals = [rng.normal(size=min(m + k, n - k, m, n)) for k in offsets]
    for name, args in ("diags", (diagonals, offsets, (m, n))), ("eye", (m, n, offsets[0])):
        got, want = (getattr(lib, name)(*args) for lib in (sparse, scipy.sparse))
        assert_close(got.to_scipy().toarray(), want.toarray())


def test_eye_and_the_gradient_of_diags():
    for args in [(3,), (2, 4, 1), (4, 2, -3), (2, 2, 5), (0,)]:
        got = sparse.eye(*args).to_scipy().toarray()
        np.testing.assert_array_equal(got, np.eye(*args))

    def ours(v):
        return score(sparse.diags([v, v[0]], [1, 0]).todense())

    def theirs(v):
        return score(jnp.diag(v, 1) + v[0] * jnp.eye(4))

    assert_close(*(jax.jit(jax.grad(f))(jnp.arange(3.0)) for f in (ours, theirs)))


@pytest.mark.parametrize(("shape", "density"), [((4, 5), 0.62), ((40, 50), 0.006)])
def test_random_is_uniform_and_has_scipys_count(shape, density):
    keys = jax.random.split(jax.random.key(0), 2000)
    drawn = jax.vmap(partial(sparse.random, m=shape, density=density))(keys)
    flat = np.asarray(drawn.indices) @ [shape[1], 1]
    assert flat.shape[1] == scipy.sparse.random(*shape, density).nnz
    assert (np.diff(flat) > 0).all() and 0 <= drawn.values.min() < drawn.values.max() < 1
    counts = np.bincount(flat.ravel(), minlength=np.prod(shape))
    assert scipy.stats.chisquare(counts).pvalue > 1e-3 and len(counts) == np.prod(shape)
    one = sparse.random(keys[0], *shape, density)
    assert isinstance(one, sparse.SparseTensor) and (one.indices == drawn.indices[0]).all()


@pytest.mark.long
def test_huge_shapes_take_no_dense_memory():
    n = 2**31 - 1
    a = sparse.random(jax.random.key(0), (n, n), density=5 / n**2)
    b = a.reshape(n, n, order="F").T.reshape(n, -1).T
    assert a.nnz == 5 and bool(a == b) and a.min() == 0 and a.max() == a.values.max()
    assert_close(a[a.indices[:, 0], a.indices[:, 1]], a.values)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("same number of rows", lambda a: sparse.hstack([a, a.T])),
        ("got none", lambda a: sparse.vstack([])),
        ("a single one", lambda a: sparse.block_diag(a)),
        ("too large", lambda a: sparse.kron(a, sparse.SparseTensor([], [], (2**30, 1)))),
        ("has 3 elements", lambda a: sparse.diags([1, 2], 0, (3, 3))),
        ("distinct offsets", lambda a: sparse.diags([1, 2], [0, 0], (3, 3))),
        ("cannot take the shape", lambda a: a.reshape(4, -1)),
        ("ones everywhere", lambda a: a**0),
        ("a scalar p", lambda a: a ** np.ones(3)),
        ("has no elements", lambda a: a[:0].max(0)),
        ("Index 3 is out of range", lambda a: a[[0, 1], [0, 3]]),
        ("k must be known", lambda a: jax.jit(sparse.tril)(a, 1)),
        ("density from 0 to 1", lambda a: sparse.random(jax.random.key(0), 2, 2, 1.5)),
        (r"x must be \(3, ...\)", lambda a: sparse.aggregate(a, np.ones(2))),
        ("have no max", lambda a: sparse.aggregate(a, np.ones(3, complex))),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(sparse.from_dense(np.eye(2, 3)))
