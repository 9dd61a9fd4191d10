"""Cut a differentiated loop's body into its primal and linear halves, and transpose the latter.

A snapshot holds only the carries that the derivative depends on, at that step or a later one. An
array that the loop only writes into, or adds to, is not among them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from gradkit._core import Aval, Leaves, Value, merge, select
from gradkit._jaxpr import (
    Graph,
    While,
    closure,
    evaluate,
    has_side_effects,
    inline,
    inputs_read,
    partial_eval,
    pruned,
    restricted,
    trace,
    varying_axes_of,
    without_side_effects,
    without_zeros,
    zeros_of_type,
)
from gradkit.recurrence._schedule import add_in_place, holds_state, widen
from gradkit.recurrence._while._reversal import Reversal
from gradkit.recurrence._while._sweep import Tape


class Linear(NamedTuple):
    """The parameters of a linear loop, whose operands are (*tape, *consts, *late consts, *init).

    "Late" operands are those that partial evaluation does not know, which are the tangents.

    Attributes:
        first: From (*consts, *kept carry) to (*kept carry, *residuals).
        second: From (*residuals, *late consts, *late carry) to the late carry.
    """

    first: ClosedJaxpr
    second: ClosedJaxpr
    num_consts: int

    @property
    def num_kept(self) -> int:
        """The number of carries in a snapshot."""
        return len(self.first.in_avals) - self.num_consts

    def inputs(self, items: Sequence[Any]) -> tuple[Tape, list[Any], list[Any], list[Any]]:
        """Cuts one item per operand into those of the tape, both kinds of const, and the carry."""
        tape, rest = Tape.taken_from(items, self.num_kept)
        first_carry = len(rest) - len(self.second.out_avals)
        return (
            tape,
            rest[: self.num_consts],
            rest[self.num_consts : first_carry],
            rest[first_carry:],
        )

    def body(self) -> ClosedJaxpr:
        """One step, from (*consts, *late consts, *kept carry, *late carry) to both carries."""
        consts, kept = (
            self.first.in_avals[: self.num_consts],
            self.first.in_avals[self.num_consts :],
        )
        late = self.second.in_avals[len(self.first.out_avals) - len(kept) :]
        num_late = len(late) - len(self.second.out_avals)

        def step(consts: Leaves, late_consts: Leaves, carry: Leaves, late_carry: Leaves) -> Leaves:
            outs = evaluate(self.first, [*consts, *carry])
            new = evaluate(self.second, [*outs[len(kept) :], *late_consts, *late_carry])
            return [*outs[: len(kept)], *new]

        return jax.make_jaxpr(step)(consts, late[:num_late], kept, late[num_late:])


class Split(NamedTuple):
    """A loop, cut by which of its operands are known.

    Attributes:
        known: The loop on the known operands alone.
        late: Which operands of the whole loop `known` does not take.
        kept: Which of `known`'s carries a snapshot holds.
        read: Which of `known`'s body consts the linear loop reads.
    """

    known: While
    linear: Linear
    late: list[bool]
    kept: list[bool]
    read: list[bool]


def split(loop: While, unknown: Sequence[bool]) -> Split | None:
    """Cuts `loop`. Gives None if its test depends on what is not known."""
    test_consts, consts, carry = loop.inputs(unknown)
    while True:
        first, second, outputs = partial_eval(loop.body, [*consts, *carry], carry)
        if outputs == carry:
            break
        carry = outputs
    late_in_test = [*test_consts, *carry]
    if any(select(inputs_read(loop.test, [True]), late_in_test)):
        return None
    num_consts, num_carry = consts.count(False), carry.count(False)
    num_residuals = len(first.out_avals) - num_carry
    test = restricted(loop.test, [not late for late in late_in_test], [True])
    body = pruned(first, [*[True] * num_carry, *[False] * num_residuals])

    def replay(kept: Sequence[bool]) -> tuple[ClosedJaxpr, list[bool]]:
        program = without_side_effects(pruned(first, [*kept, *[True] * num_residuals]))
        return program, inputs_read(program, [True] * len(program.out_avals))

    kept = closure(lambda kept: replay(kept)[1][num_consts:], [False] * num_carry)
    program, inputs = replay(kept)
    read = inputs[:num_consts]
    program = restricted(program, [*read, *kept], [True] * len(program.out_avals))
    known = While(test, body, test_consts.count(False), num_consts)
    return Split(
        known, Linear(program, second, sum(read)), [*test_consts, *consts, *carry], kept, read
    )


def cannot_replay(program: ClosedJaxpr) -> NotImplementedError | None:
    """The error to raise if running a body again would repeat an effect or give other values."""
    if has_side_effects(program):
        cause = "uses the result of a callback with side effects, such as io_callback"
        remedy = "Use jax.pure_callback if the function is pure, or else call it outside the loop."
    elif any(map(holds_state, program.jaxpr.eqns)):
        cause = "calls lax.rng_uniform, which draws other numbers each time that it runs"
        remedy = "Draw them with jax.random and a key instead."
    else:
        return None
    return NotImplementedError(
        f"The derivative of this loop runs its steps again, but its body {cause}. {remedy}"
    )


class Transposed(NamedTuple):
    """A linear loop's transpose.

    Attributes:
        carry: Which late carries have a cotangent. The others do not reach the loss.
        consts: Which late consts have one.
    """

    reversal: Reversal
    carry: list[bool]
    consts: list[bool]


def transposed(linear: Linear, wanted: Sequence[bool], nonzero: Sequence[bool]) -> Transposed:
    """Transposes the loop in the `wanted` late consts, given the `nonzero` cotangents.

    The other late consts join the reversal's consts, after the loop's own. A cotangent that is
    known to be zero is never computed. An error estimate that only the test reads is often a norm
    of 0, whose derivative times zero would be NaN.
    """
    first, second, num_kept = linear.first, linear.second, linear.num_kept
    num_residuals = len(first.out_avals) - num_kept
    late_consts = second.in_avals[num_residuals:][: len(wanted)]
    fixed = [*second.in_avals[:num_residuals], *select(late_consts, wanted, False)]
    targets = select(late_consts, wanted), second.in_avals[num_residuals + len(wanted) :]

    def pullback(live: Sequence[bool]) -> tuple[ClosedJaxpr, list[bool]]:
        def cotangents(*args: Value) -> Leaves:
            def forward(consts: Leaves, carry: Leaves) -> Leaves:
                consts = merge(wanted, consts, args[num_residuals : len(fixed)])
                return select(evaluate(second, [*args[:num_residuals], *consts, *carry]), live)

            d_consts, d_carry = jax.linear_transpose(forward, *targets)(list(args[len(fixed) :]))
            return [*d_carry, *d_consts]

        return without_zeros(trace(cotangents, [*fixed, *select(second.out_avals, live)]))

    live = list(nonzero)
    while True:
        program, flags = pullback(live)
        reached, summed = flags[: len(live)], flags[len(live) :]
        if not any(select(reached, live, False)):
            break
        live = [a or b for a, b in zip(live, reached, strict=True)]
    graph, carry_avals = Graph(inline(program, keep_rules=True)), select(second.out_avals, live)
    consts = [*first.in_avals[: linear.num_consts], *fixed[num_residuals:]]

    def advance(consts: Leaves, carry: Leaves) -> Leaves:
        return evaluate(first, [*consts[: linear.num_consts], *carry])

    def undo(consts: Leaves, carry: Leaves, cotangents: Leaves, sums: Leaves) -> Leaves:
        args = [*advance(consts, carry)[num_kept:], *consts[linear.num_consts :], *cotangents]
        env = graph.constants | dict(zip(graph.inputs, args, strict=True))
        outs = graph.compute(graph.outputs[: sum(reached)], env, also=graph.effects)
        outs = merge(
            select(reached, live),
            outs,
            map(zeros_of_type, select(carry_avals, select(reached, live), False)),
        )
        terms = zip(sums, graph.outputs[sum(reached) :], strict=True)
        return [*outs, *(add_in_place(graph, env, total, term) for total, term in terms)]

    kept = first.in_avals[linear.num_consts :]
    sums = trace(lambda: empty_sums(select(targets[0], summed)), []).out_avals
    reversal = Reversal(
        pruned(
            jax.make_jaxpr(advance)(consts, kept), [*[True] * num_kept, *[False] * num_residuals]
        ),
        pruned(jax.make_jaxpr(undo)(consts, kept, carry_avals, sums)),
        len(carry_avals),
    )
    return Transposed(reversal, live, merge(wanted, summed, [False] * len(wanted)))


def empty_sums(avals: Sequence[Aval]) -> Leaves:
    """Zeros to add cotangents of these types to. In bfloat16 a sum would stop growing."""
    return [widen(zeros_of_type(aval)) for aval in avals]


def check_devices_agree(loop: While, late: Sequence[bool]) -> None:
    """Refuses a backward pass that would sum over devices which take different numbers of steps."""
    differing = varying_axes_of(loop.test.out_avals[0])
    for aval in select(loop.avals, late):
        if shared := differing - varying_axes_of(aval):
            axes = tuple(sorted(shared))
            raise NotImplementedError(
                f"Under shard_map, this while loop takes a different number of steps on each "
                f"device along {axes}, but is differentiated in a {aval.str_short()} that those "
                f"devices share. Before the loop, replace that value x by "
                f"jax.lax.pcast(x, {axes}, to='varying'), or by jax.lax.pvary(x, {axes}) in older "
                "versions of JAX."
            )
