"""Reverse mode through MJX, whose contact solver is a while loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradkit as gk
from tests.helpers import assert_close

mujoco = pytest.importorskip("mujoco")
mjx = pytest.importorskip("mujoco.mjx")

SPHERE = """
<mujoco>
  <worldbody>
    <geom type="plane" size="1 1 .1"/>
    <body pos="0 0 .101"><joint type="slide" axis="0 0 1"/><geom size=".1"/></body>
  </worldbody>
</mujoco>
"""


@pytest.mark.rank_promotion
def test_a_sphere_that_hits_a_plane():
    host = mujoco.MjModel.from_xml_string(SPHERE)
    model = mjx.put_model(host)
    start = mjx.make_data(model)

    @jax.jit
    def height(speed):
        data = start.replace(qvel=speed[None])
        return jax.lax.fori_loop(0, 10, lambda _, data: mjx.step(model, data), data).qpos[0]

    def height_in_mujoco(speed):
        data = mujoco.MjData(host)
        data.qvel = speed
        mujoco.mj_step(host, data, 10)
        assert data.ncon == 1
        return data.qpos[0]

    speed = jnp.float32(-1)
    with pytest.raises(ValueError, match="while_loop"):
        jax.make_jaxpr(jax.grad(height))(speed)
    got = jax.jit(jax.grad(gk.reverse_mode(height)))(speed)
    assert_close(got, jax.jit(jax.jacfwd(height))(speed), 1e-5)
    differences = (height_in_mujoco(-1 + 1e-5) - height_in_mujoco(-1 - 1e-5)) / 2e-5
    np.testing.assert_allclose(got, differences, rtol=1e-3)
