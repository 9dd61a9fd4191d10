"""Analyse a stage for the back ends that run its whole loop as one kernel, on any platform.

`_lower` turns the stage's equations into the statements of `_ir`, each a loop nest with one
operation, which `_tape` collects. `_expansions` first rewrites the equations that have no statement
of their own. `_lanes` finds the axes along which the loop falls into independent parts, and cuts
the program there. `_fusion` joins statements that can share their loops.

Nothing here knows a machine: tile sizes, memory layout and instructions are the back end's.
"""

from gradkit.recurrence._kernel._fusion import Nest, fuse
from gradkit.recurrence._kernel._ir import (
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
    row_major,
    substituted,
    whole,
)
from gradkit.recurrence._kernel._lanes import Lanes, Tiling, tilings
from gradkit.recurrence._kernel._lower import can_lower
from gradkit.recurrence._kernel._program import stage_program

__all__ = [
    "Access",
    "Constant",
    "Index",
    "Iota",
    "Lanes",
    "Nest",
    "Operand",
    "Program",
    "Role",
    "Statement",
    "Tensor",
    "Tiling",
    "UnsupportedError",
    "can_lower",
    "fuse",
    "loops_of",
    "row_major",
    "stage_program",
    "substituted",
    "tilings",
    "whole",
]
