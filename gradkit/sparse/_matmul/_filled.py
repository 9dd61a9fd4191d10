"""The product of two sparse matrices with many more multiplications than entries.

A list of the multiplications would not fit in memory, so the program works them out as it goes, in
blocks. It pairs each entry (i, k) of A with a few entries (k, j) of B at a time, and finds (i, j)
among the result's entries by bisection. Matrices that are full enough, or that fall into parts that
are, such as a batch of graphs, are multiplied as dense ones. That is unless they hold an infinity
or a NaN, which the zeros that are not stored would spread.

The sum of A[i, k] B[k, j] C[i, j] is trilinear in the three arrays of values, so one primitive
gives the product and its derivatives.
"""

import math
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradkit._core import Value
from gradkit._jaxpr import Lowering, alike_on_mesh
from gradkit.sparse._checks import check_size
from gradkit.sparse._matmul._listed import LEFT, RESULT, RIGHT, listed_product
from gradkit.sparse._matmul._portable import over_batch
from gradkit.sparse._matmul._slabs import take
from gradkit.sparse._matmul._trilinear import trilinear
from gradkit.sparse._ops import segment_sum, unfoldable
from gradkit.sparse._ops import take as take_or_zero
from gradkit.sparse._pattern import Pattern, pattern_of

_BLOCK, _WIDTH = 2**16, 32  # multiplications in a block, and those of one entry of A in it
_DENSE_ELEMENTS_PER_ENTRY = 16


class FilledProduct:
    """The pattern of a product, and a way to its values in memory that follows the entries.

    Attributes:
        pattern: That of the result, sorted and without repeats.
        indices: Those of A, B and the result, renumbered to leave out empty rows and columns.
        shapes: The shapes of the three after that.
    """

    def __init__(self, first: Pattern, second: Pattern) -> None:
        from scipy.sparse import csr_array

        rows, i = np.unique(first.indices[:, 0], return_inverse=True)
        columns, j = np.unique(second.indices[:, 1], return_inverse=True)
        inner, k = np.unique(np.r_[first.indices[:, 1], second.indices[:, 0]], return_inverse=True)
        m, n, count = len(rows), len(columns), len(first.indices)
        self.shapes = [(m, len(inner)), (len(inner), n), (m, n)]
        pairs = [(i, k[:count]), (k[count:], j)]
        a, b = (
            csr_array((np.ones(len(pair[0]), bool), pair), shape)
            for pair, shape in zip(pairs, self.shapes, strict=False)
        )
        product = a @ b
        check_size(product.nnz, "A @ B: the number of entries is")
        product.sort_indices()
        i, j = product.tocoo().coords
        self.indices = [np.stack(pair, 1).astype(np.int32) for pair in (*pairs, (i, j))]
        shape = (first.shape[0], second.shape[1])
        self.pattern = pattern_of(np.stack([rows[i], columns[j]], 1), shape)

    def __call__(self) -> None:
        """Does nothing. JAX's caches then hold this object weakly, as they do a `Pattern`."""

    def __repr__(self) -> str:
        return repr(self.pattern)

    def gradient(self, missing: int, a: Array, b: Array) -> Array:
        """The values of the `missing` one of the three matrices, from those of the other two."""
        return _filled_p.bind(*alike_on_mesh(a[None], b[None]), missing=missing, product=self)[0]

    @cached_property
    def stacks(self) -> tuple[list[np.ndarray], list[tuple[int, int, int]]] | None:
        """Indices (n, 3) and shapes of the three as stacks of dense matrices, if those are small.

        A stack has one matrix for each connected part of the product, or else one for the whole.
        """
        from scipy.sparse import coo_array, csgraph

        (m, k), (_, n), _ = self.shapes
        edges = np.concatenate([self.indices[LEFT] + [0, m], self.indices[RIGHT] + [m, m + k]])
        graph = coo_array((np.ones(len(edges), bool), edges.T), (m + k + n,) * 2)
        labels = np.split(csgraph.connected_components(graph, directed=False)[1], [m, m + k])
        indices, shapes = min(
            (_stacked(self.indices, each) for each in ([0 * x for x in labels], labels)),
            key=lambda stacks: sum(map(math.prod, stacks[1])),
        )
        allowed = _DENSE_ELEMENTS_PER_ENTRY * sum(map(len, indices))
        return (indices, shapes) if sum(map(math.prod, shapes)) <= allowed else None

    @cached_property
    def compiled(self) -> Any:
        """The primitive under `jit`. The product holds these programs, so they go with it."""
        return jax.jit(partial(_filled_p.bind, product=self), static_argnames="missing")


def _stacked(
    indices: list[np.ndarray], labels: list[np.ndarray]
) -> tuple[list[np.ndarray], list[tuple[int, int, int]]]:
    """As `FilledProduct.stacks`, given the part of each row, inner index and column."""
    ranks = []
    for label in labels:
        order, rank = np.argsort(label, kind="stable"), np.empty_like(label)
        rank[order] = np.arange(len(label)) - np.searchsorted(label[order], label[order])
        ranks.append(rank)
    count, sizes = int(max(x.max() for x in labels)) + 1, [int(x.max()) + 1 for x in ranks]
    axes = [(0, 1), (1, 2), (0, 2)]
    stacked = [
        np.stack([labels[a][pairs[:, 0]], ranks[a][pairs[:, 0]], ranks[b][pairs[:, 1]]], 1)
        for pairs, (a, b) in zip(indices, axes, strict=True)
    ]
    return stacked, [(count, sizes[a], sizes[b]) for a, b in axes]


def _lower(_: Lowering, a: Array, b: Array, *, missing: int, product: FilledProduct) -> Array:
    in_blocks = partial(over_batch, partial(_in_blocks, product, missing))
    if product.stacks is None:
        return in_blocks(a, b)
    as_dense = partial(over_batch, partial(_as_dense, *product.stacks, missing))
    return lax.cond(jnp.isfinite(a).all() & jnp.isfinite(b).all(), as_dense, in_blocks, a, b)


def _as_dense(
    indices: list[np.ndarray], shapes: list[tuple[int, int, int]], missing: int, *given: Array
) -> Array:
    roles = [role for role in range(3) if role != missing]
    a, b = (
        segment_sum(values, indices[role], shapes[role])
        for values, role in zip(given, roles, strict=True)
    )
    factors = {LEFT: (b, a.mT), RIGHT: (a.mT, b), RESULT: (a, b)}[missing]
    return take_or_zero(jnp.matmul(*factors, precision="highest"), indices[missing])


def _in_blocks(product: FilledProduct, missing: int, *given: Array) -> Array:
    tables: Any = [indices.T for indices in product.indices]
    (i, k), (inner, j), (row, column) = tables
    right: Value = np.argsort(inner, kind="stable")
    starts: Value = np.searchsorted(inner[right], np.arange(product.shapes[RIGHT][0] + 1))
    row_starts: Value = np.searchsorted(row, np.arange(product.shapes[RESULT][0] + 1))
    # Entries of A with more partners come first, so those with any left are always the first ones.
    lengths = np.diff(starts)[k]
    left: Value = np.argsort(-lengths, kind="stable")
    width = min(_WIDTH, int(lengths.sum() // np.count_nonzero(lengths)))
    height = min(_BLOCK // width, len(left))
    active = np.searchsorted(-lengths[left], -np.arange(0, lengths.max(), width))
    # A row with few gaps between its first and last columns leaves few places to search.
    ends = row_starts[1:][np.diff(row_starts) > 0] - 1
    steps = np.diff(ends, prepend=-1) - 1
    gaps = column[ends] - column[ends - steps] - steps
    halvings = int(np.minimum(steps, gaps).max()).bit_length()
    tables = i, k, j, column, left, right, starts, row_starts, -(-active // height)
    i, k, j, column, left, right, starts, row_starts, blocks = (
        unfoldable(table.astype(np.int32)) for table in tables
    )

    def block(offset: Array, number: Array, sums: Array) -> Array:
        places = number * height + jnp.arange(height, dtype=jnp.int32)[:, None]
        p = take(left, places)
        partners = take(starts, take(k, p)) + offset + jnp.arange(width, dtype=jnp.int32)[None]
        exists = (places < len(left)) & (partners < take(starts, take(k, p) + 1))
        q = take(right, partners)
        wanted, last = take(j, q), take(row_starts, take(i, p) + 1) - 1

        def halve(step: Array, slots: Array) -> Array:
            trial = slots + jnp.minimum(jnp.int32(1) << (halvings - 1 - step), last - slots)
            return jnp.where(take(column, trial) <= wanted, trial, slots)

        slots = jnp.maximum(take(row_starts, take(i, p)), last - (take(column, last) - wanted))
        slots = lax.fori_loop(jnp.int32(0), jnp.int32(halvings), halve, slots)
        where: list[Value] = [jnp.broadcast_to(p, q.shape), q, slots]
        target = jnp.where(exists, where.pop(missing), len(sums))
        return sums.at[target].add(take(given[0], where[0]) * take(given[1], where[1]), mode="drop")

    def one_round(number: Array, sums: Array) -> Array:
        return lax.fori_loop(jnp.int32(0), blocks[number], partial(block, number * width), sums)

    zeros = jnp.zeros_like(given[0], shape=len(product.indices[missing]))
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(active)), one_round, zeros)


def _plain(a: Array, b: Array, *, missing: int, product: FilledProduct) -> Array:
    listed = listed_product(*map(pattern_of, product.indices[:RESULT], product.shapes))
    return over_batch(partial(listed.gradient, missing), a, b)


def _run_eagerly(a: Array, b: Array, *, missing: int, product: FilledProduct) -> Array:
    with jax.disable_jit(False):
        return product.compiled(a, b, missing=missing)


_filled_p: Any = trilinear(
    "gradkit_filled_product",
    lambda *, product: [(len(indices),) for indices in product.indices],
    impl=_run_eagerly,
    lower=_lower,
    plain=_plain,
)
