"""The forward rule that an exact backward rule implies."""

from typing import Any

import jax

from gradkit._core import Leaves, Value, is_inexact, merge, select
from gradkit.rules._attach import FlatFunction, FlatRule, Rules
from gradkit.rules._checks import filled
from gradkit.rules._precision import at_precision


def implied_jvp(forward: FlatFunction, rules: Rules) -> FlatRule:
    """The forward rule of an exact op, which `jax.hessian` needs.

    It is the bprop's transpose where JAX can form that, because the function itself may be
    opaque or unstable to differentiate. Otherwise it is the function's own derivative.
    """

    def jvp(inputs: Leaves, outs: Leaves, tangents: Leaves) -> list[Value]:
        perturbed, inexact = [t is not None for t in tangents], [is_inexact(out) for out in outs]
        point, direction, blank = (
            select(inputs, perturbed),
            select(tangents, perturbed),
            [None] * len(outs),
        )

        def backward(douts: list[Value]) -> list[Value]:
            assert rules.bprop is not None
            cotangents = rules.bprop(inputs, outs, merge(inexact, douts, blank))
            return filled(select(cotangents, perturbed), point)

        def function(*point: Any) -> list[Value]:
            return select(
                forward(*merge(perturbed, point, select(inputs, perturbed, False))), inexact
            )

        try:
            (douts,) = jax.linear_transpose(backward, select(outs, inexact))(direction)
        except (AssertionError, NotImplementedError, TypeError, ValueError):
            _, douts = jax.jvp(function, point, direction)
        return merge(inexact, douts, blank)

    return at_precision(rules.precision, jvp)
