"""Write a kernel's module: for each kind of task, a function that runs all steps of a block.

The entry point is `void (void** operands, void** results, i64 task, void* scratch)`. Operand 0
holds the position of the block's first row and its number of steps. The tasks are the tiles in
order, and then the serial program.
"""

from typing import NamedTuple

from gradkit.recurrence._backends.cpu_kernel._addresses import Addresses
from gradkit.recurrence._backends.cpu_kernel._emit import Emitter
from gradkit.recurrence._backends.cpu_kernel._layout import ROWS, padded_row
from gradkit.recurrence._backends.cpu_kernel._llvm import Function
from gradkit.recurrence._backends.cpu_kernel._loops import Loops, Machine
from gradkit.recurrence._backends.cpu_kernel._memory import Cells, scratch_offsets
from gradkit.recurrence._backends.cpu_kernel._tuning import Kernel, Routine
from gradkit.recurrence._kernel import Role, Tensor

ENTRY = "gradkit_entry"
_PARAMETERS = "ptr %operands, ptr %results, i64 %task, ptr noalias %scratch"
# A step's rows are asked for so many bytes of work ahead.
_LOOKAHEAD = 2048


class Module(NamedTuple):
    """A kernel in LLVM's IR, and the bytes of scratch memory that each task needs."""

    text: str
    scratch: int


def write_module(kernel: Kernel, machine: Machine, reverse: bool) -> Module:
    """The module for a kernel whose steps run in this direction."""
    writers = [_Writer(kernel, routine, machine, reverse) for routine in kernel.routines]
    entry, texts, declarations = Function(), [], dict[str, str]()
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
        tile = "0" if routine.is_serial else "%task"
        self._tile = tile, value(f"mul i64 {tile}, {kernel.rows}")
        offsets, self.scratch = scratch_offsets(routine.parts, routine.layout)
        starts = {t: value(f"getelementptr i8, ptr %scratch, i64 {n}") for t, n in offsets.items()}
        used = dict.fromkeys(x.tensor for part in routine.parts for n in part for x in n.places)
        starts |= {tensor: self._argument(tensor) for tensor in used if not tensor.is_private}
        cells = Cells(self.function)

        def write(nests: list[Loops], starts: dict[Tensor, str], ahead: dict[Tensor, int]) -> None:
            memory = Addresses(self.function, starts, ahead, cells, self._tile)
            for loops in nests:
                Emitter(self.function, machine, memory, routine.unrolled).nest(loops)

        before, step, after = routine.parts
        start, size = self._header(0), self._header(1)
        write(before, starts, {})
        with self.function.loop(size) as count:
            row = value(f"sub i64 {value(f'sub i64 {size}, 1')}, {count}") if reverse else count
            position = value(f"add i64 {start}, {row}")
            rows, ahead = dict(starts), {}
            for tensor in filter(row_bytes, used):
                index = position if tensor.role in (Role.X, Role.Y) else row
                rows[tensor] = self._advanced(starts[tensor], index, row_bytes(tensor))
                ahead[tensor] = self._steps_ahead(tensor) * row_bytes(tensor) * (-1) ** reverse
            write(step, rows, ahead)
        write(after, starts, {})
        cells.define(offsets)

    def _header(self, number: int) -> str:
        value = self.function.value
        entry = value(f"getelementptr i32, ptr {value('load ptr, ptr %operands')}, i64 {number}")
        return value(f"sext i32 {value(f'load i32, ptr {entry}')} to i64")

    def _steps_ahead(self, tensor: Tensor) -> int:
        """How early to ask for a row. The processor itself foresees whole rows that follow on."""
        own = self._layout.size(tensor) * tensor.dtype.itemsize
        scattered = own < row_bytes(tensor) and tensor.role is not Role.PARTIAL
        return min(-(-_LOOKAHEAD // own), 8) if scattered else 0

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


def row_bytes(tensor: Tensor) -> int:
    """The distance from one step's row of a tensor to the next. It is 0 if there are no rows."""
    if tensor.role is Role.PARTIAL:
        return tensor.shape[0] * padded_row(tensor) * tensor.dtype.itemsize
    return (tensor.role in ROWS) * tensor.nbytes
