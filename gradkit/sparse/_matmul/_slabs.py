"""Multiply by a static pattern without a scatter, which on a GPU adds in no fixed order.

The entries of each row are cut at the same few positions. The first slab holds the first entries of
every row, as the ELLPACK format does. Each later slab holds the next entries of the rows that have
any left, and is wider. A slab is a rectangle, so its product is one gather and one sum, in which
every row takes equal work. Each row then looks up and adds what the later slabs gave for it.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradkit._core import widened
from gradkit.sparse._pattern import Pattern

_MOST_SLABS = 6
# What a slab and each of its rows cost, in the work for one entry. A later slab's rows also need
# temporary memory.
_PER_SLAB, _PER_ROW = 2**14, 16


class Slab(NamedTuple):
    """Up to `width` entries of each of some rows, by their positions among the sorted entries.

    Attributes:
        starts: (rows,), the position of each row's first entry in this slab.
        ends: (rows,), the position after each row's last entry in the matrix.
        rest: (rows,), each row's number in the next slab, or one past its last.
    """

    width: int
    starts: np.ndarray
    ends: np.ndarray
    rest: np.ndarray


def slabs_of(pattern: Pattern) -> list[Slab]:
    """The slabs of a matrix that has entries."""

    def make() -> list[Slab]:
        lengths = np.bincount(pattern.indices[:, 0], minlength=pattern.shape[0])
        ends, slabs, done = np.cumsum(lengths, dtype=np.int32), [], 0
        for cut in _cuts(lengths):
            longer = lengths > cut
            rest = np.where(longer, np.cumsum(longer) - 1, longer.sum()).astype(np.int32)
            slabs.append(Slab(cut - done, (ends - lengths + done).astype(np.int32), ends, rest))
            lengths, ends, done = lengths[longer], ends[longer], cut
        return slabs

    return pattern.derived("slabs", make)


def _cuts(lengths: np.ndarray) -> Sequence[int]:
    """Where each slab ends, so that the padding and the slabs cost the least together."""
    longest, ordered = int(lengths.max()), np.sort(lengths)
    steps = np.ceil(2 ** np.arange(0, np.log2(longest), 0.25)).astype(int)
    options = sorted({0, longest, *np.minimum(steps, longest).tolist()})

    @cache
    def best(done: int, slabs: int) -> tuple[float, tuple[int, ...]]:
        """The cost and the cuts for the entries from `done` on, in at most so many slabs."""
        if done == longest or not slabs:
            return (0 if done == longest else np.inf), ()
        rows = len(ordered) - int(np.searchsorted(ordered, done, "right"))
        later = ((cut, *best(cut, slabs - 1)) for cut in options if cut > done)
        return min(
            (_PER_SLAB + rows * (_PER_ROW + cut - done) + cost, (cut, *cuts))
            for cut, cost, cuts in later
        )

    # The first slab has every row. It may be empty, which suits a matrix whose rows mostly are.
    rest = ((cut, *best(cut, _MOST_SLABS - 1)) for cut in options)
    return min((len(lengths) * cut + cost, (cut, *cuts)) for cut, cost, cuts in rest)[1]


def slab_spmm(
    slabs: Sequence[Slab],
    column: Array,
    value_index: Array,
    values: Array,
    x: Array,
    most_entries: int | None,
) -> Array:
    """The product (rows, k) of a matrix with `values` (nnz,) and `x` (n, k).

    `column` and `value_index` are as in `Entries`, without the batch axis. At most `most_entries`
    rows of `x` are gathered at a time, or any number where XLA fuses the gather with the sum.
    """

    def row_sums(width: int, starts: Array, ends: Array) -> Array:
        place = starts[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
        gathered = widened(take(x, take(column, place)))
        place = place[..., None]
        if most_entries is None:
            # XLA would store a gather that is then broadcast, and launch a kernel to make it.
            place = jnp.broadcast_to(place, gathered.shape)
        weights = widened(take(values, take(value_index, place) if value_index.size else place))
        # The padding reads other entries, whose NaN a weight of zero would let in.
        terms = jnp.where(place < ends[:, None, None], weights * gathered, 0)
        return terms.sum(1, dtype=terms.dtype)

    def in_pieces(width: int, starts: Array, ends: Array) -> Array:
        if most_entries is None or len(starts) * width <= most_entries:
            return row_sums(width, starts, ends)
        if width > most_entries:
            offsets = jnp.arange(0, width, most_entries, dtype=jnp.int32)
            ends = jnp.minimum(ends, starts + width)
            return lax.map(lambda at: in_pieces(most_entries, starts + at, ends), offsets).sum(0)
        size = most_entries // width
        pieces = [jnp.pad(a, (0, -len(a) % size)).reshape(-1, size) for a in (starts, ends)]
        sums = lax.map(lambda piece: row_sums(width, *piece), pieces)
        return sums.reshape(-1, x.shape[1])[: len(starts)]

    total = None
    for width, *indices in reversed(slabs):
        # The barrier keeps XLA from folding arithmetic on constants, which is slow.
        starts, ends, rest = lax.optimization_barrier(list(map(jnp.asarray, indices)))
        own = in_pieces(width, starts, ends)
        if total is not None:
            own += jnp.where((rest < len(total))[:, None], take(total, rest), 0)
        total = own
    assert total is not None
    return total.astype(x.dtype)


def take(array: Array, indices: Array) -> Array:
    """The rows of `array` at `indices`. One that is out of range gives the nearest row."""
    return jnp.take(array, indices, 0, mode="clip")
