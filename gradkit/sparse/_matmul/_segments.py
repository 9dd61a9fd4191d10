"""`segment_reduce`: gather rows and reduce them by segment, with no copy of the rows."""

import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradkit._core import PyTree, Value, unsharded
from gradkit.sparse._checks import check_size, integers, is_traced, narrowed, static_integer
from gradkit.sparse._matmul._aggregate import aggregate
from gradkit.sparse._matmul._primitives import Entries, spmm
from gradkit.sparse._ops import (
    dense_operand,
    linear_op,
    segment_sum,
    summing_dtype,
    take,
    tensor_at,
    unfoldable,
    unique_rows,
    wide,
)

_MODES = ("sum", "mean", "sqrtn", "max", "min")


def segment_reduce(
    x: ArrayLike,
    indices: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    mode: Literal["sum", "mean", "sqrtn", "max", "min"] = "sum",
) -> Array:
    """Sums rows of `x` by segment, as an embedding bag does, without building `x[indices]`.

    Row s of the result is the sum of `x[indices[k]]` over all k with `segment_ids[k] == s`. An
    empty segment gives zeros. A pair with the index `len(x)` and the segment `num_segments` is
    padding, and is ignored. So is a traced pair in which either number is out of range.

    Args:
        x: (rows, ...), the table to read.
        indices: (count,) integers, the rows to read.
        segment_ids: (count,) integers in any order, the segment that each of those rows goes to.
        num_segments: The number of segments. By default it is one more than the largest segment id,
            so it is required if `segment_ids` is traced.
        mode: "sum" gives the sums. "mean" divides each by its segment's size, and "sqrtn" by the
            square root of that size. "max" and "min" give the extremes in place of the sums, and
            where rows tie, the first pair gets the whole gradient.

    Returns:
        A dense array (num_segments, ...).

    Example:
        >>> x = jnp.array([[1.0], [2.0], [4.0]])
        >>> print(gk.sparse.segment_reduce(x, [0, 2, 1], [0, 0, 2], mode="mean").tolist())
        [[2.5], [0.0], [2.0]]
    """
    x = unsharded(dense_operand(x, "segment_reduce"))
    ids, segments = integers(indices, "indices"), integers(segment_ids, "segment_ids")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, but is {mode!r}.")
    if not x.ndim or ids.ndim != 1 or ids.shape != segments.shape:
        raise ValueError(
            "segment_reduce takes x (rows, ...), indices (count,) and segment_ids (count,), but "
            f"got shapes {x.shape}, {ids.shape} and {segments.shape}."
        )
    count = _count_segments(num_segments, segments)
    _check_pairs(ids, segments, len(x), count)
    ids, segments = (narrowed(unsharded(jnp.asarray(each))) for each in (ids, segments))
    if mode in ("max", "min"):
        x, ids = _few_rows(x, ids)
        pairs, ones = jnp.stack([segments, ids], 1), jnp.ones(len(ids), x.dtype)
        return aggregate(tensor_at(pairs, ones, (count, len(x))), x, mode)
    x = x.astype(jnp.result_type(x, 0 if mode == "sum" else 1.0))
    return _reduce(x, ids, segments, num_segments=count, mode=mode)


@linear_op("sparse.segment_reduce")
def _reduce(x: Array, indices: Array, segment_ids: Array, *, num_segments: int, mode: str) -> Array:
    """The sum, mean or sqrt-n of gathered rows, by segment."""
    indices, segment_ids = unfoldable(indices), unfoldable(segment_ids)
    divisors = _divisors(x, indices, segment_ids, num_segments, mode)
    x, indices = _few_rows(x, indices)
    sums = _sums(wide(x), indices, segment_ids, num_segments)
    return (sums if divisors is None else sums / divisors).astype(x.dtype)


@_reduce.def_bprop
def _reduce_bprop(
    x: Array, indices: Array, segment_ids: Array, out: Array, dout: Array, **attributes: Any
) -> PyTree:
    divisors = _divisors(x, indices, segment_ids, **attributes)
    shares = wide(dout) if divisors is None else wide(dout) / divisors
    return _sums(shares, segment_ids, indices, len(x)).astype(x.dtype), None, None


def _few_rows(x: Array, indices: Array) -> tuple[Array, Array]:
    """Cuts a table that has to be widened down to the rows that are read, and renumbers those."""
    if x.dtype == summing_dtype(x.dtype) or len(indices) >= len(x):
        return x, indices
    rows, indices = unique_rows(indices, len(x))
    return take(x, rows), indices


def _sums(x: Array, sources: Array, targets: Array, count: int) -> Array:
    """The sums (count, ...), as a sparse matrix of ones at (targets, sources) times `x`."""
    entries = Entries.traced(targets, sources, (count, len(x)))
    ones, columns = jnp.ones((1, len(sources)), x.dtype), x.reshape(len(x), math.prod(x.shape[1:]))
    return spmm(entries, ones, columns[None]).reshape(count, *x.shape[1:])


def _divisors(
    x: Array, indices: Array, segment_ids: Array, num_segments: int, mode: str
) -> Array | None:
    if mode == "sum":
        return None
    valid = ((indices >= 0) & (indices < len(x))).astype(jnp.int32)
    sizes = jnp.maximum(segment_sum(valid, segment_ids, (num_segments,)), 1)
    sizes = jnp.expand_dims(sizes.astype(summing_dtype(x.dtype)), range(1, x.ndim))
    return sizes if mode == "mean" else jnp.sqrt(sizes)


def _count_segments(num_segments: Any, segments: Value) -> int:
    if is_traced(segments if num_segments is None else num_segments):
        raise TypeError(
            "The number of segments must be known when tracing. Pass num_segments, and make it "
            "static in the jit."
        )
    if num_segments is None:
        num_segments = int(segments.max(initial=0)) + 1 if len(segments) else 0
    count = static_integer(num_segments, "num_segments", 0)
    check_size(count, "num_segments is")
    return count


def _check_pairs(ids: Value, segments: Value, rows: int, count: int) -> None:
    """Refuses a concrete index or segment that is out of range, unless it may be padding."""
    check_size(rows, "The number of rows of x is")
    parts = ("indices", ids, rows, "rows of x"), ("segment_ids", segments, count, "segments")
    concrete = [part for part in parts if not is_traced(part[1])]
    padding = np.all([array == np.int64(size) for _, array, size, _ in concrete], 0)
    for name, array, size, things in concrete:
        if (outside := ((array < 0) | (array >= np.int64(size))) & ~padding).any():
            k = np.argmax(outside)
            raise ValueError(
                f"{name}[{k}] is {array[k]}, which is negative or out of range for {size} {things}."
            )
