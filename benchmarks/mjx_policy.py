"""The gradient of a policy through unmodified MJX: `gk.reverse_mode` beside `jax.jacfwd`."""

import jax
import jax.numpy as jnp
import mujoco
from measure import Compiled, check_equal, describe_machine, header, median_race, row
from mujoco import mjx

import gradkit as gk

STEPS, HIDDEN = 50, 100
# A ball that rolls on a plane, with a motor on each joint. The solver has its default settings.
MODEL = mjx.put_model(
    mujoco.MjModel.from_xml_string("""
<mujoco>
  <worldbody>
    <geom type="plane" size="5 5 .1"/>
    <body pos="0 0 .1">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="z" type="slide" axis="0 0 1"/>
      <joint name="spin" axis="0 1 0"/>
      <geom size=".1" mass="1"/>
    </body>
  </worldbody>
  <actuator><motor joint="x"/><motor joint="z"/><motor joint="spin" gear=".1"/></actuator>
</mujoco>""")
)
START = mjx.make_data(MODEL).replace(qvel=jnp.array([1.0, -0.5, 0.0]))


def cost(params):
    def step(data, _):
        hidden = jnp.tanh(jnp.concatenate([data.qpos, data.qvel]) @ params["w"] + params["b"])
        data = mjx.step(MODEL, data.replace(ctrl=hidden @ params["out"]))
        return data, (data.qpos[0] - 1) ** 2 + data.qpos[1] ** 2

    return jax.lax.scan(step, START, length=STEPS)[1].mean()


def main():
    shapes = {"w": (6, HIDDEN), "b": (HIDDEN,), "out": (HIDDEN, 3)}
    keys = dict(zip(shapes, jax.random.split(jax.random.key(0), 3), strict=True))
    params = {name: jax.random.normal(keys[name], shape) / 8 for name, shape in shapes.items()}
    gradients = {
        "`jax.grad` of `gk.reverse_mode`": jax.grad(gk.reverse_mode(cost)),
        "`jax.jacfwd`": jax.jacfwd(cost),
        "The cost alone": cost,
    }
    contenders = {}
    for name, fn in gradients.items():
        jax.clear_caches()  # each pays for tracing MJX
        contenders[name] = Compiled(fn, params)
    ours, theirs, _ = contenders.values()
    check_equal(ours(), theirs())
    ms, ratios = median_race(contenders, 3)
    count = sum(x.size for x in params.values())
    header(f"{count:,} parameters, {STEPS} steps", "ms", "Relative time", "MB", "Compile s")
    for name, each in contenders.items():
        times = f"{ms * ratios[name]:.1f}", f"{ratios[name]:.2f}"
        row(name, *times, f"{each.megabytes:.2f}", f"{each.compile_seconds:.0f}")


if __name__ == "__main__":
    describe_machine()
    main()
