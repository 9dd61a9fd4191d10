"""The check that every adapter must pass."""

import jax
import numpy as np
from jax import lax

from tests.helpers import score


def assert_matches_differences(scene, first, inputs, step=1e-2, tolerance=3e-3):
    """The gradient of a batch of scans, by the entries of the first state and every input.

    Each leaf of `first` is (batch, ...), and each of `inputs` is (batch, steps, ...).
    """

    def loss(first, inputs):
        state, obs = lax.scan(scene.step, scene.reset(**first), inputs)
        return score(({name: state.value[name] for name in first}, obs))

    leaves, structure = jax.tree.flatten((first, inputs))
    grads = jax.tree.leaves(jax.jit(jax.vmap(jax.grad(loss, (0, 1))))(first, inputs))
    losses, rng = jax.jit(jax.vmap(loss)), np.random.default_rng(0)
    for i, (x, grad) in enumerate(zip(leaves, grads, strict=True)):
        direction = rng.uniform(-1, 1, x.shape).astype(x.dtype)
        high, low = (
            losses(*structure.unflatten([*leaves[:i], x + h * direction, *leaves[i + 1 :]]))
            for h in (step, -step)
        )
        terms = np.asarray(grad * direction).reshape(len(x), -1)
        size = np.abs(terms).sum(1).max()
        assert size > 1e-3, f"leaf {i} hardly matters"
        np.testing.assert_allclose(
            terms.sum(1),
            (high - low) / (2 * step),
            atol=tolerance * size,
            rtol=0,
            err_msg=f"leaf {i}",
        )
