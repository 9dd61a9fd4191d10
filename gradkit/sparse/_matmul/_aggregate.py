"""Reduce over the entries of each row, as message passing on a graph does."""

import math
from typing import Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradkit._core import unsharded
from gradkit.sparse._matmul._extrema import extrema
from gradkit.sparse._matmul._products import entries_of, sparse_times_dense
from gradkit.sparse._ops import (
    assembled,
    cast,
    coordinates,
    dense_operand,
    numpy_for,
    operand,
    positions,
    segment_sum,
    summing_dtype,
    take,
    wide,
)
from gradkit.sparse._tensor import Tensor

Mode = Literal["sum", "mean", "max", "min"]
_MODES = ("sum", "mean", "max", "min")


def aggregate(matrix: Tensor, x: ArrayLike, mode: Mode = "max") -> Array:
    """Reduces `matrix[i, j] * x[j]` over the stored entries of each row i.

    A row with no entries gives zeros. Each repeat of a position, and each stored zero, counts as an
    entry. Neither the result nor its derivatives need an array of entries x features.

    Args:
        matrix: A sparse matrix (m, n). The entry at (i, j) is an edge from node j to node i.
        x: (n, ...), the features of the nodes.
        mode: "sum", "mean", "max" or "min". Where several entries give the same maximum or minimum,
            the one that comes first in `matrix.values` gets the whole gradient.

    Returns:
        A dense array (m, ...).

    Example:
        >>> A = gk.sparse.from_dense([[0, 1, 1], [0, 0, 0]])
        >>> print(gk.sparse.aggregate(A, jnp.array([9.0, -2.0, -4.0]), mode="max"))
        [-2.  0.]
    """
    matrix, x = operand(matrix, "aggregate", 2), unsharded(dense_operand(x, "aggregate"))
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, but is {mode!r}.")
    if x.shape[:1] != matrix.shape[1:]:
        raise ValueError(
            f"aggregate: the matrix has shape {matrix.shape}, so x must be ({matrix.shape[1]}, "
            f"...), but has shape {x.shape}."
        )
    dtype = jnp.result_type(matrix.values, x, *[1.0] * (mode == "mean"))
    features = x.reshape(len(x), math.prod(x.shape[1:])).astype(summing_dtype(dtype))
    matrix = cast(matrix, features.dtype)
    if mode in ("sum", "mean"):
        out = sparse_times_dense(matrix, features)
    elif jnp.iscomplexobj(features):
        raise TypeError(f"Complex numbers have no {mode}, but the terms have dtype {dtype}.")
    else:
        sources = coordinates(matrix, (1,))[:, 0]
        out = extrema(entries_of(matrix), sources, matrix.values, features, mode == "max")
    if mode == "mean":
        ones = jnp.ones(matrix.nnz, jnp.int32)
        counts = segment_sum(ones, coordinates(matrix, (0,)), matrix.shape[:1])
        out /= jnp.maximum(counts, 1).astype(out.dtype)[:, None]
    return out.reshape(len(out), *x.shape[1:]).astype(dtype)


def gather_edges(
    matrix: Tensor, x: ArrayLike, end: Literal["source", "target"] = "source"
) -> Array:
    """Gives each edge of a graph the features of the node at one of its ends.

    Args:
        matrix: A sparse matrix (m, n). The entry at (i, j) is an edge from source j to target i.
        x: The features of the sources (n, ...), or of the targets (m, ...).
        end: "source" or "target".

    Returns:
        A dense array (nnz, ...) in the order of `matrix.values`, with zeros for padding.

    Example:
        >>> A = gk.sparse.from_dense([[0, 1, 1], [1, 0, 0]])
        >>> print(gk.sparse.gather_edges(A, jnp.array([10, 20, 30])))
        [20 30 10]
    """
    matrix, x = operand(matrix, "gather_edges", 2), unsharded(dense_operand(x, "gather_edges"))
    if end not in ("source", "target"):
        raise ValueError(f'end must be "source" or "target", but is {end!r}.')
    axis = int(end == "source")
    if x.shape[:1] != (matrix.shape[axis],):
        raise ValueError(
            f"gather_edges: the matrix has shape {matrix.shape}, so the features of the {end}s "
            f"must be ({matrix.shape[axis]}, ...), but have shape {x.shape}."
        )
    return take(wide(x), coordinates(matrix, (axis,))).astype(x.dtype)


def aggregate_edges(matrix: Tensor, messages: ArrayLike, mode: Mode = "sum") -> Array:
    """Reduces a vector for each edge, times the edge's value, over the entries of each row.

    It is `aggregate` with `messages[e]` in the place of the features of edge e's source.

    Args:
        matrix: A sparse matrix (m, n).
        messages: (nnz, ...), in the order of `matrix.values`. Those of padding are not read.
        mode: "sum", "mean", "max" or "min".

    Example:
        >>> A = gk.sparse.from_dense([[0, 1, 1], [1, 0, 0]])
        >>> print(gk.sparse.aggregate_edges(A, jnp.array([[1, 2], [3, 4], [5, 6]])).tolist())
        [[4, 6], [5, 6]]
    """
    matrix = operand(matrix, "aggregate_edges", 2)
    messages = dense_operand(messages, "aggregate_edges")
    if messages.shape[:1] != (matrix.nnz,):
        raise ValueError(
            f"aggregate_edges: the matrix has {matrix.nnz} entries, so messages must be "
            f"({matrix.nnz}, ...), but has shape {messages.shape}."
        )
    (rows, _), kept = positions(matrix)
    edges, shape = numpy_for(rows).arange(matrix.nnz), (matrix.shape[0], matrix.nnz)
    return aggregate(assembled([rows, edges], kept, matrix.values, shape), messages, mode)
