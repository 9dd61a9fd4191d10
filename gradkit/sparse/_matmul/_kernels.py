"""Call the kernels of native/sparse.cc."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from gradkit import _native
from gradkit._core import Aval
from gradkit._jaxpr import Lowering

# The number of multiplications that makes waking a thread worthwhile. Reading an entry costs as
# much as 16 of them.
_CHUNK_WORK = 2**19
_MAX_CHUNKS = 256
# Up to this many columns, one thread on unsorted entries is faster than sorting them for several.
_UNSORTED_WIDTH = 32


def kernels_accept(lowering: Lowering, *avals: Aval) -> bool:
    """Whether the kernels can run here, on these operands. The last one is dense."""
    # An exported program must run where gradkit is not installed.
    local = lowering.on_cpu and not lowering.for_export
    fits = all(aval.size for aval in avals) and avals[-1].dtype in (jnp.float32, jnp.float64)
    return local and fits and _native.is_available()


def native_spmm_sddmm(
    row: Array,
    column: Array,
    value_index: Array,
    values: Array | None,
    left: Array | None,
    x: Array,
    batch: int,
    rows: int,
    is_sorted: bool,
) -> tuple[Array, Array]:
    """Computes an SpMM, an SDDMM or both in one pass over the entries.

    `row`, `column` and `value_index` are as in `Entries`. The first axis of any operand may have
    size 1 in place of `batch`.

    Returns:
        The SpMM (batch, rows, k) of `values` (batch, nnz) and `x` (batch, n, k), and the SDDMM
        (batch, nnz) of `left` (batch, rows, k) and `x`. If `values` or `left` is None, its result
        is to be ignored.
    """
    nnz, width = row.shape[1], x.shape[2]
    if not rows:
        return jnp.zeros((batch, 0, width), x.dtype), jnp.zeros((batch, nnz), x.dtype)
    chunks = max(1, min(nnz * (width + 16) // _CHUNK_WORK, _MAX_CHUNKS // batch, nnz // 16))
    if not is_sorted and values is not None:
        if width > _UNSORTED_WIDTH and chunks > 1:
            (row, column, value_index), is_sorted = sorted_by_row(row, column, rows), True
        else:
            chunks = 1
    shapes = [
        (0 if values is None else batch, rows, width),
        (0 if left is None else batch, nnz),
        (batch, chunks, width),
    ]
    dense = [jnp.zeros(0, x.dtype) if operand is None else operand for operand in (values, left, x)]
    call = jax.ffi.ffi_call("gradkit_sweep", [ShapeDtypeStruct(shape, x.dtype) for shape in shapes])
    out, dots, _ = call(row, column, value_index, *dense, rows=rows, sorted=is_sorted)
    return out, dots


def sorted_by_row(row: Array, column: Array, rows: int) -> Sequence[Array]:
    """The `row`, `column` and `value_index` of the entries in order, with invalid rows last."""
    row, column = jnp.broadcast_arrays(row, column)
    shapes = [row.shape] * 3 + [(len(row), rows + 2)]
    call = jax.ffi.ffi_call(
        "gradkit_sort", [ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
    )
    return call(row, column)[:3]
