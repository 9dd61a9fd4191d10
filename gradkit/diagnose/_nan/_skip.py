"""Run a loop compiled and without labels, for as long as nothing new happens in it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradkit._core import Leaves, Value, is_inexact, unsharded
from gradkit._jaxpr import (
    Scan,
    While,
    evaluate,
    placeholder,
    quick_compilation,
    stacked_type,
    without_side_effects,
)
from gradkit.diagnose._nan._labels import namespace
from gradkit.diagnose._nan._walk import choose


def faults(x: Value) -> Value:
    """`x` with zeros for its finite elements, or None if it is of a type that has no others."""
    if not is_inexact(x):
        return None
    xp = namespace(x)
    return xp.where(xp.isfinite(x), xp.zeros_like(x), x)


def skipper(loop: Scan | While) -> Callable[..., Any]:
    """`_skip`, compiled for one loop."""
    return jax.jit(partial(_skip, loop), compiler_options=quick_compilation())


def _skip(
    loop: Scan | While,
    consts: Leaves,
    carry: Leaves,
    xs: Leaves,
    expected: Leaves,
    start: Value,
    stop: Value,
) -> tuple[Value, Leaves, Leaves, Leaves]:
    """Runs iterations from `start`, up to `stop` or to one with other `faults` than are expected.

    Args:
        xs: Those of a scan, or the constants of a while loop's test.
        expected: The faults in each result of the body.

    Returns:
        The number of the next iteration, the carry before the last one, the results of the last
        one, and the ys, in which only the rows of these iterations hold anything.
    """
    body, count = without_side_effects(loop.body), len(carry)

    # The check is in the loop's test, where XLA cannot fuse the body into it a second time.
    def as_expected(state: Any) -> Value:
        return (state[0] == start) | has_faults(state[2], expected)

    def goes_on(state: Any) -> Value:
        more = isinstance(loop, Scan) or jnp.any(evaluate(loop.test, [*xs, *state[2]])[0])
        return as_expected(state) & (state[0] < stop) & more

    def step(state: Any) -> Any:
        done, _, last, ys = state
        carry = last[:count]
        if isinstance(loop, Scan):
            at = loop.length - 1 - done if loop.reverse else done
            rows = [lax.dynamic_index_in_dim(x, at, 0, False) for x in xs]
            outs = evaluate(body, [*consts, *carry, *rows])
            pairs = zip(ys, outs[count:], strict=True)
            ys = [lax.dynamic_update_index_in_dim(stack, y, at, 0) for stack, y in pairs]
        else:
            outs = evaluate(body, [*consts, *carry])
            if loop.rows:
                outs = choose(evaluate(loop.test, [*xs, *carry])[0], outs, carry)
        return done + 1, carry, outs, ys

    length, rows = loop.length if isinstance(loop, Scan) else 0, body.out_avals[count:]
    ys = [placeholder(stacked_type(row, length)) for row in rows]
    state = (start, carry, [*carry, *map(placeholder, rows)], ys)
    return lax.while_loop(goes_on, step, state)


def has_faults(arrays: Leaves, expected: Leaves) -> Value:
    """Whether the `faults` are as expected. It is one reduction, so XLA compiles one kernel."""
    xp = namespace(*arrays)
    flags = [
        ((faults(x) == wanted) | (xp.isnan(x) & xp.isnan(wanted))).ravel()
        for x, wanted in zip(map(unsharded, arrays), expected, strict=True)
        if wanted is not None
    ]
    return xp.concatenate(flags).all() if flags else True
