"""Reverse mode through a loop of any length, in the memory of a fixed number of carries.

`_primitive` defines the loop that `gk.while_loop` leaves in a program. Under `jax.grad`, `_linear`
cuts it into a forward sweep that keeps snapshots of the carry (`_sweep`) and a linear loop, whose
transpose undoes the steps from the last to the first (`_reversal`). `_binomial` says where the
snapshots go. `_rows` deals with rows that finish at different steps under `vmap`, and `_last` with
truncation. A `gk.scan` with `gk.Snapshots` is differentiated as such a loop, by `_from_scan`.
"""

from gradkit.recurrence._while._from_scan import snapshot_halves
from gradkit.recurrence._while._primitive import Options, reversible, with_reverse_mode

__all__ = ["Options", "reversible", "snapshot_halves", "with_reverse_mode"]
