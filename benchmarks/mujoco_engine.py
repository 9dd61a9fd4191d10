"""The gradient through `MujocoEngine`, beside centred `mjd_transitionFD`."""

from importlib.resources import files

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from measure import Compiled, check_equal, describe_machine, header, paired_race, row

from gradkit import external

JOINTS = 24


def chain(motor=""):
    links = "".join(
        f'<body pos="0 0 -.1"><joint name="j{i}" axis="{i % 2} {1 - i % 2} 0" damping=".1"/>'
        '<geom type="capsule" fromto="0 0 0 0 0 -.1" size=".02"/>'
        for i in range(JOINTS)
    )
    motors = "".join(f'<motor joint="j{i}" {motor}/>' for i in range(JOINTS))
    world = f"<worldbody>{links}{'</body>' * JOINTS}</worldbody>"
    return mujoco.MjModel.from_xml_string(f"<mujoco>{world}<actuator>{motors}</actuator></mujoco>")


def humanoid():
    """MuJoCo's humanoid, standing on the floor, with the solver's default settings."""
    path = files("mujoco.mjx") / "test_data/humanoid/humanoid.xml"
    model = mujoco.MjModel.from_xml_path(str(path))
    model.opt.iterations, model.opt.ls_iterations = 100, 50
    return model


def by_hand(model, ctrls):
    """The gradient of the summed last velocities, for controls (..., steps, nu)."""
    data, size = mujoco.MjData(model), 2 * model.nv

    def gradient(ctrls):
        mujoco.mj_resetData(model, data)
        a, b = np.empty((len(ctrls), size, size)), np.empty((len(ctrls), size, model.nu))
        for t, data.ctrl[:] in enumerate(ctrls):
            mujoco.mjd_transitionFD(model, data, 1e-6, True, a[t], b[t], None, None)
            mujoco.mj_step(model, data)
        d, grads = np.repeat([0.0, 1.0], model.nv), np.empty_like(ctrls)
        for t in reversed(range(len(ctrls))):
            grads[t], d = d @ b[t], d @ a[t]
        return grads

    return lambda: np.stack(list(map(gradient, ctrls))) if ctrls.ndim == 3 else gradient(ctrls)


def through_scene(model, ctrls, **options):
    scene = external.Scene(external.MujocoEngine(model, **options))
    gradient = jax.grad(lambda ctrls: scene.rollout(scene.reset(), ctrls)[0].value["qvel"].sum())
    return Compiled(jax.vmap(gradient) if ctrls.ndim == 3 else gradient, jnp.asarray(ctrls))


if __name__ == "__main__":
    describe_machine()
    rng = np.random.default_rng(0)
    models = {
        "Chain": chain(),
        "Chain with force limits": chain('forcerange="-1 1"'),
        "Humanoid in contact": humanoid(),
    }
    header("Model", "Batch x steps", "`mjd_transitionFD`, ms", "`MujocoEngine`", "With `threads=1`")
    for name, model in models.items():
        for shape in [(20,), (8, 5)]:
            ctrls = rng.uniform(-0.1, 0.1, (*shape, model.nu)).astype(np.float32)
            contenders = {
                "peer": by_hand(model, ctrls),
                "default": through_scene(model, ctrls),
                "one": through_scene(model, ctrls, threads=1),
            }
            for run in contenders.values():
                check_equal(run(), contenders["peer"](), 1e-5)
            ms, ratios = paired_race(contenders, 50)
            size = " x ".join(map(str, (1, *shape)[-2:]))
            row(name, size, f"{ms:.1f}", f"{ratios['default']:.2f}x", f"{ratios['one']:.2f}x")
