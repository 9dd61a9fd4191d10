"""The zeros with which the sums in a backward loop begin.

A large weight's gradient is in fresh memory at each run. On a CPU, XLA would take a page fault for
every 4 kB that it clears there, and the native library needs several times less time.
"""

from collections.abc import Sequence

from gradkit._core import Aval, Leaves
from gradkit._jaxpr import Lowering, define, zeros_of_type
from gradkit.recurrence._backends import cleared_arrays
from gradkit.recurrence._schedule import Target

_LARGE = 2**20  # entries


def zero_sums(avals: Sequence[Aval]) -> Leaves:
    """Zeros of these types. Each has an equation of its own, which is dropped if it is not read."""
    return [
        _zeros_p.bind(aval=aval)[0]
        if isinstance(aval.size, int) and aval.size >= _LARGE
        else zeros_of_type(aval)
        for aval in avals
    ]


def _plain_zeros(*, aval: Aval) -> Leaves:
    return [zeros_of_type(aval)]


def _lower(lowering: Lowering, *, aval: Aval) -> Leaves:
    return cleared_arrays([aval], Target.of(lowering)) or _plain_zeros(aval=aval)


_zeros_p = define(
    "gradkit_zeros",
    impl=_plain_zeros,
    abstract_eval=lambda *, aval: [aval],
    lower=_lower,
    composite=True,
)
