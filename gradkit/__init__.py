"""Control of the backward pass in JAX: what it computes, how far back it goes, what it costs."""

from gradkit import nn, recurrence, sparse
from gradkit.recurrence import Last, Sliding, scan, tbptt
from gradkit.rules import Op, op, registry
from gradkit.train import FitResult, NonFiniteError, fit

__version__ = "0.1.0"

__all__ = [
    "FitResult",
    "Last",
    "NonFiniteError",
    "Op",
    "Sliding",
    "fit",
    "nn",
    "op",
    "recurrence",
    "registry",
    "scan",
    "sparse",
    "tbptt",
]
