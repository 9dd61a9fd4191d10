"""Sparse products in plain JAX, for every platform and dtype.

No temporary has entries x columns elements. XLA's compiler for GPUs sees to that by fusing each
gather with what reads it. Elsewhere the entries are taken in chunks. On an accelerator, an SpMM
with a static pattern runs on the slabs of `_slabs`, and any other adds with a scatter.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradkit._core import PyTree, Value
from gradkit.sparse._checks import Shape
from gradkit.sparse._matmul._slabs import slab_spmm, slabs_of, take
from gradkit.sparse._ops import masked, segment_sum
from gradkit.sparse._ops import take as take_or_zero
from gradkit.sparse._pattern import Pattern

# Elements in a chunk's temporaries: what fits a CPU's cache, and what fills an accelerator.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**19, 2**24


def portable_spmm_sddmm(
    row: Array,
    column: Array,
    value_index: Array,
    values: Array | None,
    left: Array | None,
    x: Array,
    batch: int,
    rows: int,
    is_sorted: bool,
    platforms: Sequence[str],
    pattern: Pattern | None,
) -> tuple[Array | None, Array | None]:
    """Computes what `native_spmm_sddmm` does, from the same arguments."""
    nnz, width = row.shape[1], x.shape[2]
    zero = x[:0].sum(dtype=x.dtype)  # a zero that varies over the same mesh axes as x
    out, dots = lax.broadcast(zero, (batch, rows, width)), lax.broadcast(zero, (batch, nnz))
    if not (dots.size and out.size and x.size):
        return out, dots
    on_cpu, fuses = "cpu" in platforms, {"cuda", "rocm"}.issuperset(platforms)
    most, count, size = chunks_for(platforms, nnz, batch * (width + 4))
    # The barrier keeps XLA from folding arithmetic on a constant pattern, which is slow.
    args = [*lax.optimization_barrier((row, column, value_index)), values, left, x]

    def one_matrix(out: Array, dots: Array, *args: Any) -> Any:
        by_slabs = None
        if values is not None and pattern is not None and not on_cpu:
            _, column, order, weights, _, dense = args
            limit = None if fuses else most
            by_slabs = slab_spmm(slabs_of(pattern), column, order, weights, dense, limit)
            if left is None:
                return by_slabs, None
        chunk = partial(_chunk, size, is_sorted, on_cpu, *args)
        scatters = values is not None and by_slabs is None
        state = (out if scatters else None, None if left is None else dots)
        out, dots = chunk(0, state) if count == 1 else lax.fori_loop(0, count, chunk, state)
        return out if scatters else by_slabs, dots

    return over_batch(one_matrix, out, dots, *args)


def plain_spmm_sddmm(shape: Shape, *args: Any) -> tuple[Array | None, Array | None]:
    """The same for one matrix, in the fewest operations, so that a reader can follow them."""
    row, column, value_index, values, left, x = args
    valid = (row >= 0) & (row < shape[0]) & (column >= 0) & (column < shape[1])
    gathered, out, dots = masked(valid, take_or_zero(x, column)), None, None
    if values is not None:
        weights = masked(valid, take_or_zero(values, value_index) if value_index.size else values)
        out = segment_sum(weights[:, None] * gathered, row, shape[:1])
    if left is not None:
        dots = (masked(valid, take_or_zero(left, row)) * gathered).sum(1, dtype=x.dtype)
        dots = segment_sum(dots, value_index, dots.shape) if value_index.size else dots
    return out, dots


def chunks_for(platforms: Sequence[str], nnz: int, per_entry: int) -> tuple[int, int, int]:
    """How many entries fit in a chunk, and then the number and the size of the chunks."""
    budget = _CPU_CHUNK if "cpu" in platforms else _ACCELERATOR_CHUNK
    # Under `jax.export` the sizes may be symbolic, and then a fixed guess has to do.
    most = max(budget // (per_entry if isinstance(per_entry, int) else 256), 1)
    count = 1 if {"cuda", "rocm"}.issuperset(platforms) else -(-nnz // most)
    return most, count, -(-nnz // count)


def over_batch(fn: Callable[..., PyTree], *args: Value) -> PyTree:
    """Maps `fn` over the first axis of the operands, which some may share or leave out as None."""
    axes = [0 if arg is not None and arg.shape[0] != 1 else None for arg in args]
    pairs = zip(args, axes, strict=True)
    parts = [arg[0] if arg is not None and axis is None else arg for arg, axis in pairs]
    if 0 in axes:
        return jax.vmap(fn, axes)(*parts)
    return jax.tree.map(lambda y: y[None], fn(*parts))


def _chunk(size: int, is_sorted: bool, on_cpu: bool, *args: Any) -> tuple[Any, Any]:
    """Adds one chunk's share to `out` and `dots`."""
    row, column, value_index, values, left, x, number, (out, dots) = args
    # The last chunk ends with the entries, so it may overlap the one before.
    start = jnp.minimum(number * size, len(row) - size)
    own = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
    row, column, rows = own(row), own(column), len(left if out is None else out)
    valid = True if is_sorted else (row >= 0) & (row < rows) & (column >= 0) & (column < len(x))
    gathered = take(x, column)
    if out is not None:
        weights = take(values, own(value_index)) if value_index.size else own(values)
        fresh = jnp.arange(size) >= number * size - start
        out = out.at[jnp.where(valid & fresh, row, rows)].add(
            weights[:, None] * gathered, mode="drop"
        )
    if dots is not None:
        sums = jnp.where(valid, _row_sums(take(left, row) * gathered, on_cpu), 0)
        if value_index.size:
            dots = dots.at[own(value_index)].set(sums, mode="drop", unique_indices=True)
        else:
            dots = lax.dynamic_update_slice_in_dim(dots, sums, start, 0)
    return out, dots


def _row_sums(terms: Array, on_cpu: bool) -> Array:
    if on_cpu and terms.shape[1] != 1 and jnp.issubdtype(terms.dtype, jnp.floating):
        # Several times faster than XLA's reduction over short rows.
        return jnp.dot(terms, jnp.ones(terms.shape[1], terms.dtype), precision="highest")
    return terms.sum(1, dtype=terms.dtype)
