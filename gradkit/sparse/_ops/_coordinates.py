"""Read the positions of a tensor's entries, in the same way for both kinds of tensor.

A `SparseTensor`'s positions come from its pattern and are always valid. A `DynamicTensor`'s may be
padding or out of range, and the functions here mask such entries out.
"""

import math
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradkit._core import DType, Value, unsharded
from gradkit.sparse._checks import Shape, is_traced, narrowed
from gradkit.sparse._ops._gather_scatter import (
    masked,
    scatter_with,
    segment_sum,
    take,
    unique,
    unique_on_host,
    wide,
)
from gradkit.sparse._pattern import Pattern, on_device
from gradkit.sparse._tensor import DynamicTensor, SparseTensor, Tensor, checked_tensor, in_range


def operand(tensor: Any, caller: str, ndim: int | None = None) -> Any:
    """Checks a tensor for `caller`, and replicates its values on every device."""
    return checked_tensor(tensor, caller, ndim).with_values(unsharded(jnp.asarray(tensor.values)))


def cast(tensor: Tensor, dtype: DType) -> Any:
    """The tensor with its values in `dtype`."""
    return tensor.with_values(tensor.values.astype(dtype))


def tensor_at(positions: Value, values: Array, shape: Shape) -> Any:
    """An unchecked `SparseTensor` on a `Pattern`, or `DynamicTensor` on an array of indices."""
    if isinstance(positions, Pattern):
        return SparseTensor.tree_unflatten(positions, [values])
    return DynamicTensor.tree_unflatten(shape, [positions, values])


def is_valid(tensor: Tensor) -> Array:
    """A mask (nnz,) that is False for padding, and for any other index out of range."""
    if tensor._pattern is not None:
        return jnp.ones(tensor.nnz, bool)
    return in_range(narrowed(unsharded(jnp.asarray(tensor.indices))), tensor.shape)


def without_padding(tensor: Tensor, values: Array) -> Array:
    """`values` (nnz,), with zeros where the tensor has padding."""
    return values if tensor._pattern is not None else masked(is_valid(tensor), values)


def coordinates(tensor: Tensor, axes: tuple[int, ...] | None = None) -> Array:
    """The indices (nnz, len(axes)) on the device, with invalid entries turned into padding."""
    chosen = tuple(range(tensor.ndim)) if axes is None else axes
    if (pattern := tensor._pattern) is not None:
        return pattern.derived(chosen, lambda: on_device(pattern.indices[:, list(chosen)]))
    indices = narrowed(unsharded(jnp.asarray(tensor.indices)))
    padded = jnp.where(is_valid(tensor)[:, None], indices, np.array([tensor.shape], np.int32))
    return jnp.concatenate([padded[:, :0], *(padded[:, k : k + 1] for k in chosen)], 1)


def gather_at(tensor: Tensor, x: Array) -> Array:
    """The elements (nnz,) of `x`, broadcast to the tensor's shape, at its valid positions."""
    axes = _varying_axes(tensor, x.shape)
    # The gradient of a gather is a sum, which needs the wider dtype.
    part = wide(x).reshape([tensor.shape[axis] for axis in axes])
    if not axes:
        return without_padding(tensor, jnp.broadcast_to(part, (tensor.nnz,))).astype(x.dtype)
    return take(part, coordinates(tensor, axes)).astype(x.dtype)


def sum_to_shape(tensor: Tensor, values: Array, shape: Shape) -> Array:
    """Sums `values` (nnz,) by position into an array of `shape`: the transpose of `gather_at`."""
    axes = _varying_axes(tensor, shape)
    if not axes:
        return wide(without_padding(tensor, values)).sum().astype(values.dtype).reshape(shape)
    sizes = tuple(tensor.shape[axis] for axis in axes)
    return segment_sum(values, coordinates(tensor, axes), sizes).reshape(shape)


def _varying_axes(tensor: Tensor, shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape, tensor.ndim - len(shape)) if size != 1)


class Fibers(NamedTuple):
    """A tensor's entries, grouped by all their coordinates but one. A matrix's rows are fibers.

    Attributes:
        ids: For each entry, the index of its fiber in an array of `shape`.
        shape: The shape of an array with room for one number per fiber.
    """

    ids: Array
    shape: Shape

    @classmethod
    def along(cls, tensor: Tensor, axis: int) -> "Fibers":
        """The fibers along `axis`. If most are empty, only those with entries are numbered."""
        others = tuple(k for k in range(tensor.ndim) if k != axis)
        shape = tuple(tensor.shape[k] for k in others)
        if not others:
            return cls(jnp.where(is_valid(tensor), 0, 1).astype(jnp.int32), (1,))
        if math.prod(shape) <= 8 * tensor.nnz:
            return cls(coordinates(tensor, others), shape)
        if (pattern := tensor._pattern) is None:
            return cls(unique(coordinates(tensor, others), shape, tensor.nnz)[1], (tensor.nnz,))

        def renumbered() -> Array:
            return on_device(unique_on_host(pattern.indices[:, list(others)], shape)[1])

        return cls(pattern.derived(("fibers", axis), renumbered), (tensor.nnz,))

    def sums(self, values: Array) -> Array:
        """For each entry, the sum of `values` (nnz,) over its fiber."""
        return take(segment_sum(values, *self), self.ids)

    def maxima(self, values: Array) -> Array:
        """For each entry, the largest of `values` (nnz,) in its fiber."""
        return take(scatter_with(lax.scatter_max, values, *self, -np.inf), self.ids)


def checked_axes(axis: Any, shape: Shape, caller: str) -> tuple[int, ...]:
    """One axis or several as a tuple, checked to be distinct and made non-negative."""
    if is_traced(axis):
        raise TypeError(f"{caller}: axes must be known when tracing. Make them static in the jit.")
    try:
        given = [operator.index(k) for k in (axis if np.ndim(axis) else [axis])]
    except TypeError:
        raise TypeError(f"{caller}: an axis must be an integer, but got {axis!r}.") from None
    if not all(-len(shape) <= k < len(shape) for k in given):
        raise ValueError(f"{caller}: axis {axis} is out of range for the shape {shape}.")
    axes = tuple(k % len(shape) for k in given)
    if len(set(axes)) != len(axes):
        raise ValueError(f"{caller}: {axis} names an axis of the shape {shape} twice.")
    return axes


def reduced_axes(tensor: Tensor, axis: Any, caller: str) -> tuple[int, ...]:
    """The checked axes of a reduction, for which None means all."""
    return checked_axes(range(tensor.ndim) if axis is None else axis, tensor.shape, caller)


def dense_operand(x: Value, caller: str) -> Array:
    """`x` as a JAX array, with an error that names `caller` if it is sparse."""
    if isinstance(x, Tensor):
        raise TypeError(f"{caller} takes one sparse operand, but got a {type(x).__name__} as well.")
    if hasattr(x, "nnz") or hasattr(x, "nse"):
        raise TypeError(
            f"{caller} takes one sparse operand of gradkit's and a dense one, but got a "
            f"{type(x).__name__}. Convert it with sparse.from_scipy or from_bcoo."
        )
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{caller} takes an array of numbers, but got {x!r}.") from error


def checked_scalar(value: Value, like: Array) -> Array:
    """The scalar argument `default`, in the dtype to which it and `like` promote."""
    if jnp.ndim(value):
        raise ValueError(f"default must be a scalar, but has shape {jnp.shape(value)}.")
    is_zero = type(value) is int and value == 0  # which must not turn booleans into integers
    return jnp.asarray(value, like.dtype if is_zero else jnp.result_type(like, value))
