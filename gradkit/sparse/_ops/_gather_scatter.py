"""Gather, scatter and sort by indices, leaving out every index that is out of range.

`take` and `segment_sum` are each other's transposes, and most ops on a tensor's values are made of
them. Their `indices` are (n,) to index one leading axis, or (n, d) to index d leading axes.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradkit._core import DType, Value, wide_dtype
from gradkit._jaxpr import alike_on_mesh
from gradkit.sparse._checks import Shape, check_size

_DROP = lax.GatherScatterMode.FILL_OR_DROP


def summing_dtype(dtype: DType) -> DType:
    """The dtype in which to sum: float32 for narrower floats, and int32 for booleans."""
    return jnp.dtype(jnp.int32) if dtype == jnp.bool_ else wide_dtype(dtype)


def wide(x: Value) -> Array:
    """`x`, in the dtype in which it is summed."""
    return jnp.asarray(x).astype(summing_dtype(x.dtype))


def lowest(dtype: DType, largest: bool = True) -> Value:
    """The identity of a maximum in a real dtype, or without `largest` that of a minimum."""
    if jnp.issubdtype(dtype, jnp.floating):
        return -np.inf if largest else np.inf
    return np.array(jnp.iinfo(dtype).min if largest else jnp.iinfo(dtype).max, dtype)


def masked(keep: Value, values: Array) -> Array:
    """`values` (n, ...), with zeros where `keep` (n,) is False."""
    return jnp.where(jnp.expand_dims(keep, range(1, values.ndim)), values, jnp.zeros_like(values))


def take(x: Array, indices: Value) -> Array:
    """Gathers `x` at `indices` into an array (n, ...), with zeros for indices out of range."""
    x, indices = _operands(x, indices)
    count, depth = indices.shape
    if not (x.size and count):
        return jnp.zeros((count, *x.shape[depth:]), x.dtype)
    axes = tuple(range(depth))
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim - depth + 1)), axes, axes)
    sizes = (1,) * depth + x.shape[depth:]
    gather = partial(lax.gather, dimension_numbers=numbers, slice_sizes=sizes, fill_value=0)
    return _with_auto_sharding(partial(gather, mode=_DROP), x, indices)


def segment_sum(values: Array, indices: Value, shape: Shape) -> Array:
    """Sums `values` (n, ...) by `indices` into an array (*shape, ...), in at least float32."""
    return scatter_with(lax.scatter_add, wide(values), indices, shape, 0).astype(values.dtype)


def scatter_with(scatter: Any, values: Array, indices: Value, shape: Shape, start: Value) -> Array:
    """Scatters `values` (n, ...) into an array (*shape, ...) that is filled with `start`."""
    values, indices = _operands(values, indices)
    out = jnp.full((*shape, *values.shape[1:]), start, values.dtype)
    if not (out.size and values.size):
        return out
    axes = tuple(range(len(shape)))
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, values.ndim)), axes, axes)
    operands = alike_on_mesh(out, indices, values)
    return _with_auto_sharding(partial(scatter, dimension_numbers=numbers, mode=_DROP), *operands)


def _with_auto_sharding(fn: Any, *args: Array) -> Array:
    """Calls `fn` with XLA choosing the shardings, which JAX cannot infer for it under `vmap`."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return fn(*args)
    return jax.sharding.auto_axes(fn, out_sharding=jax.P())(*args)


def _operands(x: Value, indices: Value) -> list[Array]:
    indices = unfoldable(indices)
    return alike_on_mesh(jnp.asarray(x), indices[:, None] if indices.ndim == 1 else indices)


def unfoldable(indices: Value) -> Array:
    """`indices` behind a barrier, since XLA is slow to constant-fold arithmetic on them."""
    return lax.optimization_barrier(alike_on_mesh(jnp.asarray(indices))[0])


def padding(shape: Shape, count: int) -> Array:
    """The indices (count, ndim) of `count` padding entries, each of which equals `shape`."""
    return jnp.broadcast_to(np.array([shape], np.int32), (count, len(shape)))


def row_major_order(indices: Value) -> Array:
    """The permutation (n,) that stably sorts traced `indices` (n, d) into row-major order."""
    numbers = jnp.arange(len(indices), dtype=jnp.int32)
    operands = alike_on_mesh(*unfoldable(indices).T, numbers)
    return lax.sort(tuple(operands), num_keys=len(operands) - 1)[-1] if indices.size else numbers


def unique(indices: Array, shape: Shape, count: int) -> tuple[Array, Array]:
    """Sorts traced `indices` (n, ndim) and merges repeats. Each lies in `shape`, or is padding.

    Returns:
        The distinct indices in row-major order, padded to (count, ndim), and each given index's
        slot (n,) among them. The slot of padding is `count`.
    """
    if not (indices.size and count):
        return padding(shape, count), jnp.zeros(len(indices), jnp.int32)
    order = row_major_order(indices)
    ordered = take(indices, order)
    steps = jnp.pad((ordered[1:] != ordered[:-1]).any(1), (1, 0))
    slots = jnp.where(ordered[:, 0] < shape[0], jnp.cumsum(steps, dtype=jnp.int32), count)
    kept = scatter_with(lax.scatter_max, ordered, slots, (count,), -1)
    return jnp.where(kept < 0, padding(shape, count), kept), segment_sum(slots, order, slots.shape)


def unique_rows(ids: Array, rows: int) -> tuple[Array, Array]:
    """Like `unique`, for `ids` (n,) of a table's rows. Ids out of range count as padding."""
    padded = jnp.where((ids >= 0) & (ids < rows), ids, rows)
    kept, slots = unique(padded[:, None], (rows,), min(len(ids), rows))
    return kept[:, 0], slots


def unique_on_host(indices: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Like `unique`, for concrete indices. The result needs no padding."""
    order = row_major_order_on_host(indices, shape)
    ordered = indices[order]
    first = np.ones(len(indices), bool)
    first[1:] = (ordered[1:] != ordered[:-1]).any(1)
    slots = np.empty(len(indices), np.int32)
    slots[order] = np.cumsum(first, dtype=np.int32) - 1
    return ordered[first], slots


def row_major_order_on_host(indices: np.ndarray, shape: Shape) -> np.ndarray:
    """Like `row_major_order`, for concrete indices."""
    if not indices.size:
        return np.arange(len(indices))
    if np.prod(shape, dtype=float) > 2**62:
        return np.lexsort(indices.T[::-1])
    return np.argsort(np.ravel_multi_index(tuple(indices.T), shape), kind="stable")


def matching_pairs(
    left: np.ndarray, right: np.ndarray, subject: str
) -> tuple[np.ndarray, np.ndarray]:
    """The arrays i and j of all pairs with `left[i] == right[j]`, sorted by i and then j.

    If int32 cannot count the pairs, the error message starts with `subject`.
    """
    order = np.argsort(right, kind="stable").astype(np.int32)
    ordered = right[order]
    starts = np.searchsorted(ordered, left)
    counts = np.searchsorted(ordered, left, "right") - starts
    check_size(total := int(counts.sum()), subject)
    shifts = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return np.repeat(np.arange(len(left), dtype=np.int32), counts), order[np.arange(total) + shifts]
