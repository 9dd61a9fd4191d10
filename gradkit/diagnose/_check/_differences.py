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
        flat: Whether no step changed the function at all.
        swing: The function's mean slope over a long step, which may be large where its own is 0.
        agrees_elsewhere: Whether longer steps side with the rule, as they do when the function
            rounds inside, and is flat between the jumps.
    """

    gap: float
    error: float
    kink: float
    step: float
    flat: bool
    swing: float
    agrees_elsewhere: bool


def ladder(subject: Subject, leaf: int, relative: bool) -> np.ndarray:
    """Steps from half the input's size, or 1/2 if that is more, down to a few rounding errors."""
    size = 1.0 if relative else rms(subject.point[leaf]) or 1.0
    eps = float(jnp.finfo(subject.dtypes[leaf]).eps)
    longest, shortest = max(size, 1.0) / 2, max(8 * eps, 1e-9) * size
    count = int(np.clip(np.log(longest / shortest) / np.log(RATIO) + 1, 6, _MOST_RUNGS))
    return shortest * RATIO ** np.arange(count)[::-1]


def differences(subject: Subject, leaf: int, direction: np.ndarray, step: float) -> list[float]:
    """The gap, half the difference of the one-sided gaps, and the mean size of the slopes."""
    changes, misses = [], []
    for sign in (1, -1):
        value = subject.moved(leaf, sign * step * direction)
        changes.append(subject.change(leaf, value))
        # The step that was really taken, after rounding, is what the rule must account for.
        predicted = np.sum(subject.grads[leaf] * (wide(value) - subject.point[leaf])).real
        misses.append(changes[-1] - predicted)
    sums = misses[0] - misses[1], misses[0] + misses[1], abs(changes[0]) + abs(changes[1])
    return [total / (2 * step) for total in sums]


def slope(subject: Subject, leaf: int, direction: np.ndarray, steps: np.ndarray) -> Slope:
    """Takes differences at every step, and trusts the best that all shorter ones bear out."""
    odd, even, swings = np.array([differences(subject, leaf, direction, h) for h in steps]).T
    # Richardson's extrapolation removes the leading error: h^2 in one, h in the other.
    gaps = (RATIO**2 * odd[1:] - odd[:-1]) / (RATIO**2 - 1)
    kinks = np.abs(RATIO * even[1:] - even[:-1]) / (RATIO - 1)
    steps = steps[1:]

    jumps = np.abs(np.diff(gaps))
    seen = np.concatenate([(jumps * steps[1:])[-_NOISY_RUNGS:], (kinks * steps)[-2:] / 2])
    noise = max(subject.rounding, np.max(seen[np.isfinite(seen)], initial=0.0))
    spread = np.maximum(np.r_[jumps[0], jumps], np.r_[jumps, jumps[-1]])
    # Curvature makes the jump to the longer step 28 times this rung's own error.
    spread = np.maximum(spread / 8, np.r_[jumps, jumps[-1]])
    errors = np.nan_to_num(spread + kinks + noise / steps, nan=np.inf, posinf=np.inf)

    def borne_out(i: int) -> bool:
        apart = np.abs(gaps[i] - gaps[i:]) > 3 * (errors[i] + errors[i:])
        return not apart.any() and bool(np.isfinite(errors[i:]).all())

    best = min(filter(borne_out, range(len(gaps))), key=errors.__getitem__, default=-1)
    claimed = abs(np.sum(subject.grads[leaf] * direction).real)
    close = np.abs(gaps) + spread < 0.3 * min(abs(gaps[best]), claimed)
    return Slope(
        gap=float(gaps[best]),
        error=float(errors[best]),
        kink=float(kinks[best]),
        step=float(steps[best]),
        flat=not swings.any(),
        swing=float(np.max(swings[np.isfinite(swings)], initial=0.0)),
        agrees_elsewhere=bool(close.any()),
    )
