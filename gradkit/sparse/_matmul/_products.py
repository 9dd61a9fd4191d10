"""Products of a sparse matrix and dense arrays, each beside its rules."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradkit._core import DType, PyTree
from gradkit.rules import _transposes_jvp, op
from gradkit.sparse._checks import narrowed
from gradkit.sparse._matmul._fused import spmm_tangent
from gradkit.sparse._matmul._primitives import Entries, sddmm, spmm
from gradkit.sparse._ops import dense_operand, permuted, summing_dtype
from gradkit.sparse._tensor import Tensor, checked_tensor


def sparse_times_dense(matrix: Tensor, x: ArrayLike) -> Array:
    """Implements `matrix @ x`, for x of shape (n,), (n, k) or (..., n, k)."""
    shape, x = checked_tensor(matrix, "A @ x", 2).shape, dense_operand(x, "A @ x")
    if not x.ndim or x.shape[max(x.ndim - 2, 0)] != shape[1]:
        raise ValueError(
            f"A @ x: A has shape {shape}, so x must be ({shape[1]},) or (..., {shape[1]}, k), "
            f"but has shape {x.shape}."
        )
    return _along(matrix, x, max(x.ndim - 2, 0))


def dense_times_sparse(x: ArrayLike, matrix: Tensor) -> Array:
    """Implements `x @ matrix`, for x of shape (..., m)."""
    shape, x = checked_tensor(matrix, "x @ A", 2).shape, dense_operand(x, "x @ A")
    if x.shape[-1:] != shape[:1]:
        raise ValueError(
            f"x @ A: A has shape {shape}, so x must be (..., {shape[0]}), but has shape {x.shape}."
        )
    return _along(permuted(matrix), x, x.ndim - 1)


def _along(matrix: Tensor, x: Array, axis: int) -> Array:
    """Applies the matrix to one axis of x."""
    dtype, x = jnp.result_type(matrix.values, x), jnp.moveaxis(x, axis, 0)
    values, columns = _in_working_dtype(
        dtype, matrix.values, x.reshape(len(x), math.prod(x.shape[1:]))
    )
    out = _matmul(matrix.with_values(values), columns)
    return jnp.moveaxis(out.reshape(len(out), *x.shape[1:]), 0, axis).astype(dtype)


@_transposes_jvp
@op(name="sparse.matmul")
def _matmul(matrix: Tensor, x: Array) -> Array:
    """A sparse matrix (m, n) times a dense one (n, k)."""
    return spmm(entries_of(matrix), matrix.values[None], x[None])[0]


@_matmul.def_bprop
def _matmul_bprop(matrix: Tensor, x: Array, out: Array, dout: Array) -> PyTree:
    return matrix.with_values(_sampled(matrix, dout, x.T)), _matmul(permuted(matrix), dout)


@_matmul.def_jvp
def _matmul_jvp(inputs: PyTree, tangents: PyTree, out: Array) -> Array:
    (matrix, x), d_values, dx = inputs, tangents[0].values, tangents[1]
    entries, values = entries_of(matrix), matrix.values
    if dx is None:
        return spmm(entries, d_values[None], x[None])[0]
    if d_values is None:
        return spmm(entries, values[None], dx[None])[0]
    return spmm_tangent(entries, values[None], x[None], d_values[None], dx[None])[0]


def sampled_matmul(matrix: Tensor, x: ArrayLike, y: ArrayLike) -> PyTree:
    """Computes `x @ y` only at the positions of a sparse matrix's entries (SDDMM).

    The matrix's own values are not used. If a position repeats, each repeat gets the whole product.

    Args:
        matrix: A sparse matrix (m, n).
        x: (m, k), or (m,) for an outer product.
        y: (k, n), or (n,) for an outer product.

    Returns:
        A matrix with the same positions, whose values are the elements of `x @ y`.

    Example:
        >>> A = gk.sparse.make_sparse_tensor([[0, 1], [1, 1]], jnp.ones(2), (2, 2))
        >>> x = jnp.array([[1.0, 2.0], [3.0, 4.0]])
        >>> print(gk.sparse.sampled_matmul(A, x, x).values)
        [10. 22.]
    """
    m, n = checked_tensor(matrix, "sampled_matmul", 2).shape
    x, y = dense_operand(x, "sampled_matmul"), dense_operand(y, "sampled_matmul")
    if (x.shape, y.shape) == ((m,), (n,)):
        x, y = x[:, None], y[None]
    if x.ndim != 2 or (len(x), *y.shape) != (m, x.shape[1], n):
        raise ValueError(
            f"sampled_matmul: the sparse matrix has shape {(m, n)}, so x and y must be ({m}, k) "
            f"and (k, {n}), or ({m},) and ({n},), but have shapes {x.shape} and {y.shape}."
        )
    dtype = jnp.result_type(x, y)
    # The values are unused. Replacing them keeps their batch axis or tangent away from the op.
    positions = matrix.with_values(jnp.zeros(matrix.nnz, bool))
    return matrix.with_values(_sampled(positions, *_in_working_dtype(dtype, x, y)).astype(dtype))


@_transposes_jvp
@op(name="sparse.sampled_matmul")
def _sampled(matrix: Tensor, x: Array, y: Array) -> Array:
    """The entries of x (m, k) times y (k, n) at a sparse matrix's positions."""
    return sddmm(entries_of(matrix), x[None], y.T[None])[0]


@_sampled.def_bprop
def _sampled_bprop(matrix: Tensor, x: Array, y: Array, out: Array, dout: Array) -> PyTree:
    weights = matrix.with_values(dout)
    return None, _matmul(weights, y.T), _matmul(permuted(weights), x).T


@_sampled.def_jvp
def _sampled_jvp(inputs: PyTree, tangents: PyTree, out: Array) -> PyTree:
    (matrix, x, y), (_, dx, dy) = inputs, tangents
    pairs = [(a, b) for a, b in ((dx, y), (x, dy)) if a is not None and b is not None]
    terms = [sddmm(entries_of(matrix), a[None], b.T[None])[0] for a, b in pairs]
    return sum(terms[1:], terms[0]) if terms else None


def entries_of(matrix: Tensor) -> Entries:
    """The positions of a matrix's entries, as the primitives take them."""
    if matrix._pattern is not None:
        return Entries.of(matrix._pattern)
    rows, columns = narrowed(matrix.indices).T
    return Entries.traced(rows, columns, matrix.shape)


def _in_working_dtype(dtype: DType, *arrays: Array) -> list[Array]:
    return [array.astype(summing_dtype(dtype)) for array in arrays]
