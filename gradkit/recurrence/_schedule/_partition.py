"""Share a step's equations out between the stages and the work that runs once for a block.

There are three ways, since back ends want opposite things. In XLA's loop each equation is slow, so
a lean stage holds little more than it must. On an accelerator even a large stack may cost less than
a launch at each step, so a bare stage holds only its cycles. In a CPU's kernel arithmetic is cheap
and stacking its results is not, so a full stage holds all that it can.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Var

from gradkit._jaxpr import aval_of, kinds, variables
from gradkit.recurrence._kernel import can_lower
from gradkit.recurrence._schedule import _cost
from gradkit.recurrence._schedule._accumulators import SCATTERS, Accumulator, find_accumulators
from gradkit.recurrence._schedule._cost import CostModel, Product
from gradkit.recurrence._schedule._launches import needs_launch
from gradkit.recurrence._schedule._stages import Cycles, Node, Stage, make_stages
from gradkit.recurrence._schedule._step_graph import StepGraph, is_movable

# The entries in one step's array that repay a kernel of their own.
_LARGE = 2**13
# With a weight of up to this many entries and a few rows, a product runs at full speed in a kernel.
_CACHED, _FEW_ROWS = 2**12, 4


@dataclass(frozen=True)
class Partition:
    """The stages of a step, in the order they run, and what they leave to be done for each block.

    Attributes:
        accumulators: The carries that are updated once per block.
        moved: The products that leave the loop because they are faster for many steps at once.
        stays: For each product, effect and inner loop in the step, the reason that it would stay
            in a stage, or None if it is free to leave.
    """

    stages: list[Stage]
    accumulators: list[Accumulator]
    moved: dict[JaxprEqn, Product]
    stays: dict[JaxprEqn, str | None]


def lean_partition(step: StepGraph, model: CostModel) -> Partition:
    """Stages of only the equations that depend on the step before, or are too large to stack."""
    accumulators = find_accumulators(step)
    heavy = _too_large_to_stack(step, accumulators)
    accumulators = [total for total in accumulators if heavy.isdisjoint(total.reads)]
    cycles = _cycles(step, accumulators, heavy)
    free = _free_products(step, cycles, accumulators)
    moved = _gainful(free, model)
    stages = make_stages(step, cycles, cycles.levels(moved), summed_by(accumulators))
    return Partition(stages, accumulators, moved, _reasons(step, cycles, free, heavy, model))


def bare_partition(step: StepGraph, model: CostModel) -> Partition:
    """Stages of only the equations that depend on the step before, and arithmetic between those."""
    accumulators = find_accumulators(step)
    cycles = _cycles(step, accumulators)
    free = _free_products(step, cycles, accumulators)
    level = cycles.levels(set(filter(needs_launch, free)))
    stages = make_stages(step, cycles, level, summed_by(accumulators))
    reasons = _reasons(step, cycles, free, (), model)
    return Partition(stages, accumulators, _gainful(free, model), reasons)


def full_partition(step: StepGraph, model: CostModel | None, maps: bool) -> Partition:
    """Stages of all equations but large products, and those that no kernel can hold.

    With no `model`, no product leaves the loop. With `maps`, work on large arrays that no stage
    can take, such as a softmax after the last product, gets a stage without a carry.
    """
    accumulators = find_accumulators(step)
    cycles = _cycles(step, accumulators)
    free = _free_products(step, cycles, accumulators)
    # A kernel needs no stacks of its own, so any product with a large weight repays its stacks.
    moved = {
        eqn: product
        for eqn, product in free.items()
        if product and product.rows and model and _leaves_kernel(step, eqn, product, model)
    }
    outside = {*moved, *(eqn for eqn in free if not can_lower(eqn))}
    inside = [eqn for eqn in cycles.eqns if eqn not in outside and eqn not in kinds.VIEWS]
    level = _postponed(cycles, cycles.levels(outside), outside)
    # With no recurrence at all, the step itself is the stage.
    mapped = [] if any(map(cycles.needs_loop, cycles.group)) else inside
    if maps and not mapped:
        mapped = [eqn for eqn in inside if not level[eqn] % 2 and _is_large(eqn)]
    cycles.bind(mapped)
    level = _postponed(cycles, cycles.levels(outside), outside)

    def ends_in_stage(total: Accumulator) -> bool:
        """Whether its terms come out of a stage, which can then add them up as it goes."""
        makers = (cycles.producer[var] for var in total.reads if var in cycles.producer)
        moves = not outside.isdisjoint([*total.merged, *total.through])
        return not moves and max(map(level.__getitem__, makers), default=0) % 2 == 1

    accumulators = [total for total in accumulators if not ends_in_stage(total)]
    cycles = _cycles(step, accumulators)
    cycles.bind(mapped)
    level = _postponed(cycles, cycles.levels(outside), outside)
    reasons = _reasons(step, cycles, free, (), model)
    reasons.update((eqn, None) for eqn in moved if eqn in reasons)
    stages = make_stages(step, cycles, level, summed_by(accumulators), absorb=True)
    return Partition(stages, accumulators, moved, reasons)


def _leaves_kernel(step: StepGraph, eqn: JaxprEqn, product: Product, model: CostModel) -> bool:
    """Whether a product or scatter that needs no loop is faster for a whole block of steps."""
    if _cost.weight_product(step, eqn) and product.rows >= _FEW_ROWS:
        return product.weight > _CACHED
    return product.weight >= model.least_weight or eqn in SCATTERS


def _is_large(eqn: JaxprEqn) -> bool:
    return any(aval_of(var).size >= _LARGE for var in eqn.outvars)


def summed_by(accumulators: Sequence[Accumulator]) -> list[Var]:
    """The per-step values that accumulators read."""
    return variables(var for total in accumulators for var in total.reads)


def _cycles(
    step: StepGraph, accumulators: Sequence[Accumulator], heavy: Collection[Var] = ()
) -> Cycles:
    carry = sorted(set(range(len(step.carry))) - {total.index for total in accumulators})
    roots = [*(step.next_carry[index] for index in carry), *step.ys, *summed_by(accumulators)]
    return Cycles(step, carry, roots, heavy)


def _free_products(
    step: StepGraph, cycles: Cycles, accumulators: Sequence[Accumulator]
) -> dict[JaxprEqn, Product | None]:
    """The equations that need no loop, each with its sizes if it is a weight's product."""
    free = {
        eqn: _cost.weight_product(step, eqn) for eqn in cycles.eqns if not cycles.needs_loop(eqn)
    }
    merged = (eqn for total in accumulators for eqn in total.merged)
    return free | {eqn: _cost.accumulated_product(eqn) for eqn in merged}


def _gainful(free: Mapping[JaxprEqn, Product | None], model: CostModel) -> dict[JaxprEqn, Product]:
    return {eqn: product for eqn, product in free.items() if product and model.gains(product)}


def _postponed(
    cycles: Cycles, level: dict[Node, int], outside: Collection[JaxprEqn]
) -> dict[Node, int]:
    """The levels, with the work between stages put off until the last stage that can run it."""
    level, last = dict(level), max(level.values(), default=0) + 1 & ~1
    first: dict[Node, int] = {}
    carries: list[Node] = [node for node in cycles.before if isinstance(node, int)]
    for node in [*carries, *reversed(cycles.eqns)]:
        if not level[node] % 2:
            latest = first.get(node, last)
            level[node] = latest & ~1 if node in outside else max(level[node], latest - 1 | 1)
        for earlier in cycles.before[node]:
            first[earlier] = min(first.get(earlier, level[node]), level[node])
    return level


def _reasons(
    step: StepGraph,
    cycles: Cycles,
    free: Mapping[JaxprEqn, Product | None],
    heavy: Collection[Var],
    model: CostModel | None,
) -> dict[JaxprEqn, str | None]:
    def why_it_stays(eqn: JaxprEqn) -> str | None:
        if eqn in free:
            if not (product := free[eqn]):
                return "neither operand is a weight"
            return model.objection(product) if model else "split is False"
        if not is_movable(eqn):
            return "gradkit does not move this kind of operation"
        if any(var in heavy for var in variables([*eqn.invars, *eqn.outvars])):
            return "what it reads or makes is too large to stack"
        return "each step needs the one before"

    known = (eqn for eqn in step.eqns if eqn in free or eqn in cycles.group)
    notable = kinds.PRODUCTS | kinds.LOOPS | kinds.COND
    return {eqn: why_it_stays(eqn) for eqn in known if eqn in notable or eqn.effects}


def _too_large_to_stack(step: StepGraph, accumulators: Sequence[Accumulator]) -> set[Var]:
    """The varying values that are far larger than any operand or result of a weight's product."""
    eqns = [eqn for eqn in step.eqns if _cost.weight_product(step, eqn)]
    activations = [var for eqn in eqns for var in (*step.varying_inputs(eqn), *eqn.outvars)]
    for total in accumulators:
        activations += [var for eqn in total.merged for var in step.varying_inputs(eqn)]
    limit = 2 * max((aval_of(var).size for var in activations), default=0)
    return {var for var in step.varying if aval_of(var).size > limit}
