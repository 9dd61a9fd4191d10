"""`nonfinite=`, and optimisers that need more than a gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import gradkit as gk
from gradkit import sparse
from tests.helpers import assert_close, normal

fit = partial(gk.fit, progress=False)
RNG = np.random.default_rng(0)
W, GOOD = normal(RNG, 3), list(normal(RNG, 6, 3, 3))
BAD = [GOOD[0], GOOD[1] * np.nan, *GOOD[2:4], GOOD[4] * np.nan, GOOD[5]]


def loss(w, x):
    return jnp.mean(jnp.tanh(x @ w - 1) ** 2)


def by_hand(optimizer, batches, extra=lambda x: {}, grad=None):
    @jax.jit
    def step(w, state, x):
        updates, state = optimizer.update((grad or jax.grad(loss))(w, x), state, w, **extra(x))
        return optax.apply_updates(w, updates), state

    w, state = W, optimizer.init(W)
    for x in batches:
        w, state = step(w, state, x)
    return w, state


def test_skip_leaves_the_state_as_it_was_and_the_key_goes_on():
    def counting(w, count, x, key):
        return loss(w, x), (count + 1, jax.random.key_data(key))

    adam, key = optax.adam(0.1), jax.random.key(0)
    result = fit(counting, W, adam, BAD, carry=0, key=key, has_aux=True, nonfinite="skip")
    assert (result.step, result.carry, result.skipped.tolist()) == (6, 4, [1, 4])
    assert np.flatnonzero(np.isnan(result.losses)).tolist() == [1, 4]
    assert len(np.unique(result.aux, axis=0)) == 6
    assert_close((result.params, result.opt_state), by_hand(adam, [BAD[i] for i in (0, 2, 3, 5)]))


def test_skip_covers_an_update_that_overflows_and_warns_if_nothing_is_left():
    run = partial(fit, lambda w, x: w * x, 1.0, optax.sgd(1e30), nonfinite="skip")
    result = run([0.0, 1e20, 0.0])
    assert (result.params, result.skipped.tolist()) == (1.0, [1])
    with pytest.warns(UserWarning, match="skipped every step"):
        assert run([1e20], resume=result).skipped.tolist() == [1, 3]


@pytest.mark.parametrize(
    "optimizer",
    [optax.apply_if_finite(optax.adam(0.1), 3), optax.chain(optax.zero_nans(), optax.adam(0.1))],
    ids=["apply_if_finite", "zero_nans"],
)
def test_pass_hands_the_gradient_to_the_optimiser(optimizer):
    def with_carry(w, carry, x):
        return loss(w, x), {"count": carry["count"] + 1.0, "sum": carry["sum"] + x.sum()}

    result = fit(with_carry, W, optimizer, BAD, carry={"count": 0.0, "sum": 0.0}, nonfinite="pass")
    assert_close((result.params, result.opt_state), by_hand(optimizer, BAD))
    assert result.skipped.tolist() == [1, 4] and result.carry["count"] == 6
    assert_close(result.carry["sum"], jnp.nansum(jnp.array(BAD)))


def test_pass_stops_when_the_optimiser_lets_a_nan_through():
    with pytest.raises(gk.NonFiniteError, match=r"step 1: .*the optimiser let that into params"):
        fit(loss, W, optax.adam(0.1), BAD, nonfinite="pass")


@pytest.mark.parametrize(
    ("nonfinite", "optimizer"),
    [("skip", optax.adam(0.1)), ("pass", optax.apply_if_finite(optax.adam(0.1), 3))],
)
def test_row_gradients_that_are_not_finite(nonfinite, optimizer):
    rows = sparse.value_and_row_grad(lambda table, x: (table[jnp.array([0, 2])] * x).sum())
    run = partial(fit, rows, jnp.ones((4, 2)), sparse.lazy(optimizer), returns_grads=True)
    result = run([1.0, np.nan, 2.0], nonfinite=nonfinite)
    assert result.skipped.tolist() == [1]
    assert_close(result.params, run([1.0, 2.0]).params)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.1),
        optax.adamw(0.1),
        optax.lion(0.1),
        optax.chain(optax.clip_by_global_norm(1.0), sparse.lazy(optax.adam(0.1))),
    ],
)
def test_row_gradients_without_lazy(optimizer):
    rows = sparse.value_and_row_grad(lambda table, ids: table[ids].sum())
    with pytest.raises(TypeError) as caught:
        fit(rows, jnp.ones((4, 2)), optimizer, [np.array([1])], returns_grads=True)
    assert "sparse.lazy(optimizer)" in str(caught.value)


def test_float16_with_flax_dynamic_scale():
    scaling = pytest.importorskip("flax.training.dynamic_scale")

    def half(w, x):
        return ((x.astype("f2") @ w.astype("f2") - 1) ** 2).mean().astype("f4")

    def scaled(w, scale, x):
        scale, _, value, grads = scale.value_and_grad(half)(w, x)
        return (value, scale), grads

    optimizer, scale = optax.apply_if_finite(optax.sgd(0.1), 100), scaling.DynamicScale()
    batches = [GOOD[0]] * 20
    result = fit(scaled, W, optimizer, batches, carry=scale, returns_grads=True, nonfinite="pass")
    skipped = len(result.skipped)
    assert skipped and result.carry.scale == scale.scale / 2**skipped
    assert_close(result.params, fit(half, W, optax.sgd(0.1), batches[skipped:]).params, 1e-2)


@pytest.mark.parametrize("opaque", [False, True])
def test_sam(opaque):
    inner = optax.chain(contrib.normalize(), optax.sgd(0.05))
    sam = contrib.sam(optax.sgd(0.1), inner, opaque_mode=opaque)
    want = by_hand(sam, GOOD, lambda x: {"grad_fn": lambda w, _: jax.grad(loss)(w, x)})
    assert_close(fit(loss, W, sam, GOOD).params, want[0])


def test_a_long_run_of_skipped_steps_warns():
    with pytest.warns(UserWarning, match="skipped 20 steps in a row, up to step 40"):
        fit(loss, W, optax.sgd(0.1), [BAD[1]] * 19 + GOOD[:2] + [BAD[1]] * 30, nonfinite="skip")


def test_lookahead_works_as_its_error_says():
    ahead = optax.lookahead(optax.sgd(0.1), 2, 0.5)
    run = partial(fit, lambda p, x: loss(p.fast, x), optax.LookaheadParams.init_synced(W))
    with pytest.raises(TypeError, match="only the fast gradient"):
        run(ahead, GOOD)
    adapted = optax.GradientTransformation(ahead.init, lambda g, s, p: ahead.update(g.fast, s, p))
    halfway = (W + by_hand(optax.sgd(0.1), GOOD[:2])[0]) / 2
    assert_close(run(adapted, GOOD[:2]).params.slow, halfway)


def test_sophia():
    sophia = contrib.sophia(0.05, update_interval=2)
    want = by_hand(sophia, GOOD, lambda x: {"obj_fn": lambda w: loss(w, x)})
    assert_close(fit(loss, W, sophia, GOOD).params, want[0])


def test_dpsgd_takes_one_gradient_per_example():
    each = jax.vmap(jax.value_and_grad(loss), in_axes=(None, 0))
    dpsgd = contrib.dpsgd(0.1, 0.5, 0.1, key=0)

    def per_example(w, x):
        losses, grads = each(w, x)
        return losses.mean(), grads

    want = by_hand(dpsgd, GOOD, grad=lambda w, x: each(w, x)[1])
    assert_close(fit(per_example, W, dpsgd, GOOD, returns_grads=True).params, want[0])
    # The gradient of the whole batch has a first axis too, which optax would take for examples.
    for fn, returns_grads in ((loss, False), (jax.value_and_grad(loss), True)):
        with pytest.raises(ValueError, match="one gradient for each example"):
            fit(fn, W, dpsgd, GOOD, returns_grads=returns_grads)
