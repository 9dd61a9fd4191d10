"""Say which iteration of a while loop an equation of its gradient belongs to.

The backward pass runs the iterations out of order, and some of them several times. So the carry
passes through an identity that also takes the iteration's number, and so do its derivatives.
"""

from typing import Any

from gradkit._core import Leaves, Value
from gradkit._jaxpr import define, is_zero


def at_step(x: Value, count: Value, site: int) -> Value:
    """`x`, marked as a value of the loop `site` after `count` iterations."""
    return step_mark_p.bind(x, count, site=site)


def _jvp(primals: Leaves, tangents: Leaves, *, site: int) -> tuple[Value, Value]:
    return at_step(primals[0], primals[1], site), at_step(tangents[0], primals[1], site)


def _transpose(cotangent: Value, _: Value, count: Value, *, site: int) -> list[Any]:
    return [cotangent if is_zero(cotangent) else at_step(cotangent, count, site), None]


step_mark_p = define(
    "gradkit_step_mark",
    impl=lambda x, count, site: x,
    abstract_eval=lambda x, count, site: x,
    jvp=_jvp,
    transpose=_transpose,
    multiple_results=False,
)
