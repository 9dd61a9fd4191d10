"""Turn each nest into loops over vectors, and count what they cost.

Any loop of a nest can be the one that fills the vector unit, and the cheapest is taken. An operand
that is contiguous or constant along it takes one instruction, and any other one for each lane.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradkit.recurrence._backends.cpu_kernel._layout import Layout, Place
from gradkit.recurrence._backends.cpu_kernel._operations import measure
from gradkit.recurrence._kernel import Access, Constant, Iota, Nest, Operand, Tensor


class Machine(NamedTuple):
    """The size of the processor's vectors, and the number of registers for them."""

    vector_bytes: int
    registers: int

    def width(self, dtype: np.dtype) -> int:
        """The lanes in a vector of this dtype. Narrow types get as many as float32."""
        return self.vector_bytes // max(dtype.itemsize, 4)


class Counter(NamedTuple):
    """An `Iota`: `offset`, and so much for each loop's counter, each earlier lane and each tile."""

    offset: int
    strides: tuple[int, ...]
    per_lane: int
    per_tile: int


class Earlier(NamedTuple):
    """The result of an earlier line of the same nest."""

    line: int


Source = Place | Counter | Earlier | Constant


class Line(NamedTuple):
    """A statement in a nest. `out` is None if only later lines read its result."""

    op: str
    sources: tuple[Source, ...]
    dtypes: tuple[np.dtype, ...]
    dtype: np.dtype
    out: Place | None
    combine: str | None


@dataclass(frozen=True)
class Loops:
    """Loops of these lengths around some lines. The last one runs `width` lanes at a time."""

    extents: tuple[int, ...]
    lines: tuple[Line, ...]
    width: int

    @property
    def is_product(self) -> bool:
        """Whether it is one product, whose sums are in the lanes of vectors and not across them."""
        op, *_, out, combine = self.lines[0]
        sums = out is not None and out.strides[-1] != 0 and 0 in out.strides
        return op == "mul" and combine == "add" and sums

    @property
    def iterations(self) -> int:
        """How often the lines run."""
        return math.prod(self.extents[:-1]) * -(-self.extents[-1] // self.width)

    @cached_property
    def places(self) -> list[Place]:
        """Where it loads from, each once, and where it stores to."""
        loads = (x for line in self.lines for x in line.sources if isinstance(x, Place))
        return [*dict.fromkeys(loads), *(line.out for line in self.lines if line.out)]

    @cached_property
    def body(self) -> tuple[float, int]:
        """The time of one iteration, as in `Function.weight`, and its number of instructions."""
        used = min(self.width, self.extents[-1])
        moves = sum(1 if place.strides[-1] in (0, 1) else 2 * used for place in self.places)
        own = [measure(x.op, x.dtypes, x.dtype, self.width) for x in self.lines]
        moves += 2 * sum(line.combine is not None for line in self.lines)
        return moves + sum(time for time, _ in own), 2 * moves + sum(size for _, size in own)

    @property
    def size(self) -> int:
        """Roughly the number of instructions that are written for it."""
        if self.is_product:
            return min(3 * self.iterations, 300)
        has_tail = self.extents[-1] > self.width and self.extents[-1] % self.width
        return self.body[1] * (2 if has_tail else 1)

    @cached_property
    def cost(self) -> float:
        """The time of the whole nest."""
        if self.is_product:
            strided = any(place.strides[-1] not in (0, 1) for place in self.places[:-1])
            reuse = max(self.extents[axis] for axis in self.reusing) if self.reusing else 1
            return self.iterations * (0.9 + (2 * self.width if strided else 1.9) / min(reuse, 6))
        cost = self.iterations * (self.body[0] + 1)
        for line in self.lines:
            if line.combine and line.out and (inner := reduced_suffix(line.out)):
                cost += 8 * math.prod(self.extents[:-inner])  # to combine the lanes
        return cost

    @cached_property
    def reusing(self) -> list[int]:
        """For a product, the loops of the result along which its vector operands stay the same."""
        line = self.lines[0]
        assert line.out is not None
        vectors = [x for x in line.sources if isinstance(x, Place) and x.strides[-1]]
        outer = (axis for axis, stride in enumerate(line.out.strides[:-1]) if stride)
        return [axis for axis in outer if not any(x.strides[axis] for x in vectors)]

    def reordered(self, order: Sequence[int], extents: Sequence[int] | None = None) -> "Loops":
        """The same lines, in the loops that `order` lists. `extents` gives those new lengths."""

        def moved(x: Source) -> Source:
            if isinstance(x, (Place, Counter)):
                return x._replace(strides=tuple(x.strides[axis] for axis in order))
            return x

        lines = (
            line._replace(sources=tuple(map(moved, line.sources)), out=line.out and moved(line.out))  # type: ignore[arg-type]
            for line in self.lines
        )
        extents = extents or [self.extents[axis] for axis in order]
        return Loops(tuple(extents), tuple(lines), self.width)

    def collapsed(self) -> "Loops":
        """The same, with one loop in place of each run of loops that step through memory as one."""
        counters = [x for line in self.lines for x in line.sources if isinstance(x, Counter)]
        strides = [x.strides for x in self.places] + [x.strides for x in counters]
        order, extents = [len(self.extents) - 1], [self.extents[-1]]
        for axis in reversed(range(order[0])):
            if all(each[axis] == each[order[0]] * extents[0] for each in strides):
                extents[0] *= self.extents[axis]
            elif self.extents[axis] > 1:
                order, extents = [axis, *order], [self.extents[axis], *extents]
        return self if len(order) == len(self.extents) else self.reordered(order, extents)


def reduced_suffix(out: Place) -> int:
    """How many of the innermost loops a reduction into `out` runs over."""
    return next((n for n, stride in enumerate(reversed(out.strides)) if stride), len(out.strides))


def register_tile(rows: int, vectors: int, machine: Machine) -> tuple[int, int]:
    """The rows and the vectors per row of the sums that a product keeps in registers."""
    rows = -(-rows // -(-rows // 6))
    across = 1 << (machine.registers * 3 // 4 // rows).bit_length() - 1
    return rows, min(across, 8, vectors)


def loops_for(
    nest: Nest, layout: Layout, machine: Machine, is_stored: Callable[[Tensor], bool]
) -> Loops:
    """The cheapest loops for a nest. Results go to memory if `is_stored` says so."""
    extents, lane = layout.extents(nest[0]) or [1], layout.lanes.loop_of(nest[0])
    made: dict[Access, Earlier] = {}

    def source(x: Operand) -> Source:
        if isinstance(x, Iota):
            strides = tuple(dict(x.index.terms).get(loop, 0) for loop in range(len(extents)))
            return Counter(x.index.offset, strides, 0 if lane is None else strides[lane], x.tile)
        return made.get(x) or layout.place(x, extents) if isinstance(x, Access) else x

    lines = []
    for number, statement in enumerate(nest):
        sources = tuple(map(source, statement.operands))
        dtypes, out = tuple(x.dtype for x in statement.operands), statement.out
        place = layout.place(out, extents) if is_stored(out.tensor) else None
        lines.append(Line(statement.op, sources, dtypes, out.dtype, place, statement.combine))
        made[out] = Earlier(number)
    dtypes = tuple(dtype for line in lines for dtype in (*line.dtypes, line.dtype))
    loops = Loops(tuple(extents), tuple(lines), min(map(machine.width, dtypes)))
    # Among equals the last loop wins, since results are stored in the order of the loops.
    axes = list(range(len(extents)))
    orders = ([*axes[:axis], *axes[axis + 1 :], axis] for axis in reversed(axes))
    return min((loops.reordered(order).collapsed() for order in orders), key=lambda x: x.cost)


def loaded_tensors(nests: Sequence[Nest]) -> set[Tensor]:
    """The tensors that some statement reads from memory, and not from within its nest."""
    loaded: set[Tensor] = set()
    for nest in nests:
        made: set[Access] = set()
        for statement in nest:
            shifts = [*statement.reads()][sum(isinstance(x, Access) for x in statement.operands) :]
            loaded.update(x.tensor for x in statement.reads() if x not in made or x in shifts)
            made.add(statement.out)
    return loaded
