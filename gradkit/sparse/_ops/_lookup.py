"""`A[rows, columns]`: indexing with an array for every axis, which picks single elements."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradkit._core import Value
from gradkit.sparse._checks import check_size, integers, is_traced, narrowed
from gradkit.sparse._ops._coordinates import operand
from gradkit.sparse._ops._entries import assembled, find_entries, numpy_for, without_repeats
from gradkit.sparse._ops._gather_scatter import padding, unique_on_host
from gradkit.sparse._ops._slicing import check_in_range, picked, sliced
from gradkit.sparse._tensor import Tensor, in_range


def getitem(tensor: Tensor, key: Any) -> Any:
    """Implements `tensor[key]`."""
    items = key if isinstance(key, tuple) else (key,)
    indices = [item for item in items if not isinstance(item, (slice, type(...), type(None)))]
    several = sum(isinstance(x, (list, tuple, range)) or np.ndim(x) > 0 for x in indices) > 1
    if len(indices) == len(items) == tensor.ndim and (several or is_traced(indices)):
        return _elements(operand(tensor, "A[...]"), items)
    return sliced(tensor, key)


def _elements(tensor: Tensor, items: tuple[Any, ...]) -> Tensor | Array:
    arrays = [_index(item, axis, tensor.shape) for axis, item in enumerate(items)]
    shapes = [array.shape for array in arrays]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(
            f"The arrays in an index pick one element for each of their entries, so they must "
            f"broadcast, but have the shapes {shapes}. For a submatrix, use A[rows][:, columns]."
        ) from None
    xp = numpy_for(*arrays, tensor.indices)
    if xp is np and len(shape) == 2 and shapes == [(shape[0], 1), (1, shape[1])]:  # as from np.ix_
        return tensor[arrays[0][:, 0]][:, arrays[1][0]]
    check_size(int(np.prod(shape, dtype=float)), "A[...]: the number of elements is")
    wanted = xp.stack([xp.broadcast_to(array, shape).ravel() for array in arrays], 1)
    tensor = without_repeats(tensor)
    if xp is np:
        slots = unique_on_host(np.concatenate([tensor.indices, wanted]), tensor.shape)[1]
        entry_in = np.full(len(slots), tensor.nnz, np.int32)
        entry_in[slots[: tensor.nnz]] = np.arange(tensor.nnz)
        entries: Value = entry_in[slots[tensor.nnz :]]
    else:
        inside = in_range(wanted, tensor.shape)[:, None]
        entries = find_entries(tensor, jnp.where(inside, wanted, padding(tensor.shape, 1)))
    values = picked(tensor, entries)
    if len(shape) < 2:
        return values.reshape(shape)
    return assembled(
        [axis.ravel() for axis in np.indices(shape)], entries < tensor.nnz, values, shape
    )


def _index(item: Any, axis: int, shape: tuple[int, ...]) -> Any:
    """An int32 array in which negative indices have been counted from the end."""
    size = shape[axis]
    if not is_traced(item) and np.asarray(item).dtype == bool and np.shape(item) == (size,):
        item = np.flatnonzero(item)
    array = integers(item, f"The index on axis {axis}")
    if is_traced(array):
        array = narrowed(array)
        return jnp.where(array < 0, array + size, array)
    check_in_range(array, axis, shape)
    return np.asarray(array.astype(np.int64) % max(size, 1), np.int32)
