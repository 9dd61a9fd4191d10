"""Control of the backward pass in JAX: what it computes, how far back it goes, what it costs."""

from gradkit import analog, diagnose, external, nn, recurrence, sparse, surrogate
from gradkit.diagnose import assert_grad, check_grad, find_nan, grad_flow, tap
from gradkit.recurrence import (
    Last,
    Sliding,
    Snapshots,
    replace_scans,
    reverse_mode,
    scan,
    tbptt,
    while_loop,
)
from gradkit.rules import Op, forward_mode, op, override, plain_jax, registry
from gradkit.train import FitResult, NonFiniteError, fit, load_checkpoint

__version__ = "0.1.0"

__all__ = [
    "FitResult",
    "Last",
    "NonFiniteError",
    "Op",
    "Sliding",
    "Snapshots",
    "analog",
    "assert_grad",
    "check_grad",
    "diagnose",
    "external",
    "find_nan",
    "fit",
    "forward_mode",
    "grad_flow",
    "load_checkpoint",
    "nn",
    "op",
    "override",
    "plain_jax",
    "recurrence",
    "registry",
    "replace_scans",
    "reverse_mode",
    "scan",
    "sparse",
    "surrogate",
    "tap",
    "tbptt",
    "while_loop",
]
