"""The methods of a tensor that SciPy's sparse arrays have too, built from the registered ops.

Repeats of a position add, so a function that is not linear merges them first.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradkit._core import Value, is_inexact
from gradkit.sparse._checks import MAX_SIZE, Shape, checked_shape, is_traced, static_integer
from gradkit.sparse._ops._coordinates import (
    cast,
    coordinates,
    is_valid,
    operand,
    reduced_axes,
    sum_to_shape,
    without_padding,
)
from gradkit.sparse._ops._entries import assembled, positions, without_repeats
from gradkit.sparse._ops._gather_scatter import lowest, scatter_with, summing_dtype, wide
from gradkit.sparse._tensor import Tensor


def diagonal(tensor: Tensor, k: Any) -> Array:
    """Implements `tensor.diagonal(k)`."""
    matrix, k = operand(tensor, "A.diagonal", 2), static_integer(k, "A.diagonal: k")
    length = min(matrix.shape[0] + min(k, 0), matrix.shape[1] - max(k, 0))
    if length <= 0:
        return jnp.zeros(0, matrix.dtype)
    (rows, columns), kept = positions(matrix)
    kept = kept & (columns - rows == k)
    return assembled([rows if k >= 0 else columns], kept, matrix.values, (length,)).todense()


def astype(tensor: Tensor, dtype: Any) -> Any:
    """Implements `tensor.astype(dtype)`."""
    tensor = operand(tensor, "A.astype")
    rounds = not jnp.issubdtype(dtype, jnp.inexact) and is_inexact(tensor.values)
    changes_sums = rounds or (np.dtype(dtype) == bool) != (tensor.dtype == bool)
    return cast(without_repeats(tensor) if changes_sums else tensor, dtype)


def absolute(tensor: Tensor) -> Any:
    """Implements `abs(tensor)`."""
    return _mapped(operand(tensor, "abs(A)"), jnp.abs)


def power(tensor: Tensor, p: Any) -> Any:
    """Implements `tensor ** p`."""
    tensor = operand(tensor, "A ** p")
    if isinstance(p, Tensor) or np.ndim(p):
        raise TypeError(f"A ** p takes a scalar p, but got one of shape {np.shape(p)}.")
    if not is_traced(p) and p == 0:
        raise ValueError("A ** 0 would have ones everywhere. Use jnp.ones(A.shape).")
    return _mapped(tensor, lambda values: values**p)


def _mapped(tensor: Tensor, fn: Callable[[Array], Array]) -> Any:
    tensor = without_repeats(tensor)
    # At the zeros of padding, the derivative of a root is infinite.
    safe = jnp.where(is_valid(tensor), tensor.values, jnp.ones((), tensor.dtype))
    return tensor.with_values(without_padding(tensor, fn(safe)))


def mean(tensor: Tensor, axis: Any, keepdims: bool) -> Array:
    """Implements `tensor.mean(axis, keepdims=keepdims)`."""
    tensor = operand(tensor, "A.mean")
    axes, dtype = reduced_axes(tensor, axis, "A.mean"), jnp.result_type(tensor.values, 1.0)
    tensor = without_repeats(tensor) if tensor.dtype == bool else tensor
    sums = cast(tensor, summing_dtype(dtype)).sum(axes, keepdims=keepdims)
    return (sums / float(math.prod(tensor.shape[k] for k in axes))).astype(dtype)


def extreme(tensor: Tensor, axis: Any, keepdims: bool, mode: str) -> Array:
    """Implements `tensor.max` and `tensor.min`, which `mode` names."""
    tensor = without_repeats(operand(tensor, caller := f"A.{mode}"))
    axes, largest = reduced_axes(tensor, axis, caller), mode == "max"
    if jnp.iscomplexobj(tensor.values):
        raise TypeError(f"{caller} takes real values, but got {tensor.dtype}.")
    if not (size := math.prod(tensor.shape[k] for k in axes)):
        raise ValueError(f"{caller}: axis {axis} of the shape {tensor.shape} has no elements.")
    others = tuple(k for k in range(tensor.ndim) if k not in axes)
    shape = tuple(tensor.shape[k] for k in others)
    # The extra axis leaves padding out of range even if no other axis is left.
    outside = jnp.where(is_valid(tensor), 0, 1).astype(jnp.int32)[:, None]
    where = jnp.concatenate([outside, coordinates(tensor, others)], 1)
    values = without_padding(tensor, wide(tensor.values))
    scatter = lax.scatter_max if largest else lax.scatter_min
    stored = scatter_with(scatter, values, where, (1, *shape), lowest(values.dtype, largest))
    kept = tuple(1 if k in axes else n for k, n in enumerate(tensor.shape))
    counts = sum_to_shape(tensor, jnp.ones(tensor.nnz, jnp.int32), kept)
    stored, has_zeros = stored.reshape(kept), counts <= min(size - 1, MAX_SIZE)
    out = jnp.where(has_zeros & (stored < 0 if largest else stored > 0), 0, stored)
    return (out if keepdims else out.squeeze(axes)).astype(tensor.dtype)


def reshape(tensor: Tensor, sizes: tuple[Any, ...], order: str) -> Any:
    """Implements `tensor.reshape(*sizes, order=order)`."""
    tensor = operand(tensor, "A.reshape")
    if order not in ("C", "F"):
        raise ValueError(f'A.reshape: order must be "C" or "F", but is {order!r}.')
    shape, step = _new_shape(tensor.shape, sizes), 1 if order == "C" else -1
    (axes, kept), size = positions(tensor), math.prod(shape)
    if size > (limit := MAX_SIZE if tensor._pattern is None else 2**63 - 1):
        raise ValueError(
            f"A.reshape numbers the elements, and for a {type(tensor).__name__} can count to "
            f"{limit}, but the shape {tensor.shape} has {size}."
        )
    flat: Value = kept * 0
    for index, length in zip(axes[::step], tensor.shape[::step], strict=True):
        flat = flat * length + index
    new = []
    for length in shape[::-step]:
        flat, index = divmod(flat, max(length, 1))
        new.append(index)
    if not shape:  # a scalar has no room for padding
        return assembled([], kept | True, without_padding(tensor, tensor.values), ())
    return assembled(new[::-step], kept, tensor.values, shape)


def _new_shape(old: Shape, sizes: tuple[Any, ...]) -> Shape:
    is_sequence = len(sizes) == 1 and (isinstance(sizes[0], (list, tuple)) or np.ndim(sizes[0]))
    given = [static_integer(n, "A.reshape: a size") for n in (sizes[0] if is_sequence else sizes)]
    known, size = math.prod(n for n in given if n != -1), math.prod(old)
    shape = [size // known if n == -1 and known and given.count(-1) == 1 else n for n in given]
    if min(shape, default=0) < 0 or math.prod(shape) != size:
        raise ValueError(
            f"A.reshape: a tensor of shape {old} cannot take the shape {tuple(given)}."
        )
    return checked_shape(shape)
