"""Build a tensor from new positions for given values, with one code for both kinds of tensor.

`positions` gives NumPy arrays for a `SparseTensor` and JAX arrays for a `DynamicTensor`. Arithmetic
on them keeps that difference, from which `assembled` knows the kind of its result.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradkit._core import Value
from gradkit.sparse._checks import Shape, check_size, checked_shape, is_traced
from gradkit.sparse._ops._coordinates import (
    coordinates,
    dense_operand,
    is_valid,
    operand,
    tensor_at,
)
from gradkit.sparse._ops._gather_scatter import masked, padding, scatter_with, take, unique
from gradkit.sparse._pattern import pattern_of
from gradkit.sparse._tensor import SparseTensor, Tensor


def positions(tensor: Tensor) -> tuple[list[Any], Any]:
    """The indices (nnz,) along each axis, and a mask (nnz,) that is False for padding."""
    if tensor._pattern is not None:
        return list(tensor.indices.T.astype(np.int64)), np.ones(tensor.nnz, bool)
    return list(coordinates(tensor).T), is_valid(tensor)


def numpy_for(*arrays: Value) -> Any:
    """`numpy` if all the arrays are NumPy's, or else `jax.numpy`."""
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp


def assembled(axes: list[Any], kept: Value, values: Array, shape: Shape) -> Any:
    """The tensor with `values` (n,) at the indices `axes`, less the entries that are not `kept`."""
    shape, xp = checked_shape(shape), numpy_for(*axes, kept)
    check_size(len(kept), "The number of entries is")
    indices = xp.stack(axes, 1).astype(np.int32) if axes else xp.zeros((len(kept), 0), np.int32)
    if xp is jnp:
        indices = jnp.where(kept[:, None], indices, padding(shape, len(kept)))
        return tensor_at(indices, masked(kept, values), shape)
    if not kept.all():
        indices, values = indices[kept], take(values, np.flatnonzero(kept).astype(np.int32))
    return tensor_at(pattern_of(indices, shape), values, shape)


def as_matrix(block: Any, caller: str) -> Tensor:
    """A sparse or dense operand as a sparse matrix. A scalar or a vector becomes one row."""
    if isinstance(block, Tensor):
        block = operand(block, caller)
        return operand(block.reshape(1, *block.shape) if block.ndim == 1 else block, caller, 2)
    traced = is_traced(block)
    array = jnp.atleast_2d(dense_operand(block, caller))
    if array.ndim != 2:
        raise ValueError(f"{caller} takes matrices, but got an array of shape {array.shape}.")
    # A traced zero may have a gradient.
    stored = np.ones(array.shape, bool) if traced else np.atleast_2d(np.asarray(block)) != 0
    return SparseTensor(np.argwhere(stored), array[stored], array.shape)


def without_repeats(tensor: Tensor) -> Any:
    """The tensor with one entry for each position. A `SparseTensor` that has that stays as is."""
    merged = tensor.coalesce()
    return tensor if tensor._pattern is not None and merged.nnz == tensor.nnz else merged


def find_entries(tensor: Tensor, indices: Array) -> Array:
    """For each of `indices` (n, ndim), the first entry there, or `tensor.nnz` if there is none.

    Each of the indices must lie in the shape, or be padding.
    """
    both = jnp.concatenate([coordinates(tensor), indices])
    slots = unique(both, tensor.shape, len(both))[1]
    numbers = jnp.arange(tensor.nnz, dtype=jnp.int32)
    first = scatter_with(lax.scatter_min, numbers, slots[: tensor.nnz], (len(both),), tensor.nnz)
    return first.at[slots[tensor.nnz :]].get(mode="fill", fill_value=tensor.nnz)
