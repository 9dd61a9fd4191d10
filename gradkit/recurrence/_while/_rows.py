"""Rows that finish at different steps, in a loop under `vmap`.

The loop runs until its last row finishes, and the body goes on running on the others. Their
cotangents are zero, but 0 * NaN would still reach the gradient of a weight that all rows share. So
a finished row runs on the carry of its own last step, and a row that takes no step at all runs on
the operands of one that does. Neither can give a NaN that a real step does not.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from gradkit._core import Leaves, PyTree, Value, sharded_alike, unsharded
from gradkit._jaxpr import (
    While,
    evaluate,
    is_from_collective,
    is_threefry_key,
    kinds,
    nested,
    trace,
)
from gradkit.recurrence._constant import constant


def choose(flags: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """Chooses row by row between two pytrees, whose leaves' shapes begin with that of `flags`."""

    def one(a: Value, b: Value) -> Array:
        spread = lax.broadcast_in_dim(flags, jnp.shape(a), range(flags.ndim))
        a, b, spread = sharded_alike(a, b, spread)
        return lax.select(spread, a, b)

    return jax.tree.map(one, if_true, if_false)


def repeat(
    test: Callable[[PyTree], Array], body: Callable[[PyTree], PyTree], state: PyTree
) -> PyTree:
    """`lax.while_loop` with a test that may give one flag for each row."""

    def step(state: PyTree) -> PyTree:
        flags = test(state)
        return choose(flags, body(state), state) if flags.ndim else body(state)

    return lax.while_loop(lambda state: test(state).any(), step, state)


def counted(body: ClosedJaxpr, count: Array, consts: Leaves, init: Leaves) -> tuple[While, Leaves]:
    """A loop that runs `body` `count` times, and its operands. Its first carry is the counter."""
    first, counter = len(consts), jnp.zeros_like(count)

    def step(*args: Value) -> Leaves:
        return [args[first] + 1, *evaluate(body, [*args[:first], *args[first + 1 :]])]

    types = partial(map, jax.typeof)
    test = trace(lambda count, done, *_: [done < count], types([count, counter, *init]))
    loop = While(test, trace(step, types([*consts, counter, *init])), 1, first)
    return loop, [count, *consts, counter, *init]


def couples_rows(*programs: ClosedJaxpr) -> bool:
    """Whether what one row holds may change another's results, so that none can be replaced.

    A collective over the `vmap`'s axis does that, and so does any generator but threefry, which
    draws the numbers of all rows from the first row's key.
    """
    for *_, eqn in nested([eqn for program in programs for eqn in program.jaxpr.eqns]):
        avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
        if is_from_collective(eqn) or (
            eqn in kinds.RANDOM and not any(map(is_threefry_key, avals))
        ):
            return True
    return False


def borrowed(live: Array, x: Value, axes: dict[int, int]) -> Value:
    """`x`, with a live row's entries in place of those that no live row reads.

    Args:
        live: One flag for each row, with one axis for each `vmap`.
        axes: The axis of `x` for each axis of `live` that it has.
    """
    for depth, level in reversed(list(enumerate(sorted(axes)))):
        outer = {own: axes[own] for own in sorted(axes)[: depth + 1]}
        flags, axis = unsharded(_laid_out(live, outer, jnp.ndim(x))), axes[level]
        first = jnp.argmax(flags, axis, keepdims=True)
        donor = jnp.take_along_axis(unsharded(constant(x)), first, axis, mode="promise_in_bounds")
        x = _where(flags, x, jnp.broadcast_to(donor, x.shape))
    return x


def where_live(live: Array, x: Array, other: Array, axes: dict[int, int]) -> Array:
    """`x`, with `other`'s entries in place of those that no live row reads."""
    return _where(_laid_out(live, axes, x.ndim), x, other) if axes else x


def leading(rows: Sequence[int]) -> dict[int, int]:
    """The `axes` of a carry."""
    return {level: level for level, size in enumerate(rows) if size > 1}


def _laid_out(live: Array, axes: dict[int, int], ndim: int) -> Array:
    """Whether any row is live for each index along `axes`, shaped to broadcast."""
    levels = sorted(axes)
    flags = live.any([level for level in range(live.ndim) if level not in axes])
    flags = jnp.expand_dims(flags, range(flags.ndim, ndim))
    return jnp.moveaxis(flags, range(len(levels)), [axes[level] for level in levels])


def _where(flags: Array, a: Array, b: Array) -> Array:
    a, b, flags = sharded_alike(a, b, jnp.broadcast_to(flags, a.shape))
    return lax.select(flags, a, b)
