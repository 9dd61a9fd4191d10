"""The equation that `gk.scan` leaves in a program.

It has the parameters and the meaning of JAX's scan, and holds the step unsplit. Every transform
turns it into more equations of the same kind, and the step is split only when the program is
lowered. Splitting therefore has to get values right, never derivatives, and a pass may rewrite the
step as it would that of a scan.

It has three more parameters. `memory_budget` is the number of bytes that splitting may use beyond
its fixed allowance. Differentiation raises it in proportion to what it has to store anyway. None
turns splitting off. `snapshots` is the number of carries that reverse mode stores, or None for all.
`method` is as in `gk.scan`, but is only a preference here: `loop` checks that the user's own loop
can follow it, and the loops derived from that one follow it where they can.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax

from gradkit._core import Aval, Carry, Leaves, PyTree
from gradkit._jaxpr import Halves, Lowering, Scan, ScanLike
from gradkit.recurrence._backends import BACKENDS
from gradkit.recurrence._loop._blocks import run_plan
from gradkit.recurrence._loop._residuals import forward_and_linear
from gradkit.recurrence._loop._transpose import transposed
from gradkit.recurrence._schedule import KERNEL, PLATFORMS, Method, Target, decide
from gradkit.recurrence._while import snapshot_halves


def _lower(
    loop: Scan, lowering: Lowering, memory_budget: int | None, snapshots: int | None, method: Method
) -> Callable[[Leaves], Leaves] | None:
    plan = decide(loop, Target.of(lowering), memory_budget, BACKENDS, method).plan
    return None if plan is None else partial(run_plan, plan)


def _halves(
    loop: Scan,
    avals: Sequence[Aval],
    unknown: Sequence[bool],
    memory_budget: int | None,
    snapshots: int | None,
    method: Method,
) -> Halves:
    if snapshots is not None and any(unknown):
        return snapshot_halves(loop, avals, unknown, snapshots)
    halves = forward_and_linear(loop, avals, unknown, memory_budget, method)
    return halves._replace(options=halves.options | {"snapshots": snapshots, "method": method})


_SCAN = ScanLike(
    "gradkit_scan",
    options=["memory_budget", "snapshots", "method"],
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
    method: Method,
    snapshots: int | None = None,
) -> tuple[Carry, PyTree]:
    """`lax.scan`, with this primitive in place of JAX's."""
    budget = 0 if split else None
    options = {"memory_budget": budget, "snapshots": snapshots, "method": method}
    check = partial(_check_kernel, budget) if method == KERNEL else None
    return _SCAN.scan(step, init, xs, length, reverse, unroll, options, check)


def _check_kernel(memory_budget: int | None, loop: Scan) -> None:
    """Raises unless some stage of `loop` can run as a kernel on the platform that JAX uses."""
    if isinstance(loop.length, int) and loop.length < 2:
        return
    target = Target(PLATFORMS.get(jax.default_backend()))
    decision = decide(loop, target, memory_budget, BACKENDS, KERNEL)
    if not decision.kernel_share:
        declined = (pair for choice in decision.choices for pair in choice.declined)
        reasons = dict.fromkeys(why for backend, why in declined if backend.name == KERNEL)
        why = ", and ".join(reasons) or decision.reason or "all its work leaves the loop"
        raise ValueError(
            f'method="kernel" cannot run any part of this loop, since {why}. With method="auto", '
            "XLA's loop runs what a kernel cannot."
        )
