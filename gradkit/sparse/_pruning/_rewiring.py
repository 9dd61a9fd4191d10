"""Choose positions: by magnitude, by a score, or at random."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gradkit._core import Value, widened
from gradkit.sparse._checks import (
    Shape,
    ShapeLike,
    check_size,
    checked_shape,
    integers,
    is_traced,
    static_integer,
)
from gradkit.sparse._ops import (
    assembled,
    coordinates,
    dense_operand,
    find_entries,
    is_valid,
    masked,
    operand,
    padding,
    segment_sum,
    take,
    tensor_at,
)
from gradkit.sparse._tensor import DynamicTensor, SparseTensor, Tensor

# Up to this many elements for each entry, random positions are chosen among all the elements.
_CROWDED = 8


def prune(weights: Tensor | ArrayLike, keep: ArrayLike) -> DynamicTensor:
    """Keeps the `keep` entries of the largest magnitude. Of equal ones it keeps the first.

    Args:
        weights: A `DynamicTensor`, whose other entries become padding, while its `nnz` and the
            places of the kept entries stay as they are. Or a dense array or a `SparseTensor`, which
            gives a tensor with `nnz` equal to `keep`.
        keep: An integer. For a `DynamicTensor` it may be traced, as it is in a schedule.

    Example:
        >>> A = gk.sparse.prune(jnp.array([[1.0, -4.0], [3.0, 2.0]]), 3)
        >>> print(A.values, gk.sparse.prune(A, 2).values)
        [-4.  3.  2.] [-4.  3.  0.]
    """
    if isinstance(weights, DynamicTensor):
        return _pruned(operand(weights, "prune"), _count(keep, "keep"))
    is_sparse, keep = isinstance(weights, Tensor), static_integer(keep, "keep", 0)
    given: Any = operand(weights, "prune") if is_sparse else dense_operand(weights, "prune")
    values = given.values if is_sparse else given.ravel()
    if keep > len(values):
        raise ValueError(f"keep is {keep}, but there are only {len(values)} entries.")
    kept = jnp.sort(_ranked(_magnitudes(values))[:keep])
    indices = take(coordinates(given), kept) if is_sparse else _unravelled(kept, given.shape)
    return tensor_at(indices, values[kept], given.shape)


@jax.jit
def _pruned(tensor: DynamicTensor, keep: Array) -> DynamicTensor:
    valid = is_valid(tensor)
    order = _ranked(jnp.where(valid, _magnitudes(tensor.values), -1))
    kept = valid & segment_sum(jnp.arange(tensor.nnz) < keep, order, (tensor.nnz,))
    return assembled(list(coordinates(tensor).T), kept, tensor.values, tensor.shape)


def grow(tensor: DynamicTensor, scores: ArrayLike, count: ArrayLike | None = None) -> DynamicTensor:
    """Turns padding into entries of value zero, at the free positions with the largest |scores|.

    The other entries keep their places. Of equal scores, the first in row-major order wins.

    Args:
        tensor: A `DynamicTensor` with padding, as `prune` leaves it.
        scores: A dense array of the tensor's shape. For RigL, it is the dense gradient.
        count: The most entries to add, which may be traced. By default all padding is used.

    Example:
        >>> A = gk.sparse.DynamicTensor([[1]], [5.0], (4,), nnz=2)
        >>> print(gk.sparse.grow(A, jnp.array([1.0, 9.0, -3.0, 2.0])).indices.tolist())
        [[1], [2]]
    """
    tensor, scores = _growable(tensor, "grow"), dense_operand(scores, "grow")
    if scores.shape != tensor.shape:
        raise ValueError(
            f"grow: scores must have the tensor's shape {tensor.shape}, but has {scores.shape}."
        )
    limit = _count(tensor.nnz if count is None else count, "count")
    return _grown(tensor, _magnitudes(scores), limit)


def grow_random(key: Array, tensor: DynamicTensor, count: ArrayLike | None = None) -> DynamicTensor:
    """Turns padding into entries of value zero, at free positions that are drawn uniformly.

    It is `grow` with random scores, as in SET, but its memory does not depend on the dense size.
    """
    tensor = _growable(tensor, "grow_random")
    return _grown_at_random(key, tensor, _count(tensor.nnz if count is None else count, "count"))


@jax.jit
def _grown(tensor: DynamicTensor, scores: Array, count: Array) -> DynamicTensor:
    stored = segment_sum(jnp.ones(tensor.nnz, bool), coordinates(tensor), tensor.shape)
    scores = jnp.where(stored, -1, scores).ravel()
    best, places = lax.top_k(scores, min(tensor.nnz, len(scores)))
    return _filled(tensor, _unravelled(places, tensor.shape), best >= 0, count)


@jax.jit
def _grown_at_random(key: Array, tensor: DynamicTensor, count: Array) -> DynamicTensor:
    shape, draws = tensor.shape, 2 * tensor.nnz + 64
    if math.prod(shape) <= _CROWDED * draws // 2:
        # Floats would tie, which favours the first positions.
        return _grown(tensor, (jax.random.bits(key, shape, jnp.uint32) >> 1).astype("int32"), count)
    # At least 3/4 of the draws are expected to be new, and at most 1/2 are needed.
    drawn = jax.random.randint(key, (draws, len(shape)), 0, np.array([shape]), jnp.int32)
    both = jnp.concatenate([coordinates(tensor), drawn])
    first = find_entries(tensor_at(both, jnp.zeros(len(both)), shape), drawn)
    return _filled(tensor, drawn, first == tensor.nnz + jnp.arange(draws), count)


def _filled(tensor: DynamicTensor, candidates: Array, usable: Array, count: Array) -> DynamicTensor:
    """The tensor with the first `count` of the usable candidates in the places of its padding."""
    valid, shape = is_valid(tensor), tensor.shape
    ranks = jnp.cumsum(~valid, dtype=jnp.int32) - 1
    numbers = jnp.where(usable, jnp.cumsum(usable, dtype=jnp.int32) - 1, -1)
    new = take(segment_sum(candidates, numbers, (tensor.nnz,)), ranks)
    new = jnp.where((ranks < jnp.minimum(count, usable.sum()))[:, None], new, padding(shape, 1))
    indices = jnp.where(valid[:, None], coordinates(tensor), new)
    return tensor_at(indices, masked(valid, tensor.values), shape)


def random(
    key: Array,
    m: ShapeLike,
    n: Any = None,
    density: float = 0.01,
    *,
    dtype: DTypeLike = float,
) -> Any:
    """Builds a tensor with values from [0, 1) at distinct positions, all drawn uniformly.

    The entries are sorted. The result is a `SparseTensor`, or a `DynamicTensor` with the same
    entries if the key is traced.

    Args:
        key: A random key.
        m, n: The numbers of rows and columns. Or `m` is a whole shape, of any rank.
        density: The fraction of the elements to store. Their number is rounded to the nearest.
        dtype: A floating-point dtype.

    Example:
        >>> gk.sparse.random(jax.random.key(0), (10, 20), density=0.1)
        SparseTensor(shape=(10, 20), nnz=20, dtype=float32)
    """
    if isinstance(m, (list, tuple)) or np.ndim(m):
        shape, density = checked_shape(m), density if n is None else n
    else:
        shape = checked_shape((m, m if n is None else n))
    if is_traced(density) or not 0 <= density <= 1 or not shape:
        raise ValueError(
            "random takes at least one axis, and a density from 0 to 1 that is not traced, but got "
            f"the shape {shape} and the density {density}."
        )
    check_size(nnz := round(density * math.prod(shape)), "The number of entries is")
    if is_traced(key):
        return _random(key, shape, nnz, dtype)
    with jax.core.eval_context():
        drawn = _random(key, shape, nnz, dtype)
    return SparseTensor(np.asarray(drawn.indices), drawn.values, shape)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _random(key: Array, shape: Shape, nnz: int, dtype: DTypeLike) -> DynamicTensor:
    for_positions, for_values = jax.random.split(key)
    empty = tensor_at(padding(shape, nnz), jnp.zeros(nnz, bool), shape)
    indices = grow_random(for_positions, empty).reorder().indices if nnz else empty.indices
    return tensor_at(indices, jax.random.uniform(for_values, (nnz,), dtype), shape)


def _growable(tensor: Any, caller: str) -> DynamicTensor:
    tensor = operand(tensor, caller)
    if not isinstance(tensor, DynamicTensor) or not tensor.ndim:
        raise TypeError(
            f"{caller} fills the padding of a DynamicTensor with at least one axis, but got "
            f"{tensor!r}. Make one with DynamicTensor(A.indices, A.values, A.shape, nnz=...)."
        )
    return tensor


def _count(given: Any, name: str) -> Value:
    count = integers(given, name)
    if count.ndim or (not is_traced(count) and count < 0):
        raise ValueError(f"{name} must be one integer that is not negative, but is {given}.")
    return count


def _magnitudes(values: Array) -> Array:
    """Floats to rank by. A NaN ranks first, so that pruning does not hide it."""
    sizes = jnp.abs(widened(lax.stop_gradient(values)) * 1.0)
    return jnp.where(jnp.isnan(sizes), jnp.inf, sizes)


def _ranked(sizes: Array) -> Array:
    return jnp.argsort(-sizes, stable=True).astype(jnp.int32)


def _unravelled(places: Array, shape: Shape) -> Array:
    check_size(math.prod(shape), "The number of elements is")
    return jnp.stack(jnp.unravel_index(places, shape), 1).astype(jnp.int32)
