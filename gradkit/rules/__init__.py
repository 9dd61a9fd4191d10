"""Ops with registered, replaceable backward rules."""

from gradkit.rules._forward import forward_mode
from gradkit.rules._op import Op, op
from gradkit.rules._override import override
from gradkit.rules._registry import registry

__all__ = ["Op", "forward_mode", "op", "override", "registry"]
