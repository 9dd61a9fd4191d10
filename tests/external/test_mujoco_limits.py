"""MuJoCo at limits and at defaults of zero, against formulas and recompiled models."""

import numpy as np
import pytest

from gradkit import external

mujoco = pytest.importorskip("mujoco")

DT, MASS = 0.01, 2.0


def model_of(world, rest="", options=""):
    xml = (
        f'<mujoco><option timestep="{DT}" {options}/><worldbody>{world}</worldbody>{rest}</mujoco>'
    )
    return mujoco.MjModel.from_xml_string(xml)


def slider(actuator="", joint='axis="1 0 0"', mass=MASS, options=""):
    body = f'<body><joint name="j" type="slide" {joint}/><geom size=".1" mass="{mass}"/></body>'
    return model_of(body, f"<actuator>{actuator}</actuator>", options)


def gradients(model, inputs, weights, substeps=1, **state):
    """Of the next state, weighted, by the state and the inputs together."""
    engine = external.MujocoEngine(model, substeps=substeps)
    start = engine.init() | {name: np.array(x, float, ndmin=1) for name, x in state.items()}
    d_after = {name: np.zeros_like(x) + weights.get(name, 0) for name, x in start.items()}
    inputs = {name: np.asarray(x) for name, x in inputs.items()}
    d_state, d_inputs = engine.step_vjp(start, inputs, d_after, np.zeros(0))
    return d_state | d_inputs


@pytest.mark.parametrize(
    ("limit", "ctrl", "share"),
    [
        ('ctrlrange="0 .3"', 0.0, 1),
        ('ctrlrange="0 .3"', 0.3, 1),
        ('ctrlrange="0 .3"', np.float32(0.3), 1),  # just beyond the limit
        ('ctrlrange="0 .3"', 3e-7, 1),
        ('ctrlrange="0 .3"', -3e-7, 0),
        ('ctrlrange="0 .3"', 0.5, 0),
        ('forcerange="0 1"', 0.0, 1),
        ('forcerange="0 1"', 1.0, 1),
        ('forcerange="0 1"', 1 - 3e-7, 1),
        ('forcerange="0 1"', 1 + 3e-7, 0),
    ],
)
def test_a_control_near_a_limit(limit, ctrl, share):
    got = gradients(slider(f'<motor joint="j" {limit}/>'), {"ctrl": [ctrl]}, {"qvel": 1})
    np.testing.assert_allclose(got["ctrl"], share * DT / MASS, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("integrator", ["implicit", "implicitfast"])
@pytest.mark.parametrize("ctrl", [1.0, -1.0])
@pytest.mark.parametrize("gain", ["fixed", "affine"])  # MuJoCo's differences, and the engine's own
def test_a_control_and_its_force_at_their_limits_where_an_implicit_step_jumps(
    integrator, ctrl, gain
):
    servo = (
        f'<general joint="j" gaintype="{gain}" gainprm="10" biastype="affine" biasprm="0 -10 -20" '
        'ctrlrange="-1 1" forcerange="-10 10"/>'
    )
    model = slider(servo, options=f'integrator="{integrator}"')
    got = gradients(model, {"ctrl": [ctrl]}, {"qvel": 1})
    np.testing.assert_allclose(got["ctrl"], 10 * DT / (MASS + 20 * DT), rtol=1e-5)


def test_a_joints_force_limit():
    model = slider('<motor joint="j"/>', 'axis="1 0 0" actuatorfrcrange="-1 0"')
    np.testing.assert_allclose(gradients(model, {"ctrl": [0.0]}, {"qvel": 1})["ctrl"], DT / MASS)


@pytest.mark.parametrize("act", [0.0, 1.0])
def test_an_activation_at_its_limit(act):
    model = slider('<general joint="j" dyntype="integrator" actrange="0 1"/>')
    got = gradients(model, {"ctrl": [0.0]}, {"act": 1}, act=act)
    np.testing.assert_allclose([got["act"], got["ctrl"]], [[1], [DT]], rtol=1e-5)


@pytest.mark.parametrize("axis", ["0 0 1", "1 0 0"])
def test_a_joint_at_its_limit_is_free(axis):
    got = gradients(slider(joint=f'axis="{axis}" range="0 1"'), {}, {"qpos": 1, "qvel": 1})
    np.testing.assert_allclose(got["qpos"], 1, rtol=1e-6)


def test_a_contact_that_is_about_to_begin_is_no_jump():
    ball = '<body pos="0 0 .125"><joint type="slide"/><geom size=".125"/></body>'
    got = gradients(model_of('<geom type="plane" size="1 1 1"/>' + ball), {}, {"qvel": 1})
    assert np.abs(got["qpos"]) < 100  # across the jump in the force, it is about 5e4


def test_a_force_limit_that_barely_moves_a_position():
    model = slider('<motor joint="j" forcerange="-1 1"/>', mass=2500)
    got = gradients(model, {"ctrl": [1.0]}, {"qpos": 1}, qpos=5)
    np.testing.assert_allclose(got["ctrl"], DT**2 / 2500, rtol=0.05)  # rounding allows no better


def test_a_control_beyond_a_range_that_is_not_enforced():
    model = slider('<motor joint="j" ctrlrange="-1 1"/>', mass=1e4)
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL
    got = gradients(model, {"ctrl": [2.0]}, {"qvel": 1})
    np.testing.assert_allclose(got["ctrl"], DT / 1e4, rtol=1e-5)


def test_a_limit_that_begins_after_the_first_substep():
    model = slider('<motor joint="j"/>', 'axis="1 0 0" range="-1 .5" margin=".2"', mass=500)
    engine, ctrl = external.MujocoEngine(model, substeps=2), np.ones(1)
    speeds = [engine.step(engine.init() | {"qpos": q}, ctrl)[0]["qvel"] for q in (0.3, 0.3 - 1e-9)]
    got = gradients(model, {"ctrl": ctrl}, {"qvel": 1}, substeps=2, qpos=0.3)
    np.testing.assert_allclose(got["qpos"], (speeds[0] - speeds[1]) / 1e-9, rtol=1e-3)


FLOOR_AND_BOX = """<geom type="plane" size="1 1 1"/>
<body pos="0 0 {height}"><freejoint/><geom type="box" size=".1 .15 .125"/>
  <site name="s" pos="0 .05 .05"/></body>"""


def test_jumps_on_both_sides_are_no_slope():
    model = model_of(FLOOR_AND_BOX.format(height=0.125))  # any tilt puts two corners on the floor
    got = gradients(model, {}, {"qvel": np.arange(6.0)})
    assert np.abs(got["qpos"]).max() < 1000  # a jump over the step is about 1e5


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [('solver="CG" iterations="3"', 1e-4), ('noslip_iterations="20"', 2e-5)],
)
def test_a_solver_that_stops_early(options, tolerance):
    motor = '<actuator><motor site="s" gear="1 0 0 0 0 0"/></actuator>'
    model = model_of(FLOOR_AND_BOX.format(height=0.1249), motor, options)
    engine, ctrl = external.MujocoEngine(model), np.array([10.0])
    state = external.MujocoEngine(model, substeps=300).step(engine.init(), ctrl)[0]
    got = gradients(model, {"ctrl": ctrl}, {"qvel": np.eye(6)[0]}, **state)["ctrl"]
    model.opt.tolerance, model.opt.iterations = 1e-20, 1000
    above, below = (external.MujocoEngine(model).step(state, ctrl + h)[0] for h in (1e-3, -1e-3))
    np.testing.assert_allclose(got, (above["qvel"][0] - below["qvel"][0]) / 2e-3, rtol=tolerance)


@pytest.mark.parametrize("speed", [3.0, -3.0])
@pytest.mark.parametrize(("mass", "solver"), [(MASS, "Newton"), (500.0, "Newton"), (MASS, "CG")])
def test_coefficients_at_zero(speed, mass, solver):
    model = slider('<position joint="j"/>', mass=mass, options=f'solver="{solver}"')
    side = np.sqrt(12 * 0.4 * 0.1**2 / 2)  # of the box that has the ball's inertia
    forces = {
        "dof_frictionloss": -np.sign(speed),
        "dof_damping": -speed,
        "viscosity": -3 * np.pi * side * speed,
        "density": -0.5 * side**2 * speed * abs(speed),
        "actuator_biasprm": np.pad([[1, 0, speed]], [(0, 0), (0, mujoco.mjNBIAS - 3)]),
    }
    for name, force in forces.items():
        value = getattr(model if hasattr(model, name) else model.opt, name)
        got = gradients(model, {name: value}, {"qvel": 1}, qvel=speed)[name]
        np.testing.assert_allclose(got, DT * force / mass, rtol=1e-3, atol=1e-9, err_msg=name)


SCENE = """<geom type="plane" size="5 5 1"/>
<body pos="0 0 .0997" simple="{simple}"><freejoint/><geom type="box" size=".1 .2 .1"/></body>
<body pos="1 0 1" simple="{simple}"><joint type="ball"/><geom type="box" size=".1 .2 .3"/></body>
<body pos="2 0 1" simple="{simple}"><joint axis="0 1 0"/><geom type="box" size=".1 .2 .3"/></body>
"""


def recompiled_speeds(name, value, qvel):
    """After a step of the scene, compiled from scratch with these numbers in it."""
    xml = f'<mujoco><option timestep="{DT}"/><worldbody>{SCENE.format(simple="false")}</worldbody>'
    spec = mujoco.MjSpec.from_string(xml + "</mujoco>")
    plain, (kind, attribute) = spec.compile(), name.split("_")
    for i, body in list(enumerate(spec.bodies))[1:]:
        body.explicitinertial = True
        for part in ("mass", "inertia", "ipos", "iquat"):
            setattr(body, part, getattr(plain, f"body_{part}")[i])
    parts = {"body": spec.bodies, "geom": spec.geoms, "jnt": spec.joints}[kind]
    for part, row in zip(parts, value, strict=True):
        setattr(part, attribute, row)
    data = mujoco.MjData(model := spec.compile())
    data.qvel[:] = qvel
    mujoco.mj_step(model, data)
    return data.qvel


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("body_ipos", slice(1, None)),
        ("body_iquat", slice(1, None)),
        ("geom_pos", slice(None)),
        ("geom_quat", slice(None)),
        ("jnt_pos", slice(1, None)),
        ("jnt_axis", slice(2, None)),
    ],
)
def test_frames_at_their_defaults_act_as_in_a_recompiled_model(name, rows):
    model, rng = model_of(SCENE.format(simple="auto")), np.random.default_rng(0)
    assert model.body_simple.all()
    value, qvel, weights = getattr(model, name), *rng.uniform(-0.3, 0.3, (2, model.nv))
    direction = np.zeros_like(value)
    direction[rows] = (
        rng.choice([-1, 1], value.shape)[rows] * rng.uniform(0.5, 1, value.shape)[rows]
    )
    high, low, far = (
        recompiled_speeds(name, value + h * direction, qvel) for h in (1e-5, -1e-5, 0.03)
    )
    want = (high - low) @ weights / 2e-5
    got = gradients(model, {name: value}, {"qvel": weights}, qvel=qvel)[name]
    assert abs(want) > 1e-6 or name == "jnt_axis"
    np.testing.assert_allclose((got * direction).sum(), want, rtol=2e-3, atol=1e-8)
    engine = external.MujocoEngine(model)
    after, _ = engine.step(engine.init() | {"qvel": qvel}, {name: value + 0.03 * direction})
    np.testing.assert_allclose(after["qvel"], far, atol=1e-6)


def test_giving_a_frame_its_own_value_changes_nothing():
    ball = '<body pos="0 0 .099"><joint type="slide" armature="1"/><geom size=".1"/></body>'
    engine = external.MujocoEngine(model_of('<geom type="plane" size="1 1 1"/>' + ball))
    plain, given = (engine.step(engine.init(), x)[0] for x in ({}, {"body_ipos": np.zeros((2, 3))}))
    np.testing.assert_allclose(given["qvel"], plain["qvel"], rtol=1e-12)


@pytest.mark.parametrize(("solver", "mass"), [("Newton", 1000), ("CG", 1), ("PGS", 1)])
def test_a_warm_start_does_not_hide_a_small_force(solver, mass):
    box = f'<body pos="0 0 .1"><freejoint/><geom type="box" size=".1 .2 .1" mass="{mass}"/></body>'
    world = '<geom type="plane" size="1 1 1"/>' + box
    data = mujoco.MjData(exact := model_of(world))
    mujoco.mj_step(exact, data, 300)
    state = {"qpos": data.qpos, "qvel": data.qvel, "warmstart": data.qacc_warmstart}
    model, up = model_of(world, options=f'solver="{solver}"'), np.eye(6)[2]
    got = gradients(model, {"qfrc_applied": np.zeros(6)}, {"qvel": up}, **state)["qfrc_applied"]
    data.qfrc_applied[2] = mass  # the response is linear, while the contacts hold
    mujoco.mj_step(exact, data)
    np.testing.assert_allclose(got[2], data.qvel[2] / mass, rtol=1e-3)


def test_friction_of_zero_and_friction_that_two_geoms_share():
    box = '<body pos="0 0 .0997"><freejoint/><geom type="box" size=".1 .1 .1"/></body>'
    model = model_of('<geom type="plane" size="1 1 1"/>' + box, options='cone="elliptic"')
    engine, qvel = external.MujocoEngine(model), np.eye(6)[0]

    def speed(friction):
        return engine.step(engine.init() | {"qvel": qvel}, {"geom_friction": friction})[0]["qvel"][
            0
        ]

    for start, moved in [(0.3, [0, 1]), (0.0, [1])]:
        friction, direction = model.geom_friction.copy(), np.zeros((2, 3))
        friction[:, 0], direction[moved, 0] = start, 1
        got = gradients(model, {"geom_friction": friction}, {"qvel": qvel}, qvel=qvel)
        want = (speed(friction + 4e-5 * direction) - speed(friction + 2e-5 * direction)) / 2e-5
        assert abs(want) > 1e-3
        np.testing.assert_allclose((got["geom_friction"] * direction).sum(), want, rtol=1e-2)
