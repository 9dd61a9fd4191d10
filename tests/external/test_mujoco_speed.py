"""MuJoCo's quick gradient and its batches, against differences of its steps one at a time."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradkit import external
from tests.external.differences import assert_matches_differences
from tests.external.engines import FAILURE, float64

mujoco = pytest.importorskip("mujoco")

# A free body on the ground, with a ball joint and a hinge.
WALKER = """
<mujoco>
  <option timestep="0.004" integrator="{integrator}"/>
  <worldbody><geom type="plane" size="5 5 1"/>
    <body pos="0 0 .095"><freejoint/><geom type="box" size=".1 .2 .1"/>
      <body pos=".3 0 .3"><joint name="ball" type="ball" damping=".1" stiffness="2"/>
        <geom type="box" size=".1 .05 .1"/>
        <body pos=".3 0 0"><joint name="hinge" axis="0 1 0" damping=".2"/>
          <geom size=".05" pos=".1 0 0"/><site name="tip" pos=".1 0 0"/>
  </body></body></body></worldbody>
  <actuator>
    <general joint="ball" gear="9 5 2" dyntype="filter" dynprm=".05"/>
    <motor joint="hinge" ctrlrange="-1 1"/>{actuator}
  </actuator>
  <sensor><framepos objtype="site" objname="tip"/><accelerometer site="tip"/></sensor>
</mujoco>"""


def walker(integrator="Euler", actuator='<position joint="hinge" kp="3"/>'):
    return mujoco.MjModel.from_xml_string(WALKER.format(integrator=integrator, actuator=actuator))


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warnings to a file


@pytest.mark.parametrize(
    ("model", "substeps", "is_quick"),
    [
        ({}, 1, True),
        ({"integrator": "implicitfast"}, 3, True),
        (
            {
                "integrator": "implicit",
                "actuator": '<damper joint="hinge" kv="5" ctrlrange="0 1"/>',
            },
            1,
            False,
        ),
    ],
)
def test_the_gradient_takes_few_steps_from_python(model, substeps, is_quick, monkeypatch):
    engine, rng = (
        external.MujocoEngine(walker(**model), substeps=substeps),
        np.random.default_rng(0),
    )
    state = engine.init()
    state["qpos"][3:] += 0.01 * rng.normal(size=9)
    state["qpos"][7:11] *= 1.5
    state |= {"qvel": rng.normal(size=10), "act": np.array([0.2]), "time": np.array(0.5)}
    point = state | {"ctrl": np.array([0.3, 1.0, 0.4])}  # the second is at its limit
    weights = jax.tree.map(lambda x: rng.normal(size=x.shape), engine.step(state, point["ctrl"]))
    weights[0]["warmstart"][:] = 0

    def value(name, i, step):
        moved = jax.tree.map(np.copy, point)
        moved[name].reshape(-1)[i] += step
        out = engine.step(moved, moved["ctrl"])
        return sum(jax.tree.leaves(jax.tree.map(np.vdot, out, weights)))

    steps, mj_step = [], mujoco.mj_step
    with monkeypatch.context() as patch:
        patch.setattr(mujoco, "mj_step", lambda *args: steps.append(0) or mj_step(*args))
        d_state, d_ctrl = engine.step_vjp(state, point["ctrl"], *weights)
    assert (len(steps) < 25) == is_quick  # there are 27 entries, and two sides
    for name, got in (d_state | {"ctrl": d_ctrl}).items():
        for i in range(0 if got is None else got.size):  # of second order, from below only
            want = np.dot([3, -4, 1], [value(name, i, -k * 1e-6) for k in range(3)]) / 2e-6
            np.testing.assert_allclose(got.flat[i], want, 2e-5, 1e-5, err_msg=f"{name} {i}")


def test_a_step_that_depends_on_what_mujoco_skips_is_noticed():
    engine = external.MujocoEngine(walker())
    state, ctrl = engine.init(), np.zeros(3)
    weights = jax.tree.map(np.zeros_like, engine.step(state, ctrl))
    weights[0]["act"][:] = 1
    mujoco.set_mjcb_control(lambda model, data: data.ctrl.__setitem__(0, 5 * data.time))
    try:
        got = engine.step_vjp(state, ctrl, *weights)[0]["time"]
    finally:
        mujoco.set_mjcb_control(None)
    np.testing.assert_allclose(got, 5 * 0.004 / 0.05, rtol=1e-6)


# Hangs clear of the ground, and has every kind of actuator that is affine in its control.
ARM = """
<mujoco>
  <worldbody><geom type="plane" size="5 5 1"/>
    <body pos="0 0 2"><joint name="ball" type="ball" damping=".1"/><geom size=".1" pos=".2 0 0"/>
      <body pos=".5 0 0"><joint name="hinge" axis="0 1 0" range="-90 90"/>
        <geom size=".05" pos=".1 0 0"/></body></body></worldbody>
  <actuator>
    <general joint="ball" gear="9 5 2" dyntype="filterexact" dynprm=".05"/>
    <motor joint="hinge" ctrlrange="-1 1"/><damper joint="hinge" kv=".1" ctrlrange="0 1"/>
    <position joint="hinge" kp="3" {limit}/>
  </actuator>
</mujoco>"""


def arm(limit=""):
    return mujoco.MjModel.from_xml_string(ARM.format(limit=limit))


def spy(monkeypatch, name):
    calls, function = [], getattr(mujoco, name)
    monkeypatch.setattr(mujoco, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.mark.parametrize(
    ("limit", "is_centred"),
    [("", True), ('forcerange="-9 9"', True), ('forcerange="-.001 .001"', False)],
)
def test_a_rollout_in_free_motion_matches_differences(limit, is_centred, monkeypatch):
    scene, rng = external.Scene(external.MujocoEngine(arm(limit))), np.random.default_rng(0)
    first = {"qpos": rng.uniform(0.2, 0.8, (2, 5)), "qvel": rng.normal(size=(2, 4))}
    ctrls = rng.uniform(0.1, 0.9, (2, 4, 4))
    with float64():
        assert_matches_differences(scene, first, ctrls, step=1e-5, tolerance=1e-6)
    steps, differences = spy(monkeypatch, "mj_step"), spy(monkeypatch, "mjd_transitionFD")
    jax.grad(lambda u: scene.step(scene.reset(), u)[0].value["qvel"].sum())(ctrls[0, 0])
    assert len(steps) == 4  # forward, again for the gradient, and two for its check
    assert [args[3] for args in differences] == [is_centred, False]


def test_looking_for_no_contact_leaves_the_next_step_alone():
    engine = external.MujocoEngine(walker())
    resting, ctrl = engine.init(), np.zeros(3)
    want, flying = engine.step(resting, ctrl), engine.init()
    flying["qpos"][2] = 1
    engine.step_vjp(flying, ctrl, {**flying, "warmstart": None}, np.zeros(6))
    jax.tree.map(np.testing.assert_array_equal, engine.step(resting, ctrl), want)
    assert want[0]["qvel"][2] > engine.step(flying, ctrl)[0]["qvel"][2]


def test_an_input_that_is_not_differentiated_costs_no_steps(monkeypatch):
    scene, steps = external.Scene(external.MujocoEngine(arm())), spy(monkeypatch, "mj_step")

    def speed(ctrl, masses):
        inputs = {"body_mass": masses, "ctrl": ctrl, "xfrc_applied": jnp.ones((3, 6))}
        return scene.step(scene.reset(), inputs)[0].value["qvel"].sum()

    ctrl, masses = jnp.full(4, 0.5), jnp.arange(3.0)
    alone = jax.grad(speed)(ctrl, masses)
    assert len(steps) == 4
    both = jax.grad(speed, (0, 1))(ctrl, masses)
    np.testing.assert_array_equal(alone, both[0])
    assert both[1][1:].all()


@pytest.mark.parametrize("name", ["step", "step_vjp", "step_jvp", "init"])
def test_a_subclass_keeps_its_own_methods(name):
    def doubled(self, *args):
        state, other = getattr(external.MujocoEngine, name)(self, *args)
        return state | {"time": 2 * state["time"]}, other

    method = {
        "step_jvp": lambda self, state, inputs, t_state, t_inputs: (t_state, None),
        "init": lambda self: external.MujocoEngine.init(self) | {"time": np.array(3.0)},
    }.get(name, doubled)
    scene = external.Scene(type("Own", (external.MujocoEngine,), {name: method})(arm()))

    def time(delay):
        return scene.step(scene.reset(time=scene.reset().value["time"] + delay))[0].value["time"]

    derivative = jax.jacfwd if name == "step_jvp" else jax.grad
    np.testing.assert_allclose(time(1.0), {"step": 2.004, "init": 4.002}.get(name, 1.002))
    np.testing.assert_allclose(derivative(time)(1.0), 2 if name == "step_vjp" else 1)


def rollouts(engine, forces):
    scene = external.Scene(engine)

    def height(force):
        state, obs = scene.rollout(scene.reset(), {"qfrc_applied": jnp.full((2, 10), force)})
        return state.value["qpos"][2] + obs.sum()

    def masked(forces):
        heights = jax.vmap(height)(forces)
        return jnp.where(jnp.isnan(heights), 0, heights).sum()

    return jax.device_get(
        jax.jit(lambda x: (jax.vmap(jax.value_and_grad(height))(x), jax.grad(masked)(x)))(forces)
    )


def test_a_batch_runs_on_several_threads_with_the_same_results():
    seen, buffer, forces = set(), np.zeros(3), jnp.linspace(0, 1, 6)

    def observe(model, data):
        seen.add(threading.current_thread().name)
        buffer[:] = data.site("tip").xpos
        return buffer

    want = rollouts(external.MujocoEngine(walker(), observe=observe, threads=1), forces)
    assert not any("mujoco" in name for name in seen)
    got = rollouts(external.MujocoEngine(walker(), observe=observe, threads=3), forces)
    assert any("mujoco" in name for name in seen)
    jax.tree.map(np.testing.assert_array_equal, got, want)


def test_an_unstable_example_can_give_nan_and_leave_the_others():
    forces = jnp.array([0.5, 1e12, 1.0])
    (heights, grads), masked = rollouts(external.MujocoEngine(walker(), unstable="nan"), forces)
    want = rollouts(external.MujocoEngine(walker()), forces[::2])[0]
    np.testing.assert_array_equal([heights[::2], grads[::2]], want)
    assert np.isnan([heights[1], grads[1]]).all()
    np.testing.assert_array_equal(masked, np.nan_to_num(grads))
    with pytest.raises(FAILURE, match=r'BADQACC.*unstable="nan"'):
        rollouts(external.MujocoEngine(walker()), forces)
    for option in ({"unstable": "skip"}, {"threads": 0}):
        with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
            external.MujocoEngine(walker(), **option)
