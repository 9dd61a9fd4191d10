"""Follow a NaN or an infinity back to where it was born."""

from gradkit.diagnose._nan._find import find_nan
from gradkit.diagnose._nan._report import NanReport

__all__ = ["NanReport", "find_nan"]
