"""Give the kernel's own tensors their memory: a part of the task's scratch space, or registers."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from gradkit.recurrence._backends.cpu_kernel._layout import CACHE_LINE, Layout
from gradkit.recurrence._backends.cpu_kernel._llvm import Function
from gradkit.recurrence._backends.cpu_kernel._loops import Loops
from gradkit.recurrence._kernel import Role, Tensor


def scratch_offsets(
    parts: Sequence[Sequence[Loops]], layout: Layout
) -> tuple[dict[Tensor, int], int]:
    """Where each tensor begins, and the bytes for all. Those never needed at once share memory."""
    nests = [loops for part in parts for loops in part]
    spans: dict[Tensor, range] = {}
    for number, loops in enumerate(nests):
        shifts = [shift for place in loops.places for shift, _ in place.shifts]
        for tensor in (*shifts, *(x.tensor for x in loops.places if x.tensor.is_private)):
            spans[tensor] = range(spans[tensor].start if tensor in spans else number, number + 1)
    offsets, taken = {}, list[tuple[int, int, range]]()
    for tensor, span in spans.items():
        size = -(-layout.size(tensor) * tensor.dtype.itemsize // CACHE_LINE) * CACHE_LINE
        if tensor.role is Role.STATE or span.start < len(parts[0]):
            span = range(len(nests))
        offset = 0
        for start, end, other in sorted(taken, key=lambda entry: entry[0]):
            if span.start < other.stop and other.start < span.stop and start < offset + size:
                offset = max(offset, end)
        offsets[tensor] = offset
        taken.append((offset, offset + size, span))
    return offsets, max((end for _, end, _ in taken), default=0)


class Cells:
    """Pointers to the runs of entries that a function reads and writes at constant offsets.

    If all of a tensor's accesses are of that kind, and no two different ones overlap, each run
    becomes a variable of its own, which LLVM keeps in a register. LLVM could find those itself in a
    tensor on the stack, but version 22 then miscompiles a load that spans two stores.
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        self._cells: dict[Tensor, dict[tuple[int, int, str], str]] = defaultdict(dict)
        self._in_memory: set[Tensor] = set()

    def pointer(self, tensor: Tensor, offset: int, count: int, type_: str) -> str:
        """The pointer to `count` entries from `offset`, which are accessed as `type_`."""
        if (key := (offset, count, type_)) not in self._cells[tensor]:
            self._cells[tensor][key] = self._function.new_name()
        return self._cells[tensor][key]

    def keep_in_memory(self, tensor: Tensor) -> None:
        """Notes an access whose offset is not constant."""
        self._in_memory.add(tensor)

    def define(self, offsets: dict[Tensor, int]) -> None:
        """Defines all the pointers, once the function is written."""
        for tensor, cells in self._cells.items():
            apart = all(a[0] + a[1] <= b[0] for a, b in pairwise(sorted(cells)))
            for (offset, _, type_), name in cells.items():
                if apart and tensor not in self._in_memory:
                    self._function.allocate(type_, name)
                else:
                    distance = offsets[tensor] + offset * tensor.dtype.itemsize
                    self._function.at_entry(
                        f"{name} = getelementptr i8, ptr %scratch, i64 {distance}"
                    )
