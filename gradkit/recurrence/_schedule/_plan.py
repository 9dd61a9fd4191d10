"""Put the analyses of a step together into a plan for running its loop.

The loop runs in blocks of steps. Within a block, the equations that depend on the step before run
in stages, each a loop of its own on the cheapest back end. All other equations run once for the
whole block. On a CPU there is a plan only if it beats `lax.scan`: because a product leaves the
loop, or because a back end runs a stage at a lower cost. The full partition of the step, which
suits kernels, is tried before the lean one. On an accelerator, the bare partition and the lean one
compete with an unrolled `lax.scan`, mostly by their launches.

The memory budget goes first to copies of weights, then to what the back ends hold, and what is left
sets the number of steps in a block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from operator import itemgetter

import jax
from jax import export
from jax.extend.core import JaxprEqn, Var

from gradkit._jaxpr import Scan, aval_of, inline, kinds, nbytes, variables
from gradkit.recurrence._schedule import _cost, _launches
from gradkit.recurrence._schedule._accumulators import Accumulator
from gradkit.recurrence._schedule._backend import (
    KERNEL,
    NAMED,
    NEWTON,
    PARALLEL,
    Backend,
    Method,
    Task,
)
from gradkit.recurrence._schedule._choice import Choice, choose_backend
from gradkit.recurrence._schedule._concatenations import merge_concatenations, separate_products
from gradkit.recurrence._schedule._cost import Target
from gradkit.recurrence._schedule._merged_products import merge_products
from gradkit.recurrence._schedule._partition import (
    Partition,
    bare_partition,
    full_partition,
    lean_partition,
    summed_by,
)
from gradkit.recurrence._schedule._stages import Stage
from gradkit.recurrence._schedule._step_graph import (
    StepGraph,
    is_array,
)

# Full stages slow XLA's loop down, so they are kept only if kernels get this share of their work.
_MOSTLY = 0.8
# The counts of launches are rough, so a plan must promise this share of an unrolled scan's time.
_CLEARLY_LESS = 0.8
# In a shorter block, a method that the caller has named would be pointless.
_NAMED_BLOCK = 32


@dataclass(frozen=True)
class Plan:
    """How to run a loop in blocks of steps.

    Attributes:
        target: The machine that the plan is for.
        loop: The loop as it was traced.
        step: The graph of its step, which the other attributes refer to.
        choices: The stages in the order they run, each with its back end.
        accumulators: The carries that are updated once per block.
        hoisted: The values that are computed once, before the first block.
        block: The number of steps in a block.
    """

    target: Target
    loop: Scan
    step: StepGraph
    choices: list[Choice]
    accumulators: list[Accumulator]
    hoisted: list[Var]
    block: int

    @property
    def stages(self) -> list[Stage]:
        """The loops within a block. All other equations run once per block."""
        return [choice.task.stage for choice in self.choices]


@dataclass(frozen=True)
class Decision:
    """A plan, or else the `reason` that the loop runs as an ordinary scan.

    Attributes:
        stays: For each product, effect and inner loop in the step, the reason that it would stay
            in a stage, or None if it is free to leave.
        choices: What the back ends answered about each stage, even if no plan came of it.
        unroll: Without a plan, how many steps to unroll in place of the loop's own `unroll`.
    """

    plan: Plan | None
    reason: str = ""
    stays: dict[JaxprEqn, str | None] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)
    unroll: int | None = None

    def share_of(self, name: str) -> float:
        """How much of the stages' work the plan gives to the back end of this name, from 0 to 1."""
        choices = self.plan.choices if self.plan else []
        costs = [(choice.backend.name, choice.task.plain_cost + 1) for choice in choices]
        total = sum(cost for _, cost in costs)
        return sum(cost for own, cost in costs if own == name) / max(total, 1)


# Plans the loop for one partition of its step.
Planner = Callable[[Partition], Decision]


def decide(
    loop: Scan,
    target: Target,
    memory_budget: int | None,
    backends: Sequence[Backend],
    method: Method = "auto",
    insist: bool = False,
) -> Decision:
    """Plans how to run `loop`, with each stage on one of `backends`.

    `memory_budget` is the number of bytes that the plan may use beyond a fixed allowance. None
    means that the caller has turned splitting off. With `insist`, the answer is about the stages
    that suit a named `method`, even if it can run none of them.
    """
    if memory_budget is None and method not in NAMED:
        return Decision(None, "split is False")
    if not isinstance(loop.length, int) or loop.length < 2:
        return Decision(None, "it has fewer than two steps, or a symbolic number")
    step, model = StepGraph(loop, inline(loop.body, keep_rules=False)), target.model
    values = [*step.inputs, *(var for eqn in step.eqns for var in eqn.outvars)]
    on_cpu = target.platform == "cpu"
    unroll = None if on_cpu or memory_budget is None else _unrolling(loop, step)
    if reason := next(filter(None, map(_unusual_type, values)), None):
        return Decision(None, f"it has {reason}", unroll=unroll)
    # Dead-code elimination may have dropped residuals since the budget was set.
    stored = loop.length * nbytes([*step.xs, *step.ys])
    budget = _cost.ALLOWANCE + min(memory_budget or 0, stored * 3 // 2)
    whole = step
    step = separate_products(loop, merge_concatenations(loop, step), model, budget // 2)
    step = step if on_cpu else merge_products(loop, step, budget // 2)
    backends = [backend for backend in backends if backend.is_candidate(target, method)]
    plan = partial(_decide_on, loop, step, target, budget, bool(memory_budget), method, backends)
    if method in (PARALLEL, NEWTON) or (method == KERNEL and not on_cpu):
        bare = plan(bare_partition(step, model))
        if insist or bare.share_of(method) or (bare.plan and not bare.choices):
            return bare
    if not on_cpu:
        return replace(_for_accelerator(plan, loop, whole, step, target, method), unroll=unroll)
    if method == "sequential":
        return plan(lean_partition(step, model))
    moving = None if memory_budget is None else model
    full = plan(full_partition(step, moving, maps=True))
    if len(full.choices) > 1 and not all(map(_suits_its_stage, full.choices)):
        full = plan(full_partition(step, moving, maps=False))
    if full.share_of(KERNEL) > (0 if method == KERNEL else _MOSTLY):
        return full
    if memory_budget is None:
        return replace(full, plan=None, reason="split is False")
    return plan(lean_partition(step, model))


def _unrolling(loop: Scan, step: StepGraph) -> int:
    rows = _launches.known_bytes([*step.xs, *step.ys])
    return _launches.chunk_size(step.eqns, loop.length, rows, loop.unroll)


def _for_accelerator(
    plan: Planner, loop: Scan, whole: StepGraph, step: StepGraph, target: Target, method: Method
) -> Decision:
    """The quicker of two plans, or none if `whole`, the step as it was given, is as quick."""
    decisions = [plan(part(step, target.model)) for part in (lean_partition, bare_partition)]
    times = [(not d.share_of(method), _time(d.plan) if d.plan else inf) for d in decisions]
    best, (unasked, time) = min(zip(decisions, times, strict=True), key=itemgetter(1))
    varying = [eqn for eqn in whole.eqns if any(map(whole.varies, eqn.outvars))]
    unrolled = _launches.step_time(varying, len(whole.ys), _unrolling(loop, whole))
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


def _suits_its_stage(choice: Choice) -> bool:
    """False for a stage without a carry that XLA would run as fast for a whole block at once."""
    quick = choice.offers and choice.estimate.cost < choice.task.plain_cost
    return bool(choice.task.stage.carry or quick)


def _decide_on(
    loop: Scan,
    step: StepGraph,
    target: Target,
    budget: int,
    stores_steps: bool,
    method: Method,
    backends: Sequence[Backend],
    partition: Partition,
    expected: int | None = None,
) -> Decision:
    """Chooses the back ends and the size of a block, which is `expected` to have so many steps."""
    stages, moved, stays = partition.stages, partition.moved, partition.stays
    hoisted = step.sources(step.outputs, step.invariant, also=step.effects)
    copies = sorted(nbytes([var]) for var in hoisted if step.producer(var))
    left = budget - sum(copies[:-1])  # an ordinary scan holds one at a time
    choices: list[Choice] = []
    for stage in stages:
        task = Task(stage, step, loop, target, left, bool(moved), expected or loop.length)
        choices.append(choose_backend(task, backends, preferred=method))
        if not choices[-1].offers:
            return Decision(None, f"no back end can run its stage {len(choices)}", stays, choices)
        left -= choices[-1].estimate.memory
    asked = [choice.estimate for choice in choices if choice.backend.name == method]
    gains = moved or asked or sum(c.task.plain_cost - c.estimate.cost for c in choices) > 0
    # With no stage at all, every step runs at once.
    at_once = not stages and method in (PARALLEL, NEWTON)
    if target.platform == "cpu" and not (gains or at_once):
        return Decision(None, "nothing in it gains from moving", stays, choices)

    estimates = [choice.estimate for choice in choices]
    wishes = [target.model.full_rows // product.rows for product in moved.values()]
    wishes += [] if target.platform == "cpu" and not at_once else [_launches.LONG_BLOCK]
    wanted = max([2, *wishes, *(estimate.block for estimate in estimates)])
    per_step = _bytes_per_step(step, stages, summed_by(partition.accumulators))
    per_step += sum(estimate.memory_per_step for estimate in estimates)
    floors = [estimate.least_memory for estimate in asked if estimate.least_memory is not None]
    affordable = max([left, *floors]) // max(per_step, 1)
    affordable = max(affordable, _NAMED_BLOCK) if floors else affordable
    block = _cost.divisor_near(loop.length, wanted, affordable)
    if target.platform != "cpu" and expected is None and block < loop.length:
        # What a back end launches once per block weighs more in a short one.
        arguments = loop, step, target, budget, stores_steps, method, backends, partition
        return _decide_on(*arguments, block)
    if block < 2 or (not stores_steps and affordable < _cost.LEAST_BLOCK):
        return Decision(None, "a block of its steps would take too much memory", stays, choices)
    plan = Plan(target, loop, step, choices, partition.accumulators, hoisted, block)
    return Decision(plan, "", stays, choices)


def _unusual_type(var: Var) -> str | None:
    """What keeps `var` from being sized and stacked like an ordinary array, or None."""
    aval = aval_of(var)
    if not is_array(var):
        return "references"
    if any(aval.sharding.spec):
        return "explicitly sharded arrays"
    if aval.memory_space != jax.memory.Space.Device:
        return "arrays in the host's memory"
    return "symbolic shapes" if any(map(export.is_symbolic_dim, aval.shape)) else None


def _bytes_per_step(step: StepGraph, stages: Sequence[Stage], summed: Sequence[Var]) -> int:
    """An upper estimate of what one more step in a block adds to its temporaries."""
    written = [var for stage in stages for var in stage.writes]
    direct = {index for stage in stages for index in stage.ys}
    ys = [y for index, y in enumerate(step.ys) if index not in direct]
    roots = variables([*ys, *summed, *(var for stage in stages for var in stage.reads)])
    arrays = {*written, *roots}
    for eqn in step.needed(roots, {*written, *step.invariant}):
        if eqn in kinds.DOT:
            arrays.update(step.varying_inputs(eqn))
        # XLA fuses cheap arithmetic into its reader, if it has only one.
        arrays.update(
            var
            for var in eqn.outvars
            if eqn not in kinds.CHEAP or (eqn not in kinds.VIEWS and len(step.readers[var]) > 1)
        )
    return nbytes(arrays & step.varying)
