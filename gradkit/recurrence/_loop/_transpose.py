"""Transpose a linear loop, which gives the backward loop of reverse mode.

The backward loop runs the transposed step in the other direction. The cotangent of each value that
the step closes over is a sum over all steps, which it keeps in its carry, in at least float32. The
planner later finds these sums, and turns each into one product for a block of steps.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from gradkit._core import Leaves, PyTree, merge, select, tree_like
from gradkit._jaxpr import (
    Atom,
    Graph,
    Scan,
    Scope,
    evaluate,
    plain_scan,
    zeros_of_type,
)
from gradkit.recurrence._loop._zeros import zero_sums
from gradkit.recurrence._schedule import add_in_place, widen


def transposed(loop: Scan, linear: Sequence[bool], nonzero: Sequence[bool], *args: Array) -> Leaves:
    """Cotangents of a loop's `linear` inputs, from (*other inputs, *`nonzero` cotangents)."""
    linear_consts, linear_carry, linear_xs = loop.inputs(linear)
    const_avals, carry_avals, x_avals = loop.inputs(loop.body.in_avals)
    count = linear.count(False)
    consts, _, xs = loop.inputs(merge(linear, [None] * len(linear), args[:count]))
    d_carry, d_ys = loop.outputs(merge(nonzero, args[count:], [None] * len(nonzero)))
    wanted_avals = select(const_avals, linear_consts)
    inputs = (wanted_avals, carry_avals, select(x_avals, linear_xs))

    segmented = select(_only_segmented(loop), linear_consts)

    def backward(state: tuple[Leaves, Leaves], step_inputs: tuple[Leaves, Leaves]) -> PyTree:
        (sums, d_carry), (x, d_y) = state, step_inputs

        def forward(linear_const: Leaves, carry: Leaves, linear_x: Leaves) -> PyTree:
            all_consts = merge(linear_consts, linear_const, select(consts, linear_consts, False))
            carry, y = loop.outputs(
                evaluate(loop.body, [*all_consts, *carry, *merge(linear_xs, linear_x, x)])
            )
            return carry, select(y, nonzero[loop.num_carry :])

        def cotangents() -> PyTree:
            return jax.linear_transpose(forward, *inputs)((d_carry, d_y))

        if any(segmented):
            sums, d_carry, d_x = _add_in_place(sums, segmented, cotangents)
        else:
            d_consts, d_carry, d_x = cotangents()
            sums = list(map(_add, sums, d_consts))
        return (sums, d_carry), d_x

    # In bfloat16 a running sum stops growing at 256 times its terms. A segment's rows get one term.
    pairs = zip(zero_sums(wanted_avals), segmented, strict=True)
    sums = [zeros if once else widen(zeros) for zeros, once in pairs]
    d_carry = [
        zeros_of_type(aval) if d is None else d
        for d, aval in zip(d_carry, carry_avals, strict=True)
    ]
    (sums, d_carry), d_xs = plain_scan(
        backward,
        (sums, d_carry),
        (select(xs, linear_xs, False), select(d_ys, nonzero[loop.num_carry :])),
        loop.length,
        not loop.reverse,
        loop.unroll,
    )
    d_consts = [
        jnp.astype(total, aval.dtype) for total, aval in zip(sums, wanted_avals, strict=True)
    ]
    return [*d_consts, *select(d_carry, linear_carry), *d_xs]


def _add(total: Array, term: Array) -> Array:
    return total + (term if term.dtype == total.dtype else widen(term))


def _only_segmented(loop: Scan) -> list[bool]:
    """For each const, whether it is xs from which each iteration takes its own segment."""
    if not any(map(Scope.SEGMENT.is_on, loop.body.jaxpr.eqns)):
        return [False] * loop.num_consts
    graph = Graph(loop.body)
    readers = [graph.readers[var] for var in graph.inputs[: loop.num_consts]]
    return [len(own) == 1 and Scope.SEGMENT.is_on(own[0]) for own in readers]


def _add_in_place(
    sums: Leaves, segmented: list[bool], cotangents: Callable[[], PyTree]
) -> tuple[Leaves, ...]:
    """Adds a step's cotangents to `sums`, and returns the step's other cotangents too."""
    program, shapes = jax.make_jaxpr(cotangents, return_shape=True)()
    graph = Graph(program)
    env = dict(graph.constants)
    rest = graph.compute(graph.outputs[len(sums) :], env, also=graph.effects)

    def add(total: Array, atom: Atom, once: bool) -> Array:
        if once:
            return add_in_place(graph, env, total, atom)
        return _add(total, graph.compute([atom], env)[0])

    return list(map(add, sums, graph.outputs, segmented)), *tree_like(shapes[1:], rest)
