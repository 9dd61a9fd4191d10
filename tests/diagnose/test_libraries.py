"""The diagnosis tools on programs of diffrax and MJX as they are, with faults planted in them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from tests.diagnose.test_check_grad import scaled
from tests.helpers import assert_close

diffrax = pytest.importorskip("diffrax")
mujoco = pytest.importorskip("mujoco")
mjx = pytest.importorskip("mujoco.mjx")

pytestmark = pytest.mark.rank_promotion

DT, STEPS = 0.125, 13


def solve(field, w, start=1.0, **options):
    term, y = diffrax.ODETerm(field), start * jnp.ones(2)
    options = {"max_steps": 32, **options}
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, STEPS * DT, DT, y, w, **options).ys.sum()


@pytest.mark.parametrize(
    ("adjoint", "step"),
    [(diffrax.RecursiveCheckpointAdjoint(3), 0), (diffrax.DirectAdjoint(), 9)],
    ids=["checkpointed", "direct"],
)
def test_find_nan_gives_the_step_of_a_solve(adjoint, step):
    def field(t, y, w):
        return jnp.sqrt(w * (t - jnp.array([-1, step * DT])) ** 2) - y

    found = gk.find_nan(lambda w: solve(field, w, adjoint=adjoint), 1.0)
    assert (found.phase, found.operation, found.index) == ("backward", "sqrt", (1,))
    assert found.steps == (step,) and "jnp.sqrt" in found.source and found.library_file is None


def test_find_nan_says_when_a_count_is_not_a_step_of_the_solve():
    def loss(w):
        adjoint = diffrax.BacksolveAdjoint()
        return solve(lambda t, y, w: jnp.sqrt(w * (t - 1) ** 2) - y, w, adjoint=adjoint)

    assert "5 (a backward rule runs a while loop" in str(gk.find_nan(loss, 1.0))


def test_find_nan_gives_the_line_inside_diffrax():
    def loss(w):  # each step adds 3.1e37 to the state, which overflows at 3.4e38
        return solve(lambda t, y, w: w * jnp.ones(2), w)

    found = gk.find_nan(loss, 2.5e38)
    assert (found.phase, found.operation, found.steps) == ("forward", "add", (10,))
    assert found.file == __file__ and "diffeqsolve" in found.source
    assert "in a library" in str(found) and found.library_source in str(found)
    assert found.library_file.endswith("euler.py") and "y1 =" in found.library_source


def test_check_grad_and_grad_flow_on_a_solve():
    def loss(w):
        factor = np.array([1, 2])
        return solve(lambda t, y, w: -scaled(w, factor) * y, w, gk.tap(jnp.float32(1), "start"))

    w = jnp.array([0.3, 0.6])
    report = gk.check_grad(loss, w)
    assert (report.status, report.index) == ("fail", (1,))
    slopes = -STEPS * DT * (1 - DT * np.asarray(w)) ** (STEPS - 1)
    assert (report.analytic, report.numeric) == pytest.approx((2 * slopes[1], slopes[1]), rel=1e-3)
    flow = jax.jit(gk.grad_flow(loss))(w)
    assert_close(flow["start"], ((1 - DT * w) ** STEPS).sum())


# With no contact, a step compiles in a fifth of the time. benchmarks/diagnosis.py has one.
SLIDER = """
<mujoco>
  <option timestep="0.5" gravity="0 0 0"/>
  <worldbody><body><joint type="slide"/><geom size=".1" mass="2"/></body></worldbody>
</mujoco>
"""


@pytest.fixture(scope="module")
def rollout():
    model = mjx.put_model(mujoco.MjModel.from_xml_string(SLIDER))
    start, advance = mjx.make_data(model), jax.jit(mjx.step)

    def rollout(forces, plant=lambda force: force):
        def step(data, force):
            data = advance(model, data.replace(qfrc_applied=plant(force)[None]))
            return data.replace(qvel=gk.tap(data.qvel, "speed")), None

        return lax.scan(step, start, forces)[0].qpos[0]

    return rollout


def test_find_nan_in_mjx(rollout):
    found = gk.find_nan(lambda forces: rollout(forces, jnp.sqrt), jnp.array([1.0, 0.0, 1.0]))
    assert (found.phase, found.operation, found.steps) == ("backward", "sqrt", (1,))
    assert "plant(force)" in found.source
    found = gk.find_nan(rollout, jnp.full(6, 3e38))  # the position is 2.25e38 after three steps
    assert (found.phase, found.steps) == ("forward", (3,)) and "advance(model" in found.source
    assert "mjx" in found.library_file and "mass" in found.library_source


def test_check_grad_and_grad_flow_in_mjx(rollout):
    forces = jnp.array([1.0, 2.0, 3.0])
    report = gk.check_grad(lambda f: rollout(f, lambda x: scaled(x, 1.1)), forces)
    assert report.status == "fail"
    assert (report.analytic / report.numeric) == pytest.approx(1.1, abs=1e-3)
    flow = jax.jit(gk.grad_flow(lambda f: rollout(f, lax.stop_gradient)))(forces)
    assert_close(flow["speed"], jnp.array([[1.0], [0.5], [0.0]]))
    assert not flow.grads.any()
