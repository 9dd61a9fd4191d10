"""The two ways to withhold a step that is not finite: a guard in each step, and a replay."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradkit as gk
from gradkit import nn, sparse
from gradkit.train._overflow import unguarded
from tests.helpers import assert_close

fit = partial(gk.fit, progress=False)
W, ADAM = jnp.full((3, 3), 0.1), optax.adam(0.01)


@pytest.fixture(autouse=True)
def _long_groups(monkeypatch):
    monkeypatch.setattr("gradkit.train._monitor._SECONDS", 1e6)


def is_guarded(result):
    return result._continuation.train_step.is_guarded


@pytest.mark.parametrize("bad", [0, 1, 21, 50, 84, 99])  # the groups end at 1, 5, 21, 85 and 100
@pytest.mark.parametrize("value", [np.nan, 1e30], ids=["loss", "second moment"])
def test_a_replay_ends_where_a_guard_does(monkeypatch, bad, value):
    def loss(w, count, x, key):
        return x * (w * jax.random.uniform(key, w.shape)).sum(), count + 1

    batches, errors = np.where(np.arange(100) == bad, value, 1).astype("f"), []
    run = partial(fit, loss, W, ADAM, carry=0, key=jax.random.key(0))
    for limit in (2**28, 0):
        monkeypatch.setattr("gradkit.train._rollback._MOST_BYTES", limit)
        if bad == 0:
            assert is_guarded(run([1.0])) == (not limit)
        with pytest.raises(gk.NonFiniteError, match=f"step {bad}:") as caught:
            run(batches)
        errors.append(caught.value)
    assert str(errors[0]) == str(errors[1]) and errors[0].carry == bad
    assert_close(*[(e.params, e.opt_state, e.losses) for e in errors], 1e-6)


def recurrent(w, x):
    step = partial(nn.gru, nn.gru_init(jax.random.key(0), 3, 3))
    return nn.relu(gk.scan(step, w, jnp.stack([x * w] * 4), truncate=2)[0]).sum()


def on_the_host(w, x):
    return w.sum() * jax.pure_callback(np.sin, jax.typeof(w[0, 0]), x)


@pytest.mark.parametrize(
    ("loss", "guarded"),
    [
        (recurrent, False),
        (lambda w, x: (sparse.from_dense(np.eye(3, dtype="f")) @ w).sum() * x, False),
        (on_the_host, True),
        (lambda w, x: w.sum() * jax.lax.rng_uniform(0.0, x, ()), True),
        (lambda w, x: jnp.linalg.svd(w * x, compute_uv=False)[0], True),
    ],
    ids=["layers", "sparse", "callback", "rng_uniform", "svd"],
)
def test_which_steps_guard_themselves(loss, guarded):
    assert is_guarded(fit(loss, W, ADAM, [np.float32(1)])) == guarded


@pytest.mark.parametrize("where", ["loss", "optimiser"])
def test_an_effect_is_not_repeated(where):
    seen = []

    def noted(x, place):
        return jax.debug.callback(seen.append, x) or x if place == where else x

    sgd = optax.stateless(lambda g, _: -0.1 * noted(g, "optimiser"))
    with pytest.raises(gk.NonFiniteError, match="step 4"):
        fit(lambda w, x: w * noted(x, "loss"), 1.0, sgd, [1.0, 2.0, 3.0, 4.0, np.nan])
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, [1, 2, 3, 4, np.nan])


def test_a_loop_that_waits_for_convergence_never_gets_a_nan():
    def loss(w, x):
        start = jax.lax.stop_gradient(w)
        return w * x + jax.lax.while_loop(lambda e: ~(abs(e) < 0.1), lambda e: e / 2, start)

    assert is_guarded(fit(loss, 1.0, ADAM, [1.0]))  # or else the next call would not return
    with pytest.raises(gk.NonFiniteError, match="step 1"):
        fit(loss, 1.0, ADAM, [1.0, np.nan, 1.0, 1.0])


def test_a_loader_that_deletes_its_batches():
    def loader():
        for step in range(40):
            yield (batch := jnp.array(np.nan if step == 20 else 1.0))
            batch.delete()

    with pytest.raises(gk.NonFiniteError, match="step 20") as caught:
        fit(lambda w, x: w * x, 0.0, optax.sgd(1.0), loader())
    assert caught.value.params == -20


def test_a_failed_step_comes_before_a_later_error_of_the_loader():
    batches = ({0: 1.0, 1: 1.0, 2: np.nan}[step] for step in range(4))
    with pytest.raises(gk.NonFiniteError, match="step 2") as caught:
        fit(lambda w, x: w * x, 0.0, optax.sgd(1.0), batches)
    assert caught.value.params == -2 and isinstance(caught.value.__cause__, KeyError)


def test_a_loss_that_cannot_be_traced_runs_with_jit_disabled():
    with jax.disable_jit():
        assert fit(lambda w, x: w * x if x > 0 else w, 1.0, optax.sgd(1.0), [2.0]).params == -1


@pytest.mark.default_xla
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (70, 33), (2, 5, 300)])
def test_every_entry_of_a_gradient_is_checked(shape):
    check = jax.jit(lambda grad: unguarded((), (), grad)[1][0])
    large = np.full(shape, 3e38, "f")
    assert check(large)
    for position in {0, large.size // 2, large.size - 1} if large.size else ():
        for value in (np.nan, np.inf, -np.inf):
            grad = large.copy()
            grad.flat[position] = value
            assert not check(grad)
