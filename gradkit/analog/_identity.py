"""Ops that hand the gradient back unchanged."""

from collections.abc import Callable
from typing import Any

from gradkit.rules import Op, op


def with_identity_gradient(name: str) -> Callable[[Callable[..., Any]], Op]:
    """Registers a function that keeps its first input's shape and dtype. Others get no gradient."""

    def bprop(x: Any, *rest: Any, **_: Any) -> Any:
        *others, _out, dout = rest
        return dout, *[None] * len(others)

    def jvp(inputs: Any, tangents: Any, out: Any, **_: Any) -> Any:
        return tangents[0]

    def register(fn: Callable[..., Any]) -> Op:
        made = op(fn, name=name)
        made.def_bprop(bprop, surrogate=True)
        made.def_jvp(jvp)
        return made

    return register
