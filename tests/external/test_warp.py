"""Warp, against finite differences."""

import jax
import numpy as np
import pytest

from gradkit import external
from tests.external.differences import assert_matches_differences

wp = pytest.importorskip("warp")

VECTORS = wp.array(dtype=wp.vec3)


@wp.kernel
def pull(x: VECTORS, push: VECTORS, stiffness: wp.array(dtype=float), force: VECTORS):
    i = wp.tid()
    force[i] = push[i] - stiffness[0] * wp.length(x[i]) * x[i]


@wp.kernel
def advance(x: VECTORS, rate: VECTORS, after: VECTORS):
    i = wp.tid()
    after[i] = x[i] + 0.1 * rate[i]


def vectors(requires_grad=True):
    return wp.zeros(2, dtype=wp.vec3, requires_grad=requires_grad)


def spring(state, inputs, force=None, v=None, x=None):
    force, v, x = (vectors() if given is None else given for given in (force, v, x))
    wp.launch(pull, 2, [state["x"], inputs["push"], inputs["stiffness"]], [force])
    wp.launch(advance, 2, [state["v"], force], [v])
    wp.launch(advance, 2, [state["x"], v], [x])
    return {"x": x, "v": v, "id": state["id"]}, {"force": force, "x": x, "before": state["x"]}


def engine_of(step):
    state = {"x": wp.ones(2, dtype=wp.vec3), "v": vectors(), "id": np.int32(7)}
    return external.WarpEngine(step, state, inputs_like={"push": vectors(), "stiffness": 1.0})


INPUTS = {"push": np.full((2, 3), 0.5), "stiffness": 2.0}


@pytest.mark.parametrize("keeps_buffers", [False, True])
def test_gradients_match_differences(keeps_buffers):
    kept = [vectors() for _ in range(3 * keeps_buffers)]
    engine, rng = engine_of(lambda *args: spring(*args, *kept)), np.random.default_rng(0)
    first = {name: rng.normal(size=(2, 2, 3)).astype("f") for name in "xv"}
    inputs = {"push": rng.normal(size=(2, 4, 2, 3)), "stiffness": rng.uniform(1, 2, (2, 4))}
    assert_matches_differences(external.Scene(engine), first, jax.tree.map(np.float32, inputs))
    external.check_engine(engine, INPUTS)


@pytest.mark.parametrize(
    ("buffers", "message"),
    [
        (lambda state: {"x": state["x"]}, "wrote to its state"),
        (lambda state: dict.fromkeys(["force", "x"], vectors()), "advance overwrites an array"),
        (lambda state: {"force": vectors(False)}, "advance reads an array that was computed"),
        (lambda state: {"x": vectors(False)}, "returned an array without requires_grad"),
    ],
)
def test_what_would_give_a_wrong_adjoint_is_refused(buffers, message):
    scene = external.Scene(engine_of(lambda state, inputs: spring(state, inputs, **buffers(state))))
    with pytest.raises(RuntimeError, match=f"Engine WarpEngine.step.*{message}"):
        jax.grad(lambda inputs: scene.step(scene.reset(), inputs)[1]["x"].sum())(INPUTS)
