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
from gradkit.recurrence._while._rows import borrowed, choose, couples_rows, leading, where_live
from gradkit.recurrence._while._sweep import Tape
from gradkit.recurrence._while._zero_cotangents import Response, responses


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
    sum_axes: list[dict[int, int]] = [{}] * (len(state) - first_sum)
    if apart:
        inputs = range(len(consts), len(consts) + len(tape.stacks) + first_sum)
        axes = mapped_axes(reversal.undo, rows, inputs, range(first_sum))
        carry = range(len(consts), len(consts) + len(tape.stacks))
        more = mapped_axes(reversal.advance, rows, carry, range(len(carry)))
        consts = [
            borrowed(count > 0, x, a | b) for x, a, b in zip(consts, axes, more, strict=False)
        ]
        sum_axes = axes[len(axes) - len(sum_axes) :]
    masks = _sums_to_mask(reversal, rows, sum_axes) if rows else []

    def advance(step: Array, carry: Leaves) -> Leaves:
        new = evaluate(reversal.advance, [*consts, *carry])
        return choose(step + int(apart) < count, new, carry) if rows else new

    def undo(step: Array, carry: Leaves, state: Leaves) -> Leaves:
        if not rows:
            return evaluate(reversal.undo, [*consts, *carry, *state])
        active, old = step < count, state[:first_sum]
        zeros = list(map(jnp.zeros_like, old))
        given = [*choose(active, old, zeros), *state[first_sum:]]
        outs = evaluate(reversal.undo, [*consts, *carry, *given])
        # A finished row's carry passes the step unchanged, but other rows may have read it.
        passed = old if apart else list(map(jnp.add, old, outs))
        sums = map(partial(where_live, active), outs[first_sum:], state[first_sum:], masks)
        return [*choose(active, outs[:first_sum], passed), *sums]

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
        start = (tape.schedule.until(jnp.max(count, initial=0)), tape.stacks, state)
        state = lax.while_loop(lambda outer: outer[0].end > 0, one_step, start)[2]
    if not apart:
        return state
    # A row that took no step ran on another row's operands, and gets none of that row's NaNs.
    zeros = map(jnp.zeros_like, state[first_sum:])
    sums = map(partial(where_live, count > 0), state[first_sum:], zeros, sum_axes)
    return [*state[:first_sum], *sums]


def _sums_to_mask(
    reversal: Reversal, rows: Sequence[int], axes: list[dict[int, int]]
) -> list[dict[int, int]]:
    """The `axes` of each sum that a finished row could change, and no axes for the others."""
    pairs = list(zip(responses(reversal.undo, reversal.num_cotangents), axes, strict=True))
    if any(kind is Response.OFFSET and len(own) < len(leading(rows)) for kind, own in pairs):
        raise NotImplementedError(
            "A backward rule in this while loop adds a term that does not depend on its cotangent. "
            "Under vmap, the rows that have finished would go on adding it to the gradient of a "
            "value that all rows share. Take jax.vmap(jax.grad(fn)), and sum over the rows."
        )
    return [own if kind > Response.LINEAR else {} for kind, own in pairs]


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

    def batched(body: ClosedJaxpr, avals: list[Any], dims: Dims, sums: int = 0) -> Any:
        """The body of a loop that runs `count` times, under `vmap`, and its carry's axes.

        All of the carry but the last `sums` arrays has the shape of `count` first.
        """
        row, first = jax.ShapeDtypeStruct(shape, count.dtype), len(avals) - len(body.out_avals)
        test = trace(lambda count, *_: [(count > 0).any()], [row, *body.out_avals])
        loop = While(test, body, 1, first)
        new, leads = vmapped(loop, axis, [type_of(count), *avals], [count_dim, *dims])
        if count_dim is not None or not shape:
            return new.body, leads
        cut = len(leads) - sums
        wanted = [*shifted(leads[:cut], len(shape)), *leads[cut:]]

        def step(*args: Value) -> Leaves:
            outs = evaluate(
                new.body, [*args[:first], *with_dims(args[first:], wanted, leads, axis)]
            )
            return with_dims(outs, leads, wanted, axis)

        carry = trace(lambda *xs: with_dims(xs, leads, wanted, axis), new.body.out_avals).out_avals
        return trace(step, [*new.body.in_avals[:first], *carry]), wanted

    def shifted(dims: Dims, by: int) -> Dims:
        return [None if dim is None else dim + by for dim in dims]

    types = partial(map, type_of)
    avals = [*types(consts), *map(row_type, stacks)]
    advance, carry_dims = batched(reversal.advance, avals, [*const_dims, *shifted(stack_dims, -1)])
    stacks = with_dims(stacks, stack_dims, shifted(carry_dims, 1), axis)
    avals = [*types(consts), *map(row_type, stacks), *types(state)]
    undo, out_dims = batched(
        reversal.undo,
        avals,
        [*const_dims, *carry_dims, *state_dims],
        len(state) - reversal.num_cotangents,
    )
    state = with_dims(state, state_dims, out_dims, axis)
    operands = [*Tape(count, tape.schedule, stacks).flat(), *consts, *state]
    return reversal._replace(advance=advance, undo=undo), operands, out_dims
