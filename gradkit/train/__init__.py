"""A training loop for any optax optimiser."""

from gradkit.train._fit import fit
from gradkit.train._load import load_checkpoint
from gradkit.train._results import FitResult, NonFiniteError

__all__ = ["FitResult", "NonFiniteError", "fit", "load_checkpoint"]
