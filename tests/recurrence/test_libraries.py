"""Cells and whole loops from other libraries, unmodified."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from tests.helpers import assert_close, normal, score, temp_bytes

linen = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")
eqx = pytest.importorskip("equinox")

B, H, KEY = 4, 48, jax.random.key(0)
XS, H0 = normal(np.random.default_rng(0), 9, B, H), jnp.zeros((B, H))


def from_linen(cell, init):
    return cell.init(KEY, init, XS[0]), cell.apply, init


def from_nnx():
    graph, params, rest = nnx.split(nnx.GRUCell(H, H, rngs=nnx.Rngs(0)), nnx.Param, ...)
    return params, lambda params, h, x: nnx.merge(graph, params, rest, copy=True)(h, x), H0


def from_equinox(make, init):
    def step(cell, carry, x):
        carry = jax.vmap(cell)(x, carry)
        return carry, carry

    return make(H, H, key=KEY), step, init


CELLS = {
    "linen LSTM": lambda: from_linen(linen.OptimizedLSTMCell(H), (H0, H0)),
    "linen GRU": lambda: from_linen(linen.GRUCell(H), H0),
    "nnx GRU": from_nnx,
    "equinox LSTM": lambda: from_equinox(eqx.nn.LSTMCell, (H0, H0)),
    "equinox GRU": lambda: from_equinox(eqx.nn.GRUCell, H0),
}


@pytest.mark.against_lax_scan
@pytest.mark.parametrize("make", CELLS.values(), ids=CELLS.keys())
def test_equals_lax_scan(make, plans):
    params, step, init = make()

    def derivatives(scan, params):
        gradient = jax.value_and_grad(lambda p: score(scan(partial(step, p), init, XS)))
        return jax.jvp(gradient, (params,), (params,))

    assert_close(*(jax.jit(partial(derivatives, s))(params) for s in (gk.scan, lax.scan)), 5e-4)
    assert plans


def linen_rnn():
    model = linen.RNN(linen.OptimizedLSTMCell(H), time_major=True)
    lengths = jnp.array([9, 3, 5, 1])
    return model.init(KEY, XS), lambda p: model.apply(p, XS, seq_lengths=lengths, return_carry=True)


def nnx_rnn(xs=XS):
    model = nnx.RNN(nnx.GRUCell(H, H, rngs=nnx.Rngs(0)), time_major=True)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    return params, lambda params: nnx.merge(graph, params, rest, copy=True)(xs)


def rlax_returns():
    rlax = pytest.importorskip("rlax")
    returns = jax.vmap(partial(rlax.lambda_returns, lambda_=0.9), 1)
    return XS[..., :3], lambda x: returns(x[..., 0], jax.nn.sigmoid(x[..., 1]), x[..., 2])


def dynamax_filter():
    models = pytest.importorskip("dynamax.linear_gaussian_ssm")
    params = models.LinearGaussianSSM(3, 2).initialize(KEY)[0]
    return params, lambda params: models.lgssm_filter(params, XS[:, 0, :2]).marginal_loglik


@pytest.mark.rank_promotion
@pytest.mark.parametrize("make", [linen_rnn, nnx_rnn, rlax_returns, dynamax_filter])
def test_replace_scans_keeps_a_gradient(make, plans):
    params, run = make()

    def gradient(run):
        return jax.jit(jax.value_and_grad(lambda params: score(run(params))))(params)

    want = gradient(run)
    assert "gradkit_scan" in str(jax.make_jaxpr(gk.replace_scans(run))(params))
    assert_close(gradient(gk.replace_scans(run)), want, 5e-4)
    assert plans or make in (rlax_returns, dynamax_filter)
    assert_close(gradient(gk.replace_scans(run, checkpoint=gk.Snapshots(2))), want, 5e-4)


@pytest.mark.needs_kernels
@pytest.mark.rank_promotion
@pytest.mark.parametrize("make", [linen_rnn, nnx_rnn, rlax_returns, dynamax_filter])
def test_both_passes_of_a_library_run_as_kernels(make, kernels):
    params, run = make()
    got, want = (
        jax.jit(jax.value_and_grad(lambda params, fn=fn: score(fn(params))))(params)
        for fn in (gk.replace_scans(run, method="kernel"), run)
    )
    assert_close(got, want, 5e-4)
    assert len({call.key for call in kernels}) >= 2


@pytest.mark.rank_promotion
@pytest.mark.parametrize(
    ("make", "method"),
    [(rlax_returns, "parallel"), (linen_rnn, "newton"), (dynamax_filter, "newton")],
)
def test_both_passes_of_a_library_run_in_parallel(make, method, plans):
    params, run = make()
    got, want = (
        jax.jit(jax.grad(lambda params, fn=fn: score(fn(params))))(params)
        for fn in (gk.replace_scans(run, method=method), run)
    )
    assert_close(got, want)
    assert sum(any(c.backend.name == method for c in plan.choices) for plan in plans) == 2


@pytest.mark.rank_promotion
@pytest.mark.parametrize("checkpoint", ["auto", gk.Snapshots(4)], ids=str)
def test_the_weights_in_the_carry_of_nnx_are_not_stored_with_it(checkpoint):
    params, run = nnx_rnn(jnp.ones((1024, 1, H)))

    def memory(**options):
        return temp_bytes(jax.grad(lambda p: gk.replace_scans(run, **options)(p).sum()), params)

    assert memory(checkpoint=checkpoint) < memory() / 2


@pytest.mark.rank_promotion
def test_grad_flow_shows_the_carry_of_an_unmodified_rnn():
    model = linen.RNN(linen.GRUCell(H), time_major=True)
    params = model.init(KEY, XS)

    def loss(params, h, xs):
        return score(model.apply(params, xs, initial_carry=h)[-1])

    (carries,) = gk.grad_flow(loss)(params, H0, XS).values()
    h = model.apply(params, XS[:6])[-1]
    assert_close(carries[6], jax.grad(loss, 1)(params, h, XS[6:]))
