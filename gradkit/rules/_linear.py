"""Ops that are declared linear.

JAX transposes a program one equation at a time, and refuses one such as a callback even when no
cotangent reaches it. So the function of a linear op is sealed in one equation, and the `attach`
after it sends the cotangents through the bprop. The jvp is the same call on the tangents. The
bprop is a linear call too, with the two functions swapped, so derivatives of any order need
nothing but those two.

Values that the op closes over, or that its bprop reads, are the coefficients of the map. The
derivative in a value that it closes over is JAX's own, of the function.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from gradkit._core import Aval, Leaves, Value, is_inexact, merge, select, zero_cotangent
from gradkit._jaxpr import (
    Dims,
    MappedAxis,
    collective_axes,
    constants_as_inputs,
    define,
    evaluate,
    inputs_read,
    is_zero,
    kinds,
    nested,
    placeholder,
    pruned,
    trace,
    zero_tangent,
)
from gradkit.rules._attach import attach, detached_call
from gradkit.rules._checks import filled
from gradkit.rules._closures import closure_guard, open_rules, with_further_inputs
from gradkit.rules._implied import implied_jvp
from gradkit.rules._rules import FlatFunction, FlatRule, Rules


def call_linear(
    forward: FlatFunction, rules: Rules, leaves: Leaves, has_closure: bool, has_jvp: bool
) -> list[Value]:
    """The results of a call of a linear op, whose own rules are `rules`."""
    count, traced = len(leaves), trace(forward, map(jax.typeof, leaves))
    opened, inputs = constants_as_inputs(traced), [*leaves, *traced.consts]
    end = len(inputs)

    def function(*inputs: Value) -> list[Value]:
        return evaluate(opened, [*inputs[count:end], *inputs[:count]])

    if has_closure or any(isinstance(x, jax.core.Tracer) for x in traced.consts):
        rules, inputs = open_rules(rules, inputs, traced.out_avals, has_jvp)
    else:
        rules = with_further_inputs(rules, end)
    if rules.bprop is None:
        rules = replace(rules, bprop=partial(_pullback, rules.name, function, count))
    swap, guard = rules.swap, closure_guard(rules.name, end - count)

    def guarded_swap(rule: Any, inputs: Leaves, outs: Leaves) -> list[Value]:
        return swap(rule, inputs, attach(guard, inputs[count:end], outs) if end > count else outs)

    return _linear_call(function, replace(rules, swap=guarded_swap), inputs, count, has_jvp)


def _linear_call(
    function: FlatFunction, rules: Rules, inputs: Leaves, count: int, has_jvp: bool = False
) -> list[Value]:
    """`function(*inputs)`, which is linear in the floats among its first `count` inputs."""
    types = list(map(jax.typeof, inputs))
    program = trace(function, types)
    outs = detached_call(lambda *inputs: _sealed(program, inputs, rules.name), inputs)
    jvp = rules.jvp if has_jvp else implied_jvp(function, rules)
    plain = replace(rules, jvp=jvp, reverse_only=False, axes=collective_axes(program))

    @cache
    def rules_for(linear: tuple[bool, ...]) -> Rules:
        if not any(linear):
            return replace(plain, jvp=lambda _, outs, __: [None] * len(outs), bprop=None)
        assert rules.bprop is not None
        fixed = _coefficients(rules.bprop, program, linear, count)
        if fixed is None:  # the claim is false, but the rules may still be right
            return plain

        def own_jvp(inputs: Leaves, outs: Leaves, tangents: Leaves) -> list[Value]:
            point = _point(types, linear, select(tangents, linear), fixed, select(inputs, fixed))
            douts = _linear_call(function, rules, point, count, has_jvp)
            return [d if is_inexact(d) else None for d in douts]

        bprop = _transposed(function, rules, program, linear, fixed)
        if has_jvp:
            return replace(plain, bprop=bprop, linear=True)
        reads = [*fixed, *[False] * len(program.out_avals)]
        return replace(plain, jvp=own_jvp, bprop=bprop, linear=True, reads=reads)

    def only_for(perturbed: Sequence[bool]) -> Rules:
        linear = tuple(flag and i < count for i, flag in enumerate(perturbed))
        closed = [flag and i >= count for i, flag in enumerate(perturbed)]
        if any(closed):
            read = inputs_read(program, list(map(is_inexact, program.out_avals)))
            closed = [a and b for a, b in zip(closed, read, strict=True)]
        if not any(closed):
            return rules_for(linear)

        def whole(*inputs: Value) -> list[Value]:
            return _linear_call(function, rules, inputs, count, has_jvp)

        def product_rule(inputs: Leaves, outs: Leaves, tangents: Leaves) -> list[Value]:
            douts = _partial_jvp(function, closed, inputs, tangents)
            if any(linear):
                pairs = zip(douts, _partial_jvp(whole, linear, inputs, tangents), strict=True)
                douts = [a if a is None else a + b for a, b in pairs]
            return douts

        return replace(plain, jvp=product_rule, bprop=None)

    return attach(replace(plain, linear=True, only_for=only_for), inputs, outs)


def _partial_jvp(
    function: FlatFunction, flags: Sequence[bool], inputs: Leaves, tangents: Leaves
) -> list[Value]:
    """JAX's derivative of `function` in the flagged inputs. It is None for an integer result."""
    others = select(inputs, flags, False)
    outs, douts = jax.jvp(
        lambda *xs: function(*merge(flags, xs, others)),
        select(inputs, flags),
        select(tangents, flags),
    )
    return [dy if is_inexact(y) else None for y, dy in zip(outs, douts, strict=True)]


def _coefficients(
    bprop: FlatRule, program: ClosedJaxpr, linear: Sequence[bool], count: int
) -> list[bool] | None:
    """Which inputs the map depends on besides the `linear` ones, or None if it is not linear."""
    total, inexact = len(linear), list(map(is_inexact, program.out_avals))
    end = total + len(inexact)

    def backward(*args: Value) -> list[Value]:
        douts = merge(inexact, args[end:], [None] * len(inexact))
        return jax.tree.leaves(select(bprop(args[:total], args[total:end], douts), linear))

    types = [*program.in_avals, *program.out_avals, *select(program.out_avals, inexact)]
    traced = pruned(trace(backward, types))
    always = [i >= count or not is_inexact(x) for i, x in enumerate(program.in_avals)]
    # Outside code is handed every input, so what it reads says nothing, and the claim stands.
    if any(path[-1] in kinds.OUTSIDE_CODE for path in nested(traced.jaxpr.eqns)):
        return always
    read = inputs_read(traced, [True] * len(traced.out_avals))
    if any(select(read[:total], linear)) or any(read[total:end]):
        return None
    return [a or b for a, b in zip(always, read[:total], strict=True)]


def _point(
    types: Sequence[Aval],
    linear: Sequence[bool],
    values: Leaves,
    fixed: Sequence[bool],
    coefficients: Leaves,
) -> list[Value]:
    """The inputs of a call: `values` where `linear`, `coefficients` where `fixed`, and zeros."""
    blank = [None] * len(types)
    parts = zip(types, merge(linear, values, blank), merge(fixed, coefficients, blank), strict=True)
    return [
        x if x is not None else coefficient if coefficient is not None else placeholder(aval)
        for aval, x, coefficient in parts
    ]


def _transposed(
    function: FlatFunction,
    rules: Rules,
    program: ClosedJaxpr,
    linear: Sequence[bool],
    fixed: Sequence[bool],
) -> FlatRule:
    """The bprop for the `linear` inputs, as a linear call from (*douts, *coefficients)."""
    types, inexact = program.in_avals, list(map(is_inexact, program.out_avals))
    count, blank = sum(inexact), [None] * (len(types) + len(inexact))

    def backward(*args: Value) -> list[Value]:
        assert rules.bprop is not None
        inputs = _point(types, linear, blank, fixed, args[count:])
        outs = [placeholder(aval) for aval in program.out_avals]
        cotangents = rules.bprop(inputs, outs, merge(inexact, args[:count], blank))
        return filled(select(cotangents, linear), select(inputs, linear))

    def forward(args: Leaves, _: Leaves, changes: Leaves) -> list[Value]:
        outs = function(*_point(types, linear, changes, fixed, args[count:]))
        return [*select(outs, inexact), *[None] * sum(fixed)]

    swapped = Rules(rules.name, count + sum(fixed), forward, forward, precision=rules.precision)

    def bprop(inputs: Leaves, outs: Leaves, douts: Leaves) -> list[Value]:
        args = [*filled(select(douts, inexact), select(outs, inexact)), *select(inputs, fixed)]
        return merge(linear, _linear_call(backward, swapped, args, count), blank)

    return bprop


def _pullback(
    name: str, function: FlatFunction, count: int, inputs: Leaves, outs: Leaves, douts: Leaves
) -> list[Value]:
    """The bprop of a linear op that was given none."""
    flags = [i < count and is_inexact(x) for i, x in enumerate(inputs)]
    others = select(inputs, flags, False)
    given = [zero_cotangent(y) if dy is None else dy for y, dy in zip(outs, douts, strict=True)]
    try:
        pullback = jax.vjp(lambda *xs: function(*merge(flags, xs, others)), *select(inputs, flags))
        return merge(flags, pullback[1](given), [None] * len(inputs))
    except (NotImplementedError, TypeError, ValueError) as error:
        raise NotImplementedError(
            f"Op {name!r} has no backward rule, and JAX cannot transpose its function. Give it "
            "its transpose with def_bprop."
        ) from error


def _sealed(program: ClosedJaxpr, args: Leaves, op: str) -> list[Value]:
    """The results of a program, from one equation."""
    if collective_axes(program):  # a `vmap` must see these even if it maps no operand
        return evaluate(program, args)
    opened = constants_as_inputs(program) if program.consts else program
    return _sealed_p.bind(*program.consts, *args, program=opened, op=op)


def _run(*args: Value, program: ClosedJaxpr, op: str) -> list[Value]:
    return evaluate(program, args)


def _sealed_jvp(primals: Leaves, _: Leaves, *, program: ClosedJaxpr, op: str) -> Any:
    outs = _sealed(program, primals, op)
    return outs, list(map(zero_tangent, outs))


def _sealed_transpose(cotangents: Leaves, *args: Value, program: ClosedJaxpr, op: str) -> Any:
    if not all(map(is_zero, cotangents)):
        raise TypeError(
            f"Op {op!r} cannot be transposed, since gk.override has replaced its bprop."
        )
    return [None] * len(args)


def _sealed_batch(
    axis: MappedAxis, args: Leaves, dims: Dims, *, program: ClosedJaxpr, op: str
) -> Any:
    mapped = jax.vmap(
        lambda *args: evaluate(program, args),
        tuple(dims),
        axis_name=axis.name,
        axis_size=axis.size,
        spmd_axis_name=axis.spmd_name,
    )
    outs = _sealed(trace(mapped, map(jax.typeof, args)), args, op)
    return outs, [0] * len(outs)


_sealed_p = define(
    "gradkit_sealed",
    impl=_run,
    abstract_eval=lambda *_, program, op: program.out_avals,
    jvp=_sealed_jvp,
    transpose=_sealed_transpose,
    batch=_sealed_batch,
    effects=lambda program, op: program.effects,
    composite=True,
)
