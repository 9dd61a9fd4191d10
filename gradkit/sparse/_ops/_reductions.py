"""Sums and softmax along an axis of a tensor, each beside its rules."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradkit._core import PyTree
from gradkit.rules import _transposes_jvp, op
from gradkit.sparse._checks import Shape
from gradkit.sparse._ops._coordinates import (
    Fibers,
    cast,
    checked_axes,
    gather_at,
    operand,
    reduced_axes,
    sum_to_shape,
    without_padding,
)
from gradkit.sparse._ops._gather_scatter import wide
from gradkit.sparse._ops._linear import linear_op
from gradkit.sparse._tensor import Tensor


def sum_over_axes(tensor: Tensor, axis: Any, keepdims: bool) -> Array:
    """Implements `tensor.sum(axis, keepdims=keepdims)`."""
    tensor = operand(tensor, "A.sum")
    axes = reduced_axes(tensor, axis, "A.sum")
    dtype = jax.eval_shape(jnp.sum, tensor.values).dtype  # small integers widen
    out = _sum(cast(tensor, dtype), axes=tuple(sorted(axes)))
    return out if keepdims else out.squeeze(axes)


@linear_op("sparse.sum")
def _sum(tensor: Tensor, *, axes: tuple[int, ...]) -> Array:
    """The dense sum of a sparse tensor over some axes, which stay with size 1."""
    shape: Shape = tuple(1 if k in axes else size for k, size in enumerate(tensor.shape))
    return sum_to_shape(tensor, tensor.values, shape)


@_sum.def_bprop
def _sum_bprop(tensor: Tensor, out: Array, dout: Array, *, axes: tuple[int, ...]) -> PyTree:
    return (tensor.with_values(gather_at(tensor, dout)),)


def softmax(tensor: Tensor, axis: int = -1) -> Any:
    """Computes the softmax of the stored entries in each row, or along another axis.

    An element that is not stored counts as -inf, not as zero. Each repeat of a position counts as
    an entry of its own, so call `coalesce` first if repeats should add. A row that holds nothing
    but -inf gives zeros.

    Args:
        tensor: A sparse tensor of any rank, with real values.
        axis: The axis along which the result sums to 1.

    Returns:
        A tensor with the same positions.

    Example:
        >>> A = gk.sparse.make_sparse_tensor([[0, 0], [2, 1], [0, 2]], [3.0, 9.0, 3.0], (3, 3))
        >>> print(gk.sparse.softmax(A).values)
        [0.5 1.  0.5]
    """
    tensor = operand(tensor, "softmax")
    axes = checked_axes(axis, tensor.shape, "softmax")
    if len(axes) != 1:
        raise ValueError(f"softmax takes one axis, but got {axis}.")
    if jnp.iscomplexobj(tensor.values):
        raise TypeError(f"softmax takes real values, but got {tensor.dtype}.")
    dtype = jnp.result_type(tensor.values, 1.0)
    scores = tensor.with_values(wide(tensor.values.astype(dtype)))
    return tensor.with_values(_softmax(scores, axis=axes[0]).astype(dtype))


@_transposes_jvp
@op(name="sparse.softmax")
def _softmax(tensor: Tensor, *, axis: int) -> Array:
    """The softmax of a sparse tensor's stored entries along an axis."""
    fibers = Fibers.along(tensor, axis)
    top = fibers.maxima(tensor.values)
    terms = without_padding(tensor, jnp.exp(tensor.values - jnp.where(top == -math.inf, 0, top)))
    totals = fibers.sums(terms)
    return terms / jnp.where(totals == 0, 1, totals)


@_softmax.def_bprop
def _softmax_bprop(tensor: Tensor, out: Array, dout: Array, *, axis: int) -> PyTree:
    return (tensor.with_values(_times_jacobian(tensor, out, dout, axis)),)


@_softmax.def_jvp
def _softmax_jvp(inputs: PyTree, tangents: PyTree, out: Array, *, axis: int) -> Array:
    return _times_jacobian(inputs[0], out, tangents[0].values, axis)


def _times_jacobian(tensor: Tensor, out: Array, vector: Array, axis: int) -> Array:
    """Multiplies by the Jacobian, which for each fiber is the symmetric diag(out) - out out^T."""
    weighted = out * without_padding(tensor, vector)
    return without_padding(tensor, weighted - out * Fibers.along(tensor, axis).sums(weighted))
