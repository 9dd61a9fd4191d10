"""A label on each non-finite element, which says where it was born.

A label is a uint32, and of several the least is the one to blame. From the top bit down:

- whether the element is now an infinity rather than a NaN, since NaNs spread more surely;
- whether it was computed, came in as an argument, or is a constant such as a `-inf` mask;
- a stamp: the number of the operation in the run, or the element's index.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradkit._core import Value, is_inexact

CLEAN = np.uint32(0xFFFF_FFFF)
_INFINITE = np.uint32(1 << 31)
_CONSTANT = np.uint32(2 << 29)
_ARGUMENT = np.uint32(1 << 29)
_STAMP = np.uint32((1 << 29) - 1)
# A constant has no line of its own, and takes the stamp of the first operation on it.
_UNCLAIMED = _STAMP
# While the elements of one operation are told apart, all others have this added to their numbers.
_ELSEWHERE = 1 << 28
MOST_OPERATIONS = _ELSEWHERE - 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Labelled:
    """An array and its labels. None stands for all clean."""

    value: Value
    labels: Value = None

    def filled(self) -> "Labelled":
        """With an array of labels if it is of a type that could need them."""
        if self.labels is not None or not is_inexact(self.value):
            return self
        return Labelled(self.value, namespace(self.value).full(np.shape(self.value), CLEAN))

    def trimmed(self) -> "Labelled":
        """A concrete array, without labels if it is finite."""
        return Labelled(self.value) if self.labels is not None and is_finite(self.value) else self


def namespace(*values: Value) -> ModuleType:
    """`jax.numpy` if a value is traced, and otherwise NumPy, which compiles nothing."""
    return jnp if any(isinstance(x, jax.core.Tracer) for x in values) else np


def any_in(arrays: Sequence[Labelled]) -> bool:
    """Whether any of the arrays has labels."""
    return any(x.labels is not None for x in arrays)


def is_finite(value: Value) -> bool:
    """Whether a concrete array needs no labels."""
    return not is_inexact(value) or bool(np.isfinite(np.asarray(value)).all())


def constant(value: Value) -> Labelled:
    """Labels a literal, or an array that the function closes over."""
    if isinstance(value, jax.core.Tracer) or is_finite(value):
        return Labelled(value)
    nan, finite = np.isnan(np.asarray(value)), np.isfinite(np.asarray(value))
    labels = _CONSTANT | _UNCLAIMED | np.where(nan, np.uint32(0), _INFINITE)
    return Labelled(value, np.where(finite, CLEAN, labels))


def argument(value: Value, number: int, target: int) -> Labelled:
    """Labels an input of the program."""
    if is_finite(value):
        return Labelled(value)
    kind = np.where(np.isnan(value), np.uint32(0), _INFINITE | _ARGUMENT)
    labels = kind | _stamps(value.shape, 0, number, target)
    return Labelled(value, np.where(np.isfinite(value), CLEAN, labels))


def _stamps(shape: Sequence[int], first: int, clock: Value, target: Value) -> Array:
    xp = namespace(clock, target)
    index = xp.arange(first, first + np.prod(shape, dtype=int), dtype=np.uint32).reshape(shape)
    other = xp.where(target < 0, clock, clock + _ELSEWHERE).astype(np.uint32)
    return xp.where(clock == target, index, other)


def settle(out: Array, inherited: Array, first: int, clock: Value, target: Value) -> Array:
    """The labels of a result, given the least label that reaches each of its elements.

    Args:
        first: How many elements the operation's earlier results have.
        clock: The operation's number in the run.
        target: The number of the operation to stamp by index, or -1 to stamp all by number.
    """
    if namespace(out, inherited, clock, target) is np:
        return _settle(np, np.asarray(out), np.asarray(inherited), first, clock, target)
    return _traced_settle(jnp, out, inherited, first, clock, target)


def _settle(
    xp: ModuleType, out: Value, inherited: Value, first: int, clock: Value, target: Value
) -> Array:
    nan, stamp = xp.isnan(out), _stamps(out.shape, first, clock, target)
    # A constant infinity is there on purpose. The fault is in what makes a NaN of it.
    spoilt = nan & (inherited >= (_INFINITE | _CONSTANT))
    claimed = xp.where(inherited & _STAMP == _UNCLAIMED, _CONSTANT | stamp, inherited & ~_INFINITE)
    labels = xp.where(spoilt | (inherited == CLEAN), stamp, claimed)
    return xp.where(xp.isfinite(out), CLEAN, xp.where(nan, labels, labels | _INFINITE))


_traced_settle = jax.jit(_settle, static_argnums=(0, 3))


def blame(results: Sequence[Labelled]) -> int | None:
    """The stamp of the least label on concrete arrays, or None if they are finite."""
    labels = [np.asarray(r.labels).min(initial=CLEAN) for r in results if r.labels is not None]
    least = min(labels, default=CLEAN)
    return None if least == CLEAN else int(least & _STAMP)
