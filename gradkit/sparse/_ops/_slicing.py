"""Indexing a sparse tensor, with NumPy's meaning."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradkit._core import Value
from gradkit.sparse._checks import Shape, check_size, is_traced
from gradkit.sparse._ops._coordinates import coordinates, is_valid, operand, tensor_at
from gradkit.sparse._ops._gather_scatter import matching_pairs, padding, wide
from gradkit.sparse._ops._linear import linear_op
from gradkit.sparse._ops._rearrange import entry_numbers, take_values, take_values_bprop
from gradkit.sparse._pattern import on_device, pattern_of
from gradkit.sparse._tensor import Tensor

# What an index selects on one axis: one position, a slice, or an array of positions.
Choice = int | range | np.ndarray


def sliced(tensor: Tensor, key: Any) -> Any:
    """Implements `tensor[key]`."""
    tensor, key = operand(tensor, "A[...]"), key if isinstance(key, tuple) else (key,)
    choices = _choices(key, tensor.shape)
    kept = _kept_axes(key, choices)
    shape = tuple(len(choices[axis]) for axis in kept)  # type: ignore[arg-type]
    if tensor._pattern is None:
        positions, sources = _traced_entries(tensor, choices, kept, shape)
    else:
        positions, sources = _static_entries(tensor.indices, choices, kept, shape)
    values = _slice(tensor, sources)
    return tensor_at(positions, values, shape) if kept else wide(values).sum().astype(values.dtype)


def picked(tensor: Tensor, sources: Value) -> Array:
    """The values of the entries `sources`, with zeros for numbers that are out of range."""
    return _slice(tensor, sources)


@linear_op("sparse.slice")
def _slice(tensor: Tensor, sources: Array) -> Array:
    """The values in a part of a sparse tensor."""
    return take_values(tensor, sources)


_slice.def_bprop(take_values_bprop)


def _static_entries(
    indices: np.ndarray, choices: list[Choice], kept: list[int], shape: Shape
) -> tuple[Value, Array]:
    columns, inside = _renumbered(list(indices.T), choices, np.ones(len(indices), bool))
    sources = np.flatnonzero(inside)
    new_indices = np.array(columns, np.int32).reshape(indices.T.shape).T[sources]
    for axis, choice in enumerate(choices):
        if isinstance(choice, np.ndarray):
            entries, positions = matching_pairs(
                new_indices[:, axis], choice, "A[...]: the number of entries is"
            )
            sources, new_indices = sources[entries], new_indices[entries]
            new_indices[:, axis] = positions
    return pattern_of(new_indices[:, kept], shape), on_device(sources)


def _traced_entries(
    tensor: Tensor, choices: list[Choice], kept: list[int], shape: Shape
) -> tuple[Value, Array]:
    if any(isinstance(choice, np.ndarray) for choice in choices):
        raise TypeError(
            "A DynamicTensor takes integers and slices as an index. With an array, the number of "
            "entries would depend on the data. Use sparse.subgraph, or a SparseTensor."
        )
    columns, inside = _renumbered(list(coordinates(tensor).T), choices, is_valid(tensor))
    new_indices = (
        jnp.stack([columns[axis] for axis in kept], 1) if kept else padding((), tensor.nnz)
    )
    return jnp.where(inside[:, None], new_indices, padding(shape, tensor.nnz)), entry_numbers(
        inside
    )


def _renumbered(columns: list[Any], choices: list[Choice], inside: Value) -> tuple[list[Any], Any]:
    """The indices relative to each axis's slice, and a mask of the entries in all the slices."""
    for axis, choice in enumerate(choices):
        if isinstance(choice, int):
            inside = inside & (columns[axis] == choice)
        elif isinstance(choice, range):
            # A step that is never taken may be too large for int32.
            step = choice.step if len(choice) > 1 else 1
            columns[axis], rest = divmod(columns[axis] - choice.start, step)
            inside = inside & (rest == 0) & (columns[axis] >= 0) & (columns[axis] < len(choice))
    return columns, inside


def _choices(key: tuple[Any, ...], shape: Shape) -> list[Choice]:
    """One checked choice for each axis."""
    dots = [i for i, item in enumerate(key) if item is Ellipsis]
    if any(item is None for item in key):
        raise IndexError(f"A sparse tensor cannot be given a new axis, but the index is {key}.")
    if len(dots) > 1 or len(key) - len(dots) > len(shape):
        raise IndexError(f"The index {key} has too many parts for the shape {shape}.")
    at = dots[0] if dots else len(key)
    items = [*key[:at], *[slice(None)] * (len(shape) - len(key) + len(dots)), *key[at + 1 :]]
    choices = [_choice(item, axis, shape) for axis, item in enumerate(items)]
    if sum(isinstance(choice, np.ndarray) for choice in choices) > 1:
        raise IndexError(
            "A sparse tensor takes one array in an index, or one for every axis. For a submatrix, "
            "use A[rows][:, columns]."
        )
    return choices


def _choice(item: Any, axis: int, shape: Shape) -> Choice:
    size = shape[axis]
    if is_traced([item.start, item.stop, item.step] if isinstance(item, slice) else item):
        raise TypeError(
            "An index into a sparse tensor must be known when tracing, since it decides the "
            f"result's pattern, but the one on axis {axis} is traced. For traced rows and columns "
            "of a matrix, use sparse.subgraph."
        )
    if isinstance(item, slice):
        return range(size)[item]
    array = np.asarray(item)
    if array.dtype == bool and array.shape == (size,):
        return np.flatnonzero(array)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise IndexError(
            f"Axis {axis} of the shape {shape} takes an integer, a slice, a list of integers or "
            f"{size} booleans, but got {array.dtype} of shape {array.shape}."
        )
    check_in_range(array, axis, shape)
    check_size(array.size, "The length of an index is")
    return array.astype(np.int64) % max(size, 1) if array.ndim else operator.index(item) % size


def check_in_range(array: np.ndarray, axis: int, shape: Shape) -> None:
    """Refuses an index that lies outside an axis, counted from either end."""
    if (outside := (array < -shape[axis]) | (array >= shape[axis])).any():
        raise IndexError(
            f"Index {array[outside][0]} is out of range for axis {axis} of the shape {shape}."
        )


def _kept_axes(key: tuple[Any, ...], choices: list[Choice]) -> list[int]:
    """The axes of the result, in order.

    As in NumPy, an array's axis comes first if a slice stands between the array and an integer.
    """
    kept = [axis for axis, choice in enumerate(choices) if not isinstance(choice, int)]
    plain = [i for i, item in enumerate(key) if item is not ... and not isinstance(item, slice)]
    if plain and plain[-1] - plain[0] >= len(plain):
        kept.sort(key=lambda axis: isinstance(choices[axis], range))
    return kept
