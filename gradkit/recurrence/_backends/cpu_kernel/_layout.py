"""Where each tensor's entries lie in memory, for one tile."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gradkit.recurrence._kernel import (
    Access,
    Lanes,
    Program,
    Role,
    Statement,
    Tensor,
    row_major,
    whole,
)

CACHE_LINE = 64
NO_LANES = Lanes(1, {})
INPUTS = (Role.INVARIANT, Role.X, Role.READ)
ROWS = (Role.X, Role.Y, Role.READ, Role.WRITE)


class Place(NamedTuple):
    """An access, as the number of entries from the start of its tensor's tile.

    That is `offset`, plus each loop's counter times its stride, plus each shift times its stride.
    """

    tensor: Tensor
    offset: int
    strides: tuple[int, ...]
    shifts: tuple[tuple[Tensor, int], ...] = ()


@dataclass(frozen=True)
class Layout:
    """The shapes and strides of the tensors in a tile of `rows` lanes.

    Operands and results are row-major. With `lanes_last`, the kernel's own tensors have the lanes
    as their contiguous axis, or else their longest one, so that short axes cost no shuffles.
    """

    lanes: Lanes
    rows: int
    lanes_last: bool

    def shape(self, tensor: Tensor) -> list[int]:
        """The shape of the tile's part of a tensor."""
        lane = self.lanes.axes.get(tensor)
        return [self.rows if axis == lane else size for axis, size in enumerate(tensor.shape)]

    def size(self, tensor: Tensor) -> int:
        """The number of entries in the tile's part of a tensor."""
        return math.prod(self.shape(tensor))

    def pieces(self, tensor: Tensor) -> int:
        """In how many contiguous pieces the tile's part of an operand or a result lies."""
        return math.prod(tensor.shape[: self.lanes.axes.get(tensor, 0)])

    def extents(self, statement: Statement) -> list[int]:
        """The lengths of a statement's loops in the tile."""
        lane = self.lanes.loop_of(statement)
        return [self.rows if loop == lane else n for loop, n in enumerate(statement.extents)]

    def strides(self, tensor: Tensor) -> list[int]:
        """For each axis, the number of entries between neighbours along it."""
        strides = row_major(tensor.shape)
        if tensor.role in (Role.PARTIAL, Role.TOTAL):
            strides[0] = padded_row(tensor)
        if tensor.is_private:
            order, shape = self._order(tensor), self.shape(tensor)
            for axis, stride in zip(order, row_major([shape[a] for a in order]), strict=True):
                strides[axis] = stride
        return strides

    def place(self, access: Access, extents: list[int]) -> Place:
        """Where an access lies, in loops of these lengths. It is checked to be in its tensor."""
        tensor, offset, by_loop, shifts = access.tensor, 0, [0] * len(extents), []
        axes = zip(access.index, self.strides(tensor), self.shape(tensor), strict=True)
        for index, stride, size in axes:
            low, high = index.bounds(extents)
            if low < 0 or high >= size:
                raise IndexError(f"A kernel would index [{low}, {high}] on an axis of size {size}.")
            offset += stride * index.offset
            shifts += [] if index.shift is None else [(index.shift, stride)]
            for loop, coefficient in index.terms:
                by_loop[loop] += stride * coefficient
        return Place(tensor, offset, tuple(by_loop), tuple(shifts))

    def is_reordered(self, tensor: Tensor) -> bool:
        """Whether a copy of `tensor` in the kernel's own memory would have another last axis."""
        long = [axis for axis in self._order(tensor) if tensor.shape[axis] > 1]
        return long != sorted(long)

    def _order(self, tensor: Tensor) -> list[int]:
        axes = list(range(len(tensor.shape)))
        if self.lanes_last and axes:
            last = self.lanes.axes.get(tensor, max(reversed(axes), key=tensor.shape.__getitem__))
            axes.append(axes.pop(last))
        return axes


def padded_row(parts: Tensor) -> int:
    """The entries kept for one tile's part. Tiles share no cache line, which would slow them."""
    unit = CACHE_LINE // parts.dtype.itemsize
    return -(-math.prod(parts.shape[1:]) // unit) * unit


def with_inputs_copied(program: Program, layout: Layout) -> tuple[Program, Lanes]:
    """The program, reading each input that has the wrong last axis from a copy of its own."""
    axes, copies = dict(layout.lanes.axes), {}
    before, step = list[Statement](), list[Statement]()
    for tensor in program.tensors():
        # A weight without lanes is read one entry at a time, so its layout does not matter.
        wanted = tensor in axes or not axes
        if tensor.role in INPUTS and wanted and layout.is_reordered(tensor):
            once = tensor.role is Role.INVARIANT
            copy = Tensor(tensor.shape, tensor.dtype, Role.STATE if once else Role.LOCAL)
            copies[tensor] = copy
            axes |= {copy: axes[tensor]} if tensor in axes else {}
            load = Statement.over(tensor.shape, "copy", [whole(tensor)], whole(copy))
            (before if once else step).append(load)
    step += [statement.redirected(copies) for statement in program.step]
    return Program([*before, *program.before], step, program.after), Lanes(layout.lanes.count, axes)
