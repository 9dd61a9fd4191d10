"""The gap between a rule's slope and the function's, along one direction, with an error bar.

No one step suits every function, so central differences are taken at a ladder of steps. Long
steps err by curvature, and short ones by rounding. How neighbouring rungs disagree measures both.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from gradkit.diagnose._check._subject import Subject, rms, wide

# Not a power of two, whose steps would share their rounding errors.
RATIO = 2.3
_MOST_RUNGS = 44
_NOISY_RUNGS = 4


@dataclass(frozen=True)
class Slope:
    """What differences say along one direction.

    Attributes:
        gap: The function's slope less the rule's.
        error: How far `gap` may be off. Infinite if no step was of use.
        kink: The part of `error` that is a difference between the two one-sided slopes.
        step: The step that gave `gap`.
        noise: How much the function varies between the closest inputs, beyond its slope.
        rough: Whether that is a jump or chaos: far too much for rounding, or too regular.
        swing: The most that any step changed the function, which may be large at a slope of 0.
        agrees_elsewhere: Whether longer steps side with the rule, as they do when the function
            rounds inside, and is flat between the jumps.
    """

    gap: float
    error: float
    kink: float
    step: float
    noise: float
    rough: bool
    swing: float
    agrees_elsewhere: bool


def ladder(subject: Subject, leaf: int, relative: bool) -> np.ndarray:
    """Steps from about the input's size, or 1 if that is more, down to a few rounding errors."""
    size = 1.0 if relative else rms(subject.point[leaf]) or 1.0
    eps = float(jnp.finfo(subject.dtypes[leaf]).eps)
    longest, shortest = max(size, 1.0), max(8 * eps, subject.eps, 1e-9) * size
    count = int(np.clip(np.log(longest / shortest) / np.log(RATIO) + 2, 7, _MOST_RUNGS))
    return shortest * RATIO ** np.arange(count)[::-1]


def differences(subject: Subject, leaf: int, direction: np.ndarray, step: float) -> list[float]:
    """The gap, half the difference of the one-sided gaps, and the larger change."""
    changes, misses = [], []
    for sign in (1, -1):
        value = subject.moved(leaf, sign * step * direction)
        changes.append(subject.change(leaf, value))
        # The step that was really taken, after rounding, is what the rule must account for.
        predicted = np.sum(subject.grads[leaf] * (wide(value) - subject.point[leaf])).real
        misses.append(changes[-1] - predicted)
    ahead, behind = misses
    return [(ahead - behind) / (2 * step), (ahead + behind) / (2 * step), max(map(abs, changes))]


def slope(subject: Subject, leaf: int, direction: np.ndarray, steps: np.ndarray) -> Slope:
    """Takes differences at every step, and trusts the best that all shorter ones bear out."""
    odd, even, swings = np.array([differences(subject, leaf, direction, h) for h in steps]).T
    misses = np.maximum(np.abs(odd), np.abs(even)) * steps
    gaps = _extrapolated(odd, 2, 4)
    kinks, steps = np.abs(_extrapolated(even, 1, 3)), steps[2:]
    jumps = np.abs(np.diff(gaps))
    seen = np.r_[(jumps * steps[1:])[-_NOISY_RUNGS:], (kinks * steps)[-2:] / 4]
    noise = max(subject.rounding, np.max(seen[np.isfinite(seen)], initial=0.0))
    # The jump to the longer step holds far more curvature than this rung has, and the jump to
    # the shorter one holds more noise.
    spread = np.maximum(np.r_[jumps[0], jumps] / 16, np.r_[jumps, jumps[-1]] / 2)
    errors = np.nan_to_num(spread + kinks / 2 + noise / steps, nan=np.inf, posinf=np.inf)

    def borne_out(i: int) -> bool:
        apart = np.abs(gaps[i] - gaps[i:]) > 3 * (errors[i] + errors[i:])
        return not apart.any() and bool(np.isfinite(errors[i:]).all())

    best = min(filter(borne_out, range(len(gaps))), key=errors.__getitem__, default=-1)
    rounding = subject.rounding + subject.eps * subject.size
    # A jump is as high for one short step as for the next.
    runs = np.lib.stride_tricks.sliding_window_view(misses, 3)[best:]
    jumps_here = runs.min(1) > np.maximum(0.8 * runs.max(1), 10 * rounding)
    claimed = abs(np.sum(subject.grads[leaf] * direction).real)
    close = np.abs(gaps) + spread < 0.3 * min(abs(gaps[best]), claimed)
    return Slope(
        gap=float(gaps[best]),
        error=float(errors[best]),
        kink=float(kinks[best]),
        step=float(steps[best]),
        noise=float(noise),
        rough=bool(noise > 1000 * rounding or jumps_here.any()),
        swing=float(np.max(swings[np.isfinite(swings)], initial=0.0)),
        agrees_elsewhere=bool(close.any()),
    )


def _extrapolated(values: np.ndarray, *powers: int) -> np.ndarray:
    """Richardson's method: removes the errors that grow as these powers of the step."""
    for power in powers:
        values = (RATIO**power * values[1:] - values[:-1]) / (RATIO**power - 1)
    return values
