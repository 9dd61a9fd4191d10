"""The two primitives behind a maximum or a minimum over the entries of each row.

    extrema:       out[i, k] = the extreme of values[p] * x[column[p], k] over row i's entries p
    winning terms: y[i, k]   = values[p] * x[column[p], k], with p = winners[i, k]

The first also gives the winners, which are all that a derivative needs to keep. Its tangent is made
of the second, which is trilinear. Neither has a temporary of entries x features. The operands have
a first axis for `vmap`, as those of an SpMM do.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from gradkit._core import Aval, Leaves, Value
from gradkit._jaxpr import Lowering, alike_on_mesh, define, zero_tangent
from gradkit.sparse._checks import MAX_SIZE, Shape
from gradkit.sparse._matmul._kernels import kernels_accept, sorted_by_row
from gradkit.sparse._matmul._portable import chunks_for, over_batch
from gradkit.sparse._matmul._primitives import (
    Entries,
    batch_size,
    bind_batched,
    product_rule,
    result_type,
)
from gradkit.sparse._matmul._slabs import take
from gradkit.sparse._matmul._trilinear import run_compiled, trilinear
from gradkit.sparse._ops import lowest, segment_sum
from gradkit.sparse._ops import take as take_or_zero

# The three arrays of the winning terms.
VALUES, FEATURES, TERMS = range(3)
_NO_WINNER = MAX_SIZE


def extrema(entries: Entries, sources: Array, values: Array, x: Array, largest: bool) -> Array:
    """The extreme terms (m, k) for `values` (nnz,) and `x` (n, k), and 0 in an empty row.

    `sources` (nnz,) has the column of each entry, in the order of the values.
    """
    operands = alike_on_mesh(*entries[:3], sources[None], values[None], x[None])
    is_sorted = entries.pattern is not None
    outs = _extrema_p.bind(*operands, rows=entries.shape[0], is_sorted=is_sorted, largest=largest)
    return outs[0][0]


def _types(*avals: Aval, rows: int, **_: object) -> list[Aval]:
    out = result_type(avals[-1], (batch_size(avals), rows, avals[-1].shape[2]))
    return [out, out.update(dtype=jnp.dtype(jnp.int32))]


def _lower(lowering: Lowering, *args: Array, rows: int, is_sorted: bool, largest: bool) -> Leaves:
    row, column, value_index, _, values, x = args
    types = [ShapeDtypeStruct(t.shape, t.dtype) for t in _types(*lowering.avals, rows=rows)]
    if not (rows and row.size and values.size and x.size):
        zero = x[:0].sum(dtype=x.dtype)  # a zero that varies over the same mesh axes as x
        out = lax.broadcast(zero, types[0].shape)
        return [out, out.astype(jnp.int32) + _NO_WINNER]
    if kernels_accept(lowering, lowering.avals[-1]):
        entries = (row, column, value_index) if is_sorted else sorted_by_row(row, column, rows)
        return jax.ffi.ffi_call("gradkit_extrema", types)(*entries, values, x, largest=largest)
    _, count, size = chunks_for(
        lowering.platforms, row.shape[1], batch_size(args) * (x.shape[2] + 4)
    )
    indices = lax.optimization_barrier((row, column, value_index))
    return over_batch(partial(_portable, rows, largest, count, size), *indices, values, x)


def _portable(rows: int, largest: bool, count: int, size: int, *args: Array) -> list[Array]:
    """One pass over the chunks finds the extremes, and a second their winners."""
    row, column, value_index, values, x = args

    def chunk(number: Value) -> tuple[Array, Array, Array]:
        # The last chunk may overlap the one before, which changes no extreme.
        start = jnp.minimum(number * size, len(row) - size).astype(jnp.int32)
        own = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        i, j = own(row), own(column)
        p = own(value_index) if value_index.size else start + jnp.arange(size, dtype=jnp.int32)
        valid = (i >= 0) & (j >= 0) & (j < len(x))
        return jnp.where(valid, i, rows), p, take(values, p)[:, None] * take(x, j)

    def improve(number: Value, best: Array) -> Array:
        i, _, terms = chunk(number)
        return (best.at[i].max if largest else best.at[i].min)(terms, mode="drop")

    def attribute(number: Value, winners: Array) -> Array:
        i, p, terms = chunk(number)
        wins = (terms == take(best, i)) | (terms != terms)
        return winners.at[i].min(jnp.where(wins, p[:, None], _NO_WINNER), mode="drop")

    def run(step: Any, start: Value, dtype: Any) -> Array:
        state = alike_on_mesh(jnp.full((rows, x.shape[1]), start, dtype), x)[0]
        return step(0, state) if count == 1 else lax.fori_loop(0, count, step, state)

    best = run(improve, lowest(x.dtype, largest), x.dtype)
    winners = run(attribute, _NO_WINNER, jnp.int32)
    return [jnp.where(winners == _NO_WINNER, 0, best), winners]


def _plain(*args: Array, rows: int, is_sorted: bool, largest: bool) -> list[Array]:
    """A sum of all the terms, masked by the winners, in which a reader sees every dependence."""

    def one_matrix(row: Array, column: Array, p: Array, values: Array, x: Array) -> list[Array]:
        if not (rows and row.size and x.size):
            return [jnp.zeros((rows, x.shape[1]), dtype) for dtype in (x.dtype, jnp.int32)]
        fixed = lax.stop_gradient((values, x))
        winners = _portable(rows, largest, 1, len(row), row, column, p, *fixed)[1]
        p = p if p.size else jnp.arange(len(row), dtype=jnp.int32)
        wins = take_or_zero(winners, row) == p[:, None]
        factors = take_or_zero(values, p)[:, None], take_or_zero(x, column)
        terms = jnp.where(wins, factors[0], 0) * jnp.where(wins, factors[1], 0)
        return [segment_sum(terms, row, (rows,)), winners]

    return over_batch(one_matrix, *args[:3], *args[4:])


def _jvp(primals: Leaves, tangents: Leaves, **params: Any) -> tuple[Leaves, Leaves]:
    out, winners = _extrema_p.bind(*primals, **params)
    sources, values, x = primals[3:]
    operands = [sources, winners, values, x]
    d_out = product_rule(_terms_p, operands, tangents[4:], out, missing=TERMS, columns=x.shape[1])
    return [out, winners], [d_out, zero_tangent(winners)]


_extrema_p: Any = define(
    "gradkit_extrema",
    impl=run_compiled(lambda: _extrema_p, "rows", "is_sorted", "largest"),
    abstract_eval=_types,
    lower=_lower,
    plain=_plain,
    jvp=_jvp,
    batch=lambda *args, **params: bind_batched(_extrema_p, *args, **params),
)


def _term_shapes(sources: Aval, winners: Aval, *, columns: int) -> list[Shape]:
    return [sources.shape[1:], (columns, winners.shape[2]), winners.shape[1:]]


def _lower_terms(lowering: Lowering | None, *args: Array, missing: int, columns: int) -> Array:
    shape = (batch_size(args), *_term_shapes(*args[:2], columns=columns)[missing])
    if not (columns and all(arg.size for arg in args)):
        return lax.broadcast(args[-1][:0].sum(dtype=args[-1].dtype), shape)
    if lowering and kernels_accept(lowering, *lowering.avals):
        call = jax.ffi.ffi_call("gradkit_winning_terms", ShapeDtypeStruct(shape, args[-1].dtype))
        return call(*args, missing=missing)
    return over_batch(partial(_portable_terms, missing, shape[1:]), *args)


def _portable_terms(missing: int, shape: Shape, *args: Array) -> Array:
    sources, winners, a, b = args
    has_winner = winners != _NO_WINNER
    at = take(sources, winners), lax.broadcasted_iota(jnp.int32, winners.shape, 1)
    if missing == TERMS:
        return jnp.where(has_winner, take(a, winners) * b.at[at].get(mode="clip"), 0)
    zeros = jnp.zeros_like(b, shape=shape)
    if missing == FEATURES:
        return zeros.at[at].add(jnp.where(has_winner, take(a, winners) * b, 0), mode="drop")
    return zeros.at[winners].add(a.at[at].get(mode="clip") * b, mode="drop")


_terms_p: Any = trilinear(
    "gradkit_winning_terms",
    _term_shapes,
    impl=run_compiled(lambda: _terms_p, "missing", "columns"),
    lower=_lower_terms,
    plain=partial(_lower_terms, None),
)
