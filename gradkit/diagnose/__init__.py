"""Find the line that made a NaN, a rule that is wrong, and where a gradient fades."""

from gradkit.diagnose._check import GradReport, assert_grad, check_grad
from gradkit.diagnose._flow import Flow
from gradkit.diagnose._grad_flow import grad_flow
from gradkit.diagnose._nan import NanReport, find_nan
from gradkit.diagnose._tap import tap

__all__ = [
    "Flow",
    "GradReport",
    "NanReport",
    "assert_grad",
    "check_grad",
    "find_nan",
    "grad_flow",
    "tap",
]
