"""How far `check_grad` moves its inputs, and how it decides in narrow floats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from gradkit import nn
from tests.diagnose.test_check_grad import X, scaled

W = 0.3 * np.sign(np.asarray(X))


def watched(fn, factor=1.0):
    """`fn` with its gradient scaled, and a list of how far from `W` each call was."""
    moves = []

    def call(w):
        jax.debug.callback(lambda w: moves.append(np.abs(w - W).max()), w)
        return fn(scaled(w, factor))

    return call, moves


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.01, "fail")])
def test_a_verdict_needs_only_short_steps(factor, status):
    fn, moves = watched(jnp.tanh, factor)
    assert gk.check_grad(fn, W).status == status
    assert max(moves) < 0.03


def test_steps_grow_when_rounding_hides_the_slope_but_not_past_max_step():
    fn, moves = watched(lambda w: 100 + w / 10)
    assert gk.check_grad(fn, W) and max(moves) > 0.05
    for limit, word in ((0.01, "larger max_step"), (1e-8, "no room")):
        moves.clear()
        report = gk.check_grad(fn, W, max_step=limit)
        assert report.status == "inconclusive" and word in report.reason
        assert max(moves) <= limit
    with pytest.raises(ValueError, match="max_step"):
        gk.check_grad(fn, W, max_step=0)


def test_a_function_that_is_flat_only_nearby_is_not_judged_there():
    assert gk.check_grad(lambda x: jnp.exp(x) - 1, 1e-9 * X).status != "fail"
    assert gk.check_grad(lambda x: jnp.exp(x) - 1 + x, 1e-9 * X).status != "fail"
    assert "flat" in gk.check_grad(lambda x: jnp.exp(x) - 1, 1e-9 * X, max_step=1e-10).reason
    assert not gk.check_grad(lambda x: 1e4 + 1e-2 * jnp.sin(scaled(x, 0.0)), 0.5)


def network(x):
    def step(h, x):
        return nn.sigmoid(h + x), h

    weights = jax.random.normal(jax.random.key(0), (4, 4), x.dtype)
    h = jax.checkpoint(jax.nn.gelu)(x @ weights)[np.array([2, 0, 2])]
    return jnp.mean(gk.scan(step, x[0], jax.nn.softmax(h))[0] ** 2) + 5


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (lambda x: jnp.sin(x[0, 0]), jnp.bfloat16),
        (network, jnp.bfloat16),
        (lambda x: jnp.tanh(x.astype(jnp.float16)).sum(), jnp.float32),
    ],
)
def test_decides_in_narrow_floats(fn, dtype):
    x = X.astype(dtype)
    assert gk.check_grad(fn, x, rtol=0.1)
    report = gk.check_grad(lambda x: fn(scaled(x, 1.5)), x, rtol=0.1)
    assert report.status == "fail"
    assert report.analytic / report.numeric == pytest.approx(1.5, abs=0.01)


def test_a_right_rule_that_rounds_badly_neither_passes_nor_fails():
    def total(w):  # the gradient's sum stalls at 256
        return lax.scan(lambda h, _: (h + w, None), jnp.zeros_like(w), length=1000)[0]

    report = gk.check_grad(total, jnp.bfloat16(1), rtol=0.1)
    assert report.status == "inconclusive" and "rounding" in report.reason
    assert report.error > 0.4


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.5, "fail")])
def test_host_code_is_differenced_in_bfloat16(factor, status):
    def bprop(x, out, dout):
        return ((factor * dout * np.cos(x)).astype(x.dtype),)

    sine = gk.external.function(np.sin, bprop)
    assert gk.check_grad(sine, X.astype(jnp.bfloat16), rtol=0.1).status == status


def test_host_code_that_varies_too_fast_for_bfloat16_does_not_fail():
    def bprop(x, out, dout):
        return ((30 * dout * np.cos(30 * np.float32(x))).astype(x.dtype),)

    wave = gk.external.function(lambda x: np.sin(30 * np.float32(x)).astype(x.dtype), bprop)
    report = gk.check_grad(wave, jnp.array([-5.21875], jnp.bfloat16), rtol=0.1)
    assert report.status == "inconclusive" and "too fast" in report.reason
