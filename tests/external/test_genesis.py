"""Genesis, against finite differences. It takes minutes, so set GRADKIT_GENESIS=1 to run it."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradkit as gk
from gradkit import external
from tests.external.differences import assert_matches_differences

if os.environ.get("GRADKIT_GENESIS") != "1":
    pytest.skip("set GRADKIT_GENESIS=1 to test Genesis", allow_module_level=True)


@pytest.fixture(scope="module")
def world():
    """The scene, and the arguments of an engine for it."""
    import genesis as gs

    options = {}

    def build():
        gs.init(backend=gs.cpu, logging_level="warning")
        sim = gs.Scene(
            sim_options=gs.options.SimOptions(dt=0.05, requires_grad=True),
            rigid_options=gs.options.RigidOptions(enable_collision=False),
            show_viewer=False,
        )
        box = sim.add_entity(gs.morphs.Box(size=(0.1, 0.2, 0.3), pos=(0, 0, 1)))
        sim.build()

        def step(force):
            box.control_dofs_force(force)
            sim.step()
            state = box.get_state()
            return {"pos": state.pos[0], "quat": state.quat[0]}

        def get_state():
            state = sim.rigid_solver.get_state()
            return {"pos": state.qpos[0, :3], "vel": state.dofs_vel[0]}

        def set_state(state):
            box.set_pos(state["pos"])
            box.set_dofs_velocity(state["vel"])

        options.update(scene=sim, step=step, get_state=get_state, set_state=set_state)
        options.update(inputs_like=np.zeros(6), max_steps=6)
        return external.GenesisEngine(**options)

    with external.Scene(build) as scene:
        yield scene, options


def variant(options, **changes):
    class Borrowed(external.GenesisEngine):
        def close(self):
            """The scene is the fixture's."""

    return lambda: Borrowed(**(options | changes))


FORCES = np.float32(np.random.default_rng(0).normal(size=(2, 4, 6)) * [9, 9, 9, 0.1, 0.1, 0.1])


def test_gradients_match_differences(world):
    rng = np.random.default_rng(1)
    first = {"pos": rng.normal(size=(2, 3)), "vel": rng.normal(size=(2, 6))}
    assert_matches_differences(world[0], jax.tree.map(np.float32, first), FORCES)


def test_check_engine(world):
    external.check_engine(variant(world[1]), FORCES[0, 0])


def test_a_closed_loop_with_truncation_matches_newton(world):
    scene, mass = world[0], 0.1 * 0.2 * 0.3 * 600

    def in_genesis(state, force):
        state, _ = scene.step(state, jnp.zeros(6).at[0].set(force))
        return state, (state.value["pos"][0], state.value["vel"][0])

    def by_hand(state, force):
        v = state[1] + 0.05 * force / mass
        return ((state[0] + 0.05 * v, v),) * 2

    def loss(gain, step, state):
        def controlled(carry, _):
            state, (x, v) = carry
            carry = step(state, gain[0] * (1 - x) - gain[1] * v)
            return carry, carry[1][0]

        return gk.scan(controlled, (state, (0.0, 0.0)), length=6, truncate=4)[1].sum()

    gain, run = jnp.array([30.0, 5.0]), jax.jit(jax.grad(loss), static_argnums=1)
    got, want = run(gain, in_genesis, scene.reset()), run(gain, by_hand, (0.0, 0.0))
    np.testing.assert_allclose(got, want, rtol=1e-3)


def test_what_has_no_gradient_in_genesis_is_loud(world):
    options, box = world[1], world[1]["scene"].entities[0]

    def blind(force):
        options["step"](force)
        return box.get_pos()

    scene = external.Scene(variant(options, step=blind))
    with pytest.raises(RuntimeError, match="obs has no gradient in Genesis"):
        jax.grad(lambda forces: scene.rollout(scene.reset(), forces)[1].sum())(FORCES[0])

    def set_state(state):
        box.set_dofs_position(state["pos"].detach(), [0, 1, 2])
        box.set_dofs_velocity(state["vel"])

    scene = external.Scene(variant(options, set_state=set_state))
    with pytest.warns(match=r"no gradient for state\['pos'\]"):
        d_pos, d_forces = jax.grad(
            lambda pos, forces: scene.rollout(scene.reset(pos=pos), forces)[1]["pos"].sum(), (0, 1)
        )(jnp.ones(3), FORCES[0])
    assert np.isnan(d_pos).all()
    assert np.isfinite(d_forces).all()
