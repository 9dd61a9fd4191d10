"""`sparse.solve` against dense solves, and its failures."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse.linalg
from jax import export, lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import gradkit as gk
from gradkit import sparse
from gradkit.sparse._solve import _direct
from tests.helpers import assert_close, normal, score, x64
from tests.sparse.cases import HOSTILE_KINDS, dense, random_indices

N = 6
FAILURE = np.linalg.LinAlgError, jax.errors.JaxRuntimeError, ValueError
rng = np.random.default_rng(0)
INDICES = np.concatenate([random_indices(rng, (N, N), 12), np.arange(N)[:, None].repeat(2, 1)])


def regular(dtype=np.float32):
    values = rng.normal(size=len(INDICES)) + 1j * rng.normal(size=len(INDICES))
    values[-N:] += 7
    return jnp.asarray(values if np.dtype(dtype).kind == "c" else values.real, dtype)


def laplacian(weights):
    """That of a path, which is singular. Rounding leaves no pivot at zero."""
    diagonal = jnp.pad(weights, (0, 1)) + jnp.pad(weights, (1, 0))
    return sparse.diags([-weights, diagonal, -weights], [-1, 0, 1])


@pytest.fixture
def factorisations(monkeypatch):
    calls, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(_direct, "_cache", _direct.FactorCache())
    monkeypatch.setattr(
        scipy.sparse.linalg, "splu", lambda *a, **kw: calls.append(1) or splu(*a, **kw)
    )
    return calls


@pytest.mark.parametrize(
    ("method", "kind", "dtype", "columns"),
    [
        ("direct", "static", "f", ()),
        ("direct", "dynamic", "F", (2,)),
        pytest.param("bicgstab", "dynamic", "F", (2,), marks=pytest.mark.long),
    ],
)
def test_two_orders_under_vmap_and_scan(method, kind, dtype, columns):
    def ours(values, b):
        return sparse.solve(HOSTILE_KINDS[kind](INDICES, values, (N, N)), b, method=method)

    def theirs(values, b):
        return jnp.linalg.solve(dense(INDICES, values, (N, N)), b)

    def derived(solve, *args):
        def loss(values, b):
            def step(b, _):
                return 5 * solve(values, b), None

            return score(jax.vmap(lambda b: lax.scan(step, b, length=2)[0])(b))

        return jax.jvp(jax.value_and_grad(loss, (0, 1)), args, args)

    args = regular(dtype), normal(rng, 2, N, *columns).astype(dtype)
    assert_close(*(jax.jit(partial(derived, solve))(*args) for solve in (ours, theirs)))


def test_one_factorisation_serves_all_derivatives(factorisations):
    def loss(values, solve):
        def step(b, _):
            return solve(values, b) + 1, None

        return score(gk.scan(step, jnp.ones(N), length=3, checkpoint=2)[0])

    def ours(values, b):
        return sparse.solve(sparse.SparseTensor(INDICES, values, (N, N)), b)

    def theirs(values, b):
        return jnp.linalg.solve(dense(INDICES, values, (N, N)), b)

    run, batch = jax.jit(jax.vmap(jax.grad(loss), (0, None)), static_argnums=1), regular()
    batch = jnp.stack([batch, 2 * batch])
    assert_close(run(batch, ours), run(batch, theirs))
    assert len(factorisations) == 2


def test_factors_are_dropped_once_used_or_over_the_budget():
    def get(cache, key, for_adjoint=False, nbytes=1):
        made = []
        cache.get(key, lambda: made.append(1) or np.zeros(nbytes, bool), for_adjoint)
        return bool(made)

    cache = _direct.FactorCache(budget=100, recent=2)
    assert all(get(cache, k) for k in range(20))
    assert not any(get(cache, k, True) for k in reversed(range(20)))
    assert get(cache, "next step") and len(cache._held) == 3
    assert get(cache, "large", nbytes=500) and not get(cache, "large") and len(cache._held) == 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_real_matrices_match_dense_solves_or_are_singular(data, dtype):
    refused = set()
    for path in (data / "mtx/real").glob("*.mtx"):
        matrix = scipy.io.mmread(path, spmatrix=False).astype(dtype)
        if matrix.shape[0] != matrix.shape[1]:
            continue
        b, weights = rng.normal(size=(2, matrix.shape[0])).astype(dtype)
        with x64():
            try:
                x, pullback = jax.vjp(sparse.solve, sparse.from_scipy(matrix), b)
                d_matrix, db = pullback(jnp.asarray(weights))
            except np.linalg.LinAlgError as error:
                assert "singular" in str(error) and "residual" in str(error)
                refused.add(path.stem)
                continue
        full = matrix.toarray().astype(float)
        want, adjoint = np.linalg.solve(full, b), np.linalg.solve(full.T, weights)
        wanted = want, adjoint, -adjoint[matrix.row] * want[matrix.col]
        # The dense solve is the less exact one on cryg2500, whose condition number is 4e17.
        tolerance = 1e-4 if path.stem == "cryg2500" else 1e-6 if dtype == np.float32 else 1e-8
        for got, want in zip((x, db, d_matrix.values), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * abs(want).max())
    assert refused == {"karate", "zenios"} | ({"cryg2500"} if dtype == np.float32 else set())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "method"), [("bcsstk13", "cg"), ("west0067", "gmres")])
def test_iterative_methods_are_right_or_fail_on_hard_matrices(data, name, method):
    matrix = sparse.load(data / f"mtx/real/{name}.mtx")
    b = matrix @ normal(rng, matrix.shape[0])
    want = np.linalg.solve(np.asarray(matrix.todense(), float), b)
    try:
        got = sparse.solve(matrix, b, method=method)
    except FAILURE as error:
        assert "did not converge" in str(error)
    else:
        np.testing.assert_allclose(got, want, atol=1e-2 * abs(want).max())


@pytest.mark.long
@pytest.mark.parametrize("method", ["cg", "bicgstab"])
def test_a_residual_that_rounds_to_zero_proves_nothing(method):
    factors = rng.integers(-3, 4, (2000, 3, 2))
    nearly = factors @ factors.transpose(0, 2, 1) + 10.0 ** rng.integers(
        -7, 1, (2000, 1, 1)
    ) * np.eye(3)
    scaled = np.triu(rng.integers(1, 4, (2000, 3, 3))) * 10.0 ** rng.integers(-4, 5, (2000, 1, 3))
    matrices = np.concatenate([nearly, scaled]).astype("f")
    matrices = matrices[np.linalg.cond(matrices.astype(float)) < 1e12]
    b = (matrices @ rng.integers(1, 4, (len(matrices), 3, 1))).astype("f")

    def solve(matrix, b):
        return sparse.solve(sparse.triu(matrix, -3), b, method=method, throw=False)

    got, want = jax.jit(jax.vmap(solve))(matrices, b), np.linalg.solve(matrices.astype(float), b)
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert np.nanmax(errors) < 0.02 and np.isfinite(errors).mean() > 0.15


@pytest.mark.long
@pytest.mark.parametrize("method", ["direct", "cg"])
def test_columns_on_two_devices(method):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("k",), axis_types=(AxisType.Auto,))

    def both(matrix, b):
        return sparse.aggregate(matrix, sparse.solve(matrix + matrix.T, b, method=method))

    mapped = jax.shard_map(both, mesh=mesh, in_specs=(P(), P(None, "k")), out_specs=P(None, "k"))
    args = sparse.SparseTensor(INDICES, regular(), (N, N)), normal(rng, N, 2)
    gradients = (jax.jit(jax.grad(lambda *x, f=f: score(f(*x)), (0, 1))) for f in (mapped, both))
    assert_close(*(jax.device_get(gradient(*args)) for gradient in gradients))


@pytest.mark.parametrize("method", ["direct", "cg"])
def test_a_singular_matrix_fails_even_if_b_is_in_its_range(method):
    matrix = laplacian(jnp.asarray(rng.uniform(1, 2, 30), jnp.float32))
    b = jnp.zeros(31).at[0].set(1).at[-1].set(-1)
    solve = partial(sparse.solve, method=method)
    with pytest.raises(FAILURE, match=r"(?s)residual.*singular"):
        jax.block_until_ready(jax.jit(jax.grad(lambda c: solve(matrix, c) @ b))(b))
    quiet, anyway = jax.jit(lambda: (solve(matrix, b, throw=False), solve(matrix, b, rcond=0)))()
    assert np.isnan(quiet).all()
    assert_close(matrix @ anyway, b, 1e-3)


@pytest.mark.parametrize(
    "rows", [[[1, 2], [2, 4]], [[1, 1], [0, 0]], [[0, 0], [0, 0]], [[0.1, 0.3], [0.7, 2.1]]]
)
def test_an_eager_failure_is_a_linalg_error(rows):
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        sparse.solve(sparse.from_dense(rows), np.array(rows)[:, 0])


def test_exact_or_badly_scaled_entries_do_not_count_as_singular():
    n = 20_000
    x = sparse.solve(sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (n, n)), np.ones(n))
    assert_close(x, np.arange(1, n + 1) * np.arange(n, 0, -1) / 2, 1e-6)
    rows, columns = 10.0 ** rng.integers(-9, 9, (2, N))
    values, b = regular(), rng.normal(size=N)
    scaled = values * rows[INDICES[:, 0]] * columns[INDICES[:, 1]]
    got = sparse.solve(sparse.SparseTensor(INDICES, scaled, (N, N)), b * rows)
    assert_close(got * columns, np.linalg.solve(dense(INDICES, values, (N, N)), b))


def test_an_adjoint_that_does_not_converge_fails():
    matrix = sparse.diags([-1.0, 3.0, -1.0], [-1, 0, 1], (40, 40))
    solve = partial(sparse.solve, matrix, method="cg", maxiter=1)
    x, pullback = jax.vjp(jax.jit(solve), jnp.zeros(40))
    assert not x.any()
    with pytest.raises(FAILURE, match=r"adjoint system. The relative residual is \d"):
        jax.block_until_ready(pullback(jnp.arange(40.0)))
    exported = export.export(jax.jit(solve), platforms=["cpu", "cuda", "tpu"])(x)
    assert np.isnan(exported.call(x + 1)).all()


@pytest.mark.parametrize("method", ["direct", "cg"])
def test_any_scale_of_b_and_nan_in_one_column(method):
    matrix = sparse.diags([-1e20, 3e20, -1e20], [-1, 0, 1], (N, N))
    b, scales = rng.normal(size=(N, 1)), np.array([[1e30, 1e-10, 0, np.nan]])
    got = jax.jit(partial(sparse.solve, method=method))(matrix, b * scales)
    want = np.linalg.solve(np.asarray(matrix.todense(), float), b) * scales
    np.testing.assert_allclose(got, want, rtol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("method", ["cg", "gmres"])
def test_a_preconditioner_may_close_over_the_values(method):
    def loss(values, ours):
        full = dense(INDICES, values, (N, N))
        matrix = sparse.SparseTensor(INDICES, values, (N, N))
        if method == "cg":
            full, matrix = full + full.T, matrix + matrix.T
        exact = jnp.linalg.inv(full)  # one iteration does only with this, or its transpose
        options = {"method": method, "maxiter": 1, "preconditioner": lambda r: exact @ r}
        return score(sparse.solve(matrix, jnp.ones(N), **options) if ours else exact.sum(1))

    values, run = regular(), jax.jit(jax.value_and_grad(loss), static_argnums=1)
    assert_close(run(values, True), run(values, False))


def test_dtypes_and_empty_systems():
    assert_close(sparse.solve(sparse.from_dense([[2]]), np.array([1])), jnp.array([0.5]))
    half = jnp.ones(2, jnp.bfloat16)
    assert_close(sparse.solve(sparse.diags(4 * half), half), half / 4)
    assert sparse.solve(sparse.eye(0), jnp.ones((0, 3))).shape == (0, 3)


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("square", {"matrix": sparse.SparseTensor([[0, 0]], [1.0], (2, 3))}),
        (r"b must be \(2,\)", {"b": np.ones((3, 2))}),
        ("method must be", {"method": "lu"}),
        ("preconditioner must be", {"method": "cg", "preconditioner": "ilu"}),
        ("must take a vector", {"method": "cg", "preconditioner": jnp.sum}),
        ("are for the methods", {"maxiter": 5}),
        ("rtol must be", {"rtol": -1.0}),
        ("maxiter must be", {"method": "cg", "maxiter": 0}),
    ],
)
def test_bad_arguments(message, arguments):
    with pytest.raises((TypeError, ValueError), match=message):
        sparse.solve(**{"matrix": sparse.eye(2), "b": np.ones(2)} | arguments)
