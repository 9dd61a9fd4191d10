"""Run a loop compiled and without labels, for as long as nothing new happens in it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradkit._core import Leaves, Value, is_inexact
from gradkit._jaxpr import Scan, While, evaluate, stacked_type, without_side_effects, zeros_of_type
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
    return jax.jit(partial(_skip, loop))


def _skip(
    loop: Scan | While,
    consts: Leaves,
    carry: Leaves,
    xs: Leaves,
    expected: Leaves,
    start: Value,
    stop: Value,
) -> tuple[Value, Leaves, Leaves]:
    """Runs iterations from `start`, up to `stop` or to one with other `faults` than are expected.

    Args:
        xs: Those of a scan, or the constants of a while loop's test.
        expected: The faults in each result of the body.

    Returns:
        The first iteration that is left, its carry, and the ys, of which only the rows of the
        iterations in between hold anything.
    """
    body, count = without_side_effects(loop.body), len(carry)

    def goes_on(state: Any) -> Value:
        as_expected, done, carry, _ = state
        more = isinstance(loop, Scan) or jnp.any(evaluate(loop.test, [*xs, *carry])[0])
        return as_expected & (done < stop) & more

    def step(state: Any) -> Any:
        _, done, carry, ys = state
        if isinstance(loop, Scan):
            at = loop.length - 1 - done if loop.reverse else done
            rows = [lax.dynamic_index_in_dim(x, at, keepdims=False) for x in xs]
            outs = evaluate(body, [*consts, *carry, *rows])
            pairs = zip(ys, outs[count:], strict=True)
            ys = [lax.dynamic_update_index_in_dim(stack, y, at, 0) for stack, y in pairs]
        else:
            outs = evaluate(body, [*consts, *carry])
            if loop.rows:
                outs = choose(evaluate(loop.test, [*xs, *carry])[0], outs, carry)
        same = jnp.array(True)
        for out, wanted in zip(outs, expected, strict=True):
            if wanted is not None:
                same &= jnp.array_equal(faults(out), wanted, equal_nan=True)
        return same, done + same, choose(same, outs[:count], carry), ys

    length = loop.length if isinstance(loop, Scan) else 0
    ys = [zeros_of_type(stacked_type(aval, length)) for aval in body.out_avals[count:]]
    return lax.while_loop(goes_on, step, (jnp.array(True), start, list(carry), ys))[1:]
