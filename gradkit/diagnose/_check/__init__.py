"""Compare a gradient with finite differences."""

from gradkit.diagnose._check._check import assert_grad, check_grad
from gradkit.diagnose._check._report import GradReport

__all__ = ["GradReport", "assert_grad", "check_grad"]
