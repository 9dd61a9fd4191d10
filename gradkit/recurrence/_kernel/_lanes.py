"""Find the lanes of a program: an axis along which its loop falls into independent loops.

Axes of tensors belong together if a statement runs over them with one counter. Such a class can be
the lanes unless some statement indexes it in any other way, as a slice does, or has it twice.

The lanes are cut into tiles, and each tile runs all steps without waiting for another. A reduction
over the lanes is allowed if no lane needs its result. Each tile then stores its part at each step,
and a second, serial program combines the parts in a fixed order and runs all that depends on them.
Where the result is only added to a carry, as a parameter's gradient is, each tile keeps a total
of its own instead, which reorders the sum and changes nothing else.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count

import numpy as np

from gradkit.recurrence._kernel._ir import (
    Access,
    Constant,
    Index,
    Iota,
    Program,
    Role,
    Statement,
    Tensor,
    whole,
)

Axis = tuple[Tensor, int]


@dataclass(frozen=True)
class Lanes:
    """The number of lanes, and for each tensor that has them, which of its axes they are."""

    count: int
    axes: Mapping[Tensor, int]

    def loop_of(self, statement: Statement) -> int | None:
        """Which of a statement's loops runs over the lanes, if any does."""
        for access in (statement.out, *statement.reads()):
            if access.tensor in self.axes:
                return access.index[self.axes[access.tensor]].terms[0][0]
        return None

    def crosses(self, statement: Statement) -> bool:
        """Whether a statement is a reduction over the lanes."""
        return statement.out.tensor not in self.axes and self.loop_of(statement) is not None


@dataclass(frozen=True)
class Tiling:
    """A program, and lanes along which it can be cut."""

    program: Program
    lanes: Lanes

    def cut(self, tiles: int) -> tuple[Program, Program]:
        """The program that each of so many tiles runs, and the serial one that runs after them.

        A tensor with the role PARTIAL or TOTAL has a first axis for the tiles. A tile's program
        writes at index 0 of it, which stands for its own place.
        """
        program, lanes = self.program, self.lanes
        results = [tensor for tensor in program.tensors() if tensor.role in _RESULTS]
        summed, keys = _tile_sums(program, lanes), count()
        tile, serial = Program([], [], []), Program([], [], [])
        for part, own, rest in zip(program, tile, serial, strict=True):
            for statement in part:
                tensor = statement.out.tensor
                if tensor in summed:
                    own += _first_tile_only(statement) if part is program.before else [statement]
                    continue
                own.append(statement)
                if lanes.crosses(statement):
                    combine = statement.combine
                    _hand_over(tensor, tiles, Role.PARTIAL, next(keys), combine, own, rest)
                    continue
                for total in (x.tensor for x in statement.reads() if x.tensor in summed):
                    _hand_over(total, tiles, Role.TOTAL, next(keys), "add", own, rest)
                rest.append(statement)
        serial = serial.needed_for(tensor for tensor in results if tensor not in lanes.axes)
        parts = [t for t in serial.tensors() if t.role in (Role.PARTIAL, Role.TOTAL)]
        return tile.needed_for([*parts, *(t for t in results if t in lanes.axes)]), serial


_RESULTS = (Role.LAST, Role.Y, Role.WRITE)


def tilings(program: Program) -> list[Tiling]:
    """The ways to cut a program into tiles, with the most lanes first."""
    found: list[Lanes] = []
    for members in _classes(program):
        tensor, axis = members[0]
        lanes = Lanes(tensor.shape[axis], dict(members))
        if len(lanes.axes) < len(members) or not _are_independent(program, lanes):
            continue
        # Parts of the step that never meet, such as two separate states, may share their lanes.
        for place, other in enumerate(found):
            if other.count == lanes.count and other.axes.keys().isdisjoint(lanes.axes):
                both = Lanes(lanes.count, {**other.axes, **lanes.axes})
                if _are_independent(program, both):
                    found[place] = both
                    break
        else:
            found.append(lanes)
    return [Tiling(program, lanes) for lanes in sorted(found, key=lambda lanes: -lanes.count)]


def _classes(program: Program) -> Iterator[list[Axis]]:
    """The classes of axes that are only ever indexed by one plain counter over their length."""
    neighbours: dict[Axis, list[Axis]] = defaultdict(list)
    broken: set[Axis] = set()
    for statement in program.statements():
        by_loop = defaultdict(list)
        for access in (statement.out, *statement.reads()):
            tensor = access.tensor
            for axis, index in enumerate(access.index):
                for loop, _ in index.terms:
                    by_loop[loop].append((tensor, axis))
                loop = index.terms[0][0] if index.terms else -1
                if index != Index.of(loop) or statement.extents[loop] != tensor.shape[axis]:
                    broken.add((tensor, axis))
        for first, *others in by_loop.values():
            neighbours[first] += others
            for other in others:
                neighbours[other].append(first)
    seen: set[Axis] = set()
    for start in list(neighbours):
        if start in seen:
            continue
        members = [start]
        seen.add(start)
        for member in members:
            new = [axis for axis in dict.fromkeys(neighbours[member]) if axis not in seen]
            seen.update(new)
            members += new
        if broken.isdisjoint(members):
            yield members


def _are_independent(program: Program, lanes: Lanes) -> bool:
    """Whether no lane reads another lane's value, or a reduction over the lanes."""
    statements = program.statements()
    for statement in statements:
        accesses = (x for x in (statement.out, *statement.reads()) if x.tensor in lanes.axes)
        if len({x.index[lanes.axes[x.tensor]] for x in accesses}) > 1:
            return False
    reduced = {s.out.tensor for s in statements if lanes.crosses(s)}
    read = (x.tensor for s in statements if lanes.loop_of(s) is not None for x in s.reads())
    return not any(s.out.tensor in reduced for s in program.needed_for(read).statements())


def _tile_sums(program: Program, lanes: Lanes) -> set[Tensor]:
    """The carries that only add up sums over the lanes, and the tensors on the way to them."""

    def only_adds(statement: Statement) -> bool:
        if lanes.crosses(statement):
            return statement.combine == "add"
        linear = statement.op in ("add", "copy", "neg") and statement.combine in (None, "add")
        return linear and all(
            x.tensor in sums if isinstance(x, Access) else isinstance(x, Constant) and not x.value
            for x in statement.operands
        )

    writers, readers = defaultdict(list), defaultdict(list)
    for statement in program.step:
        writers[statement.out.tensor].append(statement)
        for access in statement.reads():
            readers[access.tensor].append(statement)
    sums = {t for t in writers if t.is_private and t.dtype.kind == "f" and t not in lanes.axes}
    while lost := {
        tensor
        for tensor in sums
        if not all(map(only_adds, writers[tensor]))
        or any(s.out.tensor not in sums or lanes.crosses(s) for s in readers[tensor])
    }:
        sums -= lost
    return sums


def _first_tile_only(load: Statement) -> list[Statement]:
    """In place of a statement that loads a carry, those that give the other tiles zeros."""
    is_first = whole(Tensor((), np.dtype(bool)))
    number, zero = Iota(Index(), tile=True), Constant.of(0, load.out.dtype)
    return [
        Statement((), "eq", (number, Constant.of(0, number.dtype)), is_first),
        Statement(load.extents, "select", (is_first, *load.operands, zero), load.out),
    ]


def _hand_over(
    tensor: Tensor,
    tiles: int,
    role: Role,
    key: int,
    combine: str | None,
    tile: list[Statement],
    serial: list[Statement],
) -> None:
    """Adds statements that store each tile's `tensor`, and that combine those into it again."""
    parts, own = Tensor((tiles, *tensor.shape), tensor.dtype, role, key), whole(tensor)
    tile.append(Statement.over(tensor.shape, "copy", [own], Access(parts, (Index(), *own.index))))
    out = Access(tensor, whole(parts).index[1:])
    serial.append(Statement.over(parts.shape, "copy", [whole(parts)], out, combine))
