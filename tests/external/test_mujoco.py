"""MuJoCo, against finite differences, its own Jacobians and its own rollouts."""

from collections import OrderedDict, defaultdict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import gradkit as gk
from gradkit import external
from tests.external.differences import assert_matches_differences
from tests.external.engines import FAILURE, float64

mujoco = pytest.importorskip("mujoco")

PENDULUM = """
<mujoco>
  <option timestep="0.025" {options}/>
  <worldbody><body>
    <joint name="hinge" axis="0 1 0" damping="0.05"/>
    <geom type="capsule" fromto="0 0 0 0 0 -0.5" size="0.02" mass="1"/>
    <site name="tip" pos="0 0 -0.5"/>
  </body></worldbody>
  <actuator><motor joint="hinge"/></actuator>
  <sensor><framepos objtype="site" objname="tip"/></sensor>
</mujoco>"""

# A free body, with a ball joint that a filtered actuator drives.
TUMBLER = """
<mujoco>
  <option timestep="0.01" {options}/>
  <worldbody><body pos="0 0 2">
    <freejoint/><geom type="box" size="0.1 0.2 0.3"/>
    <body pos="0.5 0 0"><joint name="ball" type="ball"/>
      <geom type="box" pos="0.2 0 0" size="0.1 0.05 0.2"/><site name="tip" pos="0.4 0 0"/>
    </body>
  </body></worldbody>
  <actuator><general joint="ball" gear="9 5 2" dyntype="filter" dynprm="0.05"/></actuator>
  <sensor><framequat objtype="site" objname="tip"/></sensor>
</mujoco>"""

ROLLER = """
<mujoco>
  <option timestep="0.005" {options}/>
  <worldbody><geom type="plane" size="5 5 1"/>
    <body pos="0 0 0.0995"><freejoint/><geom size="0.1"/></body>
  </worldbody>
</mujoco>"""


def model_of(xml, options=""):
    return mujoco.MjModel.from_xml_string(xml.format(options=options))


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warnings to a file


@pytest.mark.parametrize("integrator", ["Euler", "RK4"])
def test_quaternions_and_parameters_match_differences(integrator):
    model, rng = model_of(TUMBLER, f'integrator="{integrator}"'), np.random.default_rng(0)
    scene = external.Scene(external.MujocoEngine(model, substeps=2))
    # The quaternions are not of unit length, as after a step of an optimiser.
    first = {
        "qpos": model.qpos0 + 0.3 * rng.normal(size=(2, 11)),
        "qvel": rng.normal(size=(2, 9)),
        "act": rng.normal(size=(2, 1)),
    }
    inputs = {
        "ctrl": rng.normal(size=(2, 4, 1)),
        "qfrc_applied": rng.normal(size=(2, 4, 9)),
        "body_mass": np.tile(model.body_mass / 9, (2, 4, 1)),
        "gravity": rng.normal(size=(2, 4, 3)),
    }
    with float64():
        assert_matches_differences(scene, first, inputs, step=1e-5, tolerance=1e-5)


def test_the_default_precision_matches_differences():
    scene, rng = external.Scene(external.MujocoEngine(model_of(PENDULUM))), np.random.default_rng(0)
    first = {name: rng.normal(size=(2, 1)).astype("f") for name in ("qpos", "qvel")}
    assert_matches_differences(scene, first, rng.normal(size=(2, 10)).astype("f"))


def test_the_jacobian_is_mujocos_own():
    model, scene = model_of(TUMBLER), external.Scene(external.MujocoEngine(model_of(TUMBLER)))
    data, a, b = mujoco.MjData(model), np.zeros((19, 19)), np.zeros((19, 1))
    data.qvel[:] = np.linspace(-1, 1, 9)
    mujoco.mjd_transitionFD(model, data, 1e-6, True, a, b, None, None)
    got = jax.jacrev(lambda v: scene.step(scene.reset(qvel=v))[0].value["qvel"])(data.qvel)
    np.testing.assert_allclose(got, a[9:18, 9:18], atol=1e-6)


@pytest.mark.parametrize("options", ["", 'solver="PGS" iterations="2"'])
def test_contact_follows_mujoco_bit_for_bit_and_passes_the_checks(options):
    model, force = model_of(ROLLER, options), np.float32([3, 1, 0, 0, 0.1, 0])
    data = mujoco.MjData(model)
    data.qfrc_applied[:] = force
    mujoco.mj_step(model, data, 30)
    assert data.ncon
    engine = external.MujocoEngine(model)
    scene = external.Scene(engine)
    state, _ = scene.rollout(scene.reset(), {"qfrc_applied": np.tile(force, (30, 1))})
    np.testing.assert_array_equal(state.value["qpos"], data.qpos.astype("f"))
    np.testing.assert_array_equal(state.value["qvel"], data.qvel.astype("f"))
    external.check_engine(engine, {"qfrc_applied": force})


def test_a_parameter_acts_as_in_a_recompiled_model_and_for_one_step():
    heavy = mujoco.MjModel.from_xml_string(PENDULUM.format(options="").replace('"1"', '"3"'))
    scenes = [external.Scene(external.MujocoEngine(m)) for m in (model_of(PENDULUM), heavy)]

    def after(scene, **inputs):
        return scene.step(scene.reset(qpos=[1.0]), {"ctrl": 0.5} | inputs)[0].value["qvel"]

    before = after(scenes[0])
    changed = after(scenes[0], body_mass=heavy.body_mass, body_inertia=heavy.body_inertia)
    np.testing.assert_allclose(changed, after(scenes[1]), rtol=1e-6)
    assert after(scenes[0]) == before != changed


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gravity", lambda x: [x, 0, -9.0]),
        ("ctrl", lambda x: (x,)),
        ("xfrc_applied", lambda x: [jnp.zeros(6), [x, 0.0, 0, 0, 2 * x, 0]]),
    ],
)
def test_an_input_as_a_list_has_the_gradient_of_its_array(name, value):
    scene = external.Scene(external.MujocoEngine(model_of(PENDULUM)))

    def slope(convert):
        def speed(x):
            return scene.step(scene.reset(), {name: convert(value(x))})[0].value["qvel"][0]

        return jax.grad(speed)(0.5)

    want = slope(lambda x: jnp.stack(list(map(jnp.asarray, x))))
    assert want != 0
    np.testing.assert_allclose(slope(lambda x: x), want, rtol=1e-6)


@pytest.mark.parametrize("kind", [OrderedDict, partial(defaultdict, list)])
def test_inputs_in_any_kind_of_dict(kind):
    scene = external.Scene(external.MujocoEngine(model_of(PENDULUM)))

    def speed(ctrl, kind):
        inputs = kind({"qfrc_applied": jnp.ones(1), "ctrl": ctrl})
        return scene.step(scene.reset(), inputs)[0].value["qvel"][0]

    assert jax.grad(speed)(0.5, kind) == jax.grad(speed)(0.5, dict) != 0


def test_the_observation_is_of_the_new_state():
    def observe(model, data):
        return {"tip": data.site("tip").xpos, "contacts": data.ncon}

    engine = external.MujocoEngine(model_of(PENDULUM), observe=observe)
    scene = external.Scene(engine)
    state, obs = scene.step(scene.reset(qvel=[4.0]), 0.0)
    np.testing.assert_allclose(obs["tip"][0], -0.5 * np.sin(state.value["qpos"][0]), rtol=1e-5)
    external.check_engine(engine, {"ctrl": 1.0, "timestep": 0.02, "dof_damping": 0.1})


def test_a_pendulum_is_swung_up():
    scene = external.Scene(external.MujocoEngine(model_of(PENDULUM), substeps=2))

    def tips(plan):  # holding it level would take a torque of 2.45
        return lax.scan(scene.step, scene.reset(), 1.5 * jnp.tanh(plan))[1]

    def loss(plan, _):
        return jnp.mean(0.5 - tips(plan)[-5:, 2])

    plan = 0.1 * jnp.ones(60)
    assert tips(plan)[:, 2].max() < -0.45
    plan = gk.fit(loss, plan, optax.adam(0.1, b2=0.9), range(80), progress=False).params
    assert tips(plan)[-5:, 2].min() > 0.48


def test_faults_are_loud():
    scene = external.Scene(external.MujocoEngine(model_of(PENDULUM)))
    cases = [
        (jnp.ones(2), r"'ctrl' must have shape \(1,\)"),
        ({"body_weight": 1.0}, "'body_weight' is none of"),
        ({"qfrc_applied": 1e12}, "MuJoCo warned mjWARN_BADQACC"),
    ]
    for inputs, message in cases:
        with pytest.raises(FAILURE, match=f"MujocoEngine.step raised .*{message}"):
            scene.step(scene.reset(), inputs)
    height = jax.value_and_grad(lambda ctrl: scene.step(scene.reset(), ctrl)[1][2])
    assert np.isnan(height(jnp.nan)).all()  # MuJoCo itself would carry on with zero
    assert np.isfinite(height(1.0)).all()
    with pytest.raises(TypeError, match=r"takes a mujoco\.MjModel"):
        external.MujocoEngine(PENDULUM)
    with pytest.raises(ValueError, match="sleeping bodies"):
        model = model_of(PENDULUM)
        model.opt.enableflags |= mujoco.mjtEnableBit.mjENBL_SLEEP
        external.MujocoEngine(model)
