"""Write the instructions for one nest of loops."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from gradkit.recurrence._backends.cpu_kernel._addresses import Addresses, Point, Position
from gradkit.recurrence._backends.cpu_kernel._layout import Place
from gradkit.recurrence._backends.cpu_kernel._llvm import (
    Function,
    Vector,
)
from gradkit.recurrence._backends.cpu_kernel._loops import (
    Earlier,
    Line,
    Loops,
    Machine,
    reduced_suffix,
    register_tile,
)
from gradkit.recurrence._backends.cpu_kernel._operations import OPERATIONS, apply, identity
from gradkit.recurrence._kernel import Constant

# A loop is unrolled if that takes no more instructions than this.
_SHORT = 64


class Emitter:
    """Writes nests into a function. With `unrolled`, it writes every iteration out."""

    def __init__(
        self, function: Function, machine: Machine, memory: Addresses, unrolled: bool
    ) -> None:
        self._function, self._machine, self._memory = function, machine, memory
        self._unrolled = unrolled

    def nest(self, loops: Loops) -> None:
        """Writes all of a nest."""
        if loops.is_product:
            return self._product(loops)
        for line in loops.lines:
            if line.combine and line.out and not _ends_in_registers(line.out):
                self._clear(loops, line)
        return self._descend(loops, [], {})

    def _chunks(self, extent: int, step: int, size: float) -> Iterator[tuple[Position, int]]:
        """Runs a loop around what the caller writes for each (position, length of the chunk).

        `size` is the number of instructions for one chunk.
        """
        count, left = divmod(extent, step)
        if self._unrolled or count < 2 or count * size <= _SHORT:
            yield from ((Position(None, n * step), step) for n in range(count))
        else:
            with self._function.loop(count * step, step) as counter:
                yield Position(counter, 0), step
        if left:
            yield Position(None, count * step), left

    def _clear(self, loops: Loops, line: Line) -> None:
        """Sets the entries that a reduction adds to, so that it can add to them in memory."""
        assert line.out is not None and line.combine is not None
        start = Constant.of(identity(line.combine, line.dtype), line.dtype)
        fill = Line("copy", (start,), (line.dtype,), line.dtype, line.out, None)
        kept = [axis for axis, stride in enumerate(line.out.strides) if stride]
        self.nest(Loops(loops.extents, (fill,), loops.width).reordered(kept).collapsed())

    def _descend(self, loops: Loops, point: Point, totals: dict[int, Vector]) -> None:
        """Writes the loops inside `point`. `totals` are where reductions keep their vectors."""
        inner = loops.extents[len(point) :]
        opened = {
            number: self._variable(line.dtype, loops.width, identity(line.combine, line.dtype))
            for number, line in enumerate(loops.lines)
            if line.combine and line.out and reduced_suffix(line.out) == len(inner)
        }
        totals = totals | opened
        if len(inner) == 1:
            for position, width in self._chunks(inner[0], loops.width, loops.body[1]):
                self._body(loops, [*point, position], width, totals)
        else:
            size = loops.body[1] * math.prod(inner[1:-1]) * -(-inner[-1] // loops.width)
            for position, _ in self._chunks(inner[0], 1, size):
                self._descend(loops, [*point, position], totals)
        for number, variable in opened.items():
            self._memory.forget()
            line, total = loops.lines[number], self._read(variable)
            assert line.combine is not None
            while (half := total.width // 2) > 0:
                halves = (total.shuffled(range(start, start + half)) for start in (0, half))
                total = OPERATIONS[line.combine](*halves)
            self._finish(line, [*point, *[Position(None, 0)] * len(inner)], total)

    def _body(self, loops: Loops, point: Point, width: int, totals: dict[int, Vector]) -> None:
        self._memory.forget()
        values: list[Vector] = []
        for number, line in enumerate(loops.lines):
            args = [
                values[x.line] if isinstance(x, Earlier) else self._memory.source(x, point, width)
                for x in line.sources
            ]
            values.append(value := apply(line.op, args, line.dtype))
            if number in totals:
                assert line.combine is not None
                if width < loops.width:
                    lanes = [min(lane, width) for lane in range(loops.width)]
                    value = value.shuffled(lanes, value.like(identity(line.combine, line.dtype)))
                total = OPERATIONS[line.combine](self._read(totals[number]), value)
                self._write(totals[number], total)
            else:
                self._finish(line, point, value)

    def _finish(self, line: Line, point: Point, value: Vector) -> None:
        """Stores a line's result, or combines it with what earlier iterations stored."""
        if line.out is None:
            return
        if line.combine and not _ends_in_registers(line.out):
            value = OPERATIONS[line.combine](self._memory.load(line.out, point, value.width), value)
        self._memory.store(line.out, point, value)

    def _product(self, loops: Loops) -> None:
        """Keeps a few rows of a few vectors of the result in registers, for all of their terms."""
        (line,), last = loops.lines, len(loops.extents) - 1
        assert line.out is not None
        summed = [axis for axis, stride in enumerate(line.out.strides) if not stride]
        free = [axis for axis in range(last) if axis not in summed]
        jammed = max(loops.reusing or free, key=loops.extents.__getitem__, default=None)
        height = 1 if jammed is None else loops.extents[jammed]
        vectors = -(-loops.extents[last] // loops.width)
        rows, across = register_tile(height, vectors, self._machine)
        steps = dict.fromkeys((axis for axis in free if axis != jammed), 1)
        steps |= {last: across * loops.width} | ({} if jammed is None else {jammed: rows})
        for corner, sizes in self._points(loops, steps, {}, {}):
            tile = [
                (row, column, min(loops.width, sizes[last] - column))
                for row in range(1 if jammed is None else sizes[jammed])
                for column in range(0, sizes[last], loops.width)
            ]

            def moved(point: dict[int, Position], row: int, column: int) -> Point:
                shifts = {last: column, jammed: row}
                origin = Position(None, 0)
                return [point.get(a, origin).plus(shifts.get(a, 0)) for a in range(last + 1)]

            variables = [self._variable(line.dtype, width, 0) for *_, width in tile]
            terms = dict.fromkeys(summed, 1) | {summed[-1]: 2 if len(tile) > 4 else 4}
            for point, counts in self._points(loops, terms, corner, {}):
                self._memory.forget()
                sums = list(map(self._read, variables))
                for term, number in product(range(counts[summed[-1]]), range(len(tile))):
                    row, column, width = tile[number]
                    at = moved(point | {summed[-1]: point[summed[-1]].plus(term)}, row, column)
                    left, right = (self._memory.source(x, at, width) for x in line.sources)
                    sums[number] = left.fma(right, sums[number])
                for variable, value in zip(variables, sums, strict=True):
                    self._write(variable, value)
            self._memory.forget()
            for variable, (row, column, _) in zip(variables, tile, strict=True):
                self._memory.store(line.out, moved(corner, row, column), self._read(variable))

    def _points(
        self, loops: Loops, steps: dict[int, int], point: dict[int, Position], sizes: dict[int, int]
    ) -> Iterator[tuple[dict[int, Position], dict[int, int]]]:
        """`_chunks` for several loops, one inside another, each with its step."""
        if not steps:
            yield point, sizes
            return
        (axis, step), *inner = steps.items()
        for position, size in self._chunks(loops.extents[axis], step, math.inf):
            yield from self._points(
                loops, dict(inner), point | {axis: position}, sizes | {axis: size}
            )

    def _variable(self, dtype: np.dtype, width: int, value: float) -> Vector:
        """A vector that can be written again. Its name is a pointer."""
        start = self._function.constant([value] * width, dtype)
        variable = Vector(self._function, self._function.allocate(start.type), dtype, width)
        self._write(variable, start)
        return variable

    def _read(self, variable: Vector) -> Vector:
        return variable.derive(f"load {variable.type}, ptr {variable.name}")

    def _write(self, variable: Vector, value: Vector) -> None:
        self._function.do(f"store {value.typed}, ptr {variable.name}")


def _ends_in_registers(out: Place) -> bool:
    """Whether a reduction runs only over the innermost loops, so that it stores each entry once."""
    return out.strides.count(0) == reduced_suffix(out)
