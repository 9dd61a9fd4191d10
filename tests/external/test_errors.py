"""Faults of an engine, and of the calls to its scene."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gradkit import external
from tests.external.engines import FAILURE, Pendulum, Replayed, Twin, pending, push
from tests.helpers import assert_close

TORQUES = jnp.ones((3, 2))


class Faulty(Pendulum):
    method, fault = None, None

    def step(self, *args):
        result = super().step(*args)
        return self.fault(*result) if self.method == "step" else result

    def step_vjp(self, *args):
        result = super().step_vjp(*args)
        return self.fault(*result) if self.method == "step_vjp" else result


def explode(*_):
    raise OSError("the solver gave up")


def loss(sim, torques):
    return lax.scan(sim.step, sim.reset(), push(torques))[1].sum()


FAULTS = [
    ("step", explode, "raised OSError: the solver gave up"),
    ("step", lambda s, o: s, r"must return the tuple \(state, obs\)"),
    ("step", lambda s, o: (s | {"q": s["q"][:1]}, o), r"returned shape \(1,\) for state\['q'\]"),
    ("step", lambda s, o: (s | {"count": 0.5}, o), r"returned dtype float64 for state\['count'\]"),
    ("step", lambda s, o: (s | {"count": 2**40}, o), r"returned a number .* not fit in int32"),
    ("step", lambda s, o: ({"q": s["q"]}, o), "returned the structure"),
    ("step", lambda s, o: (s, o > 0), "returned dtype bool for obs"),
    ("step", lambda s, o: (s, None), "returned None for obs"),
    ("step_vjp", explode, "raised OSError: the solver gave up"),
    (
        "step_vjp",
        lambda s, i: (s, i | {"mass": np.ones(2)}),
        r"returned shape .* of inputs\['mass'\]",
    ),
    ("step_vjp", lambda s, i: (i, s), "returned the structure .* for the gradient of state"),
]


def test_a_fault_names_the_engine_and_the_method_and_the_scene_goes_on():
    engine = Faulty()
    scene = external.Scene(engine)
    run = jax.jit(jax.grad(lambda torques: loss(scene, torques)))
    want = jax.grad(lambda torques: loss(Twin(), torques))(TORQUES)
    assert_close(run(TORQUES), want)
    for engine.method, engine.fault, message in FAULTS:
        with pytest.raises(FAILURE, match=rf"Engine Faulty\.{engine.method} {message}"):
            jax.block_until_ready(run(pending(TORQUES)))
        engine.method = None
        assert_close(run(TORQUES), want)


def test_an_eager_call_keeps_the_cause():
    engine = Faulty()
    engine.method, engine.fault = "step", explode
    scene = external.Scene(engine, name="arm")
    with pytest.raises(RuntimeError, match=r"Engine arm\.step raised OSError") as caught:
        scene.step(scene.reset(), push(TORQUES[0]))
    assert isinstance(caught.value.__cause__, OSError)
    assert "trial" not in str(caught.value)
    with pytest.raises(RuntimeError, match=r"(?s)gave up.*trial call.*obs_like"):
        jax.jit(scene.step)(scene.reset(), push(TORQUES[0]))


def test_what_is_not_an_engine():
    with pytest.raises(TypeError, match="object is not an engine: it lacks init, step, step_vjp"):
        external.Scene(object())
    with pytest.raises(RuntimeError, match="factory 'explode' raised OSError"):
        external.Scene(explode)
    engine = Replayed()
    engine.max_steps = 0
    with pytest.raises(ValueError, match="max_steps must be a positive integer"):
        external.Scene(engine)
    del engine.inputs_like
    with pytest.raises(TypeError, match="lacks inputs_like"):
        external.Scene(engine)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.reset(q=jnp.ones(3)), r"expects float64\[2\] for state\['q'\].*float32\[3\]"),
        (lambda s: s.reset(count=0.5), r"expects int64\[\] for state\['count'\]"),
        (lambda s: s.reset(q="up"), r"for state\['q'\]"),
        (lambda s: s.reset(angle=1.0), "no entry 'angle'"),
        (lambda s: s.reset({"q": jnp.ones(2)}), "with the structure"),
        (lambda s: s.reset(s.reset()), "Pass state.value"),
        (lambda s: s.step(s.reset().value, None), r"Expected a State.*scene.reset\(value\)"),
        (lambda s: s.step(s.reset(), "left"), "inputs must be an array"),
        (lambda s: s.step(jax.vmap(lambda q: s.reset(q=q))(TORQUES), None), "with jax.vmap"),
        (lambda s: s.rollout(s.reset(), {"torque": TORQUES, "mass": 1.0}), "steps as their first"),
        (lambda s: s.rollout(s.reset(), push(TORQUES), length=2), "length=2"),
        (lambda s: jax.jacfwd(lambda x: loss(s, x))(TORQUES), "has no step_jvp.*reverse mode"),
        (lambda s: jax.hessian(lambda x: loss(s, x))(TORQUES), "first derivatives|step_jvp"),
        (
            lambda s: jax.linear_transpose(
                lambda x: s.step(s.reset(q=x), push(x))[0].value["q"], TORQUES[0]
            )(TORQUES[0]),
            r"tangents. An engine has no transpose. jax.vjp",
        ),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(external.Scene(Pendulum))


def test_reset_takes_lists_and_integers():
    scene = external.Scene(Pendulum)
    value = jax.jit(lambda a: scene.reset(q=[a, 1], v=[0, 2], count=3).value)(0.5)
    assert_close(value, {"q": jnp.array([0.5, 1]), "v": jnp.array([0.0, 2]), "count": jnp.int32(3)})


def test_the_limits_of_replay():
    scene, many = external.Scene(Replayed), push(jnp.ones((9, 2)))
    with pytest.raises(ValueError, match="max_steps = 8 steps after a reset, but was asked for 9"):
        scene.rollout(scene.reset(), many)
    with pytest.raises(FAILURE, match="max_steps = 8"):
        jax.block_until_ready(lax.scan(scene.step, scene.reset(), many))
    with pytest.raises(ValueError, match=r"expects float32\[2\] for inputs\['torque'\]"):
        scene.step(scene.reset(), push(jnp.ones(3)))

    class Short(Replayed):
        obs_like = np.zeros(2)

        def rollout(self, state, inputs):
            state, obs = super().rollout(state, inputs)
            return state, obs[-1:]

    scene = external.Scene(Short)
    with pytest.raises(ValueError, match=r"Short.rollout returned shape \(1, 2\) for obs"):
        scene.rollout(scene.reset(), push(TORQUES))
