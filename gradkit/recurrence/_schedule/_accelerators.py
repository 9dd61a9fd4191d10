"""Choose, for an accelerator, between the plans for a loop and an unrolled `lax.scan`."""

from collections.abc import Callable
from dataclasses import replace
from math import inf
from operator import itemgetter

from gradkit._jaxpr import Scan, nbytes
from gradkit.recurrence._schedule import _launches
from gradkit.recurrence._schedule._backend import (
    Method,
)
from gradkit.recurrence._schedule._cost import Target
from gradkit.recurrence._schedule._decision import Decision, Plan
from gradkit.recurrence._schedule._partition import (
    Partition,
    bare_partition,
    lean_partition,
)
from gradkit.recurrence._schedule._step_graph import (
    StepGraph,
)

# The counts of launches are rough, so a plan must promise this share of an unrolled scan's time.
_CLEARLY_LESS = 0.8

# Plans the loop for one partition of its step.
Planner = Callable[[Partition], Decision]


def unrolling(loop: Scan, step: StepGraph) -> int:
    """How many steps to unroll if the loop is not split."""
    rows = _launches.known_bytes([*step.xs, *step.ys])
    return _launches.chunk_size(step.eqns, loop.length, rows, loop.unroll)


def fewest_launches(
    plan: Planner, loop: Scan, whole: StepGraph, step: StepGraph, target: Target, method: Method
) -> Decision:
    """The quicker of two plans, or none if `whole`, the step as it was given, is as quick."""
    decisions = [plan(part(step, target.model)) for part in (lean_partition, bare_partition)]
    times = [(not d.share_of(method), _time(d.plan) if d.plan else inf) for d in decisions]
    best, (unasked, time) = min(zip(decisions, times, strict=True), key=itemgetter(1))
    varying = [eqn for eqn in whole.eqns if eqn.effects or any(map(whole.varies, eqn.outvars))]
    unrolled = _launches.step_time(varying, len(whole.ys), unrolling(loop, whole))
    if best.plan and unasked and time > _CLEARLY_LESS * unrolled:
        return replace(best, plan=None, reason="unrolling it needs no more launches")
    return best


def _time(plan: Plan) -> float:
    """The microseconds that one step is expected to take on an accelerator."""
    step, inside = plan.step, {eqn for stage in plan.stages for eqn in stage.eqns}
    outside = [eqn for eqn in step.eqns if eqn not in inside and step.varying_inputs(eqn)]
    stacks = [var for stage in plan.stages for var in (*stage.reads, *stage.writes)]
    launches = _launches.launches(outside) + len([*stacks, *step.ys, *plan.accumulators]) + 2
    traffic = 2 * nbytes(stacks) / _launches.BYTES_PER_MICROSECOND
    blocks = -(-plan.loop.length // plan.block)
    per_block = _launches.LAUNCH * launches * blocks / plan.loop.length
    return sum(choice.time for choice in plan.choices) + traffic + per_block
