"""Write the loads and stores for one point of a nest's loops."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradkit.recurrence._backends.cpu_kernel._layout import CACHE_LINE, Place
from gradkit.recurrence._backends.cpu_kernel._llvm import (
    BOOL,
    INT32,
    INT64,
    Function,
    Vector,
    scalar_type,
)
from gradkit.recurrence._backends.cpu_kernel._loops import Counter, Earlier, Source
from gradkit.recurrence._backends.cpu_kernel._memory import Cells
from gradkit.recurrence._backends.cpu_kernel._operations import convert
from gradkit.recurrence._kernel import Constant, Tensor

_BYTE = np.dtype(np.uint8)


class Position(NamedTuple):
    """Where one loop is: at `offset`, plus the value of `counter` unless the loop is unrolled."""

    counter: str | None
    offset: int

    def plus(self, more: int) -> "Position":
        """A later position of the same loop."""
        return Position(self.counter, self.offset + more)


Point = Sequence[Position]


class Addresses:
    """Reads and writes tensors in a function.

    Args:
        starts: For each tensor, the pointer to the tile's part of it.
        ahead: For those that are rows of a stack, the bytes to a row that a later step will need.
        tile: The name of the tile's number, and that of its first lane's.
    """

    def __init__(
        self,
        function: Function,
        starts: Mapping[Tensor, str],
        ahead: Mapping[Tensor, int],
        cells: Cells,
        tile: tuple[str, str],
    ) -> None:
        self._function, self._starts, self._ahead = function, starts, ahead
        self._cells, self._tile = cells, tile
        self._known: dict[object, str] = {}
        self._loaded: dict[object, Vector] = {}

    def forget(self) -> None:
        """Begins a new iteration, in which the addresses and loads of the last are not valid."""
        self._known, self._loaded = {}, {}

    def source(self, source: Source, point: Point, width: int) -> Vector:
        """The value of an operand. It is loaded only once in an iteration."""
        if isinstance(source, Constant):
            return self._function.constant([source.value] * width, source.dtype)
        assert not isinstance(source, Earlier)
        key = source, width, *(p for p, stride in zip(point, source.strides, strict=True) if stride)
        if key not in self._loaded:
            if isinstance(source, Place):
                self._loaded[key] = self.load(source, point, width)
            else:
                self._loaded[key] = self._count(source, point, width)
        return self._loaded[key]

    def load(self, place: Place, point: Point, width: int) -> Vector:
        """The `width` entries from `point` on, along the last loop."""
        dtype, stride = place.tensor.dtype, place.strides[-1]
        count = width if stride == 1 else 1
        piece = Vector(self._function, "poison", _BYTE if dtype == BOOL else dtype, count)
        pieces = [
            piece.derive(f"load {piece.type}, {self._pointer(place, point, lane, piece, False)}")
            for lane in range(1 if stride in (0, 1) else width)
        ]
        vector = pieces[0] if count == width else pieces[0].shuffled([0] * width)
        for lane, other in enumerate(pieces[1:], 1):
            entry = f"{scalar_type(piece.dtype)} {other.lane(0)}"
            vector = vector.derive(f"insertelement {vector.typed}, {entry}, i32 {lane}")
        return vector.ne(0) if dtype == BOOL else vector

    def store(self, place: Place, point: Point, value: Vector) -> None:
        """Writes a vector from `point` on, along the last loop."""
        value = convert(value, _BYTE) if value.dtype == BOOL else value
        whole = place.strides[-1] == 1 or value.width == 1
        for lane in range(1 if whole else value.width):
            piece = value if whole else value.shuffled([lane])
            pointer = self._pointer(place, point, lane, piece, True)
            self._function.do(f"store {piece.typed}, {pointer}")

    def _count(self, counter: Counter, point: Point, width: int) -> Vector:
        terms, offset = _terms(counter.strides, point)
        terms += zip(self._tile, (int(counter.per_tile), counter.per_lane), strict=True)
        first = convert(self._function.splat(self._sum(terms), INT64, width), INT32)
        steps = [counter.offset + offset + lane * counter.strides[-1] for lane in range(width)]
        return first + self._function.constant(steps, INT32)

    def _sum(self, terms: Sequence[tuple[str, int]]) -> str:
        """The sum of 64-bit values times constants."""
        if not terms:
            return "0"
        if (key := tuple(terms)) not in self._known:
            (name, factor), value = terms[-1], self._function.value
            term = value(f"mul nsw i64 {name}, {factor}")
            self._known[key] = value(f"add nsw i64 {self._sum(terms[:-1])}, {term}")
        return self._known[key]

    def _pointer(self, place: Place, point: Point, lane: int, piece: Vector, write: bool) -> str:
        """The operand with which to load or store `piece`, which begins in this lane."""
        tensor, value = place.tensor, self._function.value
        terms, offset = _terms(place.strides, point)
        terms += [(self._shift(shift), stride) for shift, stride in place.shifts]
        offset += place.offset + lane * place.strides[-1]
        size, address = tensor.dtype.itemsize, self._starts[tensor]
        if tensor.is_private and not terms:
            return (
                f"ptr {self._cells.pointer(tensor, offset, piece.width, piece.type)}, align {size}"
            )
        self._cells.keep_in_memory(tensor)
        if terms:
            if (key := (address, *terms)) not in self._known:
                distance = self._sum([(name, stride * size) for name, stride in terms])
                self._known[key] = value(f"getelementptr i8, ptr {address}, i64 {distance}")
            address = self._known[key]
        if offset:
            address = value(f"getelementptr i8, ptr {address}, i64 {offset * size}")
        along = point[-1].offset * place.strides[-1] * size
        if self._ahead.get(tensor) and place.strides[-1] and not (lane or along % CACHE_LINE):
            self._prefetch(
                value(f"getelementptr i8, ptr {address}, i64 {self._ahead[tensor]}"), write
            )
        return f"ptr {address}, align {size}"

    def _shift(self, shift: Tensor) -> str:
        return self.load(Place(shift, 0, (0,)), [Position(None, 0)], 1).lane(0)

    def _prefetch(self, address: str, write: bool) -> None:
        """Asks for a later step's row. Beyond the end of a buffer, this does nothing."""
        name = "@llvm.prefetch.p0"
        self._function.declarations[name] = f"declare void {name}(ptr, i32, i32, i32)"
        self._function.do(f"call void {name}(ptr {address}, i32 {int(write)}, i32 2, i32 1)")


def _terms(strides: Sequence[int], point: Point) -> tuple[list[tuple[str, int]], int]:
    """A point's distance from the origin: the counters with their strides, and a constant."""
    pairs = [(position, stride) for position, stride in zip(point, strides, strict=True) if stride]
    terms = [(position.counter, stride) for position, stride in pairs if position.counter]
    return terms, sum(position.offset * stride for position, stride in pairs)
