"""The equation that `gk.scan` leaves in a program.

It has the parameters and the meaning of JAX's scan, and holds the step unsplit. Every transform
turns it into more equations of the same kind, and the step is split only when the program is
lowered. Splitting therefore has to get values right, never derivatives, and a pass may rewrite the
step as it would that of a scan.

It has four more parameters. `memory_budget` is the number of bytes that splitting may use beyond
its fixed allowance. Differentiation raises it in proportion to what it has to store anyway. None
turns splitting off. `snapshots` is the number of carries that reverse mode stores, or None for all.
`method` is as in `gk.scan`, but is only a preference here: `loop` checks that the user's own loop
can follow it, and the loops derived from that one follow it where they can. `refusal` is
an error to raise if the loop is lowered without having been differentiated, since only its backward
pass can follow the method.
"""

from collections.abc import Callable, Sequence
from functools import partial

from gradkit._core import Aval, Carry, Leaves, PyTree
from gradkit._jaxpr import Halves, Lowering, Scan, ScanLike, evaluate
from gradkit.recurrence._backends import BACKENDS
from gradkit.recurrence._loop._blocks import run_plan
from gradkit.recurrence._loop._method import check_method
from gradkit.recurrence._loop._residuals import forward_and_linear
from gradkit.recurrence._loop._transpose import transposed
from gradkit.recurrence._schedule import NAMED, Method, Target, decide
from gradkit.recurrence._while import snapshot_halves


def _lower(
    loop: Scan,
    lowering: Lowering,
    memory_budget: int | None,
    snapshots: int | None,
    method: Method,
    refusal: str | None,
) -> Callable[[Leaves], Leaves] | None:
    if refusal:
        raise ValueError(refusal)
    decision = decide(loop, Target.of(lowering), memory_budget, BACKENDS, method)
    if decision.plan:
        return partial(run_plan, decision.plan)
    body = partial(evaluate, loop.body)
    return partial(loop.run_plain, body, unroll=decision.unroll) if decision.unroll else None


def _halves(
    loop: Scan,
    avals: Sequence[Aval],
    unknown: Sequence[bool],
    memory_budget: int | None,
    snapshots: int | None,
    method: Method,
    refusal: str | None,
) -> Halves:
    if snapshots is not None and any(unknown):
        return snapshot_halves(loop, avals, unknown, snapshots)
    halves = forward_and_linear(loop, avals, unknown, memory_budget, method)
    return halves._replace(
        options=halves.options | {"snapshots": snapshots, "method": method, "refusal": None}
    )


_SCAN = ScanLike(
    "gradkit_scan",
    options=["memory_budget", "snapshots", "method", "refusal"],
    lower=_lower,
    partial_eval=_halves,
    transpose=transposed,
    differentiated={"refusal": None},
)


def loop(
    step: Callable[[Carry, PyTree], tuple[Carry, PyTree]],
    init: Carry,
    xs: PyTree,
    length: int | None,
    reverse: bool,
    unroll: int,
    split: bool,
    method: Method,
    snapshots: int | None = None,
    checked: bool = True,
) -> tuple[Carry, PyTree]:
    """`lax.scan`, with this primitive in place of JAX's. If `checked`, a method must be of use."""
    budget = 0 if split else None
    options = {"memory_budget": budget, "snapshots": snapshots, "method": method, "refusal": None}
    check = partial(check_method, method, budget) if checked and method in NAMED else None
    return _SCAN.scan(step, init, xs, length, reverse, unroll, options, check)
