"""Pass, fail or inconclusive, for one input."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from gradkit.diagnose._check._differences import RATIO, Slope, differences, ladder, slope
from gradkit.diagnose._check._subject import Subject, norm, signs

Status = Literal["pass", "fail", "inconclusive"]

# A gap must be this many error bars wide to be held against a rule.
_SURE = 5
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
_STAIRS = "Long steps agree with the rule, and short ones do not: the function rounds inside."


class Tolerances(NamedTuple):
    """Relative gaps: one that may be shown and still pass, and one that must be ruled out."""

    allowed: float
    proven: float


@dataclass(frozen=True)
class Verdict:
    """`error` is the relative gap that was found, or could not be ruled out."""

    status: Status
    error: float
    reason: str = ""
    index: tuple[int, ...] | None = None
    analytic: Any = None
    numeric: Any = None


def judge(subject: Subject, leaf: int, tolerances: Tolerances, rng: np.random.Generator) -> Verdict:
    """Tries steps of one size for all elements, and then steps in proportion to each."""
    x, grad = subject.point[leaf], subject.grads[leaf]
    if not np.isfinite(grad).all():
        return _not_finite(subject, leaf)
    first = None
    for relative in (False, True):
        scale = np.where(x == 0, np.abs(x).mean() or 1.0, np.abs(x)) if relative else 1.0
        # Uphill, an error that all elements share adds up, where random signs might cancel it.
        uphill = np.where(grad == 0, 1, np.conj(np.sign(grad))) * np.abs(signs(rng, x))
        others = [signs(rng, x) for _ in range(2 if x.size > 1 or np.iscomplexobj(x) else 0)]
        steps, verdicts = ladder(subject, leaf, relative), []
        for direction in (uphill, *others):
            verdicts.append(_along(subject, leaf, scale * direction, steps, tolerances))
            if verdicts[-1].status == "fail":
                return verdicts[-1]
        worst = max(verdicts, key=lambda verdict: (verdict.status != "pass", verdict.error))
        if worst.status == "pass":
            return worst
        first = first or worst
    assert first is not None
    return first


def _along(
    subject: Subject, leaf: int, direction: np.ndarray, steps: np.ndarray, tolerances: Tolerances
) -> Verdict:
    found, terms = slope(subject, leaf, direction, steps), subject.grads[leaf] * direction
    if not np.isfinite(found.error):
        return Verdict("inconclusive", np.inf, "The function is not finite on both sides.")
    size = max(norm([terms]), abs(terms.sum().real))
    gap = abs(found.gap)
    own = norm([subject.grads_noise[leaf] * direction])
    if gap > _SURE * (found.error + own) + tolerances.allowed * size:
        if found.agrees_elsewhere:
            return Verdict("inconclusive", gap / size, _STAIRS)
        # Cancellation inside can look rough too, but then the gap is small and very steady.
        steady = 10 * _SURE * found.error < gap < size / 5
        if (found.rough and not steady) or gap < _bend(
            subject, leaf, found.step * direction
        ) / found.step:
            return Verdict("inconclusive", gap / max(size, gap), _KINK)
        return _worst_element(subject, leaf, direction, steps, found, gap / max(size, gap))
    if size <= _SURE * own:
        # A gradient of zero has no size of its own to be judged by.
        if found.swing <= _SURE * found.noise and not found.rough:
            return Verdict("pass", 0.0)
        size = max(found.swing, subject.size) / steps[0]
    error = (gap + found.error) / size if size else np.inf
    if error <= tolerances.proven:
        return Verdict("pass", error)
    kinked = found.kink > found.error and found.kink * found.step > 10 * found.noise
    return Verdict("inconclusive", error, _KINK if kinked or found.rough else _NOISE)


def _bend(subject: Subject, leaf: int, shift: np.ndarray) -> float:
    """The most that kinks within a step could add to a difference, by the rule's own account.

    Kinks in many elements may cancel in the function's value. Here they cannot.
    """

    def bend(shift: np.ndarray) -> np.ndarray:
        ahead, behind = (subject.grad_at(leaf, subject.moved(leaf, s * shift)) for s in (1, -1))
        return ahead + behind - 2 * subject.grads[leaf]

    # Plain curvature grows as the step squared, and is taken out.
    rest = bend(shift) - bend(RATIO * shift) / RATIO**2
    return float(np.nan_to_num(np.abs(rest * shift).sum(), nan=np.inf))


def _units(x: np.ndarray) -> tuple[complex, ...]:
    return (1, 1j) if np.iscomplexobj(x) else (1,)


def _at(x: np.ndarray, flat: Any, value: Any) -> np.ndarray:
    direction = np.zeros(x.size, x.dtype)
    direction[flat] = value
    return direction.reshape(x.shape)


def _worst_element(
    subject: Subject,
    leaf: int,
    direction: np.ndarray,
    steps: np.ndarray,
    found: Slope,
    error: float,
) -> Verdict:
    x, grad, flat = subject.point[leaf], subject.grads[leaf], np.ravel(direction)

    def gap(elements: Any, values: Any) -> float:
        along = _at(x, elements, values)
        long, short = (differences(subject, leaf, along, found.step * r)[0] for r in (RATIO, 1))
        return float(np.nan_to_num(abs(RATIO**2 * short - long)))

    def own_gap(i: int) -> float:
        return sum(gap(i, unit * abs(flat[i])) for unit in _units(x)) / abs(flat[i])

    suspects = np.arange(x.size)
    while len(suspects) > _ONE_BY_ONE:
        suspects = max(np.array_split(suspects, 2), key=lambda half: gap(half, flat[half]))
    worst = max({*suspects, *np.argsort(np.abs(grad), axis=None)[-8:]}, key=own_gap)
    size, analytic = abs(flat[worst]), grad.ravel()[worst]
    numeric = analytic + sum(
        np.conj(unit) * slope(subject, leaf, _at(x, worst, unit * size), steps).gap / size
        for unit in _units(x)
    )
    index = tuple(map(int, np.unravel_index(worst, x.shape)))
    return Verdict("fail", error, "", index, analytic, numeric)


def _not_finite(subject: Subject, leaf: int) -> Verdict:
    """Such a gradient is wrong where the function is smooth. At a kink no value is right."""
    x, grad = subject.point[leaf], subject.grads[leaf]
    worst = int(np.argmin(np.isfinite(grad)))
    index = tuple(map(int, np.unravel_index(worst, x.shape)))
    subject.grads[leaf] = np.zeros_like(grad)
    steps = ladder(subject, leaf, relative=False)
    found = slope(subject, leaf, _at(x, worst, 1), steps)
    subject.grads[leaf] = grad
    advice = "gk.find_nan names the line."
    if found.error <= 0.01 * max(abs(found.gap), found.swing / steps[0]):
        reason = f"The gradient is not finite, though the function is smooth here. {advice}"
        return Verdict("fail", np.inf, reason, index, grad[index], found.gap)
    reason = f"The gradient is not finite, and the function has no clear slope here. {advice}"
    return Verdict("inconclusive", np.inf, reason, index, grad[index])
