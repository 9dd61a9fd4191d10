"""Sparse products in plain JAX, for every platform and dtype.

The entries are taken in chunks, so that no temporary has entries x columns elements.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Elements in a chunk's temporaries: what fits a CPU's cache, and what fills an accelerator.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**16, 2**24


def sweep(
    row: Array,
    column: Array,
    place: Array,
    values: Array | None,
    left: Array | None,
    x: Array,
    batch: int,
    rows: int,
    tidy: bool,
    on_cpu: bool,
) -> tuple[Array | None, Array | None]:
    """The product with `values` and the samples of `left`. Each is None if its operand is."""
    nnz, width = row.shape[1], x.shape[2]
    if not (batch and nnz and rows and x.size):
        return jnp.zeros_like(x, shape=(batch, rows, width)), jnp.zeros_like(x, shape=(batch, nnz))
    budget = _CPU_CHUNK if on_cpu else _ACCELERATOR_CHUNK
    count = -(-nnz // max(budget // (batch * width), 1))
    # The barrier keeps XLA from folding arithmetic on a constant pattern, which is slow.
    args = [*lax.optimization_barrier((row, column, place)), values, left, x]
    axes = [0 if arg is not None and len(arg) == batch else None for arg in args]
    args = [
        arg[0] if arg is not None and axis is None else arg
        for arg, axis in zip(args, axes, strict=True)
    ]
    return jax.vmap(partial(_sweep, rows, tidy, count), axes)(*args)


def _sweep(
    rows: int,
    tidy: bool,
    count: int,
    row: Any,
    column: Any,
    place: Any,
    values: Any,
    left: Any,
    x: Any,
) -> Any:
    nnz, size = len(row), -(-len(row) // count)
    if not tidy:
        row = jnp.where((row >= 0) & (row < rows) & (column >= 0) & (column < len(x)), row, rows)
    if values is not None and place.size:
        values = _take(values, place)

    def chunks(array: Any, padding: int) -> Any:
        return jnp.pad(array, (0, count * size - nnz), constant_values=padding).reshape(count, size)

    def one_chunk(out: Any, chunk: Any) -> Any:
        row, column, values = chunk
        picked = _take(x, column)
        if values is not None:
            out = out.at[row].add(values[:, None] * picked, mode="drop", indices_are_sorted=tidy)
        return out, None if left is None else (_take(left, row) * picked).sum(1, dtype=x.dtype)

    out = None if values is None else jnp.zeros_like(x, shape=(rows, x.shape[1]))
    pieces = chunks(row, rows), chunks(column, 0), None if values is None else chunks(values, 0)
    out, dots = lax.scan(one_chunk, out, pieces)
    if dots is not None:
        dots = dots.ravel()[:nnz]
        if not tidy:
            dots = jnp.where(row < rows, dots, 0)
        if place.size:
            dots = jnp.zeros_like(dots).at[place].set(dots, mode="drop", unique_indices=True)
    return out, dots


def _take(array: Array, indices: Array) -> Array:
    return jnp.take(array, indices, 0, mode="clip")
