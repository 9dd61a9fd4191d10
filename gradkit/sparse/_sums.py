"""Gather, sum and merge by traced indices. An index out of range counts for nothing."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradkit._jaxpr import unsharded
from gradkit.sparse._checks import Shape


def summing_dtype(dtype: Any) -> Any:
    """Sums of narrow floats would stall, and booleans cannot be summed at all."""
    if dtype == jnp.bool_:
        return jnp.int32
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def masked(keep: Any, values: Array) -> Array:
    """`values` (n, ...), with zeros where `keep` (n,) is False."""
    return jnp.where(jnp.expand_dims(keep, range(1, values.ndim)), values, jnp.zeros_like(values))


def scatter_sum(slots: Any, values: Array, count: int) -> Array:
    """(count, ...): `values` (n, ...) summed by their `slots` (n,), none of which is negative."""
    terms = unsharded(values).astype(summing_dtype(values.dtype))
    sums = jnp.zeros((count, *values.shape[1:]), terms.dtype)
    if sums.size:
        sums = sums.at[opaque(slots)].add(terms, mode="drop", wrap_negative_indices=False)
    return sums.astype(values.dtype)


def opaque(indices: Any) -> Array:
    """Keeps XLA from folding arithmetic on constant indices, which is slow."""
    return lax.optimization_barrier(unsharded(jnp.asarray(indices)))


def distinct(indices: Array, shape: Shape, count: int) -> tuple[Array, Array]:
    """Sorts and merges `indices` (n, ndim), each of which is in `shape` or equals it.

    Returns:
        (count, ndim), the distinct indices in row-major order and then padding; and (n,), each
        index's slot among them, which for padding is `count`.
    """
    indices, padding = opaque(indices), np.array([shape], np.int32)
    size = len(indices)
    if not (size and count and shape):
        return jnp.broadcast_to(padding, (count, len(shape))), jnp.zeros(size, jnp.int32)
    *axes, order = lax.sort((*indices.T, jnp.arange(size, dtype=jnp.int32)), num_keys=len(shape))
    ordered = jnp.stack(axes, 1)
    steps = jnp.pad((ordered[1:] != ordered[:-1]).any(1), (1, 0))
    slots = jnp.where(axes[0] < shape[0], jnp.cumsum(steps, dtype=jnp.int32), count)
    kept = jnp.broadcast_to(padding, (count, len(shape))).at[slots].set(ordered, mode="drop")
    return kept, jnp.zeros_like(slots).at[order].set(slots, unique_indices=True)
