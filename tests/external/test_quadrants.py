"""Quadrants, and Taichi where it is installed, against finite differences."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from gradkit import external
from tests.external.differences import assert_matches_differences
from tests.external.engines import pending

INPUTS = {"push": np.full((3, 2), 0.5), "stiffness": 2.0}


@pytest.fixture(params=["quadrants", "taichi"])
def qd(request):
    return pytest.importorskip(request.param)


def springs(qd, needs_grad=True, in_place=False):
    qd.init(arch=qd.cpu, offline_cache=False)
    x, v, next_x, next_v, push, force = (
        qd.Vector.field(2, qd.f32, 3, needs_grad=True) for _ in range(6)
    )
    stiffness = qd.field(qd.f32, (), needs_grad=needs_grad)
    energy = qd.field(qd.f32, (), needs_grad=True)
    count, next_count = qd.field(qd.i32, ()), qd.field(qd.i32, ())
    next_x = x if in_place else next_x
    x.fill(1)

    @qd.kernel
    def pull():
        for i in x:
            force[i] = push[i] - stiffness[None] * qd.sin(x[i])

    @qd.kernel
    def advance():
        for i in x:
            speed = v[i] + 0.1 * force[i]
            next_v[i] = speed
            next_x[i] = x[i] + 0.1 * speed
            energy[None] += speed.norm_sqr() / 2

    def step():
        pull()
        advance()
        next_count[None] = count[None] + 1

    return external.QuadrantsEngine(
        step,
        state={"x": x, "v": v, "count": count},
        next_state={"x": next_x, "v": next_v, "count": next_count},
        inputs={"push": push, "stiffness": stiffness},
        obs={"energy": energy, "x": next_x},
    )


def test_gradients_match_differences_from_any_thread(qd):
    scene, rng = external.Scene(lambda: springs(qd)), np.random.default_rng(0)

    @jax.jit
    @jax.grad
    def gradient(x):
        return scene.step(scene.reset(x=x), INPUTS)[1]["energy"]

    # The first call of each kernel comes from one of XLA's threads.
    points = list(rng.normal(size=(4, 3, 2)).astype("f"))
    with ThreadPoolExecutor(2) as pool:
        grads = list(pool.map(lambda x: np.asarray(gradient(pending(x))), points))
    want = [-0.02 * (0.5 - 2 * np.sin(x)) * np.cos(x) for x in points]
    np.testing.assert_allclose(grads, want, atol=1e-6)

    first = {name: rng.normal(size=(2, 3, 2)).astype("f") for name in "xv"}
    inputs = {"push": rng.normal(size=(2, 4, 3, 2)), "stiffness": rng.uniform(1, 2, (2, 4))}
    assert_matches_differences(scene, first, jax.tree.map(np.float32, inputs))
    assert scene.step(scene.reset(count=4), INPUTS)[0].value["count"] == 5
    with pytest.raises(RuntimeError, match="inputs must have the shapes"):
        scene.step(scene.reset(), INPUTS | {"push": np.ones(2)})

    external.check_engine(lambda: springs(qd), INPUTS)
    with pytest.raises(RuntimeError, match="init has been called again"):
        scene.step(scene.reset(), INPUTS)


def test_what_would_crash_or_give_a_wrong_adjoint_is_refused(qd):
    with pytest.raises(RuntimeError, match=r"made on the thread that will run it"):
        external.QuadrantsEngine(print, state=None, next_state=None)
    with pytest.raises(RuntimeError, match=r"inputs\['stiffness'\] must be made with needs_grad"):
        external.Scene(lambda: springs(qd, needs_grad=False))
    scene = external.Scene(lambda: springs(qd, in_place=True))
    with pytest.raises(RuntimeError, match="wrote to its state"):
        scene.step(scene.reset(), INPUTS)
