"""SciPy's functions that build a matrix from diagonals or from blocks, or take a triangle."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from gradkit.sparse._checks import ShapeLike, check_size, checked_shape, static_integer
from gradkit.sparse._ops._coordinates import dense_operand, without_padding
from gradkit.sparse._ops._entries import as_matrix, assembled, numpy_for, positions
from gradkit.sparse._tensor import SparseTensor, Tensor


def eye(m: int, n: int | None = None, k: int = 0, dtype: DTypeLike = float) -> SparseTensor:
    """Builds a matrix (m, n) with ones on diagonal `k`. By default it is the identity (m, m).

    Example:
        >>> print(gk.sparse.eye(2, 3, k=1).todense().tolist())
        [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    shape = checked_shape((m, m if n is None else n))
    indices = _diagonal_indices(shape, static_integer(k, "eye: k"))
    return SparseTensor(indices, jnp.ones(len(indices), dtype), shape)


def diags(
    diagonals: Any,
    offsets: int | Sequence[int] = 0,
    shape: ShapeLike = None,
    *,
    dtype: DTypeLike | None = None,
) -> SparseTensor:
    """Builds a matrix from its diagonals, which get gradients. Zeros among them are stored too.

    Args:
        diagonals: A vector for each offset, or a single vector if `offsets` is an integer. A scalar
            stands for a constant diagonal. As in SciPy, a vector that is too long is cut short.
        offsets: The place of each diagonal: 0 is the main one, and positive ones lie above it.
        shape: By default the matrix is square, and the first diagonal just fits.
        dtype: By default it is that of the diagonals.

    Example:
        >>> print(gk.sparse.diags([-1, 2, -1], [-1, 0, 1], (3, 3)).todense().tolist())
        [[2, -1, 0], [-1, 2, -1], [0, -1, 2]]
    """
    if isinstance(offsets, (list, tuple, range)) or np.ndim(offsets):
        given: list[Any] = list(offsets)  # type: ignore[arg-type]
    else:
        is_nested = dense_operand(diagonals, "diags").ndim > 1
        given, diagonals = [offsets], diagonals if is_nested else [diagonals]
    places = [static_integer(k, "diags: an offset") for k in given]
    vectors = [jnp.atleast_1d(dense_operand(diagonal, "diags")) for diagonal in diagonals]
    if not places or len(vectors) != len(places) or len(set(places)) != len(places):
        raise ValueError(
            f"diags takes one or more distinct offsets, and a diagonal for each, but got "
            f"{len(vectors)} diagonals for the offsets {places}."
        )
    shape = checked_shape((len(vectors[0]) + abs(places[0]),) * 2 if shape is None else shape)
    if len(shape) != 2:
        raise ValueError(f"diags builds a matrix, but shape is {shape}.")
    indices, parts = [_diagonal_indices(shape, k) for k in places], []
    for k, vector, own in zip(places, vectors, indices, strict=True):
        if not -shape[0] <= k <= shape[1]:
            raise ValueError(f"diags: the offset {k} lies outside the shape {shape}.")
        if vector.ndim != 1 or 1 != len(vector) < len(own):
            raise ValueError(
                f"diags: the diagonal at offset {k} of the shape {shape} has {len(own)} elements, "
                f"but got an array of shape {vector.shape}."
            )
        parts.append(jnp.broadcast_to(vector[: len(own)], len(own)))
    values = jnp.concatenate(parts)
    return SparseTensor(np.concatenate(indices), values.astype(dtype or values.dtype), shape)


def _diagonal_indices(shape: tuple[int, ...], k: int) -> np.ndarray:
    rows = np.arange(max(-k, 0), min(shape[0], shape[1] - k))
    return np.stack([rows, rows + k], 1)


def block_diag(blocks: Iterable[Tensor | ArrayLike]) -> Any:
    """Builds a block diagonal matrix from sparse or dense matrices, whose entries keep their order.

    Example:
        >>> print(gk.sparse.block_diag([gk.sparse.eye(1), [[2.0, 3.0]]]).todense().tolist())
        [[1.0, 0.0, 0.0], [0.0, 2.0, 3.0]]
    """
    return _joined(blocks, (True, True), "block_diag")


def hstack(blocks: Iterable[Tensor | ArrayLike]) -> Any:
    """Puts sparse or dense matrices with the same number of rows side by side."""
    return _joined(blocks, (False, True), "hstack")


def vstack(blocks: Iterable[Tensor | ArrayLike]) -> Any:
    """Puts sparse or dense matrices with the same number of columns one below the other."""
    return _joined(blocks, (True, False), "vstack")


def _joined(blocks: Iterable[Any], grows: tuple[bool, bool], caller: str) -> Any:
    if isinstance(blocks, Tensor):
        raise TypeError(f"{caller} takes a sequence of matrices, but got a single one.")
    matrices = [as_matrix(block, caller) for block in blocks]
    shapes = np.array([matrix.shape for matrix in matrices])
    if not matrices:
        raise ValueError(f"{caller} takes at least one matrix, but got none.")
    if (~np.array(grows) & (shapes != shapes[0])).any():
        raise ValueError(
            f"{caller}: the matrices must have the same number of "
            f"{'columns' if grows[0] else 'rows'}, but have the shapes {shapes.tolist()}."
        )
    shape = checked_shape(np.where(grows, shapes.sum(0), shapes[0]))
    corners = (shapes.cumsum(0) - shapes) * grows
    parts = []
    for matrix, (top, left) in zip(matrices, corners.tolist(), strict=True):
        (rows, columns), kept = positions(matrix)
        parts.append((rows + top, columns + left, kept))
    rows, columns, kept = (numpy_for(*part).concatenate(part) for part in zip(*parts, strict=True))
    return assembled([rows, columns], kept, jnp.concatenate([m.values for m in matrices]), shape)


def kron(left: Tensor | ArrayLike, right: Tensor | ArrayLike) -> Any:
    """Computes the Kronecker product of two sparse or dense matrices, with an entry for each pair.

    Example:
        >>> print(gk.sparse.kron(gk.sparse.eye(2), [[1.0, 2.0]]).todense().tolist())
        [[1.0, 2.0, 0.0, 0.0], [0.0, 0.0, 1.0, 2.0]]
    """
    a, b = as_matrix(left, "kron"), as_matrix(right, "kron")
    shape = checked_shape(tuple(map(operator.mul, a.shape, b.shape)))
    check_size(a.nnz * b.nnz, "kron: the number of entries is")
    (outer, outer_kept), (inner, inner_kept) = positions(a), positions(b)
    axes = [
        (i[:, None] * size + j[None]).ravel()
        for i, j, size in zip(outer, inner, b.shape, strict=True)
    ]
    values = jnp.outer(without_padding(a, a.values), without_padding(b, b.values)).ravel()
    return assembled(axes, (outer_kept[:, None] & inner_kept[None]).ravel(), values, shape)


def tril(matrix: Tensor | ArrayLike, k: int = 0) -> Any:
    """Keeps the entries of a matrix that lie on or below diagonal `k`, in their order."""
    return _triangle(matrix, k, operator.le, "tril")


def triu(matrix: Tensor | ArrayLike, k: int = 0) -> Any:
    """Keeps the entries of a matrix that lie on or above diagonal `k`, in their order."""
    return _triangle(matrix, k, operator.ge, "triu")


def _triangle(given: Any, k: Any, compare: Any, caller: str) -> Any:
    matrix = as_matrix(given, caller)
    k = min(max(static_integer(k, f"{caller}: k"), -matrix.shape[0]), matrix.shape[1])
    (rows, columns), kept = positions(matrix)
    kept = kept & compare(columns - rows, k)
    return assembled([rows, columns], kept, matrix.values, matrix.shape)
