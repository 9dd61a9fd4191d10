"""The zeros with which the sums in a backward loop begin.

A large weight's gradient is in fresh memory at each run. On a CPU, XLA would take a page fault for
every 4 kB that it clears there, and the native library needs several times less time.
"""

from collections.abc import Sequence

from gradkit._core import Aval, Leaves, merge, select
from gradkit._jaxpr import Lowering, define, zeros_of_type
from gradkit.recurrence._backends import cleared_arrays
from gradkit.recurrence._schedule import Target

_LARGE = 2**20  # entries


def zero_sums(avals: Sequence[Aval]) -> Leaves:
    """Zeros of these types."""
    large = [isinstance(aval.size, int) and aval.size >= _LARGE for aval in avals]
    made = _zeros_p.bind(avals=tuple(select(avals, large))) if any(large) else []
    return merge(large, made, _plain_zeros(avals=select(avals, large, False)))


def _plain_zeros(*, avals: Sequence[Aval]) -> Leaves:
    return list(map(zeros_of_type, avals))


def _lower(lowering: Lowering, *, avals: Sequence[Aval]) -> Leaves:
    return cleared_arrays(avals, Target.of(lowering)) or _plain_zeros(avals=avals)


_zeros_p = define(
    "gradkit_zeros",
    impl=_plain_zeros,
    abstract_eval=lambda *, avals: list(avals),
    lower=_lower,
    composite=True,
)
