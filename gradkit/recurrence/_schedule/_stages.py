"""Decide which equations must run one step at a time, and in which loop.

Equations on a cycle through the carry need a loop. A product that is on no cycle does not,
and what comes after it goes to a later loop. So stacked layers run one after another, with
the product between them done for many steps at once.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import pairwise

import numpy as np
from jax.extend.core import JaxprEqn, Var

from gradkit._jaxpr import Atom, kinds, variables
from gradkit.recurrence._schedule._step_graph import (
    StepGraph,
    can_recompute,
    is_movable,
)

# An equation, or the index of a carry.
Node = JaxprEqn | int


@dataclass(frozen=True)
class Stage:
    """A part of the step that runs as one loop over a block of steps.

    Attributes:
        carry: The places in the carry that it advances.
        ys: The places in ys that it writes directly.
        xs: The xs that it reads directly.
        reads: Other varying values that it reads, stacked by earlier work.
        writes: Values that it stacks for later work.
        effects: Equations that it runs whether or not anything reads them.
        eqns: All the equations that it runs. A cheap one may run in other places too.
    """

    carry: list[int]
    ys: list[int]
    xs: list[Var]
    reads: list[Var]
    writes: list[Var]
    effects: list[JaxprEqn]
    eqns: list[JaxprEqn]


class Cycles:
    """The step's varying equations and carries, grouped by the cycles that they are on.

    `heavy` values are too large to stack, so the producer and the readers of one count as a
    cycle. So do all equations with effects, which keeps them in order.

    Attributes:
        eqns: The varying equations that `roots` and the effects need.
        producer: For each of their results and for each carry, the node that gives it.
        before: For each node, the nodes whose values it reads.
        group: For each node, the number of its strongly connected component.
        members: For each component, its nodes.
    """

    def __init__(
        self,
        step: StepGraph,
        carry: Sequence[int],
        roots: Sequence[Atom],
        heavy: Collection[Var] = (),
    ) -> None:
        self.eqns = [
            eqn
            for eqn in step.needed(roots, also=step.effects)
            if eqn.effects or any(map(step.varies, eqn.outvars))
        ]
        self.producer: dict[Var, Node] = {step.carry[index]: index for index in carry}
        self.producer.update((var, eqn) for eqn in self.eqns for var in eqn.outvars)
        inputs: dict[Node, list[Var]] = {eqn: variables(eqn.invars) for eqn in self.eqns}
        inputs.update((index, variables([step.next_carry[index]])) for index in carry)
        self.before = {
            node: [self.producer[var] for var in reads if var in self.producer]
            for node, reads in inputs.items()
        }
        edges = [(earlier, node) for node in inputs for earlier in self.before[node]]
        self._bound = {*carry, *(eqn for eqn in self.eqns if not is_movable(eqn))}
        for node, reads in inputs.items():
            for var in reads:
                if var in heavy:
                    self._bound.add(node)
                    edges += [(node, self.producer[var])] if var in self.producer else []
        self._bound.update(self.producer[var] for var in heavy if var in self.producer)
        edges += pairwise([*step.effects, *step.effects[:1]])
        self.group = _strong_components(list(inputs), edges)
        self.members: dict[int, list[Node]] = defaultdict(list)
        for node, group in self.group.items():
            self.members[group].append(node)

    def bind(self, eqns: Iterable[JaxprEqn]) -> None:
        """Has these equations run in a loop, although none needs to."""
        self._bound.update(eqns)

    def needs_loop(self, node: Node) -> bool:
        """Whether `node` must run one step at a time."""
        return node in self._bound or len(self.members[self.group[node]]) > 1

    def groups_before(self) -> dict[int, set[int]]:
        """For each component, the others whose values it reads."""
        return {
            group: {self.group[earlier] for node in nodes for earlier in self.before[node]}
            - {group}
            for group, nodes in self.members.items()
        }

    def levels(self, moved: Collection[JaxprEqn]) -> dict[Node, int]:
        """For each node, the earliest level at which it can run.

        Levels run in order. The odd ones are loops, and the `moved` products get even ones.
        """
        before = self.groups_before()
        level: dict[int, int] = {}
        for group in TopologicalSorter(before).static_order():
            node = self.members[group][0]
            level[group] = max((level[earlier] for earlier in before[group]), default=0)
            if self.needs_loop(node):
                level[group] |= 1
            elif node in moved:
                level[group] += level[group] % 2
        return {node: level[group] for node, group in self.group.items()}


def _strong_components(nodes: list[Node], edges: list[tuple[Node, Node]]) -> dict[Node, int]:
    # SciPy takes a moment to import, and only lowering needs it.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    if not nodes:
        return {}
    number = {node: i for i, node in enumerate(nodes)}
    pairs = np.array([(number[a], number[b]) for a, b in edges], np.int32).reshape(-1, 2)
    matrix = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(nodes), len(nodes)))
    _, labels = connected_components(matrix, connection="strong")
    return dict(zip(nodes, labels.tolist(), strict=True))


def make_stages(
    step: StepGraph,
    cycles: Cycles,
    level: Mapping[Node, int],
    summed: Sequence[Var],
    absorb: bool = False,
) -> list[Stage]:
    """The stages, in the order they run. `summed` are the values that accumulators read.

    With `absorb`, a stage runs every equation of its level, and not only those that its loop needs.
    """
    repeated = _repeated(step, cycles, views_only=absorb)
    stacked = {var for var in step.varying if step.producer(var) not in repeated}
    made_at = {var: level[node] for var, node in cycles.producer.items()}
    loops = []
    for number in sorted({level[node] for node in level if cycles.needs_loop(node)}):
        own_level = (node for node in level if level[node] == number and node not in repeated)
        bound = [node for node in own_level if absorb or cycles.needs_loop(node)]
        carry = [node for node in bound if isinstance(node, int)]
        outside = {var for var in stacked if made_at.get(var, 0) != number}
        roots = [step.next_carry[index] for index in carry]
        also = [node for node in bound if not isinstance(node, int)]
        eqns = step.needed(roots, outside | step.invariant, also)
        own = {var for eqn in eqns if eqn not in repeated for var in eqn.outvars} & step.varying
        own.update(step.carry[index] for index in carry)
        loops.append((carry, step.sources(roots, outside, also), eqns, own))

    in_loops = {var for *_, own in loops for var in own}
    read_by_loops = [var for _, reads, _, _ in loops for var in reads]
    # For each y that a stage writes itself, the number of that stage.
    direct = {var: number for number, (*_, own) in enumerate(loops) for var in own}
    if absorb:
        direct = {var: n for n, (_, reads, _, _) in enumerate(loops) for var in reads} | direct
    later_ys = [y for y in variables(step.ys) if y not in direct]
    written = step.sources([*later_ys, *summed, *read_by_loops], in_loops)
    if not absorb:
        direct = {var: number for var, number in direct.items() if var not in written}
    return [
        Stage(
            carry=carry,
            ys=[i for i, y in enumerate(step.ys) if isinstance(y, Var) and direct.get(y) == number],
            xs=[var for var in reads if var in step.xs],
            reads=[var for var in reads if var not in step.xs],
            writes=[var for var in written if var in own],
            effects=[eqn for eqn in eqns if eqn.effects],
            eqns=eqns,
        )
        for number, (carry, reads, eqns, own) in enumerate(loops)
    ]


def _repeated(step: StepGraph, cycles: Cycles, views_only: bool) -> set[JaxprEqn]:
    """Equations to run again in each loop that needs them, rather than stack their results."""
    repeated: set[JaxprEqn] = set()
    free = set(step.xs)
    for eqn in cycles.eqns:
        if cycles.needs_loop(eqn):
            continue
        if not views_only and can_recompute(eqn) and free.issuperset(step.varying_inputs(eqn)):
            repeated.add(eqn)
            free.update(eqn.outvars)
        elif eqn in kinds.VIEWS - kinds.TRANSPOSE:
            repeated.add(eqn)
    return repeated
