"""A Jacobian by finite differences: central ones, except at a limit, a kink or a jump.

A central difference across a limit gives half the slope, and across a jump a huge one. Known limits
are never crossed. Others show as a disagreement between the two sides, and a second step on each
side then tells which of them is smooth.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradkit._core import extrapolated, one_sided, step_taken

# The rounding error that a step of the simulation may have, relative to its result.
ROUNDING = 100 * float(np.finfo(np.float64).eps)


class Limits(NamedTuple):
    """The range of each entry of an argument, and where its differences start.

    Attributes:
        low, high: The range that a difference stays in, if it starts there, (n,).
        start: The entry itself, or the limit that it has missed by rounding, (n,).
    """

    low: np.ndarray
    high: np.ndarray
    start: np.ndarray


def jacobian(
    fn: Callable[[], np.ndarray],
    x: np.ndarray,
    entries: np.ndarray,
    middle: np.ndarray,
    steps: np.ndarray,
    limits: Limits,
    clamped: int = 0,
) -> np.ndarray:
    """The derivatives (n, m) of `fn()` by n `entries` of `x`, a vector that `fn` reads when called.

    Args:
        middle: `fn()` at `x` itself, (m,).
        steps: The step of the differences for each entry of `x`.
        clamped: The number of leading results that are constant beyond a limit. A kink in one of
            them gets the slope of the side where it varies, and any other kink the mean of both.
    """

    def at(i: int, value: float) -> np.ndarray:
        x[entries[i]] = value
        result = fn()
        x[entries[i]] = kept[i]
        return result

    low, high, start = (part[entries] for part in limits)
    kept, steps = x[entries], step_taken(start, steps[entries])
    inside = (low <= start) & (start <= high)
    inwards = inside * ((start - steps < low).astype(int) - (start + steps > high))
    up, down = np.zeros((2, entries.size, middle.size))
    for i, (value, step, sign) in enumerate(np.c_[start, steps, inwards].tolist()):
        if sign:
            first, step = middle if value == kept[i] else at(i, value), sign * step
            near, far = (one_sided(at(i, value + h), first, h) for h in (step, 2 * step))
            up[i] = down[i] = extrapolated(far, near, 2, 1)
            if sides_disagree(near[None], far[None], first, abs(step)).any():
                # The step may jump at the limit itself, so only points inside it are used.
                first = at(i, value + step)
                near, far = (one_sided(at(i, value + step + h), first, h) for h in (step, 2 * step))
                # These are the slopes at 1.5 and 2 steps from the limit.
                up[i] = down[i] = extrapolated(far, near, 2 / 1.5, 1)
        else:
            up[i] = one_sided(at(i, value + step), middle, step)
            down[i] = one_sided(at(i, value - step), middle, -step)

    slopes, apart = (up + down) / 2, sides_disagree(up, down, middle, steps[:, None])
    for i in np.flatnonzero(apart.any(1)).tolist():
        wider = [one_sided(at(i, start[i] + h), middle, h) for h in (2 * steps[i], -2 * steps[i])]
        slopes[i] = _across_kink(np.stack([up[i], down[i]]), np.stack(wider), apart[i], clamped)
    return slopes


def sides_disagree(
    up: np.ndarray, down: np.ndarray, middle: np.ndarray, steps: np.ndarray | float
) -> np.ndarray:
    """Where the two sides' quotients (n, m) differ by more than curvature and rounding explain."""
    slack = np.abs(up + down)
    slack += 1e-3 * slack.max(1, keepdims=True)
    slack *= 1e-3
    slack += ROUNDING / steps * np.abs(middle)
    return np.abs(up - down) > slack


def _across_kink(near: np.ndarray, far: np.ndarray, apart: np.ndarray, clamped: int) -> np.ndarray:
    """One entry's slopes (m,), from the side on which the function is smooth.

    Args:
        near, far: The forward and the backward quotients (2, m), over one step and over two.
        apart: For which results the two sides disagree, (m,).
    """
    change = np.abs(far - near)[:, apart] / np.abs(near[0] - near[1])[apart]
    # Curvature alone changes the slope on each side by half of what the two sides differ by.
    smooth = change.max(1) < 0.01
    if smooth.all():
        constant = ((near == 0) & apart)[:, :clamped].sum(1)
        smooth = constant == constant.min()
    if smooth.any():
        return extrapolated(far, near, 2, 1)[smooth].mean(0)
    # Across a jump a quotient is the jump over the step. The second step has the slope beyond it.
    beyond = 2 * far - near
    jumps = np.abs(near[:, apart]).max(1) > 2 * np.abs(beyond[:, apart]).max(1)
    return np.where(jumps[:, None], beyond, near).mean(0)
