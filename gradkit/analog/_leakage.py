"""Leakage: the chance that noise exceeds half a step, 1 / (2 * precision), of the grid."""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import jax
import numpy as np

from gradkit.rules._settings import positive, setting

_KINDS = ("gaussian", "laplace", "uniform", "poisson")


class NoiseLevel(NamedTuple):
    """Three numbers, of which any two fix the third."""

    width: Any
    leakage: Any
    precision: Any


def solve_noise(
    kind: str, *, width: Any = None, leakage: Any = None, precision: Any = None
) -> NoiseLevel:
    """Finds whichever of the three is left out.

    Args:
        kind: "gaussian", "laplace", "uniform" or "poisson". The last takes known numbers only.
        width: In that order: the standard deviation, the scale, high - low, or the mean count
            per step of the grid.
        leakage: Strictly between 0 and 1. Poisson noise grows with |x|; its leakage is that at
            |x| = 1, with the count taken as continuous.
        precision: Levels per unit. A solved one may be fractional.

    Example:
        >>> print(gk.analog.solve_noise("uniform", leakage=0.5, precision=16).width)
        0.125
    """
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {', '.join(_KINDS)}, but is {kind!r}.")
    given = {"width": width, "leakage": leakage, "precision": precision}
    named = [name for name, value in given.items() if value is not None]
    if len(named) != 2:
        raise ValueError(
            "Give exactly two of width, leakage and precision, "
            f"not {' and '.join(named) or 'none'}."
        )
    width, precision = (
        None if given[n] is None else positive(n, given[n]) for n in ("width", "precision")
    )
    if leakage is not None:
        leakage = setting(
            "leakage", leakage, "strictly between 0 and 1", lambda v: (v > 0) & (v < 1)
        )
    traced = any(isinstance(value, jax.Array) for value in (width, leakage, precision))
    if kind == "poisson":
        if traced or any(map(np.ndim, (width, leakage, precision))):
            raise TypeError("Solving for Poisson noise takes numbers that are known when tracing.")
        return _solve_poisson(width, leakage, precision)

    xp: Any = jax.numpy if traced else np
    special = import_module("jax.scipy.special" if traced else "scipy.special")
    # `reach` is half a step of the grid, in widths.
    if leakage is None:
        reach = 1 / (2 * precision * width)
        if kind == "gaussian":
            return NoiseLevel(width, special.erfc(reach / math.sqrt(2)), precision)
        leakage = xp.exp(-reach) if kind == "laplace" else xp.maximum(1 - 2 * reach, 0)
        return NoiseLevel(width, leakage, precision)
    if kind == "gaussian":
        reach = -special.ndtri(leakage / 2)
    else:
        reach = -xp.log(leakage) if kind == "laplace" else (1 - leakage) / 2
    if width is None:
        return NoiseLevel(1 / (2 * precision * reach), leakage, precision)
    return NoiseLevel(width, leakage, 1 / (2 * width * reach))


def _poisson_leakage(width: float, precision: float) -> float:
    from scipy.special import gammaincc

    mean, half_step = width * precision, width / 2
    lower = mean - half_step + 1
    return 1 - gammaincc(mean + half_step + 1, mean) + (gammaincc(lower, mean) if lower > 0 else 0)


def _solve_poisson(width: Any, leakage: Any, precision: Any) -> NoiseLevel:
    if leakage is None:
        leakage = _poisson_leakage(width, precision)
    elif width is None:
        width = _root(lambda w: _poisson_leakage(w, precision) - leakage, "width", 1e-9)
    else:
        precision = _root(lambda p: _poisson_leakage(width, p) - leakage, "precision", 0.5)
    return NoiseLevel(width, leakage, precision)


def _root(excess: Callable[[float], float], name: str, least: float) -> float:
    from scipy.optimize import brentq

    if excess(least) * excess(1e9) > 0:
        raise ValueError(f"No {name} from {least:g} to 1e9 gives Poisson noise this leakage.")
    return math.exp(brentq(lambda log: excess(math.exp(log)), math.log(least), math.log(1e9)))
