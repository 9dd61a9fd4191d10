"""Put the analyses of a step together into a plan for running its loop.

The loop runs in blocks of steps. Within a block, the equations that depend on the step before run
in stages, each a loop of its own on the cheapest back end. All other equations run once for the
whole block. There is a plan only if it beats `lax.scan`: because a product leaves the loop, or
because a back end runs a stage at a lower cost. The full partition of the step, which suits
kernels, is tried before the lean one.

The memory budget goes first to copies of weights, then to what the back ends hold, and what is left
sets the number of steps in a block.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax
from jax import export
from jax.extend.core import JaxprEqn, Var

from gradkit._jaxpr import Scan, aval_of, inline, kinds, nbytes, variables
from gradkit.recurrence._schedule import _cost
from gradkit.recurrence._schedule._accumulators import Accumulator
from gradkit.recurrence._schedule._backend import KERNEL, Backend, Method, Task
from gradkit.recurrence._schedule._choice import Choice, choose_backend
from gradkit.recurrence._schedule._concatenations import merge_concatenations, separate_products
from gradkit.recurrence._schedule._cost import Target
from gradkit.recurrence._schedule._partition import (
    Partition,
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
    """

    plan: Plan | None
    reason: str = ""
    stays: dict[JaxprEqn, str | None] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)

    @property
    def kernel_share(self) -> float:
        """How much of the stages' work the plan gives to kernels, from 0 to 1."""
        choices = self.plan.choices if self.plan else []
        costs = [(choice.backend.name, choice.task.plain_cost + 1) for choice in choices]
        total = sum(cost for _, cost in costs)
        return sum(cost for name, cost in costs if name == KERNEL) / max(total, 1)


def decide(
    loop: Scan,
    target: Target,
    memory_budget: int | None,
    backends: Sequence[Backend],
    method: Method = "auto",
) -> Decision:
    """Plans how to run `loop`, with each stage on one of `backends`.

    `memory_budget` is the number of bytes that the plan may use beyond a fixed allowance. None
    means that the caller has turned splitting off.
    """
    if memory_budget is None and method != KERNEL:
        return Decision(None, "split is False")
    if not isinstance(loop.length, int) or loop.length < 2:
        return Decision(None, "it has fewer than two steps, or a symbolic number")
    step, model = StepGraph(loop, inline(loop.body, keep_rules=False)), target.model
    values = [*step.inputs, *(var for eqn in step.eqns for var in eqn.outvars)]
    if reason := next(filter(None, map(_unusual_type, values)), None):
        return Decision(None, f"it has {reason}")
    # Dead-code elimination may have dropped residuals since the budget was set.
    stored = loop.length * nbytes([*step.xs, *step.ys])
    budget = _cost.ALLOWANCE + min(memory_budget or 0, stored * 3 // 2)
    step = separate_products(loop, merge_concatenations(loop, step), model, budget // 2)
    plan = partial(_decide_on, loop, step, target, budget, bool(memory_budget), method)
    if method == "sequential":
        others = [backend for backend in backends if backend.name != KERNEL]
        return plan(lean_partition(step, model), others)
    if target.platform == "cpu":
        moving = None if memory_budget is None else model
        full = plan(full_partition(step, moving, maps=True), backends)
        if len(full.choices) > 1 and not all(map(_suits_its_stage, full.choices)):
            full = plan(full_partition(step, moving, maps=False), backends)
        if full.kernel_share > (0 if method == KERNEL else _MOSTLY):
            return full
        if memory_budget is None:
            return replace(full, plan=None, reason="split is False")
    return plan(lean_partition(step, model), backends)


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
    partition: Partition,
    backends: Sequence[Backend],
) -> Decision:
    """Chooses the back ends and the size of a block for one partition of the step."""
    stages, moved, stays = partition.stages, partition.moved, partition.stays
    hoisted = step.sources(step.outputs, step.invariant, also=step.effects)
    copies = sorted(nbytes([var]) for var in hoisted if step.producer(var))
    budget -= sum(copies[:-1])  # an ordinary scan holds one at a time
    choices: list[Choice] = []
    for stage in stages:
        task = Task(stage, step, loop, target, budget, bool(moved))
        choices.append(choose_backend(task, backends, preferred=method))
        if not choices[-1].offers:
            return Decision(None, f"no back end can run its stage {len(choices)}", stays, choices)
        budget -= choices[-1].estimate.memory
    asked = any(choice.backend.name == method for choice in choices)
    if not (moved or asked) and sum(c.task.plain_cost - c.estimate.cost for c in choices) <= 0:
        return Decision(None, "nothing in it gains from moving", stays, choices)

    estimates = [choice.estimate for choice in choices]
    wishes = [target.model.full_rows // product.rows for product in moved.values()]
    wanted = max([2, *wishes, *(estimate.block for estimate in estimates)])
    per_step = _bytes_per_step(step, stages, summed_by(partition.accumulators))
    per_step += sum(estimate.memory_per_step for estimate in estimates)
    affordable = budget // max(per_step, 1)
    block = _cost.divisor_near(loop.length, wanted, affordable)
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
