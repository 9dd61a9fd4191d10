"""The back end that compiles a stage's whole loop to machine code for this CPU, with LLVM.

`_backend` answers the planner. `_tuning` chooses the lanes, the tiles and the layout, by trying the
few that there are: `_layout` places the tensors, `_packing` the weights of products, and `_loops`
turns each nest into vector loops and counts their instructions. `_function` and `_emit` write those
loops in LLVM's IR, through `_llvm`, `_operations` and `_math`. `_jit` compiles and calls them.
"""

from gradkit.recurrence._backends.cpu_kernel._backend import CpuKernelBackend

__all__ = ["CpuKernelBackend"]
