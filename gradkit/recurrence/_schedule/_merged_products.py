"""Join the products that stay in a loop, so that an accelerator launches one kernel for several.

A cell with one weight for each gate computes `h @ w1` and `h @ w2`, which is one product with the
weights side by side. Its backward pass has the transposed form, `d1 @ w1.T + d2 @ w2.T`, which is
one product with both the operands and the weights joined. The weights are joined before the loop.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from operator import add

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from gradkit._core import Leaves
from gradkit._jaxpr import Atom, Scan, aval_of, bind, kinds, nbytes
from gradkit.recurrence._schedule._concatenations import rewritten
from gradkit.recurrence._schedule._cost import weight_product
from gradkit.recurrence._schedule._stages import Cycles
from gradkit.recurrence._schedule._step_graph import StepGraph, is_plain_product


def merge_products(loop: Scan, step: StepGraph, budget: int) -> StepGraph:
    """The same step with fewer products. The joined weights must fit in `budget` bytes."""
    cycles = Cycles(step, range(loop.num_carry), step.outputs)
    kind_of = {
        eqn: (cycles.group[eqn], *kind)
        for eqn in cycles.eqns
        if cycles.needs_loop(eqn) and (kind := _kind(step, eqn))
    }

    def affordable(products: Sequence[JaxprEqn]) -> bool:
        nonlocal budget
        size = nbytes(eqn.invars[step.weight_side(eqn)] for eqn in products)
        if len(products) < 2 or size > budget or not all(eqn in kind_of for eqn in products):
            return False
        budget -= size
        for eqn in products:
            del kind_of[eqn]
        return True

    by_input = defaultdict(list)
    for eqn, kind in kind_of.items():
        by_input[eqn.invars[1 - step.weight_side(eqn)], kind].append(eqn)
    sharing = {eqn: group for group in by_input.values() if affordable(group) for eqn in group}
    sums: dict[JaxprEqn, list[list[JaxprEqn]]] = {}
    for root in (eqn for eqn in reversed(cycles.eqns) if eqn in kinds.ADDS):
        alike = defaultdict(list)
        for term in _terms(step, root):
            if (product := _private_producer(step, term, root)) and product in kind_of:
                alike[kind_of[product]].append(product)
        if groups := list(filter(affordable, alike.values())):
            sums[root] = groups
    joined: dict[JaxprEqn, Array] = {}

    def apply(env: dict[Var, Array], eqn: JaxprEqn, args: Sequence[Array]) -> Leaves:
        def value(atom: Atom) -> Array:
            return step.compute([atom], env)[0]

        if eqn in sharing:
            if eqn not in joined:
                group, side = sharing[eqn], step.weight_side(eqn)
                weights = [value(each.invars[side]) for each in group]
                pieces = _side_by_side(eqn, side, args[1 - side], weights)
                joined.update(zip(group, pieces, strict=True))
            return [joined[eqn]]
        if eqn not in sums:
            return bind(eqn, args)
        merged = {product for group in sums[eqn] for product in group}
        terms = [value(x) for x in _terms(step, eqn) if step.producer(x) not in merged]
        for group in sums[eqn]:
            axes = [axis for (axis,) in group[0].params["dimension_numbers"][0]]
            operands = ([value(product.invars[side]) for product in group] for side in (0, 1))
            terms += bind(group[0], list(map(lax.concatenate, operands, axes)))
        return [reduce(add, terms)]

    return rewritten(loop, step, apply) if sharing or sums else step


def _kind(step: StepGraph, eqn: JaxprEqn) -> tuple[Hashable, ...] | None:
    """What products with a matrix must share to be joined. None for any other equation."""
    if not (weight_product(step, eqn) and is_plain_product(eqn)):
        return None
    side = step.weight_side(eqn)
    contracted, (batch, _) = eqn.params["dimension_numbers"]
    if batch or len(contracted[side]) != 1 or aval_of(eqn.invars[side]).ndim != 2:
        return None
    # Arrays that differ over other axes of a `shard_map` cannot be concatenated.
    types = (aval_of(x).update(shape=(), weak_type=False) for x in (*eqn.invars, *eqn.outvars))
    return side, *map(tuple, contracted), eqn.params["precision"], *types


def _side_by_side(product: JaxprEqn, side: int, x: Array, weights: Leaves) -> Leaves:
    """The products of `x` with each of `weights`, from one product."""
    free = 1 - product.params["dimension_numbers"][0][side][0]
    weight = lax.concatenate(weights, free)
    (out,) = bind(product, [x, weight] if side else [weight, x])
    return lax.split(out, [jnp.shape(w)[free] for w in weights], out.ndim - 1 if side else 0)


def _private_producer(step: StepGraph, term: Atom, total: JaxprEqn) -> JaxprEqn | None:
    """The equation that makes a term of `total`, if it has its shape and no other use."""
    eqn = step.producer(term)
    if eqn is None or aval_of(term).shape != aval_of(total.outvars[0]).shape:
        return None
    uses = [*step.outputs, *(x for reader in step.readers[eqn.outvars[0]] for x in reader.invars)]
    return eqn if sum(atom is term for atom in uses) == 1 else None


def _terms(step: StepGraph, total: JaxprEqn) -> Iterator[Atom]:
    """The terms of an addition, and of the additions that only it reads."""
    for term in total.invars:
        inner = _private_producer(step, term, total)
        if inner is not None and inner in kinds.ADDS:
            yield from _terms(step, inner)
        else:
            yield term
