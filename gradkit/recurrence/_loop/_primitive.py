"""The equation that `gk.scan` leaves in a program.

It has the parameters and the meaning of JAX's scan, and holds the step unsplit. Every transform
turns it into more equations of the same kind, and the step is split only when the program is
lowered. Splitting therefore has to get values right, never derivatives, and a pass may rewrite the
step as it would that of a scan.

It has two more parameters. `memory_budget` is the number of bytes that splitting may use beyond its
fixed allowance. Differentiation raises it in proportion to what it has to store anyway. None turns
splitting off. `snapshots` is the number of carries that reverse mode stores, or None for all.
"""

from collections.abc import Callable, Sequence
from functools import partial

from gradkit._core import Aval, Carry, Leaves, PyTree
from gradkit._jaxpr import Halves, Lowering, Scan, ScanLike
from gradkit.recurrence._backends import BACKENDS
from gradkit.recurrence._loop._blocks import run_plan
from gradkit.recurrence._loop._residuals import forward_and_linear
from gradkit.recurrence._loop._transpose import transposed
from gradkit.recurrence._schedule import Target, decide
from gradkit.recurrence._while import snapshot_halves


def _lower(
    loop: Scan, lowering: Lowering, memory_budget: int | None, snapshots: int | None
) -> Callable[[Leaves], Leaves] | None:
    plan = decide(loop, Target.of(lowering), memory_budget, BACKENDS).plan
    return None if plan is None else partial(run_plan, plan)


def _halves(
    loop: Scan,
    avals: Sequence[Aval],
    unknown: Sequence[bool],
    memory_budget: int | None,
    snapshots: int | None,
) -> Halves:
    if snapshots is not None and any(unknown):
        return snapshot_halves(loop, avals, unknown, snapshots)
    halves = forward_and_linear(loop, avals, unknown, memory_budget)
    return halves._replace(options=halves.options | {"snapshots": snapshots})


_SCAN = ScanLike(
    "gradkit_scan",
    options=["memory_budget", "snapshots"],
    lower=_lower,
    partial_eval=_halves,
    transpose=transposed,
)


def loop(
    step: Callable[[Carry, PyTree], tuple[Carry, PyTree]],
    init: Carry,
    xs: PyTree,
    length: int | None,
    reverse: bool,
    unroll: int,
    split: bool,
    snapshots: int | None = None,
) -> tuple[Carry, PyTree]:
    """`lax.scan`, with this primitive in place of JAX's."""
    options = {"memory_budget": 0 if split else None, "snapshots": snapshots}
    return _SCAN.scan(step, init, xs, length, reverse, unroll, **options)
