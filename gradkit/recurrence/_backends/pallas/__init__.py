"""The back end that runs all steps of a block as one Pallas kernel, on a GPU or a TPU.

It starts from the same program and the same lanes as the CPU's kernels. `_layout` flattens the
lanes of every array into its last axis. `_vectors` then writes the step out as arithmetic on
vectors of lanes, with the instructions of `_operations`. `_launch` puts a loop around that for each
platform, and `_backend` answers the planner.
"""

from gradkit.recurrence._backends.pallas._backend import PallasBackend

__all__ = ["PallasBackend"]
