"""Choose what a forward loop stores for each step, so that the backward loop gets its residuals.

The residuals need not be stored themselves: any values will do from which cheap arithmetic gets
them back. The choice with the fewest bytes is a minimum cut of the step's graph, between the values
that cannot be computed again and the residuals. For a simulation, that is often the carry alone.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
from jax.extend.core import Var

from gradkit._core import is_inexact
from gradkit._jaxpr import Atom, Scope, aval_of, kinds, variables
from gradkit.recurrence._loop._scaled import scaled_p
from gradkit.recurrence._schedule import StepGraph, can_recompute, holds_state, is_array

# What one more stack costs, in bytes, however small it is.
_OVERHEAD = 16
# A symbolic dimension counts as this long.
_UNKNOWN_SIZE = 64
_UNCUTTABLE = 2**30
_SUMS = kinds.PRODUCTS | kinds.REDUCE_SUM
_UNROUNDED = kinds.ABS | kinds.DATA_MOVEMENT | kinds.MAX_MIN | kinds.NEG


def choose_stored(
    step: StepGraph, residuals: Sequence[Atom], exact: Collection[Var], exponentials: bool
) -> list[Var]:
    """The values to store. Those in `exact` are never computed again.

    With `exponentials`, these count as cheap too.
    """
    wanted = [var for var in variables(residuals) if step.varies(var)]
    fixed = {*exact, *_tested(step, residuals)}
    # For each value that can be computed again, those that it needs. A row of xs is read again.
    needs: dict[Var, list[Var]] = {var: [] for var in step.xs}
    steady: set[Var] = set()  # weights that vary only in how their gradient is scaled
    for eqn in step.eqns:
        reads = step.varying_inputs(eqn)
        if eqn.primitive is scaled_p:
            reads = [var for var in reads if var is eqn.invars[0] or var not in step.xs]
        if steady.issuperset(reads) and not eqn.effects and not holds_state(eqn):
            steady.update(eqn.outvars)
            needs.update(dict.fromkeys(eqn.outvars, reads))
        elif Scope.SEGMENT.is_on(eqn):  # storing its results would copy xs
            needs.update(dict.fromkeys(eqn.outvars, reads))
        elif can_recompute(eqn) or (exponentials and eqn in kinds.EXPS):
            needs.update((var, reads) for var in eqn.outvars if var not in fixed)
    slow = {var for var in needs if step.producer(var) in kinds.TRANSCENDENTAL}
    chosen = _minimum_cut(wanted, needs, slow)
    made = (var for eqn in step.eqns for var in eqn.outvars)
    return [var for var in (*step.carry, *made) if var in chosen]


def _tested(step: StepGraph, residuals: Sequence[Atom]) -> set[Var]:
    """The rounded values that lead to a flag or an integer which the backward loop depends on.

    XLA and a kernel round differently, and XLA may do so from one place to the next. Computed
    again, such a value could land on the other side of a guard such as `where(x * x < 1, x, 0)`.
    """
    found: set[Var] = set()
    for eqn in reversed(step.needed(residuals)):
        decides = not all(map(_is_float, eqn.outvars))
        # A guard on a sum says nothing about any one of its terms.
        if decides or not (found.isdisjoint(eqn.outvars) or eqn in _SUMS):
            found.update(var for var in step.varying_inputs(eqn) if _is_float(var))
    return {var for var in found if step.producer(var) not in _UNROUNDED}


def _is_float(var: Var) -> bool:
    return is_array(var) and is_inexact(var.aval)


def _minimum_cut(
    wanted: Sequence[Var], needs: dict[Var, list[Var]], slow: Collection[Var]
) -> set[Var]:
    """The smallest values that give `wanted`. Among equals, those that leave the least to do.

    Computing one of the `slow` values again costs half as much as storing it.
    """
    # SciPy takes a moment to import, and only differentiation needs it.
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    values, seen = list(wanted), set(wanted)
    for var in values:
        values += [read for read in needs.get(var, ()) if read not in seen]
        seen.update(needs.get(var, ()))
    if not values:
        return set()
    # The flow runs from the residuals back. Each value is an edge from node 2 i to node 2 i + 1.
    entry = {var: 2 * number for number, var in enumerate(values)}
    source, sink = 2 * len(values), 2 * len(values) + 1
    sizes = {var: _size(var) for var in values}
    unit = 1 + 2 * sum(sizes.values()) // _UNCUTTABLE  # SciPy's capacities have 32 bits
    edges = {(source, entry[var]): _UNCUTTABLE for var in wanted}
    for var, node in entry.items():
        can_store = is_array(var) or var in wanted
        edges[node, node + 1] = -(-sizes[var] // unit) if can_store else _UNCUTTABLE
        ends = [entry[read] for read in needs[var]] if var in needs else [sink]
        edges.update(((node + 1, end), _UNCUTTABLE) for end in ends)
        if var in slow:
            edges[node + 1, sink] = sizes[var] // (2 * unit)
    capacities = np.array(list(edges.values()), np.int32)
    graph = csr_array((capacities, np.array(list(edges), np.int32).T), shape=(sink + 1,) * 2)
    left = graph - maximum_flow(graph, source, sink).flow
    reached = set(breadth_first_order(left > 0, source, return_predecessors=False).tolist())
    return {var for var, node in entry.items() if node in reached and node + 1 not in reached}


def _size(var: Var) -> int:
    if not is_array(var):
        return _OVERHEAD
    aval = aval_of(var)
    entries = math.prod(n if isinstance(n, int) else _UNKNOWN_SIZE for n in aval.shape)
    return _OVERHEAD + entries * aval.dtype.itemsize
