"""Each operation in a generated kernel, against XLA and against wider arithmetic."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

import gradkit as gk
from tests.helpers import x64

pytestmark = [pytest.mark.needs_kernels, pytest.mark.default_xla, pytest.mark.rank_promotion]
RNG = np.random.default_rng(0)


@pytest.fixture
def mapped(plans):
    """`mapped(fn, *args)` is `fn(*args)`, computed in a kernel that holds all of its work."""

    def run(fn, *args):
        twice = [np.stack([x, x]) for x in args]
        scan = partial(gk.scan, lambda _, x: (None, fn(*x)), None, method="kernel")
        out = jax.jit(scan)(twice)[1]
        (choice,), step = plans[-1].choices, plans[-1].step
        outside = set(step.eqns) - set(choice.task.stage.eqns)
        views = ("broadcast_in_dim", "reshape", "squeeze")
        work = [e for e in outside if step.varies(e.outvars[0]) and e.primitive.name not in views]
        assert choice.backend.name == "kernel" and not work
        return jax.tree.map(lambda y: np.asarray(y)[1], out)

    return run


def special(dtype):
    info = np.finfo(dtype)
    sizes = [0, 1e-30, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 30, 100, 1e4, 1e10, info.max / 8, np.inf]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def assert_alike(got, want, **tolerance):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        check = partial(np.testing.assert_allclose, **tolerance)
        (check if a.dtype.kind in "fc" else np.testing.assert_array_equal)(a, b, err_msg=str(path))


FUNCTIONS = {
    name: getattr(np, name.replace("a", "arc", 1) if name[0] == "a" else name)
    for name in "exp exp2 expm1 log log1p sqrt sin cos tan tanh sinh cosh atan asinh atanh".split()
} | {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: scipy.special.erf(x.astype(float)),
}
OTHERS = "acos acosh asin cbrt erfc abs sign ceil floor round is_finite neg square".split()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_are_within_four_ulp(dtype, mapped):
    spread = np.exp(RNG.uniform(-30, 30, 20_000)) * RNG.choice([-1, 1], 20_000)
    edges = np.log(np.finfo(dtype).max) * RNG.uniform(-1.01, 1.01, 5000)
    x = np.concatenate([spread, RNG.uniform(-5, 5, 20_000), edges, np.arange(1, 999) * np.pi / 2])
    x = x.astype(dtype)
    with x64():
        got = mapped(lambda x: {name: getattr(lax, name)(x) for name in FUNCTIONS}, x)
    for name, exact in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            want = exact(x.astype(np.longdouble)).astype(dtype)
        normal = np.isfinite(want) & (np.abs(want) > 8 * np.finfo(dtype).tiny)
        errors = np.abs(got[name][normal] - want[normal]) / np.spacing(np.abs(want[normal]))
        assert errors.max() <= 4, name
        np.testing.assert_allclose(got[name][~normal], want[~normal], 0, 1e-36, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_of_special_values_are_as_in_xla(dtype, mapped):
    def unary(x):
        nearest_even = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
        powers = [x**n for n in (0, 3, -2)], jnp.log2(x)
        return {name: getattr(lax, name)(x) for name in (*FUNCTIONS, *OTHERS)}, nearest_even, powers

    def binary(x, y):
        names = "add sub mul div rem pow atan2 max min eq ne lt le gt ge".split()
        return {name: getattr(lax, name)(x, y) for name in names}, lax.clamp(y, x, y + 1)

    values = special(dtype)
    pairs = np.array(list(itertools.product(values, values))).T
    tolerance = 64 * np.finfo(dtype).eps  # XLA's cube root of a huge number is off by that much
    with x64():
        for fn, args in [(unary, [values]), (binary, pairs)]:
            assert_alike(mapped(fn, *args), jax.jit(fn)(*args), rtol=tolerance, atol=1e-37)
        odd = mapped(lambda x: [f(x) for f in (lax.sin, lax.tanh, lax.expm1, lax.log1p)], -values)
    assert all(np.signbit(y[0]) for y in odd)


def test_powers_and_angles_are_within_four_ulp(mapped):
    x, y = np.exp(RNG.normal(size=9999) * 3).astype("f"), (RNG.normal(size=9999) * 3).astype("f")
    got = mapped(lambda x, y: (x**y, lax.atan2(y, x - 1)), x, y)
    for a, b in zip(got, (x.astype(float) ** y, np.arctan2(y, x - 1, dtype=float)), strict=True):
        np.testing.assert_array_max_ulp(a, b.astype("f"), 4)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64"])
def test_integers_are_as_in_xla(dtype, mapped):
    def fn(x, y):
        names = "add sub mul div rem max min lt ge eq bitwise_and bitwise_or bitwise_xor".split()
        names += ["shift_left", "shift_right_logical", "shift_right_arithmetic"]
        square = jnp.stack([x, y])[:, :18].reshape(6, 6)
        totals = [f(square, axis=i % 2) for i, f in enumerate((jnp.max, jnp.min, jnp.argmax))]
        totals += [square.sum(1, dtype), square.prod(0, dtype), square @ square, jnp.sort(square)]
        return {n: getattr(lax, n)(x, y) for n in names}, ~x, jnp.abs(x), lax.sign(x), x**3, totals

    info = np.iinfo(dtype)
    values = np.array([info.min, info.max, 0, 1, 2, 7, 8, 31, 32, 64, -1, -7], np.int64)
    pairs = np.array(list(itertools.product(values, values))).T.astype(dtype)
    with x64():
        assert_alike(mapped(fn, *pairs), jax.jit(fn)(*pairs))


def test_casts_and_booleans_are_as_in_xla(mapped):
    types = ["bool", "int8", "uint8", "int32", "uint32", "int64", "float32", "float64"]

    def fn(x, flags):
        first = [x.astype(dtype) for dtype in types]
        logic = [flags & flags[::-1], ~flags | flags[0], flags ^ (x > 0), flags < flags[::-1]]
        logic += [flags.any(), flags.all(), flags.sum(), lax.select_n(first[3] % 3, x, -x, 2 * x)]
        return [[y.astype(dtype) for dtype in types] for y in first], x.view("int32"), logic

    args = special(np.float32), RNG.random(31) > 0.5
    with x64():
        assert_alike(mapped(fn, *args), jax.jit(fn)(*args), rtol=0)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_numbers_are_as_in_xla(dtype, mapped):
    def fn(x, y):
        own = [x + y, x - y, x * y, x / y, x == y, x != y, jnp.where(x.real > 0, x, y)]
        return own, -x, x.conj(), x.imag, x.astype("complex64")

    def sums(x, y):
        return x.sum(0), x @ y.T, x**3, x**-1, jnp.cumsum(x, 1), x.real * y, jnp.abs(x), jnp.exp(x)

    parts = [0, 0.5, -2, np.inf, -np.inf, np.nan]
    values = [complex(a, b) for a, b in itertools.product(parts, parts)]
    pairs = np.array(list(itertools.product(values, values)), dtype).T
    usual = (RNG.normal(size=(2, 7, 5)) + 1j * RNG.normal(size=(2, 7, 5))).astype(dtype)
    with x64():
        for f, args in [(fn, pairs), (fn, usual), (sums, usual)]:
            got, want = (
                jax.tree.map(lambda z: np.stack([z.real, z.imag]), out)
                for out in (mapped(f, *args), jax.jit(f)(*args))
            )
            assert_alike(got, want, rtol=2e-6, atol=50 * np.finfo(dtype).eps)
        # Only newer versions of XLA follow C where one part is infinite and the other is NaN.
        got = mapped(lambda z: (jnp.abs(z), jnp.exp(z).real, jnp.exp(z).imag), pairs[1])
        with np.errstate(invalid="ignore"):
            want = np.abs(pairs[1]), np.exp(pairs[1]).real, np.exp(pairs[1]).imag
        assert_alike(got, want, rtol=1e-6)


def test_reductions_and_sorts_place_nan_as_xla_does(mapped):
    def fn(x):
        every = (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.cumsum)
        return [f(x, axis=axis) for f in every for axis in (0, 1)], jnp.sort(x), jnp.argsort(x)

    x = RNG.choice([-1, 0, 0.5, 2, 2, 2, 1, 1, np.inf, -np.inf, np.nan], (29, 5)).astype("f")
    assert_alike(mapped(fn, x), jax.jit(fn)(x), rtol=1e-6)


@pytest.mark.parametrize("index", [2, -3, 40, -(2**31)])
def test_indices_in_and_out_of_range_are_as_in_xla(index, mapped):
    def fn(x, i):
        some, each = jnp.stack([i, i // 2, 1]), i + jnp.arange(len(x))
        out = [x[i], x[:, i], lax.dynamic_slice(x, (i, i), (2, 3))]
        out += [lax.dynamic_update_slice(x, -x[:2, :3], (i, i))]
        for mode in ("clip", "fill"):

            def at(method, *args, mode=mode):
                return method(*args, mode=mode)

            out += [at(x.at[some].get), at(x.at[:, some].add, x[:, :3]), at(x.at[i, 1].set, 5.0)]
            out += [jnp.take_along_axis(x, each[:, None], 1, mode=mode), at(x[:5].at[each].get)]
            out += [jax.vmap(lambda row, j, at=at: at(row.at[j].add, 1.0))(x, each)]
        return out

    args = RNG.normal(size=(11, 20)).astype("f"), np.int32(index)
    assert_alike(mapped(fn, *args), jax.jit(fn)(*args), rtol=1e-6)


def test_pads_and_reshapes_are_as_in_xla(mapped):
    configs = [[(1, 2, 0), (0, 0, 0)], [(-1, 3, 1), (2, -3, 2)], [(-4, 5, 0), (1, 1, 0)]]

    def fn(x):
        moved = x.reshape(3, 8), x.T.reshape(2, 2, 6), lax.reshape(x, (24,), (1, 0)), x[::-2, 1::2]
        tiled = jnp.tile(x, (2, 1)), jnp.unstack(x, axis=1), jnp.split(x, [1, 3])
        return jax.tree.map(jnp.negative, ([lax.pad(x, x[0, 0], c) for c in configs], moved, tiled))

    x = RNG.normal(size=(4, 6)).astype("f")
    assert_alike(mapped(fn, x), jax.jit(fn)(x), rtol=0)


@pytest.mark.parametrize("size", [1, 3])
def test_small_linear_algebra_is_as_in_lapack(size, mapped):
    def fn(a, b):
        flags = itertools.product([False, True], repeat=3)
        solves = [
            lax.linalg.triangular_solve(
                a + 3 * jnp.eye(size), b, left_side=x, lower=y, transpose_a=z, unit_diagonal=x == z
            )
            for x, y, z in flags
        ]
        factors = jnp.linalg.cholesky(a @ a.mT + jnp.eye(size)), jnp.linalg.cholesky(-a @ a.mT)
        return solves, factors, jnp.linalg.solve(a, b), jnp.linalg.slogdet(a), lax.linalg.lu(a)

    a, b = RNG.normal(size=(2, 19, size, size))
    with x64():
        assert_alike(mapped(fn, a, b), jax.jit(fn)(a, b), rtol=1e-9, atol=1e-12)


def test_constants_are_joined_only_where_xla_joins_them_and_division_is_exact(mapped):
    def fn(x, box):
        looped = [lax.fori_loop(0, 30, lambda _, y, c=c: y * c, x) for c in (20.0, 0.01)]
        rounded = lax.optimization_barrier(x + 12582912.0) - 12582912.0
        chosen = lax.cond(box[0] > 0, lambda y: y * 1e20, lambda y: y, x * 1e20)
        quotients = [(x / y, x - y) for y in box]
        return looped, rounded, chosen, quotients, jnp.floor(x / 41), x + 1e4 + 0.01

    args = np.array([0, 1e-30, 1e-10, 0.6, 3.2, 41, 1e30, 1e38], "f"), np.array([41, 1e38], "f")
    assert_alike(mapped(fn, *args), jax.jit(fn)(*args), rtol=1e-7)
