"""Find the sums of scattered rows in a gradient's program, and compute the rows themselves.

JAX's gradient of a lookup scatters rows into zeros, and adds up one such array per lookup. This
pass runs the program as it is, and beside each value keeps its `Terms`. Where a table's gradient
is all scattered rows, nothing needs the dense value, and it can be pruned. The results of a program
that the pass cannot enter count as dense, so no part of a gradient is ever lost.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal

from gradkit._core import Aval, Leaves, PyTree, Value, is_inexact, tree_like
from gradkit._jaxpr import Call, Cond, Interpreter, Opaque, Scan, bind, kinds, rescan
from gradkit.sparse._row_grad._sources import SAME_LAYOUT, terms_of_result
from gradkit.sparse._row_grad._terms import DENSE, ZERO, Part, Terms


class _Tracked(NamedTuple):
    value: Value
    terms: Terms = DENSE


def run_with_terms(program: ClosedJaxpr, sizes: frozenset[int]) -> tuple[Leaves, list[Terms]]:
    """The outputs of a program that has no inputs, and the terms of those with one of `sizes`."""
    return _apart(_Tracker(sizes).run(program, []))


def _apart(tracked: Sequence[_Tracked]) -> tuple[list[Value], list[Terms]]:
    return [x.value for x in tracked], [x.terms for x in tracked]


def _together(values: Leaves, terms: Sequence[Terms] = ()) -> list[_Tracked]:
    """Pairs the values with their terms. Those past the last of `terms` are dense."""
    return [*map(_Tracked, values, terms), *map(_Tracked, values[len(terms) :])]


class _Tracker(Interpreter[_Tracked]):
    def __init__(self, sizes: frozenset[int]) -> None:
        self._sizes = sizes

    def constant(self, value: Value, aval: Aval) -> _Tracked:
        return _Tracked(value)

    def literal(self, literal: Literal) -> _Tracked:
        return _Tracked(literal.val, DENSE if np.any(literal.val) else ZERO)

    def equation(self, args: list[_Tracked]) -> Sequence[_Tracked]:
        eqn, (values, terms) = self.eqn, _apart(args)
        if eqn in kinds.ZEROS:
            return _together(bind(eqn, values), [ZERO])
        if terms == [ZERO] and eqn in SAME_LAYOUT | kinds.CAST:
            return _together(bind(eqn, values), terms)
        avals: list[Aval] = [var.aval for var in eqn.outvars]
        if not any(is_inexact(aval) and aval.size in self._sizes for aval in avals):
            return _together(bind(eqn, values))
        return super().equation(args)

    def primitive(self, args: list[_Tracked]) -> Sequence[_Tracked]:
        values, terms = _apart(args)
        if self.eqn not in kinds.BARRIER:  # which passes each operand on
            terms = [terms_of_result(self.eqn, values, terms)]
        return _together(bind(self.eqn, values), terms)

    def opaque(self, opaque: Opaque, args: list[_Tracked]) -> Sequence[_Tracked]:
        return _together(bind(self.eqn, _apart(args)[0]))

    def call(self, call: Call, args: list[_Tracked]) -> Sequence[_Tracked]:
        if call.is_plain:
            return self.run(call.body, args)
        if not (call.checkpoint and call.checkpoint.differentiated):
            return self.opaque(Opaque([]), args)
        # The barrier is what keeps XLA from saving the values that are to be recomputed.
        values, terms = _apart(args)
        held = lax.optimization_barrier(values) if call.checkpoint.prevent_cse else values
        return self.run(call.body, _together(held, terms))

    def scan(self, scan: Scan, args: list[_Tracked]) -> Sequence[_Tracked]:
        """What a step adds to a carry becomes an output of the step."""
        (values, terms), count = _apart(args), len(self.eqn.outvars)
        own = [*[DENSE] * scan.num_consts, *(Terms(carries=(k,)) for k in range(scan.num_carry))]
        added: list[Terms] = []

        def step(inputs: Leaves, _: None) -> Leaves:
            outs, found = _apart(self.run(scan.body, _together(inputs, own)))
            added[:] = [
                replace(new, carries=()) if new.carries == (k,) else new + DENSE
                for k, new in enumerate(found[: scan.num_carry])
            ]
            return [*outs, *jax.tree.leaves([new.parts for new in added])]

        outs = rescan(self.eqn, scan, values, step)
        stacks = tree_like([new.parts for new in added], outs[count:])
        after = [
            old + replace(new, parts=tuple(map(Part.unstacked, parts)))
            for old, new, parts in zip(scan.inputs(terms)[1], added, stacks, strict=True)
        ]
        return _together(outs[:count], after)

    def cond(self, cond: Cond, args: list[_Tracked]) -> Sequence[_Tracked]:
        """Each branch gives its own parts, and padding in the place of the others'."""
        if cond.platforms is not None:
            return super().cond(cond, args)
        index, *operands = _apart(args)[0]
        found: list[list[Terms]] = []

        def probe(body: ClosedJaxpr) -> PyTree:
            found.append(_apart(self.run(body, _together(operands)))[1])
            return [terms.parts for terms in found[-1]]

        shapes = [jax.eval_shape(partial(probe, body)) for body in cond.branches]

        def branch(number: int) -> PyTree:
            outs, own = _apart(self.run(cond.branches[number], _together(operands)))
            parts = [[tuple(map(Part.padding, parts)) for parts in outputs] for outputs in shapes]
            parts[number] = [terms.parts for terms in own]
            return outs, parts

        outs, parts = lax.switch(index, [partial(branch, k) for k in range(len(shapes))])
        sums = [ZERO] * len(outs)
        for terms, values in zip(found, parts, strict=True):
            sums = [s + replace(t, parts=p) for s, t, p in zip(sums, terms, values, strict=True)]
        return _together(outs, sums)
