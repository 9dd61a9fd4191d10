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

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
from jax import export
from jax.extend.core import Var

from gradkit._jaxpr import Scan, aval_of, inline, kinds, nbytes, variables
from gradkit.recurrence._schedule import _cost, _launches
from gradkit.recurrence._schedule._accelerators import fewest_launches, unrolling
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
from gradkit.recurrence._schedule._decision import Decision, Plan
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
# In a shorter block, a method that the caller has named would be pointless.
_NAMED_BLOCK = 32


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
    unroll = None if on_cpu or memory_budget is None else unrolling(loop, step)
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
        return replace(fewest_launches(plan, loop, whole, step, target, method), unroll=unroll)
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
