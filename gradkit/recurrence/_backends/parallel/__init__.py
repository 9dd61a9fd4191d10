"""The back ends that run all steps of a block at once: `method="parallel"` and `"newton"`.

`_recurrences` cuts a stage's carry into parts that can be solved one after another, and finds how
the entries of each are coupled. `_affine` recognises a part that is affine in its own state.
`_solve` finds the states of all steps by Newton's method, in which each iteration is one
`_linear_scan`. An affine part needs one iteration, and takes a second against rounding. Once the
states are known, `_backend` runs the step on all of them under `vmap`, for its outputs.

Newton's method over time is known as DEER, and its form with a diagonal Jacobian as quasi-DEER.
"""

from gradkit.recurrence._backends.parallel._backend import (
    NewtonBackend,
    ParallelBackend,
    is_coupled_elementwise,
)

__all__ = ["NewtonBackend", "ParallelBackend", "is_coupled_elementwise"]
