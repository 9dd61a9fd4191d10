"""Keep padding away from the step.

Masking a step's results is not enough: a zero cotangent times a NaN derivative is NaN. Zeros
are no safe input either (log(x), x / norm(x)). So masked steps compute with the carry and input
of the first real step, which the step has to cope with anyway.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from gradkit._jaxpr import varying_axes
from gradkit.recurrence._body import Inputs, Shared, constant, gated, with_resets
from gradkit.recurrence._rows import choose, has_rows
from gradkit.recurrence._timeline import Timeline


def with_stand_in(shared: Shared, init: list[Any], inputs: Inputs, time: Timeline) -> Shared:
    """`shared`, ready for masked steps."""
    mask, order = inputs.mask, time.order()
    real = mask.reshape(time.length, -1).any(1)
    first = jnp.argmin(jnp.where(real, order, time.length))
    carry, reset_to, xs = constant((init, shared.reset_to, inputs.xs))
    if inputs.reset is not None:
        so_far = (order <= order[first]).reshape(-1, *[1] * (inputs.reset.ndim - 1))
        carry = with_resets((inputs.reset & so_far).any(0), reset_to, carry)
    values = (carry, [x[first] for x in xs])
    if mask.ndim == 2:
        values = jax.tree.map(partial(_first_real_row, mask[first]), values)
    found, values = _lend(*_lend_across_devices(real.any(), values))
    # With no real step there is nothing safe to compute with, so the weights are cut off.
    return shared._replace(weights=gated(found, shared.weights), stand_in=values)


def _first_real_row(real: Array, x: Array) -> Array:
    """That row in place of every row. An index would gather a batch that is sharded."""
    if not has_rows(x, len(real)):
        return x
    rows = jnp.arange(len(real))
    chosen = rows == jnp.where(real, rows, len(real)).min()
    return _only(chosen, x, lambda x: jnp.broadcast_to(x.sum(0), x.shape))


def _lend_across_devices(found: Array, values: Any) -> tuple[Array, Any]:
    """Under `shard_map`, devices that have found no real step borrow another's."""
    for axis in sorted(varying_axes(found)):
        own, size = lax.axis_index(axis), lax.axis_size(axis)
        lender = lax.pmin(jnp.where(found, own, size), axis)
        spare = jax.tree.map(
            partial(_only, own == lender, add=partial(lax.psum, axis_name=axis)), values
        )
        values = jax.tree.map(partial(choose, found), values, spare)
        found = lender < size
    return found, values


def _only(chosen: Array, x: Array, add: Callable[[Array], Array]) -> Array:
    """`add` of the chosen part of `x` and zeros elsewhere, for any dtype."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = _only(chosen, jax.random.key_data(x), add)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    flags = jnp.expand_dims(chosen, range(chosen.ndim, x.ndim))
    return add(jnp.where(flags, x, jnp.zeros_like(x))).astype(x.dtype)


@custom_vmap
def _lend(found: Array, values: Any) -> tuple[Array, Any]:
    """The identity. Under `vmap`, examples that have found no real step borrow another's.

    `found` then stays unbatched, and so do the weights that it gates.
    """
    return found, values


@_lend.def_vmap
def _lend_across(size: int, batched: Any, found: Array, values: Any) -> Any:
    if not batched[0]:
        return (found, values), tuple(batched)
    lender = jnp.argmax(found)
    spare = jax.tree.map(lambda x, mapped: x[lender] if mapped else x, values, batched[1])
    found_any, spare = _lend(found.any(), spare)

    def fill(x: Array, other: Array, mapped: bool) -> Array:
        return jax.vmap(choose, (0, 0, None))(found, x, other) if mapped else other

    return (found_any, jax.tree.map(fill, values, spare, batched[1])), (False, batched[1])
