"""The ways to run a stage, each one a module or a package that implements `Backend`.

To add one, write its file here and add it to `BACKENDS`. The planner gives each stage to the back
end with the lowest estimate, and to the earliest in the list among equals.
"""

from gradkit.recurrence._backends._calls import blank_stacks, cleared_arrays
from gradkit.recurrence._backends.cpu_kernel import CpuKernelBackend
from gradkit.recurrence._backends.pallas import PallasBackend
from gradkit.recurrence._backends.parallel import (
    NewtonBackend,
    ParallelBackend,
    is_coupled_elementwise,
)
from gradkit.recurrence._backends.xla import BlockProducts, XlaBackend
from gradkit.recurrence._schedule import Backend

BACKENDS: list[Backend] = [
    XlaBackend(),
    CpuKernelBackend(),
    PallasBackend(),
    ParallelBackend(),
    NewtonBackend(),
]

__all__ = ["BACKENDS", "BlockProducts", "blank_stacks", "cleared_arrays", "is_coupled_elementwise"]
