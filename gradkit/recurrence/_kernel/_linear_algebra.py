"""Factorisations and triangular solves of small real matrices, unrolled column by column.

These are what `jnp.linalg.solve`, `inv`, `cholesky` and `slogdet` are made of. Leading axes are
batch axes. Each gives what LAPACK gives through JAX, which for a failed Cholesky factor is NaN.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gradkit._jaxpr import kinds
from gradkit.recurrence._kernel._indexing import require

_LARGEST = 8


def _order(eqn: JaxprEqn, a: Array) -> int:
    small = a.shape[-2] == a.shape[-1] <= _LARGEST
    require(small, eqn, f"is not of a square matrix with at most {_LARGEST} rows")
    return a.shape[-1]


def _positions(like: Array, axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, like.shape, like.ndim + axis)


def _cholesky(eqn: JaxprEqn, a: Array) -> Array:
    columns, failed = [], jnp.full((*a.shape[:-2], 1, 1), False)
    for j in range(_order(eqn, a)):
        column, diagonal = a[..., j : j + 1], a[..., j : j + 1, j : j + 1]
        failed |= ~(diagonal > 0)
        root = jnp.sqrt(diagonal)
        columns.append(jnp.where(_positions(column, -2) == j, root, column / root))
        a = a - columns[-1] * columns[-1].mT
    factor = jnp.where(failed, jnp.nan, jnp.concatenate(columns, -1))
    return jnp.where(_positions(a, -2) >= _positions(a, -1), factor, 0)


def _triangular_solve(eqn: JaxprEqn, a: Array, b: Array) -> Array:
    size, params = _order(eqn, a), eqn.params
    # x @ a = b is a.T @ x.T = b.T.
    transposed, lower = params["transpose_a"] == params["left_side"], params["lower"]
    a, lower = (a.mT, not lower) if transposed else (a, lower)
    b = b if params["left_side"] else b.mT
    rows: dict[int, Array] = {}
    for i in range(size)[:: 1 if lower else -1]:
        row = b[..., i : i + 1, :]
        for j, solved in rows.items():
            row = row - a[..., i : i + 1, j : j + 1] * solved
        rows[i] = row if params["unit_diagonal"] else row / a[..., i : i + 1, i : i + 1]
    x = jnp.concatenate([rows[i] for i in range(size)], -2)
    return x if params["left_side"] else x.mT


def _lu(eqn: JaxprEqn, a: Array) -> list[Array]:
    """Elimination with partial pivoting: the factors in one matrix, the swaps and the row order."""
    size = _order(eqn, a)
    order, pivots = _positions(a[..., :1], -2), []
    for k in range(size):
        pivot = k + lax.argmax(abs(a[..., k:, k]), a.ndim - 2, np.int32)
        pivots.append(pivot)
        if k == size - 1:
            break
        a, order = (_swapped(x, k, pivot[..., None, None]) for x in (a, order))
        column, diagonal = a[..., k : k + 1], a[..., k : k + 1, k : k + 1]
        column = jnp.where(diagonal == 0, column, column / diagonal)
        rest = jnp.where(_positions(a, -1) == k, column, a - column * a[..., k : k + 1, :])
        a = jnp.where((_positions(a, -2) > k) & (_positions(a, -1) >= k), rest, a)
    return [a, jnp.stack(pivots, -1), order[..., 0]]


def _swapped(x: Array, k: int, pivot: Array) -> Array:
    """`x`, with row k and the row `pivot`, which is not above it, in each other's place."""
    rows, chosen = _positions(x, -2), x[..., k : k + 1, :]
    for i in range(k + 1, x.shape[-2]):
        chosen = jnp.where(pivot == i, x[..., i : i + 1, :], chosen)
    return jnp.where(rows == k, chosen, jnp.where(rows == pivot, x[..., k : k + 1, :], x))


RULES: dict[kinds.Kind, Callable[..., Array | list[Array]]] = {
    kinds.CHOLESKY: _cholesky,
    kinds.TRIANGULAR_SOLVE: _triangular_solve,
    kinds.LU: _lu,
}
