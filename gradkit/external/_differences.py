"""Derivatives by central differences, for outside code that has no rule.

The code is run in double precision if it accepts that, and the step suits the precision of its
results. One step is enough where the forward and the backward quotient agree. Where they do not,
as near a kink, a pole or the edge of the domain, shorter steps follow until two of them agree.
They also follow for a number that is much smaller than the step, and go down to its own size.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradkit._core import PyTree, TreeDef, displaced, in_double, is_inexact, select

# For each leaf of the arguments, whether its gradient is wanted. None stands for all.
Flags = Sequence[bool] | None

_RATIO, _SHORTER_STEPS, _FURTHER_STEPS = 16, 6, 24


def is_differences(rule: object) -> bool:
    """Whether what was given as a rule asks for finite differences."""
    return isinstance(rule, str) and rule == "differences"


class _Quotients(NamedTuple):
    """The forward and the backward quotients (rows, m) at one step, and their rounding error."""

    up: np.ndarray
    down: np.ndarray
    rounding: np.ndarray

    @property
    def central(self) -> np.ndarray:
        return (self.up + self.down) / 2

    @property
    def size(self) -> np.ndarray:
        return np.abs(self.up) + np.abs(self.down)


class Differences:
    """The derivatives of `fn(*args)`, a function of pytrees of NumPy arrays, at one point.

    Inside, each array is a matrix with a row for each example, and all rows move at once.

    Args:
        like: A pytree with the structure, shapes and kinds of number of the result.
        batched: Whether the first axis of every array counts independent examples.
    """

    def __init__(
        self, fn: Callable[..., PyTree], args: PyTree, like: PyTree, batched: bool
    ) -> None:
        self._structure: TreeDef
        self._out_structure: TreeDef
        self._given, self._structure = jax.tree.flatten(args)
        self._likes, self._out_structure = jax.tree.flatten(like)
        self._fn, self._inexact = fn, list(map(is_inexact, self._likes))
        self._rows = len((self._given + self._likes)[0]) if batched else 1
        self._failure: Exception | None = None
        with np.errstate(all="ignore"):
            self._point, outs = self._widest_point()
            self._centre = self._joined(outs)
            self._eps = self._precision(outs)
        # A power of two near the cube root of the precision. Code that is given float32 may round
        # to it inside, whatever it returns, so its step is longer than doubles would need.
        is_single = any(_eps(x) > 1e-10 for x in self._given if is_inexact(x))
        self._step = max(2.0 ** np.round(np.log2(self._eps) / 3), 2.0**-13 * is_single)

    @np.errstate(all="ignore")
    def vjp(self, dout: PyTree, wanted: Flags = None) -> PyTree:
        """The gradient of each argument, at two calls for each real number that is `wanted`."""
        weights = self._joined(select(jax.tree.leaves(dout), self._inexact))
        grads: list[np.ndarray | None] = [None] * len(self._point)
        for i, x in enumerate(self._given):
            if is_inexact(x) and (wanted is None or wanted[i]) and weights.any():
                grads[i] = self._gradient(i, weights).reshape(x.shape).astype(x.dtype)
        return self._structure.unflatten(grads)

    @np.errstate(all="ignore")
    def jvp(self, tangents: PyTree) -> PyTree:
        """The tangent of the result, at two calls."""
        moves = {
            i: self._matrix(t) for i, t in enumerate(jax.tree.leaves(tangents)) if is_inexact(t)
        }
        speeds = [np.abs(t) / _scale(self._matrix(self._point[i])) for i, t in moves.items()]
        speed = self._joined(speeds).max(1, keepdims=True, initial=0)

        def quotients(step: float) -> _Quotients:
            h = step / np.where(speed == 0, 1, speed)
            up, down = (
                (self._at({i: s * t for i, t in moves.items()}) - self._centre) / s for s in (h, -h)
            )
            return _Quotients(up, down, 4 * self._eps * np.abs(self._centre) / h)

        reach = self._joined([self._matrix(self._point[i]) * speed / t for i, t in moves.items()])
        sizes, outs = _sizes(reach).min(1, keepdims=True, initial=1), []
        slopes = self._slopes(quotients, sizes) if speed.any() else np.zeros_like(self._centre)
        for like, inexact in zip(self._likes, self._inexact, strict=True):
            part, slopes = np.split(slopes, [like.size // self._rows * inexact], 1)
            part = part if like.dtype.kind == "c" else part.real
            outs.append(part.reshape(like.shape).astype(like.dtype) if inexact else None)
        return self._out_structure.unflatten(outs)

    def _gradient(self, i: int, weights: np.ndarray) -> np.ndarray:
        """The gradient (rows, n) of `sum(weights * result)` by leaf i."""
        x, dtype = self._matrix(self._point[i]), self._point[i].dtype
        scale, used = _scale(x), weights != 0

        def total(terms: np.ndarray) -> np.ndarray:  # a result without weight may be infinite
            return np.where(used, terms, 0).sum(1, keepdims=True)

        noise = 4 * self._eps * total(np.abs(weights * self._centre))

        def quotient(j: int, unit: complex, step: float) -> np.ndarray:
            shift = np.zeros_like(x)
            shift[:, j] = unit * step * scale[:, j]
            change = total((weights * (self._at({i: shift}) - self._centre)).real)
            taken = in_double((x[:, [j]] + shift[:, [j]]).astype(dtype)) - x[:, [j]]
            return change / np.where(np.isinf(x[:, [j]]), step, (taken / unit).real)

        def quotients(j: int, unit: complex, step: float) -> _Quotients:
            up, down = quotient(j, unit, step), quotient(j, unit, -step)
            return _Quotients(up, down, noise / (step * scale[:, [j]]))

        gradient, sizes = np.zeros_like(x), _sizes(x)
        for j in range(x.shape[1]):
            for unit in (1, 1j) if x.dtype.kind == "c" else (1,):
                slopes = self._slopes(partial(quotients, j, unit), sizes[:, [j]])
                gradient[:, [j]] += np.conj(unit) * slopes
        return gradient

    def _slopes(self, quotients: Callable[[float], _Quotients], sizes: np.ndarray) -> np.ndarray:
        """The best estimate of each slope (rows, m), from the quotients at one or more steps.

        Args:
            sizes: For each row, the step (rows, 1) that moves some number by its own size.
        """
        self._failure, tolerance = None, min(32 * self._step, 0.01)
        ladder = [first := quotients(self._step)]
        largest = np.nan_to_num(first.size, posinf=0).max(1, keepdims=True, initial=0)
        slack = tolerance * first.size + 1e-7 * largest + first.rounding
        done = (np.abs(first.up - first.down) <= slack) & np.isfinite(first.size)
        further = np.floor(np.log(self._step / sizes) / np.log(_RATIO)).clip(0, _FURTHER_STEPS)
        # Seen from afar a tiny number is zero, where the two sides of any odd function agree.
        done &= (further == 0) | (first.size <= first.rounding)
        slopes, errors = first.central, np.where(done, 0.0, np.inf)
        while not done.all():
            longer = ladder[-1]
            ladder.append(shorter := quotients(self._step / _RATIO ** len(ladder)))
            gap = np.abs(longer.central - shorter.central)
            # Quotients that still grow have stepped over a pole. The error is NaN if all are zero.
            growth = np.maximum(shorter.size - longer.size, 0)
            error = (gap + growth) / np.maximum(longer.size, shorter.size)
            better = ~done & (error < np.minimum(errors, 0.1))
            slopes, errors = (
                np.where(better, longer.central, slopes),
                np.where(better, error, errors),
            )
            # Once the steps have agreed, a larger error means that noise has taken over.
            done |= (errors < 0.1) & (~better | (error < tolerance**2) | (gap <= shorter.rounding))
            done |= len(ladder) > _SHORTER_STEPS + further
        if len(ladder) > 1:  # at a jump or at the edge of the domain, one side may still be smooth
            for near, far in zip(ladder[1][:2], first[:2], strict=True):
                smooth = np.abs(near - far) <= tolerance * np.abs(far) + ladder[1].rounding
                extrapolated = far + (near - far) * _RATIO / (_RATIO - 1)
                slopes = np.where(smooth & np.isinf(errors), extrapolated, slopes)
        if self._failure is not None and np.isnan(slopes).any():
            raise self._failure
        return slopes

    def _at(self, shifts: dict[int, np.ndarray]) -> np.ndarray:
        """The results (rows, m) with some leaves moved, or NaN if the code refuses that point."""
        point = list(self._point)
        for i, shift in shifts.items():
            point[i] = displaced(point[i], shift.reshape(point[i].shape))
        try:
            return self._joined(self._results(point))
        except RuntimeError as error:
            self._failure = error
            return np.full_like(self._centre, np.nan)

    def _results(self, point: list[np.ndarray]) -> list[np.ndarray]:
        out = self._fn(*self._structure.unflatten([x.copy() for x in point]))
        return [np.array(y) for y in select(self._out_structure.flatten_up_to(out), self._inexact)]

    def _widest_point(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The arguments, as doubles if the code then gives the same results, and those results."""
        outs = self._results(self._given)
        narrow = [_eps(x) for x in self._given if is_inexact(x) and _eps(x) > 1e-10]
        if narrow:
            with suppress(RuntimeError):
                point = [in_double(x) if is_inexact(x) else x for x in self._given]
                wide = self._results(point)
                new, old = (np.nan_to_num(self._joined(ys)) for ys in (wide, outs))
                # Results that cancel to zero keep the rounding error of the arguments.
                size = np.abs(old).max(initial=0) or 1.0
                if new.shape == old.shape and np.abs(new - old).max(initial=0) <= 0.05 * size:
                    return point, wide
        return self._given, outs

    def _precision(self, outs: list[np.ndarray]) -> float:
        """The relative rounding error of the results, which may be float32 held in doubles."""
        eps = max(map(_eps, filter(is_inexact, [*self._point, *outs])), default=1.0)
        if eps < 1e-10 and _fits_single(self._centre):  # as round numbers do, so look beside them
            shifts = {
                i: 1e-9 * np.pi * _scale(x) for i, x in enumerate(self._point) if is_inexact(x)
            }
            if _fits_single(self._at(shifts)):
                return float(np.finfo(np.float32).eps)
        return eps

    def _matrix(self, x: np.ndarray) -> np.ndarray:
        return in_double(x).reshape(self._rows, x.size // self._rows)

    def _joined(self, leaves: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros((self._rows, 0)), *map(self._matrix, leaves)], 1)


def _eps(x: np.ndarray) -> float:
    return float(jnp.finfo(x.dtype).eps)


def _scale(x: np.ndarray) -> np.ndarray:
    """For each entry, the largest power of two that is not above its size, and at least 1."""
    return np.exp2(np.floor(np.log2(np.maximum(np.nan_to_num(np.abs(x), posinf=1), 1))))


def _sizes(x: np.ndarray) -> np.ndarray:
    """The size of each entry, or 1 for one that is larger, zero or not a number."""
    return np.where(np.abs(x) > 0, np.minimum(np.abs(x), 1), 1)


def _fits_single(x: np.ndarray) -> bool:
    return bool((x == x.astype(np.complex64)).all())
