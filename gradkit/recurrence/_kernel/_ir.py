"""The intermediate representation of a kernel: loop nests over tensors, with affine indices.

A `Statement` is one operation in loops of fixed length, such as `out[i, j] = add(a[i, j], b[j])`.
Broadcasts, transposes and slices are no statements, since they only change the indices with which
a later one reads. Operations are named as the functions of `jax.lax` are, and have their meaning.
Every tensor is real: a complex array is a pair of them, or one with a last axis of length 2.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np


class UnsupportedError(Exception):
    """No kernel can be made. The message completes "It is declined, since ..."."""


class Role(enum.Enum):
    """Where a tensor's entries are. All but the first two are in an operand or a result."""

    LOCAL = enum.auto()  # made and used within one step
    STATE = enum.auto()  # kept from step to step
    INVARIANT = enum.auto()  # the same at every step
    FIRST = enum.auto()  # a carry before the first step
    LAST = enum.auto()  # a carry after the last step
    X = enum.auto()  # the step's row of one of xs
    Y = enum.auto()  # the step's row of one of ys
    READ = enum.auto()  # the step's row of a stack that earlier work made for this block
    WRITE = enum.auto()  # the step's row of a stack for later work
    PARTIAL = enum.auto()  # each tile's part of a reduction over the lanes, at this step
    TOTAL = enum.auto()  # each tile's part of a sum over the lanes and all steps


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array. `key` tells the operands or the results of one role apart."""

    shape: tuple[int, ...]
    dtype: np.dtype
    role: Role = Role.LOCAL
    key: Any = None

    @property
    def nbytes(self) -> int:
        """The size of all its entries."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_private(self) -> bool:
        """Whether the kernel owns its memory, and so may choose its layout."""
        return self.role in (Role.LOCAL, Role.STATE)


class Index(NamedTuple):
    """`offset`, plus each loop's counter times its coefficient, plus the scalar `shift` if given.

    `terms` holds pairs of a loop's number and its coefficient.
    """

    offset: int = 0
    terms: tuple[tuple[int, int], ...] = ()
    shift: Tensor | None = None

    @classmethod
    def of(cls, loop: int, offset: int = 0, stride: int = 1) -> "Index":
        """`offset` plus `stride` times the counter of one loop."""
        return cls(offset, ((loop, stride),))

    def bounds(self, extents: Sequence[int]) -> tuple[int, int]:
        """Its least and its greatest value in loops of these lengths, leaving `shift` out."""
        ends = [coefficient * (extents[loop] - 1) for loop, coefficient in self.terms]
        low, high = (sum(pick(end, 0) for end in ends) for pick in (min, max))
        return self.offset + low, self.offset + high


@dataclass(frozen=True, slots=True)
class Access:
    """An entry of a tensor."""

    tensor: Tensor
    index: tuple[Index, ...]

    @property
    def dtype(self) -> np.dtype:
        """The tensor's dtype."""
        return self.tensor.dtype


class Constant(NamedTuple):
    """A number, kept as its bytes so that NaN equals itself and -0.0 differs from 0.0."""

    data: bytes
    dtype: np.dtype

    @classmethod
    def of(cls, value: object, dtype: np.dtype) -> "Constant":
        """`value`, rounded to `dtype`."""
        with np.errstate(over="ignore"):
            return cls(np.asarray(value).astype(dtype).tobytes(), np.dtype(dtype))

    @property
    def value(self) -> float:
        """The number in Python."""
        return np.frombuffer(self.data, self.dtype).item()


@dataclass(frozen=True, slots=True)
class Iota:
    """The value of an index, as an int32. With `tile`, the number of the tile is added."""

    index: Index
    tile: bool = False

    @property
    def dtype(self) -> np.dtype:
        """Always int32."""
        return np.dtype(np.int32)


Operand = Access | Constant | Iota


@dataclass(frozen=True, eq=False)
class Statement:
    """`out = op(*operands)` at each point of loops with the lengths `extents`.

    With `combine`, this is a reduction over the loops that `out` does not depend on. It then writes
    all of its tensor, and no other statement does.
    """

    extents: tuple[int, ...]
    op: str
    operands: tuple[Operand, ...]
    out: Access
    combine: str | None = None

    @classmethod
    def over(
        cls,
        shape: Sequence[int],
        op: str,
        operands: Iterable[Operand],
        out: Access,
        combine: str | None = None,
    ) -> "Statement":
        """The statement with one loop for each axis of `shape` that is longer than 1."""
        kept = [axis for axis, size in enumerate(shape) if size != 1]
        new = [Index.of(kept.index(a)) if a in kept else Index() for a in range(len(shape))]
        written = substituted(out, new)
        assert isinstance(written, Access)
        operands = tuple(substituted(x, new) for x in operands)
        reduces = len(loops_of(written)) < len(kept)
        return cls(
            tuple(shape[a] for a in kept), op, operands, written, combine if reduces else None
        )

    @property
    def is_product(self) -> bool:
        """Whether it is a sum of products, as a `dot_general` is."""
        return self.op == "mul" and self.combine == "add"

    @property
    def reduced(self) -> list[int]:
        """The loops that it reduces over."""
        return sorted(set(range(len(self.extents))) - loops_of(self.out))

    def reads(self) -> Iterator[Access]:
        """The entries that it reads, including those that shift an index."""
        accesses = [x for x in self.operands if isinstance(x, Access)]
        yield from accesses
        for access in (*accesses, self.out):
            yield from (Access(i.shift, ()) for i in access.index if i.shift is not None)

    def redirected(self, tensors: dict[Tensor, Tensor]) -> "Statement":
        """The same statement, reading the values of `tensors` in place of its keys."""
        operands = (
            replace(x, tensor=tensors.get(x.tensor, x.tensor)) if isinstance(x, Access) else x
            for x in self.operands
        )
        return replace(self, operands=tuple(operands))


class Program(NamedTuple):
    """The statements that run before the first step, at each step, and after the last."""

    before: list[Statement]
    step: list[Statement]
    after: list[Statement]

    def statements(self) -> list[Statement]:
        """All of them, in that order."""
        return [*self.before, *self.step, *self.after]

    def tensors(self) -> list[Tensor]:
        """The tensors that it reads or writes, in the order of their first use."""
        used = (x.tensor for s in self.statements() for x in (*s.reads(), s.out))
        return list(dict.fromkeys(used))

    def needed_for(self, roots: Iterable[Tensor]) -> "Program":
        """The part that writes `roots`."""
        writers = defaultdict(list)
        for statement in self.statements():
            writers[statement.out.tensor].append(statement)
        live = set(roots)
        pending = list(live)
        while pending:
            read = {x.tensor for statement in writers[pending.pop()] for x in statement.reads()}
            pending += read - live
            live |= read
        return Program(*([s for s in part if s.out.tensor in live] for part in self))


def whole(tensor: Tensor) -> Access:
    """The access whose loop i runs over the tensor's axis i."""
    axes = enumerate(tensor.shape)
    return Access(tensor, tuple(Index() if size == 1 else Index.of(i) for i, size in axes))


def loops_of(operand: Operand) -> set[int]:
    """The loops on whose counters an operand depends."""
    if isinstance(operand, Constant):
        return set()
    indices = operand.index if isinstance(operand, Access) else [operand.index]
    return {loop for index in indices for loop, _ in index.terms}


def substituted(operand: Operand, counters: Sequence[Index]) -> Operand:
    """An operand in new loops, given what each counter of its old loops is in terms of those."""

    def moved(index: Index) -> Index:
        offset, terms = index.offset, defaultdict[int, int](int)
        for loop, coefficient in index.terms:
            offset += coefficient * counters[loop].offset
            for new, factor in counters[loop].terms:
                terms[new] += coefficient * factor
        return Index(offset, tuple(sorted(terms.items())), index.shift)

    if isinstance(operand, Access):
        return Access(operand.tensor, tuple(map(moved, operand.index)))
    return replace(operand, index=moved(operand.index)) if isinstance(operand, Iota) else operand


def row_major(shape: Sequence[int]) -> list[int]:
    """The strides of an array whose last axis is contiguous, in entries."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
