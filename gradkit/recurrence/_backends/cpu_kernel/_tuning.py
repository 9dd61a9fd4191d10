"""Choose a kernel's lanes, the size of its tiles and its layout.

There are few choices, so each is worked out and the cheapest is kept. None depends on the number of
threads, which is why a kernel's results do not either.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from gradkit.recurrence._backends.cpu_kernel._layout import (
    CACHE_LINE,
    INPUTS,
    NO_LANES,
    ROWS,
    Layout,
    with_inputs_copied,
)
from gradkit.recurrence._backends.cpu_kernel._loops import Loops, Machine, loaded_tensors, loops_for
from gradkit.recurrence._backends.cpu_kernel._packing import with_weights_packed
from gradkit.recurrence._kernel import (
    Lanes,
    Program,
    Role,
    Tensor,
    Tiling,
    UnsupportedError,
    fuse,
    tilings,
)

# The number of threads that the choices are made for.
_THREADS = 4
# Tiles beyond this number only keep each one's state in the cache.
_ENOUGH_TILES = 8
_CACHE = 2**15
# With fewer rows, a product spends its time reading a weight that is not in the nearest cache.
_PRODUCT_ROWS = 12
# What it costs to begin reading or writing at a new place in a stack.
_PER_PIECE = 30
# If the kernel's own tensors exceed so many bytes, each load or store costs so much more.
_MISSES = [(2**16, 1.5), (2**20, 8)]
# A step of at most this many instructions is written without loops.
_STRAIGHT = 3000


@dataclass(frozen=True)
class Routine:
    """The loops of a program, for some of a kernel's tasks.

    Attributes:
        parts: The nests before the first step, in each step, and after the last.
    """

    layout: Layout
    parts: list[list[Loops]]
    tasks: range
    is_serial: bool

    @classmethod
    def of(
        cls, program: Program, layout: Layout, machine: Machine, tasks: range, is_serial: bool
    ) -> "Routine":
        """The routine that runs `program` in this layout."""
        nests = [fuse(part, layout.lanes) for part in program]
        loaded = loaded_tensors([nest for part in nests for nest in part])

        def is_stored(tensor: Tensor) -> bool:
            return tensor in loaded or not tensor.is_private

        parts = [[loops_for(nest, layout, machine, is_stored) for nest in part] for part in nests]
        return cls(layout, parts, tasks, is_serial)

    @cached_property
    def cost(self) -> float:
        """The time of one step of one task, as in `Function.weight`."""
        used = {place.tensor for loops in self.parts[1] for place in loops.places}
        pieces = sum(self.layout.pieces(tensor) for tensor in used if tensor.role in ROWS)
        cost = sum(loops.cost for loops in self.parts[1]) + _PER_PIECE * pieces
        own = sum(self.layout.size(t) * t.dtype.itemsize for t in used if t.is_private)
        plain = (loops for loops in self.parts[1] if not loops.is_product)
        vectors = sum(loops.iterations * len(loops.places) for loops in plain)
        return cost + vectors * max((miss for size, miss in _MISSES if own > size), default=0)

    @cached_property
    def unrolled(self) -> bool:
        """Whether its step is short enough to be written without loops."""
        nests = (loops for part in self.parts for loops in part)
        return sum(loops.iterations * loops.body[1] for loops in nests) <= _STRAIGHT

    @property
    def size(self) -> int:
        """Roughly its number of instructions."""
        nests = (loops for part in self.parts for loops in part)
        return sum(loops.size for loops in nests)


@dataclass(frozen=True)
class Kernel:
    """The routines for `tiles` tiles of `rows` lanes, the last perhaps smaller, and the rest."""

    routines: list[Routine]
    tiles: int
    rows: int

    @cached_property
    def _tensors(self) -> list[Tensor]:
        nests = (loops for routine in self.routines for part in routine.parts for loops in part)
        return list(dict.fromkeys(place.tensor for loops in nests for place in loops.places))

    @cached_property
    def operands(self) -> list[Tensor]:
        """The tensors that it is given."""
        return [tensor for tensor in self._tensors if tensor.role in (*INPUTS, Role.FIRST)]

    @cached_property
    def results(self) -> list[Tensor]:
        """The tensors that it returns."""
        return [
            t for t in self._tensors if not t.is_private and t.role not in (*INPUTS, Role.FIRST)
        ]

    def cost(self, threads: int) -> float:
        """The time of one step on this many threads, as in `Function.weight`."""
        tiles = [routine.cost for routine in self.routines if not routine.is_serial]
        serial = sum(routine.cost for routine in self.routines if routine.is_serial)
        parts = (math.prod(t.shape) for t in self.results if t.role is Role.PARTIAL)
        return max(tiles, default=0) * -(-self.tiles // threads) + serial + sum(parts)


def tune(program: Program, machine: Machine, most_instructions: int) -> Kernel:
    """The cheapest kernel for a program, among those that are short enough."""
    kernels = [
        kernel
        for kernel in _candidates(program, machine)
        if sum(routine.size for routine in kernel.routines) <= most_instructions
    ]
    if not kernels:
        raise UnsupportedError("its code would take too long to compile")
    return min(kernels, key=lambda kernel: kernel.cost(_THREADS))


def _candidates(program: Program, machine: Machine) -> Iterator[Kernel]:
    # Where every last axis fills the vectors, no other layout can be better.
    awkward = any(
        tensor.shape[-1] < 2 * machine.width(tensor.dtype) and max(tensor.shape) > tensor.shape[-1]
        for tensor in program.tensors()
        if tensor.shape
    )
    for lanes_last in (False, True)[: 1 + awkward]:
        for tiling in tilings(program)[:3]:
            if (rows := _tile_rows(tiling, lanes_last, machine)) < tiling.lanes.count:
                yield _tiled(tiling, rows, lanes_last, machine)
        layout = Layout(NO_LANES, 1, lanes_last)
        yield Kernel([_routine(program, layout, machine, range(1), is_serial=True)], 0, 1)


def _tiled(tiling: Tiling, rows: int, lanes_last: bool, machine: Machine) -> Kernel:
    full, left = divmod(tiling.lanes.count, rows)
    tiles = full + bool(left)
    tile, serial = tiling.cut(tiles)
    program, layout = _prepared(tile, Layout(tiling.lanes, rows, lanes_last), machine)
    routines = [Routine.of(program, layout, machine, range(full), False)]
    if left:
        last = replace(layout, rows=left)
        routines.append(Routine.of(program, last, machine, range(full, tiles), False))
    alone = Layout(NO_LANES, 1, False)
    routines.append(_routine(serial, alone, machine, range(tiles, tiles + 1), is_serial=True))
    return Kernel(routines, tiles, rows)


def _routine(
    program: Program, layout: Layout, machine: Machine, tasks: range, is_serial: bool
) -> Routine:
    return Routine.of(*_prepared(program, layout, machine), machine, tasks, is_serial)


def _prepared(program: Program, layout: Layout, machine: Machine) -> tuple[Program, Layout]:
    """The program with its inputs in the form that suits the layout, and the layout for that."""
    if not layout.lanes_last:
        return with_weights_packed(program, layout, machine), layout
    program, lanes = with_inputs_copied(program, layout)
    return program, replace(layout, lanes=lanes)


def _tile_rows(tiling: Tiling, lanes_last: bool, machine: Machine) -> int:
    """The number of lanes in a tile."""
    lanes = tiling.lanes
    contiguous = any(axis == len(t.shape) - 1 > 0 for t, axis in lanes.axes.items())
    narrow = all(math.prod(tensor.shape) < 4 * lanes.count for tensor in lanes.axes)
    unit = CACHE_LINE // 4 if lanes_last or contiguous or narrow else 1
    largest = max(t.nbytes for t in lanes.axes) // lanes.count
    state = sum(t.nbytes for t in lanes.axes if t.role is Role.STATE)
    fitting = _CACHE // (state // lanes.count + 2 * largest)
    rows = min(-(-lanes.count // _ENOUGH_TILES), fitting)
    if weights := _shared_bytes(tiling.program, lanes):
        least = _PRODUCT_ROWS if weights > _CACHE else 4
        rows = max(rows, -(-lanes.count // (2 * max(1, lanes.count // (2 * least)))))
    return max(1, -(-rows // unit)) * unit


def _shared_bytes(program: Program, lanes: Lanes) -> int:
    """The size of the arrays without lanes that the lanes' products read or write."""
    products = (s for s in program.step if s.is_product and lanes.loop_of(s) is not None)
    tensors = {x.tensor for s in products for x in (s.out, *s.reads())} - lanes.axes.keys()
    return sum(tensor.nbytes for tensor in tensors)
