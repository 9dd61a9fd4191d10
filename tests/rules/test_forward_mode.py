"""`gk.forward_mode` against reverse mode."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.ode import odeint

import gradkit as gk
from gradkit import sparse
from tests.helpers import REMAT3_AND_CUSTOM_VJP3, assert_close, score
from tests.rules.test_override import PLACES, X, by_hand, rule

FUNCTIONS = {
    "custom_vjp": by_hand(jnp.sin),
    "surrogate op": gk.nn.relu.with_bprop(rule),
    "exact op": gk.nn.sigmoid.with_bprop(gk.nn.sigmoid.bprop, surrogate=False),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES.keys())
@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS.keys())
def test_agrees_with_reverse_mode(fn, place):
    def f(x):
        return score(place(fn, x))

    assert_close(jax.jit(jax.jacfwd(gk.forward_mode(f)))(X), jax.jit(jax.grad(f))(X))


@pytest.mark.parametrize("scan", [lax.scan, gk.scan])
@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS.keys())
def test_second_order(fn, scan):
    def f(x):
        return scan(lambda h, x: (fn(h * x) ** 2, None), x[0], x)[0]

    def unrolled(x):
        h = x[0]
        for entry in x:
            h = fn(h * entry) ** 2
        return h

    want, both = jax.jit(jax.jacrev(jax.grad(unrolled)))(X[0]), gk.forward_mode(f)
    for second in (jax.hessian(both), jax.jacfwd(jax.jacfwd(both))):
        assert_close(jax.jit(second)(X[0]), want)


def test_pytrees_integers_while_loops_and_sparse_ops():
    pair = jax.custom_vjp(lambda p, n: ({"y": p[0] * p[1] * n}, n + 1))
    pair.defvjp(lambda p, n: (pair(p, n), p), lambda p, d: ((d[0]["y"] * p[1], None), None))

    def f(x):
        x = lax.while_loop(lambda x: x < 10, lambda x: pair((x, 3.0), 1)[0]["y"], x)
        return sparse.get_values(sparse.make_sparse_tensor([[1]], x[None], (2,)))[0]

    assert jax.jvp(gk.forward_mode(f), (2.0,), (1.0,)) == (18, 9)


def with_rule(backward):
    @jax.custom_vjp
    def suspect(x):
        return x

    suspect.defvjp(lambda x: (x, x), lambda x, dout: (backward(x, dout),))
    return suspect


def summed(start, step):
    return lambda x, d: lax.scan(lambda h, d: (step(h, d),) * 2, jnp.float32(start), d)[1]


@pytest.mark.parametrize(
    "backward",
    [
        lambda x, d: jnp.where(x > 0, d, 0) / x,
        lambda x, d: jnp.zeros_like(d),
        lambda x, d: jnp.zeros_like(d).at[1:].set(d[:-1]) + jnp.pad(d[:1], 1),
        lambda x, d: lax.cond(x[0] > 0, jnp.zeros_like, lambda d: -d, d),
    ],
)
def test_linear_rules(backward):
    f = with_rule(backward)
    assert_close(jax.jacfwd(gk.forward_mode(f))(X[0]), jax.jacrev(f)(X[0]))


@pytest.mark.parametrize(
    ("backward", "cause"),
    [
        (lambda x, d: d + 1, "affine"),
        (lambda x, d: d - 0.1 * x, "affine"),
        (lambda x, d: x, "affine"),
        (lambda x, d: jnp.where(x > 0, d, 1), "affine"),
        (lambda x, d: d.at[0].set(1), "affine"),
        (summed(1, lambda h, d: h + d), "affine"),
        (lambda x, d: d * d, "nonlinear"),
        (lambda x, d: jnp.clip(d, -1, 1), "nonlinear"),
        (lambda x, d: jnp.where(d > 0, d, 0), "nonlinear"),
        (lambda x, d: jax.pure_callback(lambda d: d, d, d), "cannot transpose"),
    ],
)
def test_other_rules_are_named(backward, cause):
    f = gk.forward_mode(with_rule(backward))
    with pytest.raises(TypeError, match=f"'suspect'.*{cause}"):
        jax.jvp(f, (X[0],), (X[1],))
    assert_close(jax.vjp(f, X[0])[1](X[1])[0], backward(X[0], X[1]))


@pytest.mark.long
def test_a_rule_that_claims_to_be_exact_is_checked_too():
    suspect = gk.op(lambda x: 2 * x, name="suspect")
    suspect.def_bprop(lambda x, out, dout: (2 * dout + 1,))
    with pytest.raises(TypeError, match=r"'suspect'.*affine"):
        jax.jvp(gk.forward_mode(suspect), (X[0],), (X[1],))
    suspect.def_bprop(lambda x, out, dout: (jax.pure_callback(lambda d: 2 * d, dout, dout),))
    assert_close(jax.jvp(gk.forward_mode(suspect), (X[0],), (X[1],))[1], 2 * X[1])
    suspect.def_bprop(lambda x, out, dout: (jnp.clip(2 * dout, -1e9, 1e9),))
    assert_close(jax.jvp(gk.forward_mode(suspect), (X[0],), (X[1],))[1], 2 * X[1])


def test_a_linear_rule_with_a_loop():
    backward = partial(summed(0, lambda h, d: h / 2 + d), None)
    try:
        (want,) = jax.linear_transpose(backward, X[0])(X[1])
    except AssertionError:
        pytest.skip("this version of JAX cannot transpose a scan")
    f = gk.forward_mode(with_rule(lambda x, d: backward(d)))
    assert_close(jax.jvp(f, (X[0],), (X[1],))[1], want)


def test_odeint_is_named():
    f = gk.forward_mode(lambda y: odeint(lambda y, t: -y, y, jnp.arange(2.0)))
    with pytest.raises(TypeError, match="odeint"):
        jax.jvp(f, (X[0],), (X[1],))


@pytest.mark.parametrize("place", [lambda f: f, jax.jit, jax.vmap, jax.checkpoint])
def test_a_rule_sees_which_inputs_are_perturbed(place):
    if place is jax.checkpoint and REMAT3_AND_CUSTOM_VJP3:
        pytest.skip("JAX itself then marks every input as perturbed")
    scale = jax.custom_vjp(lambda x, k: k * x)

    def forward(x, k):
        assert not k.perturbed
        return k.value * x.value, k.value

    scale.defvjp(forward, lambda k, dout: (2 * k * dout, None), symbolic_zeros=True)
    inside, outside = (
        place(gk.forward_mode(lambda x: scale(x, jnp.array(3.0)))),
        gk.forward_mode(place(lambda x: scale(x, jnp.array(3.0)))),
    )
    for fn in (inside, outside):
        for jacobian in (jax.jacfwd, jax.jacrev):
            assert_close(jacobian(fn)(jnp.ones(2)), 6 * jnp.eye(2))


def test_an_equinox_rule_with_an_array_that_it_does_not_differentiate():
    eqx = pytest.importorskip("equinox")
    scale = eqx.filter_custom_vjp(lambda x, k: k * x)
    scale.def_fwd(lambda perturbed, x, k: (k * x, None))
    scale.def_bwd(lambda saved, dout, perturbed, x, k: 2 * k * dout)
    fn = gk.forward_mode(lambda x: scale(x, jnp.array(3.0)))
    assert jax.jacfwd(fn)(jnp.array(1.0)) == jax.grad(fn)(jnp.array(1.0)) == 6
