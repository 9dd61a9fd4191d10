"""Write a kernel's module: for each kind of task, a function that runs all steps of a block.

The entry point is `void (void** operands, void** results, i64 task, void* scratch)`. Operand 0
holds the position of the block's first row and its number of steps. The tasks are the tiles in
order, and then the serial program.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradkit.recurrence._backends.cpu_kernel._emit import Emitter
from gradkit.recurrence._backends.cpu_kernel._layout import CACHE_LINE, ROWS, padded_row
from gradkit.recurrence._backends.cpu_kernel._llvm import Function
from gradkit.recurrence._backends.cpu_kernel._loops import Machine
from gradkit.recurrence._backends.cpu_kernel._tuning import Kernel, Routine
from gradkit.recurrence._kernel import Role, Tensor

ENTRY = "gradkit_entry"
_PARAMETERS = "ptr %operands, ptr %results, i64 %task, ptr noalias %scratch"
# Tensors up to this size go on the stack, from where LLVM may lift them into registers.
_SMALL_TENSOR, _STACK = 1024, 2**16
# A step's rows are asked for so many bytes of work ahead.
_LOOKAHEAD = 2048


class Module(NamedTuple):
    """A kernel in LLVM's IR, and the bytes of scratch memory that each task needs."""

    text: str
    scratch: int


def write_module(kernel: Kernel, machine: Machine, reverse: bool) -> Module:
    """The module for a kernel whose steps run in this direction."""
    writers = [_Writer(kernel, routine, machine, reverse) for routine in kernel.routines]
    entry, texts, declarations = Function(), [], {}
    for number, writer in enumerate(writers):
        texts.append(
            writer.function.text(f"internal void @part{number}({_PARAMETERS}) noinline #0")
        )
        declarations |= writer.function.declarations
        reached = entry.value(f"icmp slt i64 %task, {writer.routine.tasks.stop}")
        entry.do(f"br i1 {reached}, label %run{number}, label %skip{number}\nrun{number}:")
        entry.do(f"call void @part{number}({_PARAMETERS})\nret void\nskip{number}:")
    texts.append(entry.text(f"void @{ENTRY}({_PARAMETERS}) #0"))
    bits = 8 * machine.vector_bytes
    widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    text = "\n".join([*texts, *declarations.values(), f"attributes #0 = {{ nounwind {widths} }}"])
    return Module(text, max((writer.scratch for writer in writers), default=0))


class _Writer:
    """Writes the function for one routine."""

    def __init__(self, kernel: Kernel, routine: Routine, machine: Machine, reverse: bool) -> None:
        self.routine, self.function = routine, Function()
        self._kernel, self._layout, value = kernel, routine.layout, self.function.value
        header = value("load ptr, ptr %operands")
        second = value(f"getelementptr i32, ptr {header}, i64 1")
        start, size = (
            value(f"sext i32 {value(f'load i32, ptr {p}')} to i64") for p in (header, second)
        )
        tile = "0" if routine.is_serial else "%task"
        self._tile = tile, value(f"mul i64 {tile}, {kernel.rows}")
        starts, self.scratch = self._allocate()
        used = dict.fromkeys(x.tensor for part in routine.parts for n in part for x in n.places)
        starts |= {tensor: self._argument(tensor) for tensor in used if not tensor.is_private}
        before, step, after = routine.parts
        for loops in before:
            Emitter(self.function, machine, starts, {}, self._tile, routine.unrolled).nest(loops)
        with self.function.loop(size) as count:
            row = value(f"sub i64 {value(f'sub i64 {size}, 1')}, {count}") if reverse else count
            position = value(f"add i64 {start}, {row}")
            rows, ahead = dict(starts), {}
            for tensor in used:
                if stride := row_bytes(tensor):
                    index = position if tensor.role in (Role.X, Role.Y) else row
                    rows[tensor] = self._advanced(starts[tensor], index, stride)
                    own = self._layout.size(tensor) * tensor.dtype.itemsize
                    if own < stride and tensor.role is not Role.PARTIAL:
                        steps = min(-(-_LOOKAHEAD // own), 8)
                        ahead[tensor] = steps * (-stride if reverse else stride)
            for loops in step:
                Emitter(self.function, machine, rows, ahead, self._tile, routine.unrolled).nest(
                    loops
                )
        for loops in after:
            Emitter(self.function, machine, starts, {}, self._tile, routine.unrolled).nest(loops)

    def _advanced(self, pointer: str, count: str, stride: int) -> str:
        distance = self.function.value(f"mul i64 {count}, {stride}")
        return self.function.value(f"getelementptr i8, ptr {pointer}, i64 {distance}")

    def _argument(self, tensor: Tensor) -> str:
        """The pointer to the tile's part of an operand or a result."""
        kernel, value = self._kernel, self.function.value
        table, group = ("%operands", kernel.operands), ("%results", kernel.results)
        name, tensors = table if tensor in kernel.operands else group
        number = tensors.index(tensor) + (tensors is kernel.operands)
        pointer = value(f"load ptr, ptr {value(f'getelementptr ptr, ptr {name}, i64 {number}')}")
        strides = [stride * tensor.dtype.itemsize for stride in self._layout.strides(tensor)]
        if tensor.role in (Role.PARTIAL, Role.TOTAL):
            return self._advanced(pointer, self._tile[0], strides[0])
        lane = self._layout.lanes.axes.get(tensor)
        return pointer if lane is None else self._advanced(pointer, self._tile[1], strides[lane])

    def _allocate(self) -> tuple[dict[Tensor, str], int]:
        """Places the kernel's own tensors. Those that are never needed at once share memory."""
        nests = [loops for part in self.routine.parts for loops in part]
        spans: dict[Tensor, range] = {}
        for number, loops in enumerate(nests):
            for tensor in (place.tensor for place in loops.places if place.tensor.is_private):
                spans[tensor] = range(
                    spans[tensor].start if tensor in spans else number, number + 1
                )
        starts, stack, taken, end = {}, 0, list[tuple[int, int, range]](), 0
        for tensor, span in spans.items():
            size = -(-self._layout.size(tensor) * tensor.dtype.itemsize // CACHE_LINE) * CACHE_LINE
            if size <= _SMALL_TENSOR and stack + size <= _STACK:
                starts[tensor], stack = self.function.allocate(f"[{size} x i8]"), stack + size
                continue
            lasts = tensor.role is Role.STATE or span.start < len(self.routine.parts[0])
            span = range(len(nests)) if lasts else span
            busy = [(a, b) for a, b, other in taken if _overlap(span, other)]
            offset = _first_gap(sorted(busy), size)
            taken.append((offset, offset + size, span))
            starts[tensor], end = self._advanced("%scratch", "1", offset), max(end, offset + size)
        return starts, end


def row_bytes(tensor: Tensor) -> int:
    """The distance from one step's row of a tensor to the next. It is 0 if there are no rows."""
    if tensor.role is Role.PARTIAL:
        return tensor.shape[0] * padded_row(tensor) * tensor.dtype.itemsize
    return (tensor.role in ROWS) * math.prod(tensor.shape) * tensor.dtype.itemsize


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _first_gap(busy: Sequence[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, end in busy:
        if start >= offset + size:
            break
        offset = max(offset, end)
    return offset
