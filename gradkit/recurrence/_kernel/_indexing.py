"""Small gathers and scatters, as slices and selects.

One with few windows, as `x.at[:, 0].set(y)` gives, becomes a dynamic slice for each. One with an
index for each row, as a cross-entropy has, compares that index with every position. Any other
gather from a short axis selects among the positions on that axis.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gradkit._jaxpr import aval_of, kinds, name_of
from gradkit.recurrence._kernel._ir import UnsupportedError

_MOST_WINDOWS = 8
_MOST_POSITIONS = 16


def require(condition: bool, eqn: JaxprEqn, problem: str) -> None:
    """Refuses an equation, with the words that follow its name, unless `condition` holds."""
    if not condition:
        raise UnsupportedError(f"its {name_of(eqn)} {problem}")


def _corner(
    shape: Sequence[int], sizes: Sequence[int], axes: Sequence[int], index: Array
) -> tuple[list[Array], Array]:
    """Where a window begins on each axis, given that on `axes`, and whether it fits there."""
    corner, fits = [lax.full((), 0, index.dtype)] * len(shape), jnp.bool_(True)
    for place, axis in enumerate(axes):
        corner[axis] = start = lax.index_in_dim(index, place, keepdims=False)
        fits &= (start >= 0) & (start <= _room(shape[axis] - sizes[axis], index))
    return corner, fits


def _room(room: int, index: Array) -> int:
    return min(room, jnp.iinfo(index.dtype).max)


def _gather(eqn: JaxprEqn, x: Array, indices: Array) -> Array:
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window = [size for axis, size in enumerate(sizes) if axis not in dropped]
    batch = indices.shape[:-1]
    if math.prod(batch) <= _MOST_WINDOWS and not numbers.operand_batching_dims:
        windows, flags = [], []
        for index in jnp.unstack(indices.reshape(-1, indices.shape[-1])):
            corner, fits = _corner(x.shape, sizes, numbers.start_index_map, index)
            windows.append(lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False))
            flags.append(fits)
        out, fits = jnp.stack(windows).reshape(*batch, *window), jnp.stack(flags).reshape(batch)
    elif _picks_one_per_row(
        x, indices, numbers.start_index_map, numbers.operand_batching_dims, sizes
    ):
        out, fits = _gather_by_mask(eqn, x, indices, window)
    else:
        out, fits = _gather_by_selects(eqn, x, indices, window)
    if fills:
        filler = lax.full_like(out, eqn.params["fill_value"])
        out = lax.select(lax.broadcast_in_dim(fits, out.shape, range(len(batch))), out, filler)
    return jnp.moveaxis(out, range(len(batch), out.ndim), numbers.offset_dims)


def _picks_one_per_row(
    x: Array, indices: Array, axes: Sequence[int], shared: Sequence[int], sizes: Sequence[int]
) -> bool:
    """Whether each row of `x` has one index, which picks along one axis and keeps all others."""
    others = (a for a in range(x.ndim) if a not in (*axes, *shared))
    one = len(axes) == 1 and sizes[axes[0]] == 1 and all(sizes[a] == x.shape[a] for a in others)
    return one and indices.size == math.prod(x.shape[axis] for axis in shared)


def _spread(rows: Array, own: Sequence[int], like: Array, axes: Sequence[int]) -> Array:
    """`rows` in the shape of `like`. Its axes `own` become `axes`, and its others have length 1."""
    order = [axis for _, axis in sorted(zip(axes, own, strict=True))]
    rows = jnp.moveaxis(rows, order, range(len(order)))
    return lax.broadcast_in_dim(rows.reshape(rows.shape[: len(order)]), like.shape, sorted(axes))


def _gather_by_mask(
    eqn: JaxprEqn, x: Array, indices: Array, window: Sequence[int]
) -> tuple[Array, Array]:
    """As `_gather_by_selects`, by a sum over the axis with all but one entry masked out."""
    numbers, given = eqn.params["dimension_numbers"], indices[..., 0]
    (axis,), shared = numbers.start_index_map, numbers.operand_batching_dims
    own, starts = (
        numbers.start_indices_batching_dims,
        jnp.clip(given, 0, _room(x.shape[axis] - 1, given)),
    )
    here = _spread(starts.astype(np.int32), own, x, shared) == lax.broadcasted_iota(
        np.int32, x.shape, axis
    )
    picked = lax.select(here, x, lax.full_like(x, 0))
    picked = (
        picked.any(axis, keepdims=True)
        if x.dtype.kind == "b"
        else picked.sum(axis, x.dtype, keepdims=True)
    )
    order = [axis for _, axis in sorted(zip(own, shared, strict=True))]
    return jnp.moveaxis(picked, order, range(len(order))).reshape(
        *given.shape, *window
    ), starts == given


def _gather_by_selects(
    eqn: JaxprEqn, x: Array, indices: Array, window: Sequence[int]
) -> tuple[Array, Array]:
    """The windows with shape (*batch, *window), and for each whether its index is in range."""
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    axes, shared = numbers.start_index_map, numbers.operand_batching_dims
    counts = [x.shape[axis] - sizes[axis] + 1 for axis in axes]
    require(math.prod(counts) <= _MOST_POSITIONS, eqn, "is too large")
    batch, given = indices.shape[:-1], jnp.unstack(indices, axis=-1)
    starts = [jnp.clip(i, 0, count - 1) for i, count in zip(given, counts, strict=True)]
    # Where each axis of a slice of x goes, once its collapsed axes are gone.
    places = dict(zip(shared, numbers.start_indices_batching_dims, strict=True))
    kept = [axis for axis in range(x.ndim) if axis not in numbers.collapsed_slice_dims]
    offsets = iter(range(len(batch), len(batch) + len(window)))
    targets = [places[axis] if axis in places else next(offsets) for axis in kept]
    shape, out = (*batch, *window), None
    for position in np.ndindex(*counts):
        low = [dict(zip(axes, position, strict=True)).get(axis, 0) for axis in range(x.ndim)]
        high = [x.shape[a] if a in shared else low[a] + sizes[a] for a in range(x.ndim)]
        piece = lax.squeeze(lax.slice(x, low, high), numbers.collapsed_slice_dims)
        piece = lax.transpose(piece, np.argsort(targets).tolist())
        piece = lax.broadcast_in_dim(piece, shape, sorted(targets))
        here = _all_equal(starts, position, batch)
        here = lax.broadcast_in_dim(here, shape, range(len(batch)))
        out = piece if out is None else lax.select(here, piece, out)
    assert out is not None
    return out, _all_equal(starts, given, batch)


def _all_equal(left: Sequence[Array], right: Sequence[Array | int], shape: Sequence[int]) -> Array:
    equal = jnp.full(shape, True)
    for a, b in zip(left, right, strict=True):
        equal &= a == b
    return equal


def _scatter(eqn: JaxprEqn, x: Array, indices: Array, updates: Array) -> Array:
    numbers, count = eqn.params["dimension_numbers"], math.prod(indices.shape[:-1])
    require(aval_of(eqn.invars[0]).dtype != bool or eqn in kinds.SCATTER_SET, eqn, "is boolean")
    own = iter(numbers.update_window_dims)
    inserted = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = [1 if axis in inserted else updates.shape[next(own)] for axis in range(x.ndim)]
    axes, shared = numbers.scatter_dims_to_operand_dims, numbers.operand_batching_dims
    if shared and _picks_one_per_row(x, indices, axes, shared, sizes):
        return _scatter_by_mask(eqn, x, indices, updates)
    require(count <= _MOST_WINDOWS and not shared, eqn, "is too large")
    last = range(indices.ndim - 1, updates.ndim)
    updates = jnp.moveaxis(updates, numbers.update_window_dims, last).reshape(count, *sizes)
    rows = jnp.unstack(indices.reshape(count, indices.shape[-1]))
    for index, update in zip(rows, jnp.unstack(updates), strict=True):
        corner, fits = _corner(x.shape, sizes, numbers.scatter_dims_to_operand_dims, index)
        old = lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False)
        new = old + update if eqn in kinds.SCATTER_ADD else update
        if eqn.params["mode"] != lax.GatherScatterMode.CLIP:
            new = lax.select(fits, new, old)
        x = lax.dynamic_update_slice(x, new, corner, allow_negative_indices=False)
    return x


def _scatter_by_mask(eqn: JaxprEqn, x: Array, indices: Array, updates: Array) -> Array:
    numbers, starts = eqn.params["dimension_numbers"], indices[..., 0]
    (axis,), shared = numbers.scatter_dims_to_operand_dims, numbers.operand_batching_dims
    own, last = numbers.scatter_indices_batching_dims, _room(x.shape[axis] - 1, starts)
    clipped = jnp.clip(starts, 0, last)
    fits = (clipped == starts) | (eqn.params["mode"] == lax.GatherScatterMode.CLIP)
    starts = jnp.where(fits, clipped.astype(np.int32), -1)
    here = _spread(starts, own, x, shared) == lax.broadcasted_iota(np.int32, x.shape, axis)
    rows = [a for a in range(updates.ndim) if a not in numbers.update_window_dims]
    window = [a for a in range(x.ndim) if a not in (*shared, *numbers.inserted_window_dims)]
    updates = _spread(
        updates, [*(rows[a] for a in own), *numbers.update_window_dims], x, [*shared, *window]
    )
    return lax.select(here, x + updates if eqn in kinds.SCATTER_ADD else updates, x)


RULES: dict[kinds.Kind, Callable[..., Array]] = {
    kinds.GATHER: _gather,
    kinds.SCATTER_SET | kinds.SCATTER_ADD: _scatter,
}
