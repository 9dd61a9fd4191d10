"""The equation that `gk.while_loop` leaves in a program, and the three that its gradient adds.

- The loop has the parameters and the meaning of JAX's while loop, and is lowered as one. Its jvp
  is another such loop, on primals and tangents together, as in JAX.
- Partial evaluation cuts that into a sweep, which gives the results and a tape of snapshots, and a
  linear loop, which reads the tape.
- The transpose of the linear loop is a reversal.

Sweeps and reversals are primitives so that all rows of a `vmap` can share one schedule. Their own
derivatives are those of the loops that they consist of, so every order of derivative works.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gradkit._core import Aval, Leaves, Value, merge, select
from gradkit._jaxpr import (
    Derived,
    Dims,
    Halves,
    MappedAxis,
    Scope,
    TracedJvp,
    While,
    as_own,
    bind,
    can_be_own,
    compound,
    edited,
    evaluate,
    has_own_rule,
    instantiate_zeros,
    is_linear_input,
    is_zero,
    plain_while,
    stacked_type,
    trace,
    type_of,
    while_jvp,
    with_older_checkpoints,
    without_dead_carries,
)
from gradkit.recurrence._while._binomial import Schedule
from gradkit.recurrence._while._last import truncated
from gradkit.recurrence._while._linear import (
    Linear,
    cannot_replay,
    check_devices_agree,
    empty_sums,
    split,
    transposed,
)
from gradkit.recurrence._while._reversal import Reversal, batched_reversal, reverse
from gradkit.recurrence._while._rows import counted
from gradkit.recurrence._while._sweep import batched_loop, batched_sweep, sweep


@dataclass(frozen=True)
class Options:
    """How a loop is differentiated.

    Attributes:
        snapshots: How many carries are stored.
        last: How many of the last steps are differentiated, or None for all.
        length: The number of steps, if it is known.
        has_tangents: Whether the loop is the jvp of another.
    """

    snapshots: int
    last: int | None = None
    length: int | None = None
    has_tangents: bool = False


def reversible(eqn: JaxprEqn, options: Options) -> JaxprEqn:
    """An equation of JAX's while loop as one of gradkit's. Any other is returned as it is."""
    return as_own(eqn, while_p, {"options": options}) if can_be_own(eqn) else eqn


def with_reverse_mode(program: ClosedJaxpr, edit: Callable[[JaxprEqn], JaxprEqn]) -> ClosedJaxpr:
    """Applies `edit` to each equation that JAX would differentiate, at any depth."""

    def is_differentiated(eqn: JaxprEqn) -> bool:
        return not (has_own_rule(eqn) or Scope.RULED.is_on(eqn))

    return edited(with_older_checkpoints(program), edit, is_differentiated)


def _run(options: Options, loop: While, args: Leaves) -> Leaves:
    return while_p.bind(*args, **loop.params, options=options)


_from_body, _from_second, _from_undo = Derived("body_jaxpr"), Derived("second"), Derived("undo")


# The loop


def _jvp(primals: Leaves, tangents: Leaves, *, options: Options, **params: Any) -> Any:
    loop, own = While.of(params), replace(options, has_tangents=True)

    def make() -> TracedJvp:
        if options.last is None:
            return TracedJvp.of_rule(partial(while_jvp, loop), primals, tangents)
        run = partial(_run, Options(min(options.snapshots, options.last)))
        return TracedJvp.of(partial(truncated, loop, options.last, run), primals, tangents)

    def apply(eqn: JaxprEqn, args: Leaves) -> list[Value]:
        return bind(reversible(eqn, own) if options.last is None else eqn, args)

    what = ("jvp", options, *map(is_zero, tangents))
    return _from_body(params, [*primals, *tangents], what, make).run(primals, tangents, apply)


def halves(
    avals: Sequence[Aval], unknown: Sequence[bool], *, options: Options, **params: Any
) -> Halves | None:
    """A loop's sweep and its linear loop, or None if it cannot be cut."""
    key = ("halves", options, tuple(unknown), tuple(avals))
    return _from_body(params, [], key, partial(_halves, While.of(params), avals, unknown, options))


def _halves(
    loop: While, avals: Sequence[Aval], unknown: Sequence[bool], options: Options
) -> Halves | None:
    # A truncated loop that is still whole has yet to be differentiated, and must stay whole.
    if options.last is not None or (parts := split(loop, unknown)) is None:
        return None
    if error := cannot_replay(parts.linear.first):
        if options.has_tangents:
            raise error
        return None
    late_outputs = loop.inputs(parts.late)[2]
    # A carry may start known and become unknown. Its first value then goes to the second half.
    handed_on = select(parts.late, unknown, False)
    if options.has_tangents:
        check_devices_agree(loop, parts.late)

    def run_known(*args: Value) -> Leaves:
        own, count = select(args, handed_on, False), late_outputs.count(False)
        settings = {"kept": tuple(parts.kept), "snapshots": options.snapshots}
        outs = sweep_p.bind(*own, **parts.known.params, **settings, length=options.length)
        consts = select(parts.known.inputs(own)[1], parts.read)
        return [*outs[:count], *select(args, handed_on), *outs[count:], *consts]

    known = trace(run_known, select(avals, unknown, False))
    residuals = known.out_avals[late_outputs.count(False) :]

    def run_unknown(*args: Value) -> Leaves:
        first = sum(handed_on)
        late = merge(select(unknown, parts.late), args[len(residuals) :], args[:first])
        in_test = sum(parts.late[: loop.num_test_consts])
        return linear_p.bind(
            *args[first : len(residuals)], *late[in_test:], **parts.linear._asdict()
        )

    return Halves(
        known, trace(run_unknown, [*residuals, *select(avals, unknown)]), late_outputs, {}
    )


def _transpose(cotangents: Leaves, *args: Value, options: Options, **params: Any) -> Leaves:
    """For a loop that is linear as its user wrote it, such as one in a jvp rule."""
    linear = list(map(is_linear_input, args))
    options = replace(options, last=None, has_tangents=True)
    cut = halves(list(map(type_of, args)), linear, options=options, **params)
    if cut is None:
        raise TypeError("A while loop cannot be transposed in a value that its test depends on.")
    outs = evaluate(cut.known, select(args, linear, False))
    residuals = outs[cut.unknown_outputs.count(False) :]
    pullback = jax.linear_transpose(
        lambda *late: evaluate(cut.unknown, [*residuals, *late]),
        *map(type_of, select(args, linear)),
    )
    given = list(map(instantiate_zeros, select(cotangents, cut.unknown_outputs)))
    return merge(linear, pullback(given), [None] * len(args))


def _batch(axis: MappedAxis, args: Leaves, dims: Dims, *, options: Options, **params: Any) -> Any:
    loop, args, out_dims = batched_loop(axis, While.of(params), args, dims)
    return _run(options, loop, args), out_dims


def _prune(used: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    loop, inputs = without_dead_carries(While.of(eqn.params), used)
    outvars = select(eqn.outvars, inputs[len(inputs) - len(used) :])
    new = eqn.replace(invars=select(eqn.invars, inputs), outvars=outvars, params=loop.params)
    return inputs, as_own(new, while_p, {"options": eqn.params["options"]})


while_p = compound(
    "gradkit_while",
    plain_while,
    options=["options"],
    out_avals=lambda *_, body_jaxpr, **params: body_jaxpr.out_avals,
    jvp=_jvp,
    batch=_batch,
    transpose=_transpose,
    prune=_prune,
    halves=halves,
)


def _jvp_of_loops(
    derived: Derived,
    expand: Callable[..., Leaves],
    snapshots: int,
    params: Any,
    primals: Leaves,
    tangents: Leaves,
) -> tuple[Leaves, Leaves]:
    """The jvp of `expand`, with each of its loops made reversible."""

    def make() -> TracedJvp:
        program = trace(partial(expand, **params), map(type_of, primals))
        program = with_reverse_mode(program, partial(reversible, options=Options(snapshots)))
        return TracedJvp.of(lambda *xs: evaluate(program, xs), primals, tangents)

    what = ("jvp", *map(is_zero, tangents))
    return derived(params, [*primals, *tangents], what, make).run(primals, tangents)


# The sweep


def _sweep_avals(*_: Aval, kept: Sequence[bool], snapshots: int, **params: Any) -> list[Aval]:
    loop = While.of(params)
    schedule = trace(lambda: Schedule.empty(snapshots), []).out_avals
    count = loop.test.out_avals[0].update(dtype=schedule[0].dtype) if loop.rows else schedule[0]
    stacks = [stacked_type(aval, snapshots) for aval in select(loop.body.out_avals, kept)]
    return [*loop.body.out_avals, count, *schedule, *stacks]


def _sweep_batch(axis: MappedAxis, args: Leaves, dims: Dims, **params: Any) -> Any:
    loop, args, out_dims = batched_sweep(axis, While.of(params), params["kept"], args, dims)
    return sweep_p.bind(*args, **params | loop.params), out_dims


def _sweep_prune(used: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    kept, options = eqn.params["kept"], Options(eqn.params["snapshots"], None, eqn.params["length"])
    count = len(kept)
    if not any(used[count:]):  # no gradient reaches the loop, so it needs no snapshots
        params = While.of(eqn.params).params | {"options": options}
        return _prune(used[:count], eqn.replace(outvars=eqn.outvars[:count], params=params))
    needed = [a or b for a, b in zip(used, kept, strict=False)]
    loop, inputs = without_dead_carries(While.of(eqn.params), needed)
    live = inputs[len(inputs) - count :]
    outvars = [*select(eqn.outvars[:count], live), *eqn.outvars[count:]]
    new = eqn.replace(invars=select(eqn.invars, inputs), outvars=outvars)
    return inputs, as_own(new, sweep_p, loop.params | {"kept": tuple(select(kept, live))})


sweep_p = compound(
    "gradkit_sweep",
    sweep,
    out_avals=_sweep_avals,
    jvp=lambda *args, **params: _jvp_of_loops(
        _from_body, sweep, params["snapshots"], params, *args
    ),
    batch=_sweep_batch,
    prune=_sweep_prune,
)


# The linear loop


def _as_loop(*args: Value, **params: Any) -> Leaves:
    """Runs a linear loop beside the primal steps, from the first snapshot."""
    linear = Linear(**params)
    tape, consts, late_consts, init = linear.inputs(args)
    carry = [*(stack[0] for stack in tape.stacks), *init]
    loop, operands = counted(linear.body(), tape.count, [*consts, *late_consts], carry)
    return _run(Options(len(tape.schedule.slots)), loop, operands)[1 + linear.num_kept :]


def _mapped(expand: Callable[..., Leaves], axis: MappedAxis, args: Leaves, dims: Dims) -> Any:
    """`expand` under a plain `vmap`, and the mapped axes of its results."""
    options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
    outs = jax.vmap(expand, tuple(dims), **options)(*args)  # type: ignore[arg-type]
    return outs, [0] * len(outs)


def _linear_transpose(cotangents: Leaves, *args: Value, **params: Any) -> Leaves:
    linear = Linear(**params)
    tape, consts, late_consts, init = linear.inputs(args)
    wanted, nonzero = list(map(is_linear_input, late_consts)), [not is_zero(d) for d in cotangents]
    if not any(nonzero):
        return [None] * len(args)
    what = ("transpose", *wanted, *nonzero)
    back = _from_second(params, [], what, partial(transposed, linear, wanted, nonzero))
    avals = list(map(type_of, select(late_consts, back.consts)))
    state = [*map(instantiate_zeros, select(cotangents, back.carry)), *empty_sums(avals)]
    fixed = [*tape.flat(), *consts, *select(late_consts, wanted, False)]
    outs = reverse_p.bind(*fixed, *state, **back.reversal._asdict())
    count, absent = sum(back.carry), [None] * len(args)
    sums = [jnp.astype(total, aval.dtype) for total, aval in zip(outs[count:], avals, strict=True)]
    d_init = merge(back.carry, outs[:count], absent)
    d_init = [d if is_linear_input(x) else None for d, x in zip(d_init, init, strict=True)]
    return [*absent[: len(tape.flat()) + len(consts)], *merge(back.consts, sums, absent), *d_init]


linear_p = compound(
    "gradkit_linear_loop",
    _as_loop,
    out_avals=lambda *_, second, **params: second.out_avals,
    jvp=lambda *args, **params: TracedJvp.of(partial(_as_loop, **params), *args).run(*args),
    batch=lambda *args, **params: _mapped(partial(_as_loop, **params), *args),
    transpose=_linear_transpose,
)


# The reversal


def _reversal_jvp(primals: Leaves, tangents: Leaves, **params: Any) -> tuple[Leaves, Leaves]:
    snapshots = len(Reversal(**params).inputs(primals)[0].schedule.slots)
    return _jvp_of_loops(_from_undo, reverse, snapshots, params, primals, tangents)


def _reversal_batch(axis: MappedAxis, args: Leaves, dims: Dims, **params: Any) -> Any:
    reversal = Reversal(**params)
    tape = reversal.inputs(args)[0]
    if all(dim is None for dim in reversal.inputs(dims)[0].schedule):
        reversal, args, out_dims = batched_reversal(axis, reversal, args, dims)
        return reverse_p.bind(*args, **reversal._asdict()), out_dims

    # Each row has a schedule of its own, as after a `cond` whose predicate is mapped.
    def alone(*args: Value) -> Leaves:
        program = trace(partial(reverse, **params), map(type_of, args))
        edit = partial(reversible, options=Options(tape.schedule.slots.shape[-1]))
        return evaluate(with_reverse_mode(program, edit), args)

    return _mapped(alone, axis, args, dims)


reverse_p = compound(
    "gradkit_reversal",
    reverse,
    out_avals=lambda *_, undo, **params: undo.out_avals,
    jvp=_reversal_jvp,
    batch=_reversal_batch,
)
