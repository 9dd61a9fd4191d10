"""Differentiate only the last k iterations of a while loop.

Which iterations are the last is known only at the end. So the loop first runs on constants, and
keeps the carry of every k-th step, two at a time. The last k steps then run again from there, as
an ordinary loop that gives the derivative. The values are those of the first run.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from gradkit._core import Aval, Leaves, Value, is_inexact, merge, select
from gradkit._jaxpr import (
    Analysis,
    Call,
    Dims,
    MappedAxis,
    Opaque,
    Scope,
    While,
    collective_axes,
    define,
    evaluate,
    inputs_read,
    kinds,
    marker,
    pruned,
    unchanged_carries,
    with_dims,
    without_side_effects,
)
from gradkit.recurrence._constant import constant
from gradkit.recurrence._while._linear import cannot_replay
from gradkit.recurrence._while._rows import choose, counted, couples_rows, repeat

_COUPLED = (
    "gk.Last cannot truncate this while loop under vmap. Its rows finish at different steps, and "
    "they depend on each other, through a collective or a generator other than threefry."
)


def truncated(loop: While, k: int, run: Callable[[While, Leaves], Leaves], *args: Value) -> Leaves:
    """The results of `loop`, with the derivative of its last `k` steps, which `run` is given."""
    body = without_side_effects(loop.body)
    if error := cannot_replay(body):
        raise error
    if loop.rows and couples_rows(body):
        raise NotImplementedError(_COUPLED)
    _, consts, init = loop.inputs(args)
    unchanged = unchanged_carries(loop)  # these are parameters, and are not cut
    saved = [read and not same for read, same in zip(_read(loop), unchanged, strict=True)]
    count, final, older = _lagging(loop, k, saved, constant(list(args)))
    (count,) = _in_step_p.bind(count, axes=collective_axes(body))
    fixed, others, catching_up = (
        constant(consts),
        constant(select(init, saved, False)),
        pruned(body, saved),
    )

    def catch_up(state: tuple[Array, Leaves]) -> tuple[Array, Leaves]:
        return state[0] - 1, evaluate(catching_up, [*fixed, *merge(saved, state[1], others)])

    behind = jnp.where(count > k, (count - 1) % k + 1, 0)
    with Scope.SCHEDULE.enter():
        start = merge(
            saved, repeat(lambda state: state[0] > 0, catch_up, (behind, older))[1], others
        )
    start = [
        x if same else choose(count <= k, x, late)
        for x, late, same in zip(init, start, unchanged, strict=True)
    ]
    again = run(*counted(body, jnp.minimum(count, k), consts, start))[1:]
    return [_value_p.bind(x, y) if is_inexact(x) else x for x, y in zip(final, again, strict=True)]


def _lagging(loop: While, k: int, saved: Sequence[bool], args: Leaves) -> Any:
    """The number of steps, the results, and the older of the two sets of `saved` carries."""
    test_consts, consts, init = loop.inputs(args)

    def tested(count: Array | None, carry: Leaves) -> tuple[Array, Array, Leaves]:
        goes_on = jnp.asarray(evaluate(loop.test, [*test_consts, *carry])[0])
        return goes_on, jnp.zeros_like(goes_on, jnp.int32) if count is None else count, carry

    def step(state: Any) -> Any:
        return tested(state[1] + 1, evaluate(loop.body, [*consts, *state[2]]))

    def stretch(outer: Any) -> Any:
        state, _, newer = outer
        due = state[1] + k
        with Scope.SCHEDULE.enter():
            new = repeat(lambda state: state[0] & (state[1] < due), step, state)
        return new, newer, select(state[2], saved)

    start = tested(None, init), select(init, saved), select(init, saved)
    with Scope.SCHEDULE.enter():
        (_, count, final), older, _ = repeat(lambda outer: outer[0][0], stretch, start)
    return count, final, older


def _read(loop: While) -> list[bool]:
    """For each carry, whether the loop does more with it than write into it or add to it."""
    tested = inputs_read(loop.test, [True])[loop.num_test_consts :]
    facts = [frozenset({index}) for index in range(len(tested))]
    writes = _Writes()
    outs = writes.run(loop.body, [*[frozenset[int]()] * loop.num_body_consts, *facts])
    read = writes.read.union(*(out - own for out, own in zip(outs, facts, strict=True)))
    return [flag or index in read for index, flag in enumerate(tested)]


class _Writes(Analysis[frozenset[int]]):
    """Follows carries through writes and additions. Any other use puts a carry among `read`."""

    def __init__(self) -> None:
        self.read: set[int] = set()

    def constant(self, value: Value, aval: Aval) -> frozenset[int]:
        return frozenset()

    def join(self, facts: Sequence[frozenset[int]]) -> frozenset[int]:
        return frozenset().union(*facts)

    def chosen_by(self, choice: frozenset[int], fact: frozenset[int]) -> frozenset[int]:
        self.read |= choice
        return fact

    def call(self, call: Call, args: list[frozenset[int]]) -> Sequence[frozenset[int]]:
        return self.primitive(args) if call.has_rule else super().call(call, args)

    def opaque(self, opaque: Opaque, args: list[frozenset[int]]) -> Sequence[frozenset[int]]:
        return self.primitive(args)

    def primitive(self, args: list[frozenset[int]]) -> Sequence[frozenset[int]]:
        writes = self.eqn in kinds.DYNAMIC_UPDATE_SLICE | kinds.SCATTER_SET | kinds.SCATTER_ADD
        passes = [
            self.eqn in kinds.ADDS | kinds.COPY or (self.eqn in kinds.SELECT if i else writes)
            for i in range(len(args))
        ]
        self.read.update(*select(args, passes, False))
        return [self.join(select(args, passes))] * len(self.eqn.outvars)


def _value_batch(axis: MappedAxis, args: Leaves, dims: Dims) -> tuple[Value, int]:
    return _value_p.bind(*with_dims(args, dims, [0, 0], axis)), 0


# Gives the value of its first operand, and the derivative of its second.
_value_p: Primitive = define(
    "gradkit_value",
    impl=lambda value, _: value,
    abstract_eval=lambda value, _: value,
    jvp=lambda primals, tangents: (_value_p.bind(*primals), tangents[1]),
    batch=_value_batch,
    multiple_results=False,
)


def _in_step_batch(axis: MappedAxis, args: Leaves, dims: Dims, *, axes: frozenset[Hashable]) -> Any:
    if axis.name in axes:
        raise NotImplementedError(_COUPLED)
    return _in_step_p.bind(*args, axes=axes), dims


# Refuses a number of steps that differs along an axis over which the body has a collective.
_in_step_p = marker("gradkit_in_step", batch=_in_step_batch)
