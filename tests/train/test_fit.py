import itertools
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradkit as gk
from tests.helpers import assert_close, normal

fit = partial(gk.fit, progress=False)
RNG = np.random.default_rng(0)
PARAMS, BATCHES = {"w": normal(RNG, 3)}, list(normal(RNG, 8, 3))


def distance(params, batch):
    return ((params["w"] - batch) ** 2).sum()


@pytest.mark.parametrize(
    "optimizer",
    [optax.adamw(0.1), optax.MultiSteps(optax.adam(0.1), 3), optax.contrib.schedule_free_sgd(0.1)],
    ids=["adamw", "accumulating", "schedule-free"],
)
def test_equals_a_hand_written_loop(optimizer):
    def loss(params, carry, batch, key):
        carry = carry / 2 + params["w"] * jax.random.normal(key, (3,))
        return distance(params, batch + carry), (carry, {"norm": carry @ carry})

    key, start = jax.random.key(1), jnp.ones(3)
    result = fit(loss, PARAMS, optimizer, iter(BATCHES), carry=start, key=key, has_aux=True)

    params, carry, opt_state, losses, norms = PARAMS, start, optimizer.init(PARAMS), [], []
    for step, batch in enumerate(BATCHES):
        run = jax.value_and_grad(loss, has_aux=True)
        (value, (carry, aux)), grads = run(params, carry, batch, jax.random.fold_in(key, step))
        updates, opt_state = optimizer.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        losses.append(value)
        norms.append(aux["norm"])
    assert_close((result.params, result.carry, result.opt_state), (params, carry, opt_state))
    assert_close((result.losses, result.aux), (jnp.stack(losses), {"norm": jnp.stack(norms)}))


def test_optimisers_that_need_the_loss():
    result = fit(distance, PARAMS, optax.lbfgs(), [BATCHES[0]] * 4)
    assert_close(result.params["w"], BATCHES[0])


def test_complex_parameters_go_downhill():
    result = fit(lambda z, target: jnp.abs(z - target) ** 2, 0j, optax.sgd(0.25), [1 + 2j] * 20)
    assert abs(result.params - (1 + 2j)) < 1e-4


def test_going_on_from_a_result():
    adam = optax.adam(0.1)
    half = fit(distance, PARAMS, adam, BATCHES[:4])
    rest = fit(distance, half.params, adam, BATCHES[4:], opt_state=half.opt_state)
    assert_close(rest.params, fit(distance, PARAMS, adam, BATCHES).params, 0)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((half.params, half.opt_state)))


def test_one_array_may_be_given_twice():
    w = jnp.ones(3)
    result = fit(lambda p, c, x: (p[0] @ p[1], c), (w, w), optax.sgd(0.5), [w], carry=w)
    assert_close((result.params, w), ((w / 2, w / 2), jnp.ones(3)))


def test_traces_once_and_reads_results_in_groups(monkeypatch):
    traces, reads, device_get = [], [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: reads.append(1) or device_get(x))
    monkeypatch.setattr("gradkit.train._monitor._SECONDS", 1e6)

    def loss(w, carry, x):
        traces.append(1)
        return (w - x) ** 2, carry + x

    result = fit(loss, 0.0, optax.adam(0.1), itertools.repeat(np.float32(1)), carry=0.0, steps=300)
    assert (len(result.losses), len(traces)) == (300, 1)
    assert len(reads) < 15


def test_steps_takes_no_batch_too_many():
    batches = iter(BATCHES)
    assert len(fit(distance, PARAMS, optax.sgd(0.1), batches, steps=3).losses) == 3
    assert next(batches) is BATCHES[3]
    with pytest.warns(UserWarning, match="ran out of batches after 4 steps, but steps is 100"):
        assert fit(distance, PARAMS, optax.sgd(0.1), batches, steps=100).step == 4
    with pytest.warns(UserWarning, match="batches is empty or already used up"):
        assert_close(fit(distance, PARAMS, optax.sgd(0.1), batches).params, PARAMS, 0)


def test_aux_of_changing_shape():
    batches = [jnp.ones(2), jnp.ones(1)]
    result = fit(lambda w, x: (w * x.sum(), x), 1.0, optax.sgd(0.1), batches, has_aux=True)
    assert [x.shape for x in result.aux] == [(2,), (1,)]


@pytest.mark.parametrize("bad", [0, 5, 70, 99])
@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "the loss is nan"), (0, r"loss is finite, but the gradient of params\['w'\] is not")],
)
def test_a_non_finite_step_stops_the_run(bad, value, message):
    def loss(params, carry, x, key):
        return jnp.sqrt(x * (params["w"] ** 2).sum()) + jax.random.normal(key), carry + 1

    def loader():
        buffer = np.ones((), "f")  # reused, as data loaders do
        for step in range(100):
            buffer[...] = value if step == bad else 1
            yield buffer

    run = partial(fit, loss, PARAMS, optax.adam(1e-3), carry=0, key=jax.random.key(0))
    with pytest.raises(gk.NonFiniteError, match=f"step {bad}: .*{message}") as caught:
        run(loader())
    error, good = caught.value, run(loader(), steps=bad)
    assert error.step == error.carry == bad
    assert_close(
        (error.params, error.opt_state, error.losses), (good.params, good.opt_state, good.losses), 0
    )
    assert_close(error.key, jax.random.fold_in(jax.random.key(0), bad))
    np.testing.assert_equal(error.batch, value)
    assert pickle.loads(pickle.dumps(error)).step == bad


def test_the_progress_bar(capsys):
    def loss(params, x):
        return distance(params, x), {"accuracy": 0.25, "inputs": x}

    gk.fit(loss, PARAMS, optax.sgd(0.1), BATCHES, has_aux=True)
    shown = capsys.readouterr().err
    assert "8/8" in shown and "loss=" in shown and "accuracy=0.25" in shown
    assert "inputs" not in shown
    fit(distance, PARAMS, optax.sgd(0.1), BATCHES)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss_fn": lambda p, x: p["w"]}, r"scalar loss, but gave shape \(3,\)"),
        ({"loss_fn": lambda p, x: (1.0, x)}, "say so with has_aux"),
        ({"has_aux": True}, r"must return \(loss, aux\)"),
        ({"loss_fn": lambda p, c, x: 1.0, "carry": 0.0}, r"must return \(loss, carry\)"),
        ({"loss_fn": lambda p, c, x: (1.0, x), "carry": 0.0}, r"a carry with shape \(3,\)"),
        ({"loss_fn": lambda p, x: (1.0, x), "returns_grads": True}, "grads with the structure"),
        ({"params": {"w": jnp.arange(3)}}, r"params\['w'\] has dtype int32"),
        ({"params": {"w": jnp.tanh}}, r"params\['w'\] must be an array"),
        ({"optimizer": optax.adam}, "optimizer must be an optax optimiser"),
        ({"batches": {"x": BATCHES}}, "batches must yield one batch per step"),
        ({"steps": -1}, "steps must be at least 0"),
        ({"callback": 5}, "callback must be a function"),
        ({"callback_every": 0}, "callback_every must be at least 1"),
        ({"nonfinite": "ignore"}, "nonfinite must be"),
        ({"resume": "runs/first"}, "resume must be a FitResult"),
    ],
)
def test_bad_arguments(changes, message):
    given = {"loss_fn": distance, "params": PARAMS, "optimizer": optax.sgd(0.1), "batches": BATCHES}
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**given | changes)
