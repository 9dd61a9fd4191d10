"""Patterns that train: prune and grow a `DynamicTensor`, and carry an optimiser's state along.

A tensor keeps its `nnz` throughout, so nothing compiles again. Pruning turns entries into padding,
and growing turns padding into entries.
"""

from gradkit.sparse._pruning._optimizer import remap_state, values_only
from gradkit.sparse._pruning._rewiring import grow, grow_random, prune, random

__all__ = ["grow", "grow_random", "prune", "random", "remap_state", "values_only"]
