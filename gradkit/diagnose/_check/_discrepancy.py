"""The discrepancy between a rule's slope and the function's, along one direction.

What is differenced is the function's change less the change that the rule predicts for the step
really taken. So rounding the input adds no error, and a right rule gives a slope of zero.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from gradkit._core import (
    asymmetry,
    central,
    displaced,
    extrapolated_estimates,
    plain_estimates,
    step_ladder,
    step_taken,
)
from gradkit.diagnose._check._objective import Objective, rms

# Not a power of two, whose steps would share their rounding errors.
RATIO = 2.3
# The bounds on the number of steps. A narrow float has room for few between its rounding and 1.
_FEWEST, _FEWEST_NARROW, _MOST = 7, 4, 44
# The steps that are always taken reach this fraction of the input's size.
_NEAR = 0.06
# A function of tiny inputs may round them away, as exp(x) - 1 does. Steps this long show that.
_WARY = 0.01


@dataclass(frozen=True)
class Discrepancy:
    """What finite differences say about a rule along one direction.

    Attributes:
        gap: The function's slope less the rule's.
        error: How far `gap` may be off. It is infinite if no step was of use.
        kink: Half the difference between the two one-sided slopes, with curvature taken out.
        step: The step that gave `gap`.
        noise: How much the function varies between the closest inputs, beyond its slope.
        rough: Whether that noise is a jump or chaos: far too much for rounding, or too regular.
        largest_change: The most that any step changed the function. It may be large at a slope
            of zero.
        agrees_elsewhere: Whether longer steps side with the rule, as they do when the function
            rounds inside, and is flat between the jumps.
        tried: All the steps that were taken, longest first.
    """

    gap: float
    error: float
    kink: float
    step: float
    noise: float
    rough: bool
    largest_change: float
    agrees_elsewhere: bool
    tried: np.ndarray


@dataclass(frozen=True)
class Ladder:
    """The steps that may be taken along a direction, which are tried from the shortest up.

    Attributes:
        steps: Longest first. There are none if `max_step` leaves too little room.
        near: How many of the shortest are always tried.
        wary: How many are tried before a rule is called wrong.
        reach: The distance over which a slope of zero is judged.
        is_cut: Whether `max_step` has taken away the longest steps.
    """

    steps: np.ndarray
    near: int
    wary: int
    reach: float
    is_cut: bool


def ladder_for(objective: Objective, leaf: int, direction: np.ndarray, relative: bool) -> Ladder:
    """Steps from a few rounding errors up to the input's size, or 1 if that is more."""
    x, longest_element = objective.point[leaf], np.abs(direction).max()
    size = 1.0 if relative else rms(x) or 1.0
    eps = float(jnp.finfo(objective.inputs[leaf].dtype).eps)
    narrow, reach = objective.is_narrow, max(size, 1.0)
    shortest = max((1 if narrow else 8) * eps, objective.eps, 1e-9) * size
    # Rounding the moved input may take it a little further.
    limit = (objective.max_step * (1 - eps) - eps * np.abs(x).max() / 2) / longest_element

    def count(longest: float) -> int:
        return int(np.log(max(longest / shortest, 1)) / np.log(RATIO)) + 1

    fewest = _FEWEST_NARROW if narrow else _FEWEST
    wanted = min(max(count(reach), fewest), _MOST)
    most = min(wanted, count(limit)) if limit < np.inf else wanted
    steps = step_ladder(shortest, RATIO, most if most >= _FEWEST_NARROW else 0)
    near, wary = (min(max(count(h), fewest), most) for h in (_NEAR * size, _WARY))
    return Ladder(steps, near, max(near, wary), reach, most < wanted)


def quotients(objective: Objective, leaf: int, direction: np.ndarray, step: float) -> list[float]:
    """At one step: the gap, its asymmetry, and the larger of the function's two changes."""
    x, changes, residuals = objective.inputs[leaf], [], []
    for shift in (step * direction, -step * direction):
        changes.append(objective.change(leaf, displaced(x, shift)))
        residuals.append(changes[-1] - np.sum(objective.grads[leaf] * step_taken(x, shift)).real)
    above, below = residuals
    return [central(above, below, step), asymmetry(above, below, step), max(map(abs, changes))]


def discrepancy(
    objective: Objective, leaf: int, direction: np.ndarray, steps: np.ndarray
) -> Discrepancy:
    """The discrepancy that all these steps show."""
    return next(discrepancies(objective, leaf, direction, steps, len(steps)))


def discrepancies(
    objective: Objective, leaf: int, direction: np.ndarray, steps: np.ndarray, first: int
) -> Iterator[Discrepancy]:
    """The discrepancy that the `first` shortest steps show, and then with each longer one."""
    rows: list[list[float]] = []
    for step in steps[::-1]:
        rows.insert(0, quotients(objective, leaf, direction, step))
        if len(rows) >= first:
            yield _measured(objective, leaf, direction, steps[-len(rows) :], np.array(rows))


def _measured(
    objective: Objective, leaf: int, direction: np.ndarray, steps: np.ndarray, rows: np.ndarray
) -> Discrepancy:
    """Trusts the best step that all shorter ones confirm."""
    gaps, asymmetries, changes = rows.T
    if len(steps) < _FEWEST:  # too few to tell the noise from the curvature
        noise = objective.rounding
        found = plain_estimates(steps, gaps, noise / steps, RATIO, asymmetries)
    else:
        found, noise = extrapolated_estimates(steps, gaps, asymmetries, RATIO, objective.rounding)
    best = found.best_confirmed()
    gap, error = float(found.slopes[best]), float(found.errors[best])
    rounding = objective.rounding + objective.eps * objective.size
    # A jump is as high for one short step as for the next.
    residuals = np.maximum(np.abs(gaps), np.abs(asymmetries)) * steps
    runs = np.lib.stride_tricks.sliding_window_view(residuals, 3)[best:]
    jumps = runs.min(1) > np.maximum(0.8 * runs.max(1), 10 * rounding)
    claimed = abs(np.sum(objective.grads[leaf] * direction).real)
    close = np.abs(found.slopes) + found.truncation < 0.3 * min(abs(gap), claimed)
    return Discrepancy(
        gap=gap,
        error=np.inf if np.isnan(error) else error,
        kink=2 * float(found.kink[best]),
        step=float(found.steps[best]),
        noise=float(noise),
        rough=bool(noise > 1000 * rounding or jumps.any()),
        largest_change=float(np.max(changes[np.isfinite(changes)], initial=0.0)),
        agrees_elsewhere=bool(close.any()),
        tried=steps,
    )
