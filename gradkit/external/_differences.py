"""Central differences along a direction, with an estimate of their own error."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

# From steps that suit float32 to those that suit float64, relative to the size of the numbers.
_STEPS = 0.03 / 4.0 ** np.arange(10)
# A number, or a derivative relative to the result, that is as good as zero.
_NEGLIGIBLE = 1e-10


class Slope(NamedTuple):
    """A derivative as differences measure it, and as a gradient predicts it.

    Attributes:
        size: What the prediction would be if none of its terms cancelled.
        doubt: How far off the measurement may be.
        rounding: The part of that which rounding explains.
    """

    measured: float
    predicted: float
    size: float
    doubt: float
    rounding: float


def slope(
    terms: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    gradient: np.ndarray,
    direction: np.ndarray,
    eps: float,
) -> Slope | None:
    """Measures the derivative of `terms(x).sum()`, at the step where that is most certain.

    Args:
        eps: The relative rounding error of `terms`.

    Returns:
        None if there are no two steps at which `terms` is finite.
    """
    scale = largest if (largest := float(np.abs(x).max(initial=0))) > _NEGLIGIBLE else 1.0
    found = []
    for step in _STEPS * scale:
        high, low = (np.array(x + sign * step * direction, x.dtype) for sign in (1, -1))
        # The direction that is left after rounding to the dtype.
        taken = (high.astype(direction.dtype) - low.astype(direction.dtype)) / (2 * step)
        if np.abs(taken - direction).max() > 0.1:
            break
        above, below = terms(high), terms(low)
        measured = (above - below).sum() / (2 * step)
        if np.isfinite(measured):
            products = (gradient * taken).real
            size = float(np.linalg.norm(np.nan_to_num(products)))
            value = np.linalg.norm(above)
            noise = (eps * value + jnp.finfo(x.dtype).eps * scale * size) / step
            noise += _NEGLIGIBLE * value / min(scale, 1)
            found.append(Slope(measured, products.sum(), size, noise, noise))
    # Two steps that miss the prediction by the same amount are both accurate.
    estimates = [
        b._replace(doubt=b.doubt + abs((a.measured - a.predicted) - (b.measured - b.predicted)))
        for a, b in pairwise(found)
    ]
    return min(estimates, key=lambda estimate: estimate.doubt, default=None)
