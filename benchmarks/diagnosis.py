"""How long `gk.find_nan` takes on a long scan and on MJX, beside a first call of `jit(grad)`."""

import argparse
import time
from functools import partial

import jax
import jax.numpy as jnp
from measure import describe_machine, header, row

import gradkit as gk
from gradkit import nn

STEPS, BATCH, HIDDEN = 10_000, 8, 64
SPHERE = """
<mujoco>
  <worldbody>
    <geom type="plane" size="1 1 .1"/>
    <body pos="0 0 .101"><joint type="slide" axis="0 0 1"/><geom size=".1"/></body>
  </worldbody>
</mujoco>
"""


def make_loss():
    """A new function each time, so that nothing is compiled already."""

    def loss(params, xs):
        def step(state, x):
            return nn.lstm(params["cell"], state, jnp.sqrt(params["gain"] * x))[0], None

        zeros = jnp.zeros((BATCH, HIDDEN))
        return gk.scan(step, (zeros, zeros), xs)[0][0].sum()

    return loss


def make_rollout():
    """Steps of MJX in which a sphere hits a plane, so that the contact solver runs."""
    import mujoco
    from mujoco import mjx

    model = mjx.put_model(mujoco.MjModel.from_xml_string(SPHERE))
    start = mjx.make_data(model)

    def loss(gain, xs):
        def step(data, x):
            return mjx.step(model, data.replace(qfrc_applied=jnp.sqrt(gain * x))), None

        return jax.lax.scan(step, start.replace(qvel=start.qvel - 1), xs)[0].qpos[0]

    return gk.reverse_mode(loss)


def first_call(fn, *args):
    """The seconds that a call takes when nothing is traced or compiled yet, and its result."""
    jax.clear_caches()
    started = time.perf_counter()
    result = jax.block_until_ready(fn(*args))
    return time.perf_counter() - started, result


def compare(name, make, params, xs, at):
    plain, _ = first_call(jax.jit(jax.grad(make())), params, xs)
    for phase, value in (("forward", -1), ("backward", 0), ("none", 1)):
        search = partial(gk.find_nan, make(), progress=False)
        took, found = first_call(search, params, xs.at[at].set(value))
        assert (found.phase, found.steps) == (phase, at[:1]) if found else phase == "none"
        row(name, phase, f"{took:.1f}", f"{took / plain:.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mjx", action="store_true", help="also time MJX, which takes minutes")
    options = parser.parse_args()
    describe_machine()
    header("Program", "Fault", "`gk.find_nan`, s", "Relative to a first call of `jit(grad)`")
    params = {"cell": nn.lstm_init(jax.random.key(0), 4, HIDDEN), "gain": 1.0}
    compare("LSTM", make_loss, params, jnp.ones((STEPS, BATCH, 4)), (STEPS - 10, 3, 1))
    if options.mjx:
        compare("MJX", make_rollout, 1.0, jnp.ones((2, 1)), (0, 0))


if __name__ == "__main__":
    main()
