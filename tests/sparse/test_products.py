"""Products and their derivatives against dense arithmetic."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.sparse.linalg import cg, gmres
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import gradkit as gk
from gradkit import sparse
from tests.helpers import assert_close, normal, score, x64
from tests.sparse.cases import KINDS, dense, one_hot, random_indices

pytestmark = pytest.mark.usefixtures("path")

M, N, K, NNZ = 5, 7, 3, 12
RNG = np.random.default_rng(0)
INDICES = random_indices(RNG, (M, N), NNZ)
V, X, Y = normal(RNG, NNZ), normal(RNG, N, K), normal(RNG, M, K)


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


@pytest.fixture
def either(path):
    """One kind of tensor on each path, for what is settled before a path is chosen."""
    return KINDS["static" if path == "native" else "dynamic"]


def ours(make, v, x, y):
    a = make(INDICES, v, (M, N))
    return a @ x, y.T @ a, a.T @ y[:, 0], sparse.sampled_matmul(a, y, x.T).values


def theirs(v, x, y):
    a = dense(INDICES, v, (M, N))
    return a @ x, y.T @ a, a.T @ y[:, 0], (y @ x.T)[tuple(INDICES.T)]


def loss(f):
    return lambda *args: score(f(*args))


def grad(f):
    return jax.grad(loss(f), (0, 1, 2))


def stacked(f, axes):
    def run(*args):
        pairs = zip(args, axes, strict=True)
        return jax.vmap(f, axes)(*(x if a is None else jnp.stack([x, x**2], a) for x, a in pairs))

    return run


def jvp(f):
    return lambda *args: jax.jvp(f, args, jax.tree.map(jnp.cos, args))


def in_scan(scan, f):
    return lambda v, x, y: scan(lambda x, _: (jnp.sin(x), f(v, x, y)), x, length=3)[1]


def pullback_transposed(f):
    def run(*args):
        out, pullback = jax.vjp(f, *args)
        return jax.linear_transpose(pullback, out)(args)

    return run


MODES = {
    "values": lambda f: f,
    "grad": grad,
    "grad of values only": lambda f: jax.grad(loss(f), 0),
    "grad of x only": lambda f: jax.grad(loss(f), 1),
    "one gradient discarded": lambda f: lambda *args: grad(f)(*args)[0],
    "the other discarded": lambda f: lambda *args: grad(f)(*args)[1],
    "jvp": jvp,
    "hessian": lambda f: jax.hessian(loss(f), (0, 1)),
    "grad of grad": lambda f: grad(grad(f)),
    "grad of jvp": lambda f: grad(jvp(f)),
    "jacrev": lambda f: jax.jacrev(f, (0, 1)),
    "grad of vmap over values": lambda f: grad(stacked(f, (1, None, None))),
    "grad of vmap over x": lambda f: grad(stacked(f, (None, 1, 2))),
    "grad of vmap over all": lambda f: grad(stacked(f, (0, 0, 0))),
    "vmap of grad": lambda f: stacked(grad(f), (None, 0, None)),
    "grad of nested vmaps": lambda f: grad(stacked(stacked(f, (0, None, None)), (None, 0, 0))),
    "nested the other way": lambda f: grad(stacked(stacked(f, (None, 0, None)), (0, None, None))),
    "checkpoint": lambda f: grad(jax.checkpoint(f)),
    "lax.scan, second order": lambda f: jvp(grad(in_scan(jax.lax.scan, f))),
    "gk.scan": lambda f: grad(in_scan(gk.scan, f)),
    "transposed pullback": pullback_transposed,
}


@cache
def expected(mode):
    return jax.jit(mode(theirs))(V, X, Y)


@pytest.mark.parametrize(("turn", "mode"), list(enumerate(MODES.values())), ids=MODES.keys())
@pytest.mark.long
def test_every_mode(turn, mode, path):
    """Each mode meets both kinds of tensor and both paths, paired in turn."""
    make = KINDS["static" if turn % 2 == (path == "native") else "dynamic"]
    assert_close(jax.jit(mode(partial(ours, make)))(V, X, Y), expected(mode))


@pytest.mark.parametrize("context", [jax.disable_jit, jax.checking_leaks])
@pytest.mark.long
def test_eagerly(context, either):
    with context():
        got = grad(partial(ours, either))(V, X, Y)
    assert_close(got, expected(grad))


SIZES = [(0, 3, 0, 2), (3, 0, 0, 2), (3, 4, 0, 2), (3, 4, 5, 0), (1, 1, 3, 1), (9, 4, 40, 255)]


@pytest.mark.parametrize(("m", "n", "nnz", "k"), SIZES)
def test_odd_sizes(m, n, nnz, k, make):
    rng = np.random.default_rng(1)
    indices, args = random_indices(rng, (m, n), nnz), (normal(rng, nnz), normal(rng, n, k))
    assert_close(
        *(
            jax.jit(jax.value_and_grad(lambda v, x, f=f: score(f(indices, v, (m, n)) @ x), (0, 1)))(
                *args
            )
            for f in (make, dense)
        )
    )


@pytest.mark.parametrize(
    ("layout", "width", "dtype"),
    [
        ("skewed", 1, "float32"),
        ("skewed", 70, "float64"),
        ("one row", 1, "float64"),
        ("one row", 70, "float32"),
        ("sorted", 1, "float64"),
        ("sorted", 70, "float32"),
    ],
)
@pytest.mark.long
def test_many_chunks_against_scipy(layout, width, dtype, make):
    rng = np.random.default_rng(2)
    indices = random_indices(rng, (3000, 500), 100_000)
    if layout == "one row":
        indices[:-50, 0] = 1234
    elif layout == "sorted":
        indices = indices[np.lexsort(indices.T[::-1])]
    v, x, dout = (rng.normal(size=s).astype(dtype) for s in (100_000, (500, width), (3000, width)))
    with x64():
        a = make(indices, v, (3000, 500))

        @jax.jit
        def run(a, x, dout):
            out, pullback = jax.vjp(lambda v, x: a.with_values(v) @ x, a.values, x)
            return out, *pullback(dout)

        got, matrix = run(a, x, dout), a.to_scipy().astype(float)
        dv = np.einsum("ek,ek->e", dout[indices[:, 0]], x[indices[:, 1]])
        want = tuple(w.astype(dtype) for w in (matrix @ x, dv, matrix.T @ dout))
        assert_close(got, want, 1e-4 if dtype == "float32" else 1e-12)
        for first, again in zip(got, run(a, x, dout), strict=True):
            np.testing.assert_array_equal(first, again)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("int32", "int32"),
        ("int8", "uint8"),
        ("bool", "bool"),
        ("bool", "float32"),
        ("float16", "float16"),
        ("bfloat16", "float32"),
        ("float32", "complex64"),
        ("complex64", "complex64"),
    ],
)
@pytest.mark.filterwarnings("ignore:Casting complex")  # JAX 0.7 warns of its own rule
@pytest.mark.long
def test_dtypes(left, right, either):
    def cast(x, dtype):
        return (x * (1 + 2j) if dtype == "complex64" else jnp.floor(jnp.abs(x) * 2)).astype(dtype)

    v, x = cast(V, left), cast(X, right)
    assert_close(either(INDICES, v, (M, N)) @ x, dense(INDICES, v, (M, N)) @ x)
    if right == "complex64":
        assert_close(
            *(
                jax.grad(lambda v, x, f=f: score(f(INDICES, v, (M, N)) @ x), (0, 1))(v, x)
                for f in (either, dense)
            )
        )


def test_bfloat16_sums_do_not_stall(make):
    ones = jnp.ones(1000, jnp.bfloat16)
    a = make(np.stack([np.zeros(1000, int), np.arange(1000)], 1), ones, (1, 1000))
    assert (a @ ones).tolist() == [1000]
    assert make(np.zeros((1000, 1), int), ones, (1,)).todense().tolist() == [1000]


def test_dense_operands_of_any_rank(either):
    a, full = either(INDICES, V, (M, N)), dense(INDICES, V, (M, N))
    x, y = normal(RNG, 2, 4, N, K), normal(RNG, 2, 4, M)
    assert_close((a @ x, y @ a, np.asarray(y)[0, 0] @ a), (full @ x, y @ full, y[0, 0] @ full))
    outer = sparse.sampled_matmul(a, Y[:, 0], X[:, 0])
    assert_close(outer.values, jnp.outer(Y[:, 0], X[:, 0])[tuple(INDICES.T)])


@pytest.mark.parametrize("solve", [cg, gmres])
def test_solvers(solve, either):
    pairs = random_indices(np.random.default_rng(3), (N, N), 9)
    indices = np.concatenate([pairs, pairs[:, ::-1], np.stack([np.arange(N)] * 2, 1)])

    def solution(build, solver, w, b):
        values = jnp.concatenate([w, w if solve is cg else w / 2, jnp.full(N, 9.0)])
        return score(solver(build(indices, values, (N, N)), b))

    pairings = (either, lambda a, b: solve(a, b, tol=1e-7)[0]), (dense, jnp.linalg.solve)
    runs = (jax.jit(jax.value_and_grad(partial(solution, *p), (0, 1))) for p in pairings)
    assert_close(*(run(V[:9], X[:, 0]) for run in runs))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8"])
@pytest.mark.long
def test_bad_traced_indices_are_left_out(dtype):
    bad = [[-1, 0], [0, -1], [M, 0], [0, N], [2**31 - 1, 1], [1, 2**31 - 1], [-N, -N]]
    indices = np.concatenate([bad, INDICES]).astype(dtype)
    values = jnp.concatenate([jnp.full(len(bad), jnp.nan), V])

    def run(indices, v, x, y):
        a = sparse.make_sparse_tensor(indices, v, (M, N))
        sampled = sparse.sampled_matmul(a, y, x.T).values
        return a @ x, a.T @ y, a.todense(), a.to_bcoo().todense(), sampled

    def reference(v, x, y):
        a = dense(indices, v, (M, N))
        return a @ x, a.T @ y, a, a, jnp.tensordot(one_hot(indices, (M, N)), y @ x.T, 2)

    got = jax.jit(jax.value_and_grad(loss(run), (1, 2, 3)))(indices, values, X, Y)
    assert_close(got, jax.value_and_grad(loss(reference), (0, 1, 2))(jnp.nan_to_num(values), X, Y))


def test_bad_traced_indices_among_enough_to_be_sorted():
    rng = np.random.default_rng(5)
    indices, x = rng.integers(-5, 45, (50_000, 2)), normal(rng, 40, 70)
    good = ((indices >= 0) & (indices < 40)).all(1)
    values = normal(rng, len(indices))

    @jax.jit
    def run(indices, values):
        def energy(v, x):
            return ((sparse.DynamicTensor(indices, v, (40, 40)) @ x) ** 2).sum()

        return jax.grad(energy, (0, 1))(values, x)

    d_values, dx = run(indices, values)
    assert not d_values[~good].any()
    assert_close((d_values[good], dx), run(indices[good], values[good]))


def test_a_nan_reaches_only_the_rows_that_read_it(make):
    a = make([[1, 1], [0, 2]], [1.0, 2.0], (3, 3))
    assert (a @ jnp.array([jnp.nan, 1.0, 1.0])).tolist() == [2, 1, 0]


def test_a_stack_of_different_patterns():
    rng = np.random.default_rng(4)
    graphs = [
        sparse.DynamicTensor(random_indices(rng, (M, N), n), normal(rng, n), (M, N), nnz=NNZ)
        for n in (0, 5, NNZ)
    ]
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *graphs)

    def mapped(v, x):
        return score(jax.vmap(lambda a: a.with_values(a.values * v) @ x)(batch))

    def looped(v, x):
        return score(jnp.stack([dense(a.indices, a.values * v, a.shape) @ x for a in graphs]))

    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(V, X) for f in (mapped, looped)))


def test_the_registered_bprops_equal_the_derivatives(either):
    a = either(INDICES, V, (M, N))
    for name, args in {"sparse.matmul": (X,), "sparse.sampled_matmul": (Y, X.T)}.items():
        op = gk.registry()[name]

        def gradient(op, args=args):
            return jax.grad(lambda v, args: score(op(a.with_values(v), *args)), (0, 1))(V, args)

        assert_close(gradient(op.with_bprop(op.bprop)), gradient(op))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("how", ["auto", "explicit", "explicit vmap", "shard_map"])
@pytest.mark.long
def test_on_a_mesh(how, make):
    kind = jax.sharding.AxisType.Explicit if "explicit" in how else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2,), ("d",), axis_types=(kind,))
    indices = random_indices(np.random.default_rng(len(how)), (M, N), NNZ)
    x, columns = normal(RNG, N, 4), P(None, "d")

    def run(v, x):
        a = make(indices, v, (M, N))
        return jax.vmap(lambda x: a @ x)(x.T).T if "vmap" in how else a @ x

    if how == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=(P(), columns), out_specs=columns)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, NamedSharding(mesh, columns))
        got = jax.jit(jax.grad(lambda *args: jnp.sin(run(*args)).sum(), (0, 1)))(V, sharded)
        spread = make(indices, jax.device_put(V, NamedSharding(mesh, P("d"))), (M, N))
        assert_close(jax.jit(lambda a: a.todense())(spread), dense(indices, V, (M, N)))
    want = jax.grad(lambda v, x: jnp.sin(dense(indices, v, (M, N)) @ x).sum(), (0, 1))(V, x)
    assert_close(got, want)
    assert_close(make(indices, V, (M, N)) @ x, dense(indices, V, (M, N)) @ x)
