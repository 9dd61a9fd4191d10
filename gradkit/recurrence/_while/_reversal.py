"""Undo a loop's steps, from the last to the first, starting from the snapshots of its sweep.

For each step, the carry that entered it is recomputed from the latest snapshot before it, and new
snapshots are left on the way in the slots that have come free.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from gradkit._core import Leaves, Value
from gradkit._jaxpr import (
    Dims,
    MappedAxis,
    Scope,
    While,
    evaluate,
    row_type,
    trace,
    type_of,
    vmapped,
    with_dims,
)
from gradkit.recurrence._while._binomial import Schedule, entry, stride, with_entry
from gradkit.recurrence._while._row_axes import mapped_axes
from gradkit.recurrence._while._rows import borrowed, choose, couples_rows, zeroed
from gradkit.recurrence._while._sweep import Tape


class Reversal(NamedTuple):
    """The parameters of the backward pass, whose operands are (*tape, *consts, *cotangents, *sums).

    The cotangents are those of the carry, and the sums are those of the consts' cotangents.

    Attributes:
        advance: One step, from (*consts, *carry) to the carry.
        undo: One step back, from (*consts, *carry, *cotangents, *sums) to (*cotangents, *sums).
    """

    advance: ClosedJaxpr
    undo: ClosedJaxpr
    num_cotangents: int

    def inputs(self, items: Sequence[Any]) -> tuple[Tape, list[Any], list[Any]]:
        """Cuts one item per operand into those of the tape, the consts, and the rest."""
        tape, rest = Tape.taken_from(items, len(self.advance.out_avals))
        count = len(rest) - len(self.undo.out_avals)
        return tape, rest[:count], rest[count:]


def reverse(*args: Value, **params: Any) -> Leaves:
    """The cotangents of the first carry, and the sums over all steps."""
    reversal = Reversal(**params)
    tape, consts, state = reversal.inputs(args)
    count, first_sum = tape.count, reversal.num_cotangents
    rows, snapshots = jnp.shape(count), len(tape.schedule.slots)
    apart = bool(rows) and not couples_rows(reversal.advance, reversal.undo)
    if apart:
        inputs = range(len(consts), len(consts) + len(tape.stacks) + first_sum)
        axes = mapped_axes(reversal.undo, rows, inputs, range(first_sum))
        carry = range(len(consts), len(consts) + len(tape.stacks))
        more = mapped_axes(reversal.advance, rows, carry, range(len(carry)))
        consts = [
            borrowed(count > 0, x, a | b) for x, a, b in zip(consts, axes, more, strict=False)
        ]

    def advance(step: Array, carry: Leaves) -> Leaves:
        new = evaluate(reversal.advance, [*consts, *carry])
        return choose(step + apart < count, new, carry) if rows else new

    def undo(step: Array, carry: Leaves, state: Leaves) -> Leaves:
        if not rows:
            return evaluate(reversal.undo, [*consts, *carry, *state])
        active, old = step < count, state[:first_sum]
        zeros = list(map(jnp.zeros_like, old))
        given = [*choose(active, old, zeros), *state[first_sum:]]
        outs = evaluate(reversal.undo, [*consts, *carry, *given])
        # A finished row's carry passes the step unchanged, but other rows may have read it.
        passed = old if apart else list(map(jnp.add, old, outs))
        return [*choose(active, outs[:first_sum], passed), *outs[first_sum:]]

    def one_step(outer: Any) -> Any:
        (end, top, positions, slots), stacks, state = outer

        def stretch(inner: Any) -> Any:
            """Takes a snapshot, and runs until the next is due."""
            step, level, carry, positions, stacks = inner
            slot, due = entry(slots, level), step + stride(end - step, snapshots - level, snapshots)
            stacks = [with_entry(each, slot, x) for each, x in zip(stacks, carry, strict=True)]
            with Scope.SCHEDULE.enter():
                carry = lax.fori_loop(step, due, advance, carry)
            return due, level + 1, carry, with_entry(positions, level, step), stacks

        carry = [entry(each, entry(slots, top)) for each in stacks]
        if stacks:
            start = (entry(positions, top), top, carry, positions, stacks)
            with Scope.SCHEDULE.enter():
                _, top, carry, positions, stacks = lax.while_loop(
                    lambda inner: inner[0] < end - 1, stretch, start
                )
        return Schedule(end - 1, top - 1, positions, slots), stacks, undo(end - 1, carry, state)

    with Scope.SCHEDULE.enter():
        start = (tape.schedule, tape.stacks, state)
        state = lax.while_loop(lambda outer: outer[0].end > 0, one_step, start)[2]
    if not apart:
        return state
    # A row that took no step ran on another row's operands, and gets none of that row's NaNs.
    pairs = zip(state[first_sum:], axes[len(axes) - len(state) + first_sum :], strict=True)
    return [*state[:first_sum], *(zeroed(count > 0, total, own) for total, own in pairs)]


def batched_reversal(
    axis: MappedAxis, reversal: Reversal, args: Leaves, dims: Dims
) -> tuple[Reversal, Leaves, Dims]:
    """A reversal under `vmap`, its operands, and the mapped axes of its results.

    The schedule must not be mapped.
    """
    (tape, consts, state), (was, const_dims, state_dims) = map(reversal.inputs, (args, dims))
    count_dim = None if was.count is None else 0
    (count,) = with_dims([tape.count], [was.count], [count_dim], axis)
    stack_dims = [None if dim is None else max(dim, 1) for dim in was.stacks]
    stacks = with_dims(tape.stacks, was.stacks, stack_dims, axis)
    shape = tuple(n for i, n in enumerate(count.shape) if i != count_dim)

    def batched(body: ClosedJaxpr, avals: list[Any], dims: Dims) -> tuple[ClosedJaxpr, Dims]:
        """The body of a loop that runs `count` times, under `vmap`, and its carry's axes."""
        row = jax.ShapeDtypeStruct(shape, count.dtype)
        test = trace(lambda count, *_: [count > 0], [row, *body.out_avals])
        loop = While(test, body, 1, len(body.in_avals) - len(body.out_avals))
        new, carry_dims = vmapped(loop, axis, [type_of(count), *avals], [count_dim, *dims])
        return new.body, carry_dims

    def shifted(dims: Dims, by: int) -> Dims:
        return [None if dim is None else dim + by for dim in dims]

    types = partial(map, type_of)
    avals = [*types(consts), *map(row_type, stacks)]
    advance, carry_dims = batched(reversal.advance, avals, [*const_dims, *shifted(stack_dims, -1)])
    stacks = with_dims(stacks, stack_dims, shifted(carry_dims, 1), axis)
    avals = [*types(consts), *map(row_type, stacks), *types(state)]
    undo, out_dims = batched(reversal.undo, avals, [*const_dims, *carry_dims, *state_dims])
    state = with_dims(state, state_dims, out_dims, axis)
    operands = [*Tape(count, tape.schedule, stacks).flat(), *consts, *state]
    return reversal._replace(advance=advance, undo=undo), operands, out_dims
