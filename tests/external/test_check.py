"""`check_engine` passes sound engines, and names what is wrong with the others."""

import threading
from functools import partial

import numpy as np
import pytest

from gradkit import external
from tests.external.engines import Pendulum, Replayed

INPUTS = {"torque": np.array([0.4, -0.7]), "mass": 1.5}


class Noisy(Pendulum):
    def step(self, state, inputs):
        state, obs = super().step(state, inputs)
        return state, obs + 1e-9 * self.calls


class Forgetful(Pendulum):
    """Warm-starts from the step before, unless it has just seen this state."""

    last, drift = None, 0.0

    def step(self, state, inputs):
        if state["count"] != self.last:
            self.last, self.drift = state["count"], self.drift + 1e-3
        return super().step(state | {"v": state["v"] + self.drift}, inputs)


class Taped(Pendulum):
    def step(self, state, inputs):
        self.tape = state
        return super().step(state, inputs)

    def step_vjp(self, state, *rest):
        return super().step_vjp(self.tape, *rest)


class Accumulating(Pendulum):
    total = 0.0

    def step_vjp(self, *args):
        d_state, d_inputs = super().step_vjp(*args)
        self.total += d_inputs["mass"]
        return d_state, d_inputs | {"mass": self.total}


class Homebound(Pendulum):
    def step(self, *args):
        if threading.get_ident() not in self.threads:
            raise OSError("wrong thread")
        return super().step(*args)


class ThreadLocal(Pendulum):
    def __init__(self):
        super().__init__()
        self.settings = threading.local()
        self.settings.gain = 2

    def step(self, *args):
        state, obs = super().step(*args)
        return state, obs * getattr(self.settings, "gain", 1)


def altered(change, base=Pendulum, **options):
    class Altered(base):
        def step_vjp(self, *args):
            return change(*super().step_vjp(*args))

    return Altered(**options)


class WrongReplay(Replayed):
    def rollout_vjp(self, *args):
        d_state, d_inputs = super().rollout_vjp(*args)
        return d_state, d_inputs | {"torque": d_inputs["torque"][::-1]}


@pytest.mark.parametrize(
    "engine", [Pendulum(), Pendulum(np.float32), Pendulum, Replayed(), Homebound]
)
def test_sound_engines_pass(engine):
    for seed in range(3):
        torque = np.random.default_rng(seed).normal(size=2) * 10.0 ** (seed - 1)
        assert external.check_engine(engine, INPUTS | {"torque": torque}) is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Noisy, "Determinism: obs changed"),
        (Forgetful, r"Restoring a state: state\['q'\]"),
        (Taped, "Restoring a state: the gradient of state"),
        (Accumulating, r"A repeated adjoint: the gradient of inputs\['mass'\] changed"),
        (Homebound, "A first call from another thread: .*wrong thread"),
        (ThreadLocal, "A first call from another thread: the result depends on the thread"),
        (WrongReplay, r"Finite differences: .* by inputs\['torque'\]"),
        (partial(altered, lambda s, i: (s, i | {"mass": None})), r"by inputs\['mass'\]"),
        (partial(altered, lambda s, i: (s, i | {"mass": i["mass"] * np.nan})), "gives nan"),
        (partial(altered, lambda s, i: (s, i | {"mass": i["mass"] * 1.001})), r"by inputs\['mass"),
        (partial(altered, lambda s, i: (s | {"v": s["v"] * 0.99}, i), dtype="f4"), r"by state\['v"),
        # A part of the state may lack a gradient only if none has to pass through it.
        (partial(altered, lambda s, i: (s | {"v": None}, i)), r"by inputs\['torque'\]"),
    ],
)
def test_faults_are_named(make, message):
    with pytest.raises(AssertionError, match=message):
        external.check_engine(make(), INPUTS)


class Coarse:
    """Keeps a float64 state, but computes in float32."""

    gain = 1.0

    def init(self):
        return np.array([0.3, 0.7])

    def step(self, x, u):
        return (np.sin(x.astype("f")) + np.float32(0.01) * u).astype(float), None

    def step_vjp(self, x, u, d_x, d_obs):
        return d_x * np.cos(x), 0.01 * d_x.sum()

    def step_jvp(self, x, u, t_x, t_u):
        return t_x * np.cos(x) + 0.01 * t_u * self.gain, None


def test_forward_mode_is_checked_and_hidden_rounding_is_allowed_for():
    engine = Coarse()
    external.check_engine(engine, 0.5)
    engine.gain = 2.0
    with pytest.raises(AssertionError, match=r"checks.\n- Forward mode: step_jvp gives"):
        external.check_engine(engine, 0.5)


def test_a_wrong_shape_is_raised_as_by_a_scene():
    with pytest.raises(ValueError, match=r"Altered.step_vjp returned shape \(1,\)"):
        external.check_engine(altered(lambda s, i: (s | {"q": s["q"][:1]}, i)), INPUTS)
