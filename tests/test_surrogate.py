import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from gradkit import surrogate
from tests.helpers import assert_close, normal

X = jnp.array([-3.0, -0.5, 0.0, 0.25, 2.0])


def pull(f, x, dout):
    return jax.vjp(f, x)[1](dout)[0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_straight_through_is_exact(dtype):
    x = jnp.array([300.0, -1e4, 1e-3, jnp.inf], dtype)
    out, pullback = jax.vjp(jax.jit(surrogate.straight_through(jnp.sign)), x)
    assert (out.dtype, out.tolist(), pullback(x)[0].tolist()) == (dtype, [1, -1, 1, 1], x.tolist())


def test_straight_through_on_pytrees_with_further_arguments():
    def snap(tree, step, *, dtype):
        return {"x": (jnp.round(tree["x"] / step) * step).astype(dtype), "n": tree["n"]}

    def loss(x, step):
        return surrogate.straight_through(snap)({"x": x, "n": 1}, step, dtype="float16")["x"].sum()

    for gradient in (jax.grad(loss, (0, 1)), jax.grad(jax.jit(loss), (0, 1))):
        assert_close(gradient(X, 0.5), (jnp.ones(5), 0.0))


SLOPES = {
    "fast_sigmoid": [1 / 49, 1 / 4, 1, 4 / 9, 1 / 25],
    "arctangent": [1 / 37, 1 / 2, 1, 4 / 5, 1 / 17],
    "triangle": [0, 0, 1, 1 / 2, 0],
    "boxcar": [0, 1, 1, 1, 0],
    "sigmoid": np.cosh([-3, -0.5, 0, 0.25, 2]) ** -2,
}


@pytest.mark.parametrize("shape", SLOPES)
def test_spike(shape):
    assert surrogate.spike(X, shape).tolist() == [0, 0, 0, 1, 1]
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert_close(
            jax.jit(jacobian(lambda x, w: surrogate.spike(x, shape, w)))(X, 0.5),
            jnp.diag(jnp.float32(SLOPES[shape])),
        )


def test_clip_by_value():
    assert pull(lambda x: surrogate.clip_gradient(x, 1), X, X).tolist() == [-1, -0.5, 0, 0.25, 1]
    assert pull(lambda x: surrogate.clip_gradient(x, 1), 1j, 3 - 0.5j) == 1 - 0.5j


@pytest.mark.parametrize(
    ("size", "want"), [(0, 0), (1e-30, 1e-30), (0.1, 0.1), (1, 0.4), (1e30, 0.4)]
)
def test_clip_by_the_norm_of_a_whole_pytree(size, want):
    dout = {"a": jnp.float32([3 * size]), "b": jnp.float32(4 * size)}
    got = pull(lambda x: surrogate.clip_gradient(x, 2, by="norm"), dout, dout)
    np.testing.assert_allclose([got["a"][0], got["b"]], [3 * want, 4 * want], rtol=1e-6)


def test_scale_gradient():
    def f(x, factor):
        return surrogate.scale_gradient({"x": x, "key": jax.random.key(0)}, factor)["x"] ** 2

    assert jax.jit(jax.value_and_grad(f, (0, 1)))(3.0, -2.0) == (9, (-12, 0))
    assert jax.jacfwd(f)(3.0, -2.0) == -12


def test_feedback_matmul():
    rng = np.random.default_rng(0)
    x, w, b, dout = (normal(rng, *s) for s in [(2, 5, 3), (3, 4), (4, 3), (2, 5, 4)])
    out, pullback = jax.vjp(surrogate.feedback_matmul, x, w, b)
    assert_close((out, *pullback(dout)), (x @ w, dout @ b, pull(lambda w: x @ w, w, dout), 0 * b))
    assert_close(*(j(surrogate.feedback_matmul, (0, 1))(x, w, b) for j in (jax.jacfwd, jax.jacrev)))


# Each with the second derivative of f(x) ** 2 at 1.
SECOND = {
    "straight_through": (surrogate.straight_through(jnp.round), 2),
    "spike": (surrogate.spike, 2 * (1 / 4) ** 2 - 2 * 2 / 8),
    "scale_gradient": (lambda x: surrogate.scale_gradient(x, 3), 18),
    "using_forward": (surrogate.using_forward(lambda x: 3 * x), 18),
    "clip_gradient": (lambda x: surrogate.clip_gradient(x, 10), 2),
}


@pytest.mark.parametrize("scan", [None, lax.scan, gk.scan])
@pytest.mark.parametrize("name", SECOND)
@pytest.mark.long
def test_second_derivatives_are_right_or_raise(name, scan):
    f, want = SECOND[name]

    def square(x):
        if scan is None:
            return f(x) ** 2
        return scan(lambda total, x: (total + f(x) ** 2, None), 0.0, jnp.stack([x, x]))[0] / 2

    assert jax.grad(jax.grad(square))(1.0) == pytest.approx(want)
    if name in ("using_forward", "clip_gradient"):
        with pytest.raises(TypeError, match=f"{name}.*forward"):
            jax.hessian(square)(1.0)
    else:
        assert jax.hessian(square)(1.0) == pytest.approx(want)


def test_all_are_marked_in_the_registry():
    assert all(gk.registry()[f"surrogate.{name}"].surrogate for name in surrogate.__all__)


MISUSES = {
    "returns bool": lambda: surrogate.straight_through(lambda x: x > 0)(X),
    r"maps \(5,\) to \(\)": lambda: surrogate.using_forward(jnp.sum)(X),
    "shape must be one of fast_sigmoid": lambda: surrogate.spike(X, "sine"),
    "width must be": lambda: surrogate.spike(X, width=0),
    "limit must be above 0": lambda: surrogate.clip_gradient(X, -1),
    "by must be": lambda: surrogate.clip_gradient(X, 1, by="size"),
    "factor must be a scalar": lambda: surrogate.scale_gradient(X, X),
    r"feedback \(n_out, n_in\)": lambda: surrogate.feedback_matmul(X, X[:, None], X[:, None]),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISUSES[message]()
