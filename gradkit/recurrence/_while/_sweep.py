"""Run a loop forward, and keep the snapshots from which its steps can be undone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gradkit._core import Leaves, Value, merge, select
from gradkit._jaxpr import (
    Dims,
    MappedAxis,
    Scope,
    While,
    evaluate,
    kinds,
    nested,
    type_of,
    vmapped,
    with_dims,
)
from gradkit.recurrence._while._binomial import (
    Schedule,
    entry,
    place_offline,
    place_online,
    with_entry,
)
from gradkit.recurrence._while._row_axes import mapped_axes
from gradkit.recurrence._while._rows import borrowed, choose, couples_rows, leading


class Tape(NamedTuple):
    """What a sweep leaves for the backward pass.

    Attributes:
        count: The number of steps that each row took.
        stacks: For each carry that is kept, an array with one row for each snapshot.
    """

    count: Value
    schedule: Schedule
    stacks: Leaves

    def flat(self) -> list[Value]:
        """Its arrays, as a primitive takes or gives them."""
        return [self.count, *self.schedule, *self.stacks]

    @classmethod
    def taken_from(cls, items: Sequence[Any], num_stacks: int) -> tuple["Tape", list[Any]]:
        """The tape that `items` begin with, and the other items."""
        first = 1 + len(Schedule._fields)
        stacks, rest = items[first : first + num_stacks], items[first + num_stacks :]
        return cls(items[0], Schedule(*items[1:first]), list(stacks)), list(rest)


class _State(NamedTuple):
    """A loop between two steps. The last two fields are used only where there are rows.

    Attributes:
        goes_on: The result of the test.
        taken: The number of steps that each row has taken.
        held: Some carries, as the next step reads them. A finished row has its last step's.
    """

    step: Array
    goes_on: Array
    carry: Leaves
    taken: Array | None = None
    held: Leaves | None = None


def sweep(
    *args: Value, kept: Sequence[bool], snapshots: int, length: int | None, **params: Any
) -> list[Value]:
    """The results of a while loop, followed by its `Tape`.

    Args:
        kept: Which carries the snapshots hold.
        length: The number of steps, if it is known.
        params: The parameters of the loop's equation.
    """
    loop = While.of(params)
    test_consts, consts, init = loop.inputs(args)

    def test(carry: Leaves) -> Array:
        return jnp.asarray(evaluate(loop.test, [*test_consts, *carry])[0])

    # An inner loop might never end on a mixture of two steps' carries.
    nests = any(path[-1] in kinds.WHILE for path in nested(loop.body.jaxpr.eqns))
    holds = [nests or flag for flag in kept]
    state = _State(jnp.int32(0), test(init), init)
    if loop.rows:
        state = state._replace(taken=jnp.zeros_like(state.goes_on, jnp.int32))
        if not couples_rows(loop.body):
            consts, held = _with_stand_ins(loop, state.goes_on, consts, select(init, holds))
            state = state._replace(held=held)

    def entering(state: _State) -> Leaves:
        if state.held is None:
            return state.carry
        return merge(holds, state.held, select(state.carry, holds, False))

    def stored(state: _State) -> Leaves:
        return select(entering(state), kept)

    def step(state: _State) -> _State:
        new = evaluate(loop.body, [*consts, *entering(state)])
        if state.taken is None:
            return _State(state.step + 1, test(new), new)
        carry = choose(state.goes_on, new, state.carry)
        goes_on = state.goes_on & test(carry)
        held = state.held and choose(goes_on, select(new, holds), state.held)
        return _State(state.step + 1, goes_on, carry, state.taken + jnp.int32(state.goes_on), held)

    def stretch(outer: tuple[_State, Schedule, Array, Leaves]) -> Any:
        """Takes a snapshot, and runs until the next is due."""
        state, schedule, repeats, stacks = outer
        if length is None:
            schedule, due, repeats = place_online(schedule, repeats)
        else:
            schedule, due = place_offline(schedule, length)
        slot = entry(schedule.slots, schedule.top)
        stacks = [with_entry(each, slot, x) for each, x in zip(stacks, stored(state), strict=True)]
        with Scope.SCHEDULE.enter():
            state = lax.while_loop(lambda s: s.goes_on.any() & (s.step < due), step, state)
        return state, schedule._replace(end=state.step), repeats, stacks

    stacks = [lax.broadcast(x, (snapshots,)) for x in stored(state)]
    start = (state, Schedule.empty(snapshots), jnp.int32(0), stacks)
    with Scope.SCHEDULE.enter():
        state, schedule, _, stacks = lax.while_loop(lambda s: s[0].goes_on.any(), stretch, start)
    count = state.step if state.taken is None else state.taken
    return [*state.carry, *Tape(count, schedule, stacks).flat()]


def _with_stand_ins(loop: While, live: Array, consts: Leaves, carry: Leaves) -> Any:
    """The consts and the carry, with a live row's entries in the rows that take no step."""
    inputs = range(len(consts), len(loop.body.in_avals))
    axes = mapped_axes(loop.body, loop.rows, inputs, range(len(inputs)))
    consts = [borrowed(live, x, own) for x, own in zip(consts, axes, strict=False)]
    return consts, [borrowed(live, x, leading(loop.rows)) for x in carry]


def batched_sweep(
    axis: MappedAxis, loop: While, kept: Sequence[bool], args: Leaves, dims: Dims
) -> tuple[While, Leaves, Dims]:
    """A sweep under `vmap`, as its loop, its operands, and the mapped axes of its results.

    All rows share one schedule. With a schedule for each, every step would copy all snapshots.
    """
    new, args, carry_dims = batched_loop(axis, loop, args, dims)
    stacks = [None if dim is None else dim + 1 for dim in select(carry_dims, kept)]
    count = None if new.rows == loop.rows else 0
    return new, args, [*carry_dims, count, *[None] * len(Schedule._fields), *stacks]


def batched_loop(axis: MappedAxis, loop: While, args: Leaves, dims: Dims) -> Any:
    """A while loop under `vmap`, its operands, and the mapped axes of its results."""
    new, carry_dims = vmapped(loop, axis, list(map(type_of, args)), dims)
    first = loop.num_test_consts + loop.num_body_consts
    return new, with_dims(args, dims, [*dims[:first], *carry_dims], axis), carry_dims
