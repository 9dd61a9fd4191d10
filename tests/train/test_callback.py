"""`callback=` and `resume=`."""

import itertools
import pickle
import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import gradkit as gk
from tests.train.runs import assert_same

ADAM, KEY = optax.adam(0.1), jax.random.key(3)
BATCHES = list(np.random.default_rng(0).standard_normal((12, 2, 3)).astype("f"))
START = {"w": jnp.ones(3)}


def loss(params, carry, x, key):
    value = ((gk.nn.dropout(key, x, 0.3) @ params["w"] - carry) ** 2).sum()
    return value, (carry / 2 + x.mean(), {"peak": x.max(), "rows": x[:, 0]})


def fit(batches, params=START, optimizer=ADAM, **options):
    options = {"carry": 0.0, "key": KEY, "has_aux": True, "progress": False} | options
    return gk.fit(loss, params, optimizer, batches, **options)


@pytest.fixture
def unbroken():
    return fit(BATCHES)


@contextmanager
def compilations():
    seen = []

    def listen(event, *_, **__):
        seen.extend([event] * ("backend_compile" in event and counting))

    counting = True
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    counting = False


def test_a_callback_may_keep_what_it_gets(unbroken):
    kept = []
    assert_same(fit(BATCHES, callback=kept.append, callback_every=5), unbroken)
    assert [run.step for run in kept] == [5, 10]
    assert_same(kept[0], fit(BATCHES[:5]))
    with pytest.raises(ValueError, match="read-only"):
        kept[0].losses[0] = 0
    assert_same(fit(BATCHES[5:], resume=kept[0]), unbroken)


def test_stop_iteration_ends_the_run_and_takes_no_further_batch():
    def stop(run):
        if run.step == 6:
            raise StopIteration

    batches = iter(BATCHES)
    with warnings.catch_warnings(action="error"):
        result = fit(batches, callback=stop, callback_every=3, steps=100)
    assert result.step == 6 and next(batches) is BATCHES[6]


def test_the_run_goes_on_from_what_a_callback_returns():
    def halve(run):
        return replace(run, params={"w": run.params["w"] / 2}, carry=5.0)

    with compilations() as seen:
        got = fit(BATCHES[:7], callback=lambda run: (seen.clear(), halve(run))[1], callback_every=3)
    assert not seen
    first = fit(BATCHES[:3])
    assert_same(got, fit(BATCHES[6:7], resume=halve(fit(BATCHES[3:6], resume=halve(first)))))


def test_going_back_to_an_earlier_result_keeps_the_count_of_steps():
    kept = []
    result = fit(BATCHES[:4], callback=lambda run: kept.append(run) or kept[0], callback_every=2)
    assert result.step == 4
    np.testing.assert_array_equal(result.params["w"], kept[0].params["w"])


def test_the_loop_does_not_wait_between_calls(monkeypatch):
    reads, device_get = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: reads.append(1) or device_get(x))
    monkeypatch.setattr("gradkit.train._monitor._SECONDS", 1e6)
    fit(itertools.repeat(BATCHES[0]), steps=300, callback=lambda run: None)
    assert len(reads) < 15


def test_an_error_in_a_callback_loses_nothing():
    with pytest.raises(ZeroDivisionError) as caught:
        fit(BATCHES, callback=lambda run: 1 / 0, callback_every=4)
    assert caught.value.fit_result.step == 4


def test_a_failed_step_is_never_shown_to_a_callback():
    kept = []
    with pytest.raises(gk.NonFiniteError, match="step 3"):
        fit([*BATCHES[:3], BATCHES[0] * np.nan], callback=kept.append, callback_every=2)
    assert [run.step for run in kept] == [2]


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda run: True, "raise StopIteration"),
        (lambda run: run.params, "must return a FitResult or None"),
        (lambda run: replace(run, params={"v": 1.0}), r"params has no array at \['w'\]"),
        (lambda run: replace(run, opt_state=()), "opt_state has no array"),
    ],
)
def test_a_callback_that_returns_something_else(callback, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(BATCHES, callback=callback, callback_every=1)


@pytest.mark.parametrize("mesh", [None, Mesh(jax.devices("cpu")[:2], ("data",))])
def test_resume_equals_an_unbroken_run_and_compiles_nothing(mesh):
    want, first = fit(BATCHES, mesh=mesh), fit(BATCHES[:5], mesh=mesh)
    with compilations() as seen:
        got = fit(BATCHES[5:], resume=first, mesh=mesh)
    assert not seen and (first.step, got.step) == (5, 12)
    assert_same(got, want)


def test_resume_brings_its_own_key_and_carry_and_survives_a_pickle(unbroken):
    first = pickle.loads(pickle.dumps(fit(BATCHES[:5])))
    assert_same(fit(BATCHES[5:], first.params, resume=first, key=None, carry=None), unbroken)


def test_resume_with_another_loss_uses_that_loss():
    run = partial(gk.fit, params=1.0, optimizer=optax.sgd(0.5), batches=[0.0], progress=False)
    assert run(lambda w, _: 4 * w, resume=run(lambda w, _: w)).params == -1.5


def test_steps_counts_those_of_resume(unbroken):
    first = fit(BATCHES[:5])
    assert_same(fit(BATCHES[5:] * 2, resume=first, steps=12), unbroken)
    with pytest.warns(UserWarning, match="counts the 5 steps of resume"):
        assert_same(fit(BATCHES, resume=first, steps=5), first)
    with pytest.raises(ValueError, match="pass steps=8"):
        fit(BATCHES, resume=first, steps=3)
    with pytest.raises(ValueError, match="belongs to another optimiser"):
        fit(BATCHES, optimizer=optax.sgd(0.1, 0.9), resume=first)
    with pytest.raises(ValueError, match="either resume or opt_state"):
        fit(BATCHES, resume=first, opt_state=first.opt_state)


def test_resume_with_aux_of_changing_shape_and_with_keys():
    def loss(w, x, key):
        return w * x.sum(), [x, key]

    run = partial(gk.fit, loss, 1.0, ADAM, key=KEY, has_aux=True, progress=False)
    batches = [np.ones(2, "f"), np.ones(1, "f"), np.ones(2, "f")]
    xs, keys = run(batches[2:], resume=run(batches[:2])).aux
    assert [x.shape for x in xs] == [(2,), (1,), (2,)]
    assert keys == [jax.random.fold_in(KEY, step) for step in range(3)]


@pytest.mark.parametrize("optimizer", [ADAM, optax.sgd(0.1)], ids=["adam", "no state"])
def test_opt_state_with_the_same_key_warns(optimizer):
    first = fit(BATCHES[:2], optimizer=optimizer)
    again = partial(fit, BATCHES[:1], first.params, optimizer, opt_state=first.opt_state)
    with pytest.warns(UserWarning, match="dropout masks.*resume=") as caught:
        again()
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        again(key=jax.random.key(4))
