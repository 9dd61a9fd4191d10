"""Cut a differentiated loop into a forward loop that stores little, and a linear loop.

JAX stores every value that the linear half reads: for an LSTM, twice what is needed. Here
`_stored` chooses the values to store, and the linear loop computes the others again. What is the
same at every step is computed once, and a row of xs is read again from xs.
"""

from collections.abc import Sequence

from jax import Array
from jax.extend.core import ClosedJaxpr, Var

from gradkit._core import Aval, Leaves, select
from gradkit._jaxpr import (
    Atom,
    Graph,
    Halves,
    Scan,
    evaluate,
    inline,
    kinds,
    nbytes,
    partial_eval,
    plain_scan,
    trace,
    variables,
)
from gradkit.recurrence._loop._stored import choose_stored
from gradkit.recurrence._schedule import Method, StepGraph, holds_state

_SMOOTH_READERS = kinds.CHEAP - kinds.MAX_MIN | kinds.PRODUCTS | kinds.GATHER


def forward_and_linear(
    loop: Scan,
    avals: Sequence[Aval],
    unknown: Sequence[bool],
    memory_budget: int | None,
    method: Method,
) -> Halves:
    """Cuts `loop` into what its known inputs determine, and the rest.

    This is partial evaluation, in which JAX calls the primals known and the tangents unknown. Both
    halves get a memory budget that keeps them within 1.5 times what `lax.scan` would store.
    """
    first, second, unknown_in, unknown_out = _split_body(loop, unknown)
    late_consts, late_carry, _ = loop.inputs(unknown_in)
    early = Scan(first, late_consts.count(False), late_carry.count(False), *_options(loop))
    late = Scan(second, sum(late_consts), sum(late_carry), *_options(loop))
    # As in JAX's own scan, what has no effect and no varying operand is not stored for each step.
    step = StepGraph(early, inline(first, keep_rules=True), holds_state)
    count = unknown_out.count(False)
    outputs, residuals = step.outputs[:count], step.outputs[count:]
    exact = _read_exactly(second, residuals)
    stored = choose_stored(step, residuals, exact, exponentials=method != "sequential")
    kept = step.sources(residuals, {*step.invariant, *step.xs, *stored})
    kept_invariant = [var for var in kept if var in step.invariant]
    kept_xs = [var for var in kept if var in step.xs]
    hoisted = step.sources([*outputs, *stored], step.invariant, also=step.effects)
    # A carry may start known and become unknown. Its first value then goes to the second half.
    handed_on = select(unknown_in, unknown, False)

    def run_known(*args: Array) -> Leaves:
        consts, init, xs = early.inputs(select(args, handed_on, False))
        env = step.environment(consts)
        invariant = dict(zip(hoisted, step.compute(hoisted, env), strict=True))

        def body(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
            inputs = dict(zip([*step.carry, *step.xs], [*carry, *x], strict=True))
            values = step.compute([*outputs, *stored], invariant | inputs, also=step.effects)
            return early.outputs(values)

        carry, ys = (
            plain_scan(body, init, xs, *_options(loop))
            if outputs or stored or step.effects
            else ([], [])
        )
        env.update(zip(step.xs, xs, strict=True))
        return [
            *carry,
            *ys,
            *step.compute([*kept_xs, *kept_invariant], env),
            *select(args, handed_on),
        ]

    known = trace(run_known, select(avals, unknown, False))

    def run_unknown(*args: Array) -> Leaves:
        rest = iter(args)
        stacks = [next(rest) for _ in (*stored, *kept_xs)]
        invariant = {var: next(rest) for var in kept_invariant}
        handed = iter([next(rest) for _ in range(sum(handed_on))])
        inputs = [next(rest if was else handed) for was in select(unknown, unknown_in)]
        consts, init, xs = late.inputs(inputs)

        def body(carry: Leaves, x: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
            env = invariant | dict(zip([*stored, *kept_xs], x[0], strict=True))
            values = step.compute(residuals, env)
            return late.outputs(evaluate(second, [*values, *consts, *carry, *x[1]]))

        carry, ys = plain_scan(body, init, (stacks, xs), *_options(loop))
        return [*carry, *ys]

    rest = trace(run_unknown, [*known.out_avals[count:], *select(avals, unknown)])
    usual = nbytes(var for var in variables(residuals) if step.varies(var) and var not in step.xs)
    saved = loop.length * (usual * 5 // 4 - nbytes(stored))
    if memory_budget is not None and isinstance(saved, int):  # the sizes may be symbolic
        memory_budget = max(memory_budget, saved)
    return Halves(known, rest, unknown_out, {"memory_budget": memory_budget})


def _options(loop: Scan) -> tuple[int, bool, int]:
    return loop.length, loop.reverse, loop.unroll


def _split_body(
    loop: Scan, unknown: Sequence[bool]
) -> tuple[ClosedJaxpr, ClosedJaxpr, list[bool], list[bool]]:
    """Splits one step. A carry is unknown from the start if it ever becomes so."""
    consts, carry, xs = loop.inputs(unknown)
    num_ys = len(loop.body.out_avals) - loop.num_carry
    while True:
        flags = [*consts, *carry, *xs]
        first, second, unknown_out = partial_eval(loop.body, flags, [*carry, *[False] * num_ys])
        if unknown_out[: loop.num_carry] == carry:
            return first, second, flags, unknown_out
        carry = unknown_out[: loop.num_carry]


def _read_exactly(second: ClosedJaxpr, residuals: Sequence[Atom]) -> set[Var]:
    """Residuals that go to a custom rule or other code that may compare them bit for bit."""
    graph = Graph(inline(second, keep_rules=True))
    opaque = [eqn for eqn in graph.eqns if eqn not in _SMOOTH_READERS]
    read = {var for eqn in opaque for var in variables(eqn.invars)}
    return set(
        variables(atom for atom, var in zip(residuals, graph.inputs, strict=False) if var in read)
    )
