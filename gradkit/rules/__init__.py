"""Ops with registered, replaceable backward rules."""

from gradkit.rules._op import Op, op
from gradkit.rules._registry import registry

__all__ = ["Op", "op", "registry"]
