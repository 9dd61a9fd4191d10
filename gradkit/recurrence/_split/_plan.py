"""Put the analyses of a step together into a plan for running it."""

from collections.abc import Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Var

from gradkit._jaxpr import Loop, inline, nbytes, variables
from gradkit.recurrence._split import _cost
from gradkit.recurrence._split._stages import Cycles, Stage, make_stages
from gradkit.recurrence._split._step import CHEAP, VIEWS, Step, aval_of, is_array
from gradkit.recurrence._split._sums import Sum, find_sums
from gradkit.recurrence._split._weights import separate_products, turnable


@dataclass(frozen=True)
class Plan:
    """How to run a loop in blocks of steps.

    Attributes:
        stages: The loops within a block. All other equations run once per block.
        sums: Carries that are updated once per block.
        hoisted: Values that are computed once, before the first block.
        turned: Products in `stages` whose weight is laid out anew before the first block.
        block: Steps per block.
    """

    loop: Loop
    step: Step
    stages: list[Stage]
    sums: list[Sum]
    hoisted: list[Var]
    turned: list[JaxprEqn]
    block: int


def make_plan(loop: Loop, platform: str | None, spare: int) -> Plan | None:
    """Plans the split, or returns None where an ordinary scan would do as well."""
    if not isinstance(loop.length, int) or loop.length < 2:
        return None
    model = _cost.CPU if platform == "cpu" else _cost.ACCELERATOR
    step = Step(loop, inline(loop.body, keep_rules=False))
    if not all(map(_has_plain_type, [*step.inputs, *(v for e in step.eqns for v in e.outvars)])):
        return None
    # Pruning may have dropped stored values since `spare` was set.
    stored = loop.length * nbytes([*step.xs, *step.ys])
    budget = _cost.ALLOWANCE + min(spare, stored * 3 // 2)
    step = separate_products(loop, step, model, budget // 2)

    sums = find_sums(step)
    heavy = _heavy(step, sums)
    sums = [total for total in sums if heavy.isdisjoint(total.reads)]
    summed = variables(var for total in sums for var in total.reads)
    carry = sorted(set(range(loop.num_carry)) - {total.index for total in sums})
    roots = [*(step.next_carry[index] for index in carry), *step.ys, *summed]
    cycles = Cycles(step, carry, roots, heavy)

    products = {
        eqn: _cost.weight_product(step, eqn) for eqn in cycles.eqns if not cycles.needs_loop(eqn)
    }
    products.update((eqn, _cost.summed_product(eqn)) for total in sums for eqn in total.merged)
    moved = {eqn: product for eqn, product in products.items() if product and model.gains(product)}
    stages = make_stages(step, cycles, moved, summed)

    hoisted = step.sources(step.outputs, step.fixed, also=step.effects)
    copies = sorted(nbytes([var]) for var in hoisted if step.producer(var))
    budget -= sum(copies[:-1])  # an ordinary scan holds one at a time
    turned = []
    for eqn in (eqn for stage in stages for eqn in stage.eqns):
        if (weight := turnable(step, eqn, model)) and 2 * nbytes([weight]) <= budget:
            turned.append(eqn)
            budget -= nbytes([weight])
    if not moved and not turned:
        return None

    wanted = max((model.full_rows // product.rows for product in moved.values()), default=2)
    affordable = budget // max(_bytes_per_step(step, stages, summed), 1)
    if not spare and affordable < _cost.LEAST_BLOCK:
        return None
    block = _cost.divisor_near(loop.length, wanted, affordable)
    return Plan(loop, step, stages, sums, hoisted, turned, block) if block > 1 else None


def _has_plain_type(var: Var) -> bool:
    """False for references, and for arrays whose type says how they are sharded."""
    return is_array(var) and not any(aval_of(var).sharding.spec)


def _heavy(step: Step, sums: Sequence[Sum]) -> set[Var]:
    """Varying values far larger than what goes in and out of the products with weights."""
    eqns = [eqn for eqn in step.eqns if _cost.weight_product(step, eqn)]
    activations = [var for eqn in eqns for var in (*step.varying_inputs(eqn), *eqn.outvars)]
    for total in sums:
        activations += [var for eqn in total.merged for var in step.varying_inputs(eqn)]
    limit = 2 * max((aval_of(var).size for var in activations), default=0)
    return {var for var in step.varying if aval_of(var).size > limit}


def _bytes_per_step(step: Step, stages: Sequence[Stage], summed: Sequence[Var]) -> int:
    """An upper estimate of what one more step in a block adds to its temporaries."""
    written = [var for stage in stages for var in stage.writes]
    direct = {index for stage in stages for index in stage.ys}
    ys = [y for index, y in enumerate(step.ys) if index not in direct]
    roots = variables([*ys, *summed, *(var for stage in stages for var in stage.reads)])
    arrays = {*written, *roots}
    for eqn in step.needed(roots, {*written, *step.fixed}):
        name = eqn.primitive.name
        if name == "dot_general":
            arrays.update(step.varying_inputs(eqn))
        # XLA fuses cheap arithmetic into its reader, if it has only one.
        arrays.update(
            var
            for var in eqn.outvars
            if name not in CHEAP or (name not in VIEWS and len(step.readers[var]) > 1)
        )
    return nbytes(arrays & step.varying)
