"""Second derivatives and transposes of host functions, against the same functions in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax
from jax.scipy.sparse.linalg import gmres

from gradkit import external
from tests.external.second_order import HVPS
from tests.helpers import assert_close, normal, score

RNG = np.random.default_rng(0)
W, V, X = normal(RNG, 3, 3, scale=0.5), normal(RNG, 3, 3), normal(RNG, 2, 3)
A = W + 3 * jnp.eye(3)


def layer(w, x, np=np):
    return np.tanh(w @ x)


def layer_bprop(w, x, out, dout):
    d = dout * (1 - out**2)
    return d[:, None] * x[None], d @ w


def layer_bprop_bprop(w, x, out, dout, grads, d_grads):
    d, (d_dw, d_dx) = dout * (1 - out**2), d_grads
    d_d = d_dw @ x + w @ d_dx
    return np.outer(d, d_dx), d @ d_dw, -2 * out * dout * d_d, d_d * (1 - out**2)


def with_def_bprop():
    op = external.function(lambda w, x: layer(w, x), print)
    op.def_bprop(layer_bprop)
    return op


def host_layer(rule):
    return external.function(lambda w, x: layer(w, x), rule)


LAYERS = {
    "numpy": lambda: host_layer(external.function(layer_bprop, layer_bprop_bprop)),
    "differences": lambda: host_layer(external.function(layer_bprop, "differences")),
    "jit": lambda: host_layer(jax.jit(layer_bprop)),
    "def_bprop": with_def_bprop,
}


def recurrent(f):
    return lambda w: score(lax.scan(lambda h, x: (f(w, h + x),) * 2, X[0], X)[1])


@pytest.mark.parametrize(
    ("rule", "how"),
    [
        ("numpy", "hessian"),
        ("differences", "grad of grad"),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("numpy", "grad of jvp"),
                ("numpy", "forward_mode"),
                ("jit", "grad of jvp"),
                ("def_bprop", "jvp of grad"),
            ]
        ),
    ],
)
def test_a_differentiable_rule_gives_second_derivatives(rule, how):
    want = jax.jit(lambda w: HVPS["jvp of grad"](recurrent(lambda *a: layer(*a, jnp)), w, V))(W)
    assert_close(jax.jit(lambda w: HVPS[how](recurrent(LAYERS[rule]()), w, V))(W), want)


@pytest.mark.long
def test_a_hessian_with_complex_numbers_integers_and_gradients_of_none():
    def forward(data, index, np=np):
        return {"y": np.abs(data["z"][index]) ** 2 * data["z"][index], "index": index}

    def bprop(data, index, out, dout):
        z, d, grad = data["z"][index], dout["y"], np.zeros_like(data["z"])
        np.add.at(grad, index, 2 * d * np.abs(z) ** 2 + np.conj(d * z**2))
        return {"z": grad, "unused": None}, None

    def rule_bprop(data, index, out, dout, grads, d_grads):
        z, d, t = data["z"][index], dout["y"], d_grads[0]["z"][index]
        grad = np.zeros_like(data["z"])
        np.add.at(grad, index, 4 * (t * d).real * np.conj(z) + 2 * np.conj(t) * d * z)
        d_dout = {"y": 2 * t * np.abs(z) ** 2 + np.conj(t) * z**2, "index": None}
        return {"z": grad, "unused": None}, None, None, d_dout

    def hessian(f):
        def loss(x):
            data = {"z": x[0] + 1j * x[1], "unused": x[0]}
            return score(f(data, jnp.array([2, 0, 2]))["y"] / 4)

        return jax.jit(jax.hessian(loss))(X)

    want = hessian(lambda data, index: forward(data, index, jnp))
    for rule in (external.function(bprop, second) for second in (rule_bprop, "differences")):
        assert_close(hessian(external.function(lambda d, i: forward(d, i), rule)), want)


@pytest.mark.parametrize("how", ["grad of grad", "jvp of grad", "grad of jvp", "forward_mode"])
@pytest.mark.parametrize("options", [{}, {"jvp": "differences"}])
def test_the_error_says_what_to_supply(how, options):
    f = external.function(np.sin, lambda x, out, dout: (dout * np.cos(x),), **options)
    with pytest.raises(TypeError, match=r"no jvp, and as its bprop .*\(rule, rule_bprop\)"):
        HVPS[how](lambda x: f(x).sum(), X[0], X[1])


def test_forward_mode_twice_is_refused_with_a_remedy():
    f = LAYERS["numpy"]()
    with pytest.raises(TypeError, match="one of the two in reverse mode"):
        jax.jit(jax.jacfwd(jax.jacfwd(f))).lower(W, X[0])


def product(**options):
    matrix = np.asarray(A)
    return external.function(lambda x: matrix @ x, lambda x, out, d: (d @ matrix,), **options)


def solved(operator, b):
    return gmres(operator, b, tol=1e-7, restart=3, maxiter=2)[0]


@pytest.mark.long
def test_a_linear_function_is_the_operator_of_gmres():
    matvec = product(linear=True)
    assert matvec.linear and not product().linear
    got = jax.jit(jax.grad(lambda b: score(solved(matvec, b))))(X[0])
    assert_close(got, jax.grad(lambda b: score(jnp.linalg.solve(A, b)))(X[0]))
    with pytest.raises(TypeError, match="linear=True"):
        jax.eval_shape(jax.grad(lambda b: solved(product(), b).sum()), X[0])


def test_a_linear_function_has_every_derivative():
    def both(x, y):
        return x[::-1] + 2 * y

    host = external.function(both, lambda x, y, out, d: (d[::-1], 2 * d), linear=True)

    def hessian(f):
        return jax.jit(jax.hessian(lambda x: score(jax.vmap(f, (0, None))(x, X[0]) * f(x, x))))(X)

    assert_close(hessian(host), hessian(both))


@pytest.mark.parametrize("threshold", [False, True])
def test_the_coefficients_of_a_linear_function_keep_their_values(threshold):
    def slope(x, np=np):
        return np.where(x > 1, 2.0, 0.5) if threshold else np.cos(x)

    def bprop(x, t, out, dout):
        return None, dout * slope(x)

    tangent = external.function(lambda x, t: slope(x) * t, bprop, linear=True)
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda xs, ts: (xs[0], tangent(*xs, *ts)))
    x = jnp.array([0.3, 2.0, -1.0])
    assert_close(jax.jit(jax.grad(lambda x: f(x).sum()))(x), slope(x, jnp))
    assert_close(jax.jvp(lambda t: tangent(x, t), (X[0],), (X[1],))[1], slope(x, jnp) * X[1])


@pytest.mark.parametrize(("low", "high"), [(-50, 50), (-50, np.inf)])
def test_a_clipped_coefficient_is_not_taken_for_linear(low, high):
    def bprop(a, x, out, dout):
        return dout * x * ((low < a) & (a < high)), dout * np.clip(a, low, high)

    f = external.function(lambda a, x: np.clip(a, low, high) * x, bprop, linear=True)
    a, x = jnp.array([-70.0, 3.0, 70.0]), X[0]
    assert_close(jax.grad(lambda a: f(a, x).sum())(a), x * ((low < a) & (a < high)))
    assert_close(jax.linear_transpose(lambda x: f(a, x), x)(x)[0], jnp.clip(a, low, high) * x)


def test_transposing_a_hessian_vector_product_has_a_remedy_that_works():
    rule = external.function(lambda x, out, dout: (dout * np.cos(x),), "differences")
    gradient = jax.grad(external.function(np.sin, rule))

    def transposed(product):
        return jax.linear_transpose(product, 1.0)(1.0)[0]

    with pytest.raises(TypeError, match=r"as jax.jvp\(jax.grad"):
        transposed(lambda v: jax.vjp(gradient, 0.5)[1](v)[0])
    assert_close(transposed(lambda v: jax.jvp(gradient, (0.5,), (v,))[1]), -jnp.sin(0.5))


def test_a_scipy_matrix_is_passed_as_its_three_arrays():
    csr, matrix = scipy.sparse.csr_array, scipy.sparse.csr_array(np.asarray(A))
    matvec = external.function(
        lambda a, x: csr(a) @ x, lambda a, x, out, d: (None, csr(a).T @ d), linear=True
    )
    parts = matrix.data, matrix.indices, matrix.indptr
    assert_close(jax.linear_transpose(lambda x: matvec(parts, x), X[0])(X[1])[0], X[1] @ A)


def test_a_product_is_linear_in_each_factor_and_not_in_both():
    matvec = external.function(
        lambda a, x: a @ x, lambda a, x, out, d: (np.outer(d, x), d @ a), linear=True
    )

    def gradients(f):
        return jax.jit(jax.grad(lambda a, x: score(f(a, x)), (0, 1)))(A, X[0])

    assert_close(gradients(matvec), gradients(jnp.matmul))
    assert_close(jax.linear_transpose(lambda x: matvec(A, x), X[0])(X[1])[0], X[1] @ A)
    with pytest.raises(TypeError, match="leave that keyword out"):
        jax.jvp(matvec, (A, X[0]), (V, X[1]))
