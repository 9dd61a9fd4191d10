"""Name the op and `linear=True` when JAX cannot transpose an op that is not declared linear."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp

from gradkit._core import Aval, Leaves, Value, is_inexact, merge, select
from gradkit._jaxpr import marker, trace
from gradkit.rules._rules import FlatFunction, Rules


def _not_linear_error(name: str, remedy: str | None = None) -> TypeError:
    remedy = remedy or (
        "If it is linear in its inputs, make it with linear=True, and its bprop serves as its "
        "transpose."
    )
    return TypeError(
        f"Op {name!r} is being transposed, as happens to the operator of a linear solver and to a "
        f"function that a jvp rule applies to tangents. {remedy}"
    )


def check_transposable(
    name: str,
    function: FlatFunction,
    types: Sequence[Aval],
    linear: Sequence[bool],
    used: Sequence[bool],
    *,
    remedy: str | None,
) -> None:
    """Raises if JAX is about to refuse to transpose the equations of an op's function."""

    def transposed(*inputs: Value) -> Any:
        others = select(inputs, linear, False)

        def part(*xs: Value) -> list[Value]:
            return select(function(*merge(linear, xs, others)), used)

        outs = part(*select(inputs, linear))
        return jax.linear_transpose(part, *select(inputs, linear))(list(map(jnp.zeros_like, outs)))

    # Other errors come of tracing the function so late, when a name that it uses may be gone.
    with suppress(NameError, jax.errors.JAXTypeError):
        try:
            trace(transposed, types)
        except (AssertionError, NotImplementedError, ValueError) as error:
            raise _not_linear_error(name, remedy) from error


def not_transposable(rules: Rules, outs: Leaves) -> list[Value]:
    """The results of an op, with a mark that refuses a transpose before JAX does."""
    traced = [isinstance(y, jax.core.Tracer) and is_inexact(y) for y in outs]
    if not any(traced):
        return list(outs)
    marked = not_linear_p.bind(*select(outs, traced), op=rules)
    return merge(traced, marked, select(outs, traced, False))


def _refuse_transpose(*_: Any, op: Rules) -> Any:
    raise _not_linear_error(op.name)


not_linear_p = marker(
    "gradkit_not_linear",
    jvp=lambda primals, tangents, op: (list(primals), list(tangents)),
    transpose=_refuse_transpose,
)
