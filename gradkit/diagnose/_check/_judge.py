"""The verdict on the gradient of one input: pass, fail or inconclusive.

A rule fails only if its gap to the finite differences is several error bars wide, and no kink or
rounding inside the function can explain it. It passes only if the gap and its error bar together
are within the tolerance. Everything between is inconclusive.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from gradkit._core import Value, displaced, extrapolated, norm
from gradkit.diagnose._check._discrepancy import (
    RATIO,
    Discrepancy,
    Ladder,
    discrepancies,
    discrepancy,
    ladder_for,
    quotients,
)
from gradkit.diagnose._check._objective import Objective, random_direction

Status = Literal["pass", "fail", "inconclusive"]

# A gap must be this many error bars wide to be held against a rule.
_ERROR_BARS = 5
# Up to this many elements are tried one by one in the search for the worst.
_ONE_BY_ONE = 128

_KINK = (
    "The function has a kink or a jump at or near this point, or varies too fast to follow. "
    "Check at another point."
)
_NOISE = (
    "Rounding hides the slope. Check a smaller part of the function, remove any large constant "
    "from its result, or use a wider dtype."
)
_FLAT = "The function is flat within max_step, and the rule is not. It may round inside."
_NO_ROOM = "max_step leaves no room for steps that are longer than the input's rounding errors."
_ROUNDED = (
    "The rules are right when all is computed in float32, but rounding to the function's own "
    "dtypes changes the gradient by {:.2g}%. Pass a larger rtol if that will do."
)
_OVERFLOW = (
    "The rules are right when all is computed in float32, but in the function's own dtypes the "
    "gradient is not finite. gk.find_nan names the line."
)
_STAIRS = "Long steps agree with the rule, and short ones do not: the function rounds inside."


class Tolerances(NamedTuple):
    """Bounds on the relative gap between a rule and finite differences.

    Attributes:
        allowed: A gap that is shown to be larger than this fails.
        proven: A gap that is shown to be smaller than this passes.
    """

    allowed: float
    proven: float


@dataclass(frozen=True)
class Verdict:
    """The result for one input. Its fields are those of `GradReport` with the same names."""

    status: Status
    error: float
    reason: str = ""
    index: tuple[int, ...] | None = None
    analytic: Any = None
    numeric: Any = None


def judge(
    objective: Objective, leaf: int, tolerances: Tolerances, rng: np.random.Generator
) -> Verdict:
    """Checks the gradient of the input at index `leaf` along a few directions.

    It first moves all elements by about the same distance. If that is inconclusive, it moves each
    in proportion to its own size.
    """
    x, grad = objective.point[leaf], objective.grads[leaf]
    if not np.isfinite(grad).all():
        return _not_finite(objective, leaf)
    first = None
    for relative in (False, True):
        scale = np.where(x == 0, np.abs(x).mean() or 1.0, np.abs(x)) if relative else 1.0
        # An error that all elements share adds up along the gradient. Random signs may cancel it.
        uphill = np.where(grad == 0, 1, np.conj(np.sign(grad))) * np.abs(random_direction(rng, x))
        others = [
            random_direction(rng, x) for _ in range(2 if x.size > 1 or np.iscomplexobj(x) else 0)
        ]
        verdicts = []
        for direction in (uphill, *others):
            ladder = ladder_for(objective, leaf, scale * direction, relative)
            verdicts.append(_along(objective, leaf, scale * direction, ladder, tolerances))
            if verdicts[-1].status == "fail":
                return verdicts[-1]
        worst = max(verdicts, key=lambda verdict: (verdict.status != "pass", verdict.error))
        if worst.status == "pass":
            return _in_own_dtypes(objective, leaf, worst, tolerances)
        # Shorter steps would only stay between the jumps.
        if any(verdict.reason in (_STAIRS, _FLAT) for verdict in verdicts):
            return worst
        first = first or worst
    assert first is not None
    return first


def _along(
    objective: Objective,
    leaf: int,
    direction: np.ndarray,
    ladder: Ladder,
    tolerances: Tolerances,
) -> Verdict:
    """The verdict along one direction, which has the shape of the input."""
    if not len(ladder.steps):
        return Verdict("inconclusive", np.inf, _NO_ROOM)
    terms = objective.grads[leaf] * direction
    claimed = terms.sum().real
    size, rule_noise = max(norm(terms), abs(claimed)), norm(objective.grads_noise[leaf] * direction)
    # In a narrow float, the nudges that measure the noise are long enough to change the gradient.
    is_zero = size <= (1 if objective.is_narrow else _ERROR_BARS) * rule_noise

    def is_wrong(found: Discrepancy) -> bool:
        return abs(found.gap) > _ERROR_BARS * (found.error + rule_noise) + tolerances.allowed * size

    def is_flat(found: Discrepancy) -> bool:
        return found.largest_change <= _ERROR_BARS * found.noise and not found.rough

    def has_slope(found: Discrepancy) -> bool:
        """A function that rounds inside has none between its jumps."""
        return abs(found.gap + claimed) > 0.01 * abs(found.gap)

    def is_settled(found: Discrepancy) -> bool:
        """Whether longer steps would tell nothing more."""
        if is_wrong(found):
            return len(found.tried) >= ladder.wary and has_slope(found)
        if is_zero and is_flat(found):
            return False
        close = abs(found.gap) <= tolerances.allowed * size
        if close and abs(found.gap) + found.error <= tolerances.proven * size:
            return True
        return _is_kinked(found) or found.step < found.tried[3]

    for found in discrepancies(objective, leaf, direction, ladder.steps, ladder.near):
        if not np.isfinite(found.error):
            return Verdict("inconclusive", np.inf, "The function is not finite on both sides.")
        if is_settled(found):
            break
    gap = abs(found.gap)
    if is_wrong(found):
        if found.agrees_elsewhere:
            return Verdict("inconclusive", gap / size, _STAIRS)
        if ladder.is_cut and not has_slope(found):
            return Verdict("inconclusive", gap / size, _FLAT)
        # Cancellation inside can look rough too, but then the gap is small and very steady.
        steady = 10 * _ERROR_BARS * found.error < gap < size / 5
        shift = found.step * direction
        if (found.rough and not steady) or gap < _kink_bound(objective, leaf, shift) / found.step:
            return Verdict("inconclusive", gap / max(size, gap), _KINK)
        if objective.is_narrow and gap < 2 * _swing(objective, leaf, direction, found.tried[-1]):
            return Verdict("inconclusive", gap / max(size, gap), _KINK)
        return _worst_element(objective, leaf, direction, found, gap / max(size, gap))
    if is_zero:
        # A gradient of zero has no size of its own to be judged by.
        if is_flat(found):
            return Verdict("pass", 0.0)
        size = max(found.largest_change / found.tried[0], objective.size / ladder.reach)
    error = (gap + found.error) / size if size else np.inf
    if error <= tolerances.proven:
        return Verdict("pass", error)
    if _is_kinked(found) or found.rough:
        return Verdict("inconclusive", error, _KINK)
    held_back = ladder.is_cut and not is_settled(found)
    return Verdict("inconclusive", error, _NOISE + " A larger max_step may help too." * held_back)


def _is_kinked(found: Discrepancy) -> bool:
    return found.kink > found.error and found.kink * found.step > 10 * found.noise


def _in_own_dtypes(
    objective: Objective, leaf: int, passed: Verdict, tolerances: Tolerances
) -> Verdict:
    """The verdict on a gradient that has passed in float32, once its own rounding is counted."""
    if objective.own_grads is None:
        return passed
    own, wide = objective.own_grads[leaf], objective.grads[leaf]
    gap, size = norm(own - wide), norm(wide)
    if size < gap / 100:  # a gradient of zero has no size of its own to be judged by
        size = max(objective.size, objective.magnitude) / (norm(objective.point[leaf]) or 1.0)
    error = passed.error + (gap / size if size else np.inf if gap else 0.0)
    if error <= tolerances.proven:
        return Verdict("pass", error)
    if not np.isfinite(own).all():
        return Verdict("inconclusive", np.inf, _OVERFLOW)
    return Verdict("inconclusive", error, _ROUNDED.format(100 * error))


def _kink_bound(objective: Objective, leaf: int, shift: np.ndarray) -> float:
    """The most that kinks within `shift` could add to a difference, judged from the rule.

    Kinks in many elements may cancel in the function's value. In the gradient they cannot.
    """

    def second_difference(shift: np.ndarray) -> np.ndarray:
        x = objective.inputs[leaf]
        above, below = (objective.grad_at(leaf, displaced(x, s * shift)) for s in (1, -1))
        return above + below - 2 * objective.grads[leaf]

    # Plain curvature grows as the step squared, and is taken out.
    rest = second_difference(shift) - second_difference(RATIO * shift) / RATIO**2
    return float(np.nan_to_num(np.abs(rest * shift).sum(), nan=np.inf))


def _swing(objective: Objective, leaf: int, direction: np.ndarray, step: float) -> float:
    """How much the rule's slope changes within a step, which in a narrow float is never short."""
    x, grad = objective.inputs[leaf], objective.grads[leaf]
    moved = (objective.grad_at(leaf, displaced(x, s * step * direction)) for s in (1, -1))
    return max(norm((each - grad) * direction) for each in moved)


def _units(x: np.ndarray) -> tuple[complex, ...]:
    return (1, 1j) if np.iscomplexobj(x) else (1,)


def _nonzero_at(x: np.ndarray, flat: Value, value: Value) -> np.ndarray:
    direction = np.zeros(x.size, x.dtype)
    direction[flat] = value
    return direction.reshape(x.shape)


def _worst_element(
    objective: Objective,
    leaf: int,
    direction: np.ndarray,
    found: Discrepancy,
    error: float,
) -> Verdict:
    """A failing verdict that names the element with the largest gap, found by bisection."""
    x, grad, flat = objective.point[leaf], objective.grads[leaf], np.ravel(direction)

    def gap(elements: Value, values: Value) -> float:
        along = _nonzero_at(x, elements, values)
        long, short = (quotients(objective, leaf, along, found.step * r)[0] for r in (RATIO, 1))
        return float(np.nan_to_num(abs(extrapolated(long, short, RATIO, 2))))

    def own_gap(i: int) -> float:
        return sum(gap(i, unit * abs(flat[i])) for unit in _units(x)) / abs(flat[i])

    suspects = np.arange(x.size)
    while len(suspects) > _ONE_BY_ONE:
        suspects = max(np.array_split(suspects, 2), key=lambda half: gap(half, flat[half]))
    worst = max({*suspects, *np.argsort(np.abs(grad), axis=None)[-8:]}, key=own_gap)
    size, analytic = abs(flat[worst]), grad.ravel()[worst]
    numeric = analytic + sum(
        np.conj(unit)
        * discrepancy(objective, leaf, _nonzero_at(x, worst, unit * size), found.tried).gap
        / size
        for unit in _units(x)
    )
    index = tuple(map(int, np.unravel_index(worst, x.shape)))
    return Verdict("fail", error, "", index, analytic, numeric)


def _not_finite(objective: Objective, leaf: int) -> Verdict:
    """The verdict on an infinite or NaN gradient, which fails only if the function is smooth."""
    x, grad = objective.point[leaf], objective.grads[leaf]
    worst = int(np.argmin(np.isfinite(grad)))
    index = tuple(map(int, np.unravel_index(worst, x.shape)))
    direction = _nonzero_at(x, worst, 1)
    ladder = ladder_for(objective, leaf, direction, relative=False)
    if not len(steps := ladder.steps[-ladder.wary :]):
        return Verdict("inconclusive", np.inf, _NO_ROOM)
    objective.grads[leaf] = np.zeros_like(grad)
    found = discrepancy(objective, leaf, direction, steps)
    objective.grads[leaf] = grad
    advice = "gk.find_nan names the line."
    if found.error <= 0.01 * max(abs(found.gap), found.largest_change / steps[0]):
        reason = f"The gradient is not finite, though the function is smooth here. {advice}"
        return Verdict("fail", np.inf, reason, index, grad[index], found.gap)
    reason = f"The gradient is not finite, and the function has no clear slope here. {advice}"
    return Verdict("inconclusive", np.inf, reason, index, grad[index])
