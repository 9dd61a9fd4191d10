"""Keep padding away from the step.

Masking a step's results is not enough: a zero cotangent times a NaN derivative is NaN. Zeros
are no safe input either (log(x), x / norm(x)). So masked steps compute with the carry and input
of the first real step, which the step has to cope with anyway.

The step may also close over data that belongs to one row, such as an attention mask. Each row then
takes its own first real step, which goes with that data, and a row with none borrows another's
step and data together. So does an example under `vmap`, and a device under `shard_map`.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from gradkit._core import Leaves, PyTree, is_key, merge, select
from gradkit._jaxpr import varying_axes
from gradkit.recurrence._body import Inputs, Shared, with_resets
from gradkit.recurrence._constant import constant
from gradkit.recurrence._rows import choose, has_rows
from gradkit.recurrence._timeline import Timeline


def with_stand_in(
    shared: Shared,
    init: Leaves,
    inputs: Inputs,
    mask: Array,
    time: Timeline,
    axes: Sequence[int | None],
) -> Shared:
    """`shared`, ready for masked steps. `axes` says which axis of each weight holds rows."""
    real = mask if mask.ndim == 1 else mask.any(1)
    # What all devices share is no device's own data, and has to keep its type.
    pairs = zip(axes, shared.weights, strict=True)
    axes = [None if a is None or varying_axes(mask) - varying_axes(w) else a for a, w in pairs]
    start = partial(_first_real_step, constant(init), constant(shared.reset_to), inputs, time)
    values, weights = start(real), shared.weights
    if mask.ndim == 2 and all(axis is None for axis in axes):
        rows = mask[_first(real, time)]
        values = jax.tree.map(lambda x: _first_real_row(rows, x), values)
    elif mask.ndim == 2:
        rows = mask.any(0)
        own = jax.tree.map(partial(_own_or_shared, mask.shape[1]), start(mask), values)
        values = jax.tree.map(partial(_fill_rows, rows, 0), own)
        weights = [_fill_rows(rows, axis, w) for axis, w in zip(axes, weights, strict=True)]

    # Weights that all devices share need not be sent, and references cannot be.
    sent = [axis is not None or mask.ndim == 1 for axis in axes]
    arrays = [isinstance(jax.typeof(w), jax.core.ShapedArray) for w in weights]
    found, values, own = _lend_across_devices(
        real.any(), values, select(weights, arrays), select(sent, arrays)
    )
    found, kept, (values, borrowed) = _lend(found, (values, constant(own)))
    # With no real step there is nothing safe to compute with, so the weights are cut off.
    own = [
        choose(found & keep, w, other)
        for keep, w, other in zip(kept[1], own, borrowed, strict=True)
    ]
    return shared._replace(
        weights=merge(arrays, own, select(weights, arrays, False)), stand_in=values
    )


def _first(real: Array, time: Timeline) -> Array:
    """The position of the first True in time, for flags of shape (T,) or for each row of (T, B)."""
    order = jnp.expand_dims(time.order(), range(1, real.ndim))
    return jnp.argmin(jnp.where(real, order, time.length), 0)


def _first_real_step(
    carry: Leaves, reset_to: list[Array | None], inputs: Inputs, time: Timeline, real: Array
) -> tuple[Leaves, Leaves]:
    """The carry and the input of the first real step: of all rows, or with (T, B) flags of each."""
    first = _first(real, time)
    if inputs.reset is not None:
        rank = max(inputs.reset.ndim, real.ndim)
        flags = (inputs.reset, lax.cumsum(real.astype(int), reverse=time.reverse) - real == 0)
        reset, so_far = (jnp.expand_dims(x, range(x.ndim, rank)) for x in flags)
        carry = with_resets((reset & so_far).any(0), reset_to, carry)

    def row(stack: Array) -> Array:
        if not first.ndim:
            return stack[first]
        if stack.shape[1:2] != first.shape:
            return stack[0]
        return jax.vmap(partial(lax.dynamic_index_in_dim, keepdims=False), (1, 0))(stack, first)

    return carry, list(map(row, constant(inputs.xs)))


def _own_or_shared(batch: int, own: Array, shared: Array) -> Array:
    return own if has_rows(own, batch) else shared


def _fill_rows(real: Array, axis: int | None, x: Array) -> Array:
    """`x`, with the first real row in place of the rows that are not real, as a constant."""
    if axis is None or x.shape[axis : axis + 1] != real.shape:
        return x
    x = jnp.moveaxis(x, axis, 0)
    return jnp.moveaxis(choose(real, x, _first_real_row(real, constant(x))), 0, axis)


def _first_real_row(real: Array, x: Array) -> Array:
    """`x` with its first real row in every row. It is a sum, since an index would gather shards."""
    if not has_rows(x, real.shape[0]):
        return x
    rows = jnp.arange(real.shape[0])
    chosen = rows == jnp.where(real, rows, real.shape[0]).min()
    return _only(chosen, x, lambda x: jnp.broadcast_to(x.sum(0), x.shape))


def _lend_across_devices(
    found: Array, values: PyTree, weights: Leaves, sent: Sequence[bool]
) -> tuple[Array, PyTree, Leaves]:
    """Under `shard_map`, devices that have found no real step borrow another's, with its data."""

    def borrow(found: Array, lends: Array, axis: str, x: Array) -> Array:
        return choose(found, x, _only(lends, constant(x), partial(lax.psum, axis_name=axis)))

    for axis in sorted(varying_axes(found)):
        own, size = lax.axis_index(axis), lax.axis_size(axis)
        lender = lax.pmin(jnp.where(found, own, size), axis)
        fill = partial(borrow, found, own == lender, axis)
        values = jax.tree.map(fill, values)
        weights = [
            fill(w) if send and varying_axes(w) >= varying_axes(found) else w
            for w, send in zip(weights, sent, strict=True)
        ]
        found = lender < size
    return found, values, weights


def _only(chosen: Array, x: Array, add: Callable[[Array], Array]) -> Array:
    """`add` of the chosen part of `x` and zeros elsewhere, for any dtype."""
    if is_key(x):
        data = _only(chosen, jax.random.key_data(x), add)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return add(choose(chosen, x, jnp.zeros_like(x))).astype(x.dtype)


@custom_vmap
def _lend(found: Array, values: PyTree) -> tuple[Array, PyTree, PyTree]:
    """Under `vmap`, examples that have found no real step borrow another's `values`.

    Returns:
        Whether any example has found one, whether each leaf is the example's own, and the values.
        What was the same for all examples stays so, and shared weights are not copied for each.
    """
    return found, jax.tree.map(lambda _: jnp.array(True), values), values


@_lend.def_vmap
def _lend_across(size: int, batched: PyTree, found: Array, values: PyTree) -> PyTree:
    mapped = batched[1]
    if not batched[0]:
        return _lend(found, values), (False, jax.tree.map(lambda _: False, mapped), mapped)
    lender = jnp.argmax(found)
    borrowed = jax.tree.map(lambda x, own: x[lender] if own else x, values, mapped)
    found_any, kept, borrowed = _lend(found.any(), borrowed)

    def fill(x: Array, other: Array, own: bool) -> Array:
        return jax.vmap(choose, (0, 0, None))(found, x, other) if own else other

    kept = jax.tree.map(lambda keep, own: found if own else keep, kept, mapped)
    return (found_any, kept, jax.tree.map(fill, values, borrowed, mapped)), (False, mapped, mapped)
