"""Arrays as views of tensors, and a tape that records the statements which compute them."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from gradkit.recurrence._kernel._ir import (
    Access,
    Constant,
    Index,
    Operand,
    Statement,
    Tensor,
    UnsupportedError,
    loops_of,
    row_major,
    substituted,
    whole,
)

# A longer step would take too long to compile.
MOST_STATEMENTS = 4000
# A kernel adds terms one after another, so the rounding error of a longer sum would show.
_LONGEST_REDUCTION = 2**16

Shape = Sequence[int]


class View(NamedTuple):
    """A real array, whose entry at (i, j, ...) is `source` with those as its loops' counters."""

    shape: tuple[int, ...]
    source: Operand

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        """All of a tensor."""
        return cls(tensor.shape, whole(tensor))

    @classmethod
    def full(cls, value: object, dtype: np.dtype, shape: Shape = ()) -> "View":
        """An array of one number."""
        return cls(tuple(shape), Constant.of(value, dtype))

    @property
    def dtype(self) -> np.dtype:
        """The type of its entries."""
        return self.source.dtype

    def indexed(self, shape: Shape, index: Sequence[Index]) -> "View":
        """The array of this shape whose entries are this one's at `index`."""
        units = [Index() if size == 1 else Index.of(axis) for axis, size in enumerate(shape)]
        return View(tuple(shape), substituted(substituted(self.source, index), units))

    def placed(self, shape: Shape, axes: Sequence[int]) -> "View":
        """Broadcast or transposed to `shape`, in which its axis i is axis `axes[i]`."""
        return self.indexed(shape, list(map(Index.of, axes)))

    def window(self, starts: Shape, shape: Shape, strides: Shape | None = None) -> "View":
        """The slice of this shape that begins at `starts`."""
        pairs = zip(starts, strides or [1] * len(shape), strict=True)
        return self.indexed(shape, [Index.of(axis, *pair) for axis, pair in enumerate(pairs)])

    def at(self, axis: int, position: int) -> "View":
        """The entries at one position along `axis`, which is dropped."""
        index = list(map(Index.of, range(len(self.shape) - 1)))
        index.insert(axis, Index(position))
        return self.indexed(self.shape[:axis] + self.shape[axis + 1 :], index)


class Tape:
    """Records statements. An operation that it has recorded already is not recorded again."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self._results: dict[Hashable, Tensor] = {}

    def map(self, op: str, *operands: View, dtype: np.dtype | None = None) -> View:
        """An elementwise operation. Its dtype is by default that of its last operand.

        It is not repeated along an axis over which all its operands are broadcast.
        """
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        used = sorted(set().union(*(loops_of(x.source) for x in operands)))
        index = [Index.of(used.index(a)) if a in used else Index() for a in range(len(shape))]
        sources = tuple(substituted(x.source, index) for x in operands)
        extents = tuple(shape[axis] for axis in used)
        dtype = operands[-1].dtype if dtype is None else np.dtype(dtype)
        key = op, sources, extents, dtype
        if key not in self._results:
            self._results[key] = tensor = Tensor(extents, dtype)
            self._record(Statement(extents, op, sources, whole(tensor)))
        return View.of(self._results[key]).placed(shape, used)

    def reduce(self, combine: str, axes: Sequence[int], op: str, *operands: View) -> View:
        """Combines the results of `op` along `axes`. The operands have one shape."""
        shape = operands[0].shape
        if math.prod(shape[axis] for axis in axes) > _LONGEST_REDUCTION:
            raise UnsupportedError(f"it reduces more than {_LONGEST_REDUCTION:,} entries to one")
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        long = [axis for axis in kept if shape[axis] != 1]
        tensor = Tensor(tuple(shape[axis] for axis in long), operands[0].dtype)
        out = Access(tensor, tuple(map(Index.of, long)))
        self._record(Statement.over(shape, op, (x.source for x in operands), out, combine))
        return View.of(tensor).placed([shape[a] for a in kept], list(map(kept.index, long)))

    def write(self, target: View, value: View) -> None:
        """Copies `value`, which may be a scalar, into a view of a tensor."""
        assert isinstance(target.source, Access)
        if 0 not in target.shape:
            self._record(Statement.over(target.shape, "copy", [value.source], target.source))

    def copy(self, value: View) -> View:
        """The same entries in a tensor of their own."""
        result = View.of(Tensor(value.shape, value.dtype))
        self.write(result, value)
        return result

    def reshape(self, value: View, shape: Shape) -> View:
        """`value` in another shape. Only an axis that is made of several needs a copy."""
        groups = _reshape_groups(value.shape, shape)
        if any(len(old) > 1 for old, _ in groups):
            sizes = tuple(math.prod(value.shape[axis] for axis in old) for old, _ in groups)
            flat = View.of(Tensor(sizes, value.dtype))
            index = [_flat_index(value.shape, old) for old, _ in groups]
            self.write(flat.indexed(value.shape, index), value)
            return flat.indexed(shape, [_flat_index(shape, new) for _, new in groups])
        index = [Index()] * len(value.shape)
        for (old,), new in groups:
            index[old] = _flat_index(shape, new)
        return value.indexed(shape, index)

    def _record(self, statement: Statement) -> None:
        if len(self.statements) == MOST_STATEMENTS:
            raise UnsupportedError(f"a step has more than {MOST_STATEMENTS:,} operations")
        self.statements.append(statement)


def _reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that hold the same entries, without those of size 1."""
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups = []
    while left:
        ours, theirs = [left.pop(0)], [right.pop(0)]
        while gap := math.prod(old[a] for a in ours) - math.prod(new[a] for a in theirs):
            if gap < 0:
                ours.append(left.pop(0))
            else:
                theirs.append(right.pop(0))
        groups.append((ours, theirs))
    return groups


def _flat_index(shape: Shape, axes: Sequence[int]) -> Index:
    return Index(0, tuple(zip(axes, row_major([shape[axis] for axis in axes]), strict=True)))
