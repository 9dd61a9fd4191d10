"""Write a program out as straight-line arithmetic on vectors of lanes.

A statement's loops over the lanes disappear into the vectors, and its other loops are unrolled. So
a tensor is a list of vectors, one for each of its entries in a lane, and lives in registers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from jax import Array, lax

from gradkit.recurrence._backends.pallas._layout import Layout
from gradkit.recurrence._backends.pallas._operations import INT, Operation, operation, vector_dtype
from gradkit.recurrence._kernel import (
    Access,
    Constant,
    Index,
    Iota,
    Operand,
    Program,
    Role,
    Statement,
    Tensor,
    UnsupportedError,
    loops_of,
)

# More would not fit the registers, and would be slow to compile.
MOST_INSTRUCTIONS = 1500
# A short step runs a few times per iteration, so that the loads of those steps overlap.
_UNROLLED_INSTRUCTIONS, _MOST_UNROLLED = 128, 8

# A tensor, and the number of one of its vectors.
Slot = tuple[Tensor, int]
# `load(slot, *step)` reads a vector, and `store(slot, vector, *step)` writes one.
Load = Callable[..., Array]
Store = Callable[..., None]

STACKS = (Role.X, Role.READ, Role.Y, Role.WRITE)
RESULTS = (Role.LAST, Role.Y, Role.WRITE)


@dataclass(frozen=True)
class _Instruction:
    """`out = apply(*operands)`. With `combine`, that is combined with what `out` holds."""

    out: Slot
    apply: Operation
    operands: list[Slot | Constant]
    combine: Operation | None


class VectorProgram:
    """The instructions for a stage. Making one raises `UnsupportedError` if there are none.

    Attributes:
        layout: How its operands and results are laid out.
        operands: The tensors that it reads.
        results: The tensors that it writes.
    """

    def __init__(self, program: Program, tile: int) -> None:
        self.layout, self._tensors = Layout.of(program, tile), program.tensors()
        for tensor in self._tensors:
            vector_dtype(tensor.dtype)
        self.results = [tensor for tensor in self._tensors if tensor.role in RESULTS]
        self.operands = [t for t in self._tensors if not t.is_private and t.role not in RESULTS]
        count = sum(math.prod(map(len, self._ranges(each))) for each in program.step)
        if count > MOST_INSTRUCTIONS:
            raise UnsupportedError(
                f"a step has {count:,} operations for each of {self.layout.lanes:,} independent "
                f"lanes, and at most {MOST_INSTRUCTIONS:,} fit"
            )
        self._before, self._step, self._after = (
            [instruction for statement in part for instruction in self._unrolled(statement)]
            for part in program
        )

    def slots(self, *roles: Role) -> list[Slot]:
        """All vectors of the tensors with these roles."""
        own = (tensor for tensor in self._tensors if tensor.role in roles)
        return [(tensor, i) for tensor in own for i in range(self.layout.shape(tensor)[0])]

    def run(
        self, load: Load, store: Store, steps: Array | int, reverse: bool, shape: Sequence[int]
    ) -> None:
        """Traces the loop for one tile, whose vectors have this `shape`."""
        fixed = {slot: load(slot) for slot in self.slots(Role.INVARIANT, Role.FIRST)}
        carried = self.slots(Role.STATE)

        def advance(first: Array | int, count: int, state: list[Array]) -> list[Array]:
            steps_run = [steps - 1 - (first + i) if reverse else first + i for i in range(count)]
            reads = self.slots(Role.X, Role.READ)
            rows = [{slot: load(slot, t) for slot in reads} for t in steps_run]
            for t, row in zip(steps_run, rows, strict=True):
                given = fixed | row | dict(zip(carried, state, strict=True))
                values = _evaluate(self._step, given, shape)
                for slot in self.slots(Role.Y, Role.WRITE):
                    store(slot, values[slot], t)
                state = [values[slot] for slot in carried]
            return state

        values = _evaluate(self._before, fixed, shape)
        state, done = [values[slot] for slot in carried], 0
        chunk = min(_UNROLLED_INSTRUCTIONS // max(len(self._step), 1), _MOST_UNROLLED)
        if isinstance(steps, int) and 1 < chunk <= steps:
            done = steps - steps % chunk
            state = _loop(0, steps // chunk, lambda i, s: advance(i * chunk, chunk, s), state)
        if not isinstance(steps, int) or done < steps:
            state = _loop(done, steps, lambda i, s: advance(i, 1, s), state)
        values = _evaluate(self._after, dict(zip(carried, state, strict=True)), shape)
        for slot in self.slots(Role.LAST):
            store(slot, values[slot])

    def _ranges(self, statement: Statement) -> list[range]:
        """The counters of each of a statement's loops. That of a loop over lanes stays at 0."""
        over_lanes = {lanes.loop_of(statement) for lanes in self.layout.axes}
        for x in statement.operands:
            if isinstance(x, Iota) and over_lanes & loops_of(x):
                raise UnsupportedError("it reads the position of a lane")
        return [range(1 if i in over_lanes else n) for i, n in enumerate(statement.extents)]

    def _unrolled(self, statement: Statement) -> Iterator[_Instruction]:
        dtype = statement.out.dtype
        apply = operation(statement.op, [x.dtype for x in statement.operands], dtype)
        combine = operation(statement.combine, [dtype] * 2, dtype) if statement.combine else None
        written: set[Slot] = set()
        for point in product(*self._ranges(statement)):
            out = self._slot(statement.out, point)
            operands = [self._operand(x, point) for x in statement.operands]
            yield _Instruction(out, apply, operands, combine if out in written else None)
            written.add(out)

    def _operand(self, operand: Operand, point: Sequence[int]) -> Slot | Constant:
        if isinstance(operand, Iota):
            return Constant.of(_position(operand.index, point), INT)
        return operand if isinstance(operand, Constant) else self._slot(operand, point)

    def _slot(self, access: Access, point: Sequence[int]) -> Slot:
        number = 0
        for axis in self.layout.inner_axes(access.tensor):
            number = number * access.tensor.shape[axis] + _position(access.index[axis], point)
        return access.tensor, number


def _position(index: Index, point: Sequence[int]) -> int:
    if index.shift is not None:
        raise UnsupportedError("it indexes an array at a position that is computed")
    return index.offset + sum(point[loop] * stride for loop, stride in index.terms)


def _loop(
    start: int, end: Array | int, body: Callable[..., list[Array]], state: list[Array]
) -> list[Array]:
    """`fori_loop`, with an int32 counter even if 64-bit types are on."""
    return lax.fori_loop(
        INT.type(start), INT.type(end) if isinstance(end, int) else end, body, state
    )


def _evaluate(
    instructions: Sequence[_Instruction], given: dict[Slot, Array], shape: Sequence[int]
) -> dict[Slot, Array]:
    values = dict(given)
    for each in instructions:
        args = (
            lax.full(shape, x.value, vector_dtype(x.dtype))
            if isinstance(x, Constant)
            else values[x]
            for x in each.operands
        )
        new = each.apply(*args)
        values[each.out] = each.combine(values[each.out], new) if each.combine else new
    return values
