"""Functions and engines without a rule, against exact derivatives."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradkit import external
from tests.external.engines import FAILURE, Pendulum, Replayed, Twin, float64, push, value_of
from tests.helpers import assert_close, normal, score

RNG = np.random.default_rng(0)
W, X = normal(RNG, 3, 3), normal(RNG, 4, 3)


def model(data, index, *, power=2, np=np):
    hidden = np.tanh(data["w"] @ data["x"][index])
    return {"y": hidden**power, "z": np.exp(1j * hidden) * np.conj(data["c"]), "index": index}


@pytest.mark.parametrize(("wide", "tolerance"), [(False, 2e-6), (True, 1e-8)])
def test_both_modes_match_jax(wide, tolerance):
    def derivatives(f):
        data = {"w": W.astype(float), "x": X.astype(float), "c": jnp.asarray(0.5 - 2j, complex)}

        def loss(data):
            return score(jax.vmap(lambda i: f(data, i, power=3))(jnp.array([0, 2])))

        return jax.jit(lambda x: (jax.grad(loss)(x), jax.jvp(loss, (x,), (x,))[1]))(data)

    host = external.function(lambda d, i, *, power: model(d, i, power=power), "differences")
    with float64() if wide else jax.default_device(None):
        assert_close(
            derivatives(host), derivatives(lambda *a, **k: model(*a, **k, np=jnp)), tolerance
        )


def test_the_cost_is_two_calls_for_each_number_that_is_differentiated():
    calls = []
    f = external.function(
        lambda w, x: calls.append(0) or np.exp(w @ x / 9), "differences", out_like=X[0]
    )
    jax.grad(lambda x: f(W + 3, x).sum())(X[0])
    assert len(calls) == 1 + 2 + 2 * 3
    calls.clear()
    jax.jvp(f, (W + 3, X[0]), (W, X[1]))
    assert len(calls) == 1 + 2 + 2


def only_float32(x):
    if x.dtype != np.float32:
        raise TypeError("needs float32")
    return np.sin(x)


@pytest.mark.parametrize(
    ("fn", "x", "slope", "tolerance"),
    [
        (np.log, 1e-6, 1e6, 1e-4),
        (math.log, 1e-5, 1e5, 1e-4),  # it raises outside its domain
        (lambda x: 1 / x, 1e-6, -1e12, 1e-4),
        (lambda x: x + 1, 1e-12, 1, 1e-6),
        (np.sin, 1e4, math.cos(1e4), 1e-4),
        (lambda x: np.sin(x) + 1e6, 1.0, math.cos(1), 1e-4),
        (np.cos, 0.0, 0, 1e-6),
        (np.abs, 1e-5, 1, 1e-6),
        (np.abs, 0.0, 0, 1e-6),
        (lambda x: np.floor(x) + 2 * x, 1.0, 2, 1e-6),
        (lambda x: np.sqrt(x) ** 2, 0.0, 1, 1e-6),
        (np.exp, -np.inf, 0, 1e-6),
        (only_float32, 1.0, math.cos(1), 1e-4),
        (lambda x: np.sin(x.astype("f")).astype("d"), 1.0, math.cos(1), 1e-4),
        (lambda x: np.frombuffer(x.tobytes(), "f")[0] ** 2, 1.5, 3, 1e-4),
    ],
)
def test_hard_points(fn, x, slope, tolerance):
    f = external.function(lambda x: fn(x), "differences")
    got = [jax.grad(f)(x), jax.jvp(f, (x,), (1.0,))[1]]
    np.testing.assert_allclose(got, slope, rtol=tolerance, atol=1e-7)


def test_errors():
    def only_at_one(x):
        return x if x == 1 else 1 / 0

    with pytest.raises(FAILURE, match="'only_at_one' raised ZeroDivisionError"):
        jax.grad(external.function(only_at_one, "differences"))(1.0)
    with pytest.raises(TypeError, match="or \"differences\", but is 'difference'"):
        external.function(np.sin, "difference")
    with pytest.raises(TypeError, match='step_vjp = "differences"'):
        external.Scene(type("Bare", (), {"init": Pendulum.init, "step": Pendulum.step})())
    with pytest.raises(TypeError, match='step_vjp must be a method or "differences"'):
        external.Scene(type("Typo", (Pendulum,), {"step_vjp": "fd"}))


class NoAdjoint(Pendulum):
    step_vjp = "differences"


class NoAdjointReplayed(Replayed):
    rollout_vjp = "differences"


@pytest.mark.parametrize("engine", [NoAdjoint, NoAdjointReplayed])
def test_an_engine_without_an_adjoint(engine):
    def derivatives(sim):
        def loss(q, torques):
            state, obs = sim.rollout(sim.reset(q=q), push(torques, q[0] + 3))
            return score((value_of(state), obs))

        modes = [jax.grad, jax.jacfwd][: 1 + (engine is NoAdjoint)]
        return jax.jit(lambda *xs: [mode(loss, (0, 1))(*xs) for mode in modes])(X[0, :2], X[:, 1:])

    assert_close(derivatives(external.Scene(engine)), derivatives(Twin()), 1e-5)
    external.check_engine(engine, {"torque": np.ones(2), "mass": 1.5})


@pytest.mark.parametrize(
    ("fn", "x", "slope"),
    [
        (lambda x: 1e12 * x**3, 1e-7, 0.03),
        (np.log, 1e-15, 1e15),
        (lambda x: 1 / x, 1e-12, -1e24),
        (lambda x: np.exp(-x / 1e-12), 2e-12, -1e12 * math.exp(-2)),
        (lambda x: np.exp(x) - 1 + x, 1e-20, 2.0),  # a step of the size of x would give 1
    ],
)
def test_numbers_that_are_far_smaller_than_the_step(fn, x, slope):
    f = external.function(fn, "differences")
    np.testing.assert_allclose([jax.grad(f)(x), jax.jvp(f, (x,), (1.0,))[1]], slope, rtol=1e-3)
