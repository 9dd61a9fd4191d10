"""Differentiate a scan as a while loop, which indexes xs and writes into ys."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradkit._core import Aval, Leaves, Value, select
from gradkit._jaxpr import Halves, Scan, While, evaluate, stacked_type, trace
from gradkit.recurrence._schedule import empty_stack
from gradkit.recurrence._while._binomial import entry, with_entry
from gradkit.recurrence._while._primitive import Options, halves


def snapshot_halves(
    scan: Scan, avals: Sequence[Aval], unknown: Sequence[bool], snapshots: int
) -> Halves:
    """Cuts a scan into a sweep that keeps so many snapshots, and a linear loop."""
    consts, init, xs = scan.inputs(avals)
    late_consts, late_init, late_xs = scan.inputs(unknown)
    ys = scan.outputs(scan.body.jaxpr.outvars)[1]
    counter = trace(lambda: [jnp.int32(0)], []).out_avals[0]
    carry = [counter, *init, *(stacked_type(y.aval, scan.length) for y in ys)]

    def step(consts: Leaves, xs: Leaves, done: Value, carry: Leaves, stacks: Leaves) -> Leaves:
        index = scan.length - 1 - done if scan.reverse else done
        x = [entry(each, index) for each in xs]
        carry, y = scan.outputs(evaluate(scan.body, [*consts, *carry, *x]))
        return [done + 1, *carry, *map(with_entry, stacks, [index] * len(y), y)]

    body = jax.make_jaxpr(step)(consts, xs, counter, init, carry[1 + len(init) :])
    test = trace(lambda done, *_: [done < scan.length], carry)
    loop = While(test, body, 0, len(consts) + len(xs))
    late = [*late_consts, *late_xs, False, *late_init, *[False] * len(ys)]
    options = Options(min(snapshots, scan.length), None, scan.length, has_tangents=True)
    cut = halves(loop.avals, late, options=options, **loop.params)
    assert cut is not None

    def run_known(*args: Value) -> Leaves:
        consts, init, xs = _sorted(scan, unknown, False, args)
        stacks = [empty_stack(y, scan.length) for y in ys]
        return evaluate(cut.known, [*consts, *xs, jnp.int32(0), *init, *stacks])[1:]

    known = trace(run_known, select(avals, unknown, False))
    residuals = known.out_avals[cut.unknown_outputs.count(False) - 1 :]

    def run_unknown(*args: Value) -> Leaves:
        consts, init, xs = _sorted(scan, unknown, True, args[len(residuals) :])
        return evaluate(cut.unknown, [*args[: len(residuals)], *consts, *xs, *init])

    rest = trace(run_unknown, [*residuals, *select(avals, unknown)])
    return Halves(known, rest, cut.unknown_outputs[1:], {})


def _sorted(scan: Scan, flags: Sequence[bool], wanted: bool, args: Leaves) -> list[Leaves]:
    """Cuts the inputs whose flag is `wanted` into consts, carry and xs."""
    rest = iter(args)
    return [[next(rest) for flag in part if flag == wanted] for part in scan.inputs(flags)]
