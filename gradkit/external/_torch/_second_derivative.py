"""Notice a custom `Function` whose second derivative PyTorch gets wrong.

Autograd takes whatever a `forward` method computed and saved for a constant, and so leaves terms
out of the second derivative without a word. Differences of the gradient show them. The check must
pass kinks, rounding and surrogate gradients, so it counts an entry only if three steps agree on it,
and judges only a function whose first derivative is the true one.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from gradkit._core import central, displaced, in_double, merge, select
from gradkit.external._torch._chains import pulled, pushed
from gradkit.external._torch._tensors import Tensor, to_leaf_tensor, to_numpy

# From the leaves of the inputs, to their tensors and the inexact results.
Run = Callable[[list[np.ndarray]], AbstractContextManager[tuple[list[Tensor], list[Tensor]]]]

_STEPS = 2.0**-6, 2.0**-7, 2.0**-8


def misses_terms(run: Run, arrays: list[np.ndarray], perturbed: list[bool]) -> bool:
    """Whether autograd's second derivative by the `perturbed` arrays is clearly wrong."""
    point, fixed = select(arrays, perturbed), select(arrays, perturbed, False)
    rng = np.random.default_rng(0)
    moves = [(_random(rng, x) * (np.abs(x) if x.any() else 1)).astype(x.dtype) for x in point]

    def at(step: float) -> tuple[int, list[np.ndarray]]:
        """The results and the gradients, or at a step of 0 their slopes by autograd."""
        moved = [displaced(x, step * in_double(t)) for x, t in zip(point, moves, strict=True)]
        with run(merge(perturbed, moved, fixed)) as (tensors, outs):
            xs, rng = select(tensors, perturbed), np.random.default_rng(1)
            weights = [to_leaf_tensor(_random(rng, to_numpy(y))) for y in outs]
            found = outs + pulled(outs, xs, weights, not step)
            found = found if step else pushed(found, xs, list(map(to_leaf_tensor, moves)), False)
            return len(outs), [in_double(to_numpy(y)) for y in found]

    with np.errstate(all="ignore"):
        try:
            count, slopes = at(0)
            sides = [(at(h)[1], at(-h)[1], h) for h in _STEPS]
        except Exception:  # the code may refuse the points nearby
            return False
        wrong = [
            _share_wrong(slope, np.stack([central(up[i], down[i], h) for up, down, h in sides]))
            for i, slope in enumerate(slopes)
        ]
    return max(wrong[:count], default=0) == 0 and max(wrong[count:], default=0) > 0.5


def _random(rng: np.random.Generator, like: np.ndarray) -> np.ndarray:
    return np.array(rng.uniform(0.5, 1, like.shape) * rng.choice([-1, 1], like.shape))


def _share_wrong(slope: np.ndarray, quotients: np.ndarray) -> float:
    """The share of the entries of `slope` that the `quotients` at all steps agree to contradict."""
    gap, spread = np.abs(slope - quotients[-1]), np.abs(quotients - quotients[-1]).max(0)
    size = np.maximum(np.abs(slope), np.abs(quotients[-1]))
    is_wrong = (gap > 0.02 * size + 1e-3 * size.max(initial=0)) & (spread < 0.05 * gap)
    return is_wrong.sum() / max(slope.size, 1)
