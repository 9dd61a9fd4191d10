"""Linear ops, against the same matrix written in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.sparse.linalg import gmres

import gradkit as gk
from gradkit.rules import _rules_of
from tests.helpers import assert_close, normal, score
from tests.rules.test_transforms import PLACES

RNG = np.random.default_rng(0)
A, X = 2 * jnp.eye(2) + normal(RNG, 2, 2, scale=0.5), normal(RNG, 2)


def on_host(matrix, x):
    """A product that JAX can neither differentiate nor transpose."""
    matrix, like = np.asarray(matrix), jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(lambda x: matrix @ np.asarray(x), like, x, vmap_method="sequential")


def host_op(linear=True):
    product = gk.op(lambda x: on_host(A, x), name="host_product", linear=linear)
    product.def_bprop(lambda x, out, dout: (on_host(np.asarray(A).T, dout),))
    return product


def solved(operator, b):
    return gmres(operator, b, tol=1e-7, restart=2, maxiter=2)[0]


def on_tangents(operator):
    fn = jax.custom_jvp(lambda x: A @ jnp.sin(x))
    fn.defjvp(lambda xs, dxs: (fn(*xs), operator(jnp.cos(xs[0]) * dxs[0])))
    return fn


def derivatives(fn):
    def loss(*args):
        return score(fn(*args))

    return jax.jit(lambda x: (jax.jacfwd(fn)(x), jax.grad(loss)(x), jax.hessian(loss)(x)))


@pytest.mark.parametrize(
    "place", ["bare", *(pytest.param(x, marks=pytest.mark.long) for x in ("checkpoint", "gk.scan"))]
)
def test_both_modes_and_the_transpose_come_from_two_callbacks(place):
    got, want = PLACES[place](host_op()), PLACES[place](lambda x: A @ x)
    assert_close(derivatives(got)(X), derivatives(want)(X))
    assert_close(*(derivatives(PLACES[place](on_tangents(f)))(X) for f in (host_op(), A.dot)))


def test_transposing_twice_and_under_vmap():
    product = host_op()
    transposed = jax.linear_transpose(product, X)
    assert_close(transposed(X), (A.T @ X,))
    assert_close(jax.linear_transpose(transposed, X)((X,)), (A @ X,))
    assert_close(jax.linear_transpose(jax.vmap(product, 1), A)(A), (A.T @ A.T,))


def test_a_collective_and_a_print(capsys):
    def total(x):
        return jax.lax.psum(x, "rows")

    def double(x):
        jax.debug.print("doubled", ordered=True)
        return 2 * x

    summed, printing = gk.op(total, linear=True), gk.op(double, linear=True)
    summed.def_bprop(lambda x, out, dout: (total(dout),))
    gradient = jax.grad(lambda x: jax.vmap(summed, axis_name="rows")(x) @ X)(X)
    assert_close(gradient, jnp.full(2, X.sum()))
    assert jax.jit(printing)(1.0) == 2
    jax.effects_barrier()
    assert capsys.readouterr().out == "doubled\n"


@pytest.mark.parametrize("has_bprop", [False, True])
def test_a_collective_of_an_operand_that_is_not_mapped(has_bprop):
    def total(x):
        return jax.lax.psum(x, "rows")

    def derivatives(f):
        def rows(fn, **options):
            return jax.vmap(fn, axis_name="rows", **options)(jnp.arange(3.0))

        return (
            jax.grad(lambda x: score(rows(lambda w: f(x * x) * w)))(X),
            jax.grad(lambda x: score(rows(lambda w: f(x * x) + f(w * x), out_axes=None)))(X),
            rows(lambda w: jax.jvp(f, (X,), (X,))[1] * w),
        )

    summed = gk.op(total, linear=True)
    if has_bprop:
        summed.def_bprop(lambda x, out, dout: (total(dout),))
    assert_close(jax.jit(lambda: derivatives(summed))(), jax.jit(lambda: derivatives(total))())


def test_as_the_operator_of_gmres():
    got = jax.jit(jax.value_and_grad(lambda b: score(solved(host_op(), b))))(X)
    assert_close(got, jax.value_and_grad(lambda b: score(jnp.linalg.solve(A, b)))(X))


def test_as_an_operator_of_lineax():
    lx = pytest.importorskip("lineax")

    def loss(b):
        operator = lx.FunctionLinearOperator(host_op(), jax.eval_shape(lambda: b))
        return score(lx.linear_solve(operator, b, lx.GMRES(1e-5, 1e-5)).value)

    assert_close(jax.grad(loss)(X), jax.grad(lambda b: score(jnp.linalg.solve(A, b)))(X))


def closing_over(matrix):
    product = gk.op(lambda x: matrix @ x, name="closing", linear=True)
    product.def_bprop(lambda x, out, dout: (matrix.T @ dout,))
    return product


def calling_itself(matrix):
    product = gk.op(lambda x: (matrix + matrix.T) @ x, name="symmetric", linear=True)
    product.def_bprop(lambda x, out, dout: (product(dout),))
    return product


def as_an_input(matrix):
    product = gk.op(lambda a, x: a @ x, name="bilinear", linear=True)
    product.def_bprop(lambda a, x, out, dout: (jnp.outer(dout, x), a.T @ dout))
    return lambda x: product(matrix, x)


def without_a_bprop(matrix):
    return gk.op(lambda x: matrix @ x, name="no_bprop", linear=True)


@pytest.mark.long
@pytest.mark.parametrize("make", [closing_over, calling_itself, as_an_input, without_a_bprop])
def test_coefficients_are_differentiated_too(make):
    def solution(make, point):
        operator = make(point[:2])
        inverse = lambda f, b: jnp.linalg.solve(jax.vmap(f, 1, 1)(jnp.eye(2)), b)  # noqa: E731
        return jax.lax.custom_linear_solve(operator, operator(point[2] ** 2) + 1, inverse, inverse)

    def plain(matrix):
        return (matrix + matrix.T).dot if make is calling_itself else matrix.dot

    point = jnp.vstack([A, X])
    got, want = (jax.jit(lambda point, f=f: solution(f, point)) for f in (make, plain))
    assert_close(derivatives(got)(point), derivatives(want)(point))


@pytest.mark.long
def test_several_inputs_integers_and_complex_numbers():
    def function(pair, ids):
        return {"sum": 2j * pair[0][ids] + pair[1], "ids": ids + 1}

    mixed = gk.op(function, linear=True)
    mixed.def_bprop(
        lambda pair, ids, out, d: ((jnp.zeros(2).at[ids].add(-2 * d["sum"].imag), d["sum"]), None)
    )
    ids = jnp.array([1, 1])
    for call in (lambda f, x: f((x, x * 1j), ids), lambda f, x: f((x, X + 1j), ids)):
        got, want = (lambda x, f=f, g=call: abs(g(f, x)["sum"]) for f in (mixed, function))
        assert_close(derivatives(got)(X), derivatives(want)(X))


@pytest.mark.parametrize("with_jvp", [False, True])
def test_the_error_names_the_keyword(with_jvp):
    product = host_op(linear=False)
    if with_jvp:
        product.def_jvp(lambda inputs, tangents, out: on_host(A, tangents[0]))
    for fn in (lambda b: solved(product, b), jax.grad(lambda x: on_tangents(product)(x).sum())):
        with pytest.raises(TypeError, match=r"'host_product' is being transposed.*linear=True"):
            jax.eval_shape(fn, X)


@pytest.mark.long
def test_a_bprop_that_reads_its_input_is_not_taken_for_a_transpose():
    square = gk.op(lambda x: x * x, name="square", linear=True)
    square.def_bprop(lambda x, out, dout: (2 * x * dout,))
    assert_close(derivatives(square)(X), derivatives(jnp.square)(X))
    with pytest.raises(TypeError, match=r"'square' has linear=True, but .* its bprop reads"):
        jax.linear_transpose(square, X)(X)


def test_the_claim_can_be_read_and_a_surrogate_drops_it():
    product = host_op()
    assert product.linear and not gk.nn.relu.linear
    assert _rules_of(jax.make_jaxpr(product)(X).eqns[-1]).linear
    assert product.with_bprop(product.bprop, surrogate=False).linear
    with pytest.raises(ValueError, match="cannot be a surrogate"):
        product.def_bprop(product.bprop, surrogate=True)

    def rule(x, out, dout):
        return (x * dout,)

    for changed in (product.with_bprop(rule), gk.override(product, {product: rule})):
        assert_close(jax.grad(lambda x, f=changed: f(x).sum())(X), X)
    with pytest.raises(TypeError, match="closes over a value that is being differentiated"):
        jax.grad(lambda a: gk.override(f := closing_over(a), {f: rule})(X).sum())(A)
