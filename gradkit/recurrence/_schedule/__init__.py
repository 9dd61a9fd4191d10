"""Decide how to run a loop: which work leaves it, and which back end runs what stays.

`_step_graph` finds which of a step's values change from step to step. `_accumulators` finds the
carries that only sum, and `_stages` cuts what is left into smaller loops, the stages. `_partition`
puts these together with the thresholds of `_cost`, or of `_launches` for an accelerator. `_plan`
asks the back ends about each stage through the interface in `_backend`, and `_explain` puts the
outcome into words. No back end is imported here.
"""

from gradkit.recurrence._schedule._accumulators import SCATTERS, Accumulator, widen
from gradkit.recurrence._schedule._backend import (
    KERNEL,
    NAMED,
    NEWTON,
    PARALLEL,
    Backend,
    Block,
    Estimate,
    Invariant,
    Method,
    Results,
    Runner,
    Task,
)
from gradkit.recurrence._schedule._cost import (
    PLATFORMS,
    Product,
    Target,
    divisor_near,
    operation_count,
    weight_product,
)
from gradkit.recurrence._schedule._decision import Decision, Plan
from gradkit.recurrence._schedule._explain import describe
from gradkit.recurrence._schedule._in_place import add_in_place
from gradkit.recurrence._schedule._launches import (
    BYTES_PER_MICROSECOND,
    LAUNCH,
    chunk_size,
    launches,
    needs_launch,
    step_time,
)
from gradkit.recurrence._schedule._plan import decide
from gradkit.recurrence._schedule._segments import segment_length
from gradkit.recurrence._schedule._stacks import empty_stack, put_rows, take_rows
from gradkit.recurrence._schedule._stages import Cycles
from gradkit.recurrence._schedule._step_graph import (
    StepGraph,
    can_recompute,
    holds_state,
    is_array,
    is_movable,
)

__all__ = [
    "BYTES_PER_MICROSECOND",
    "KERNEL",
    "LAUNCH",
    "NAMED",
    "NEWTON",
    "PARALLEL",
    "PLATFORMS",
    "SCATTERS",
    "Accumulator",
    "Backend",
    "Block",
    "Cycles",
    "Decision",
    "Estimate",
    "Invariant",
    "Method",
    "Plan",
    "Product",
    "Results",
    "Runner",
    "StepGraph",
    "Target",
    "Task",
    "add_in_place",
    "can_recompute",
    "chunk_size",
    "decide",
    "describe",
    "divisor_near",
    "empty_stack",
    "holds_state",
    "is_array",
    "is_movable",
    "launches",
    "needs_launch",
    "operation_count",
    "put_rows",
    "segment_length",
    "step_time",
    "take_rows",
    "weight_product",
    "widen",
]
