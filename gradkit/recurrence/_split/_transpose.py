"""The backward loop: a linear loop's transpose."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from gradkit._jaxpr import Loop, evaluate, merge, select
from gradkit.recurrence._split._sums import widen


def transposed(
    loop: Loop, linear: Sequence[bool], nonzero: Sequence[bool], *args: Any
) -> list[Any]:
    """Cotangents of a loop's `linear` inputs, from (*other inputs, *`nonzero` cotangents)."""
    linear_consts, linear_carry, linear_xs = loop.inputs(linear)
    const_avals, carry_avals, x_avals = loop.inputs(loop.body.in_avals)
    count = linear.count(False)
    consts, _, xs = loop.inputs(merge(linear, [None] * len(linear), args[:count]))
    d_carry, d_ys = loop.outputs(merge(nonzero, args[count:], [None] * len(nonzero)))
    wanted_avals = select(const_avals, linear_consts)
    inputs = (wanted_avals, carry_avals, select(x_avals, linear_xs))

    def backward(state: Any, step_inputs: Any) -> Any:
        (sums, d_carry), (x, d_y) = state, step_inputs

        def forward(linear_const: list[Any], carry: list[Any], linear_x: list[Any]) -> Any:
            all_consts = merge(linear_consts, linear_const, select(consts, linear_consts, False))
            carry, y = loop.outputs(
                evaluate(loop.body, [*all_consts, *carry, *merge(linear_xs, linear_x, x)])
            )
            return carry, select(y, nonzero[loop.num_carry :])

        d_consts, d_carry, d_x = jax.linear_transpose(forward, *inputs)((d_carry, d_y))
        # In bfloat16 a running sum stops growing at 256 times its terms.
        return ([total + widen(d) for total, d in zip(sums, d_consts, strict=True)], d_carry), d_x

    sums = [widen(_zeros(aval)) for aval in wanted_avals]
    d_carry = [
        _zeros(aval) if d is None else d for d, aval in zip(d_carry, carry_avals, strict=True)
    ]
    (sums, d_carry), d_xs = lax.scan(
        backward,
        (sums, d_carry),
        (select(xs, linear_xs, False), select(d_ys, nonzero[loop.num_carry :])),
        loop.length,
        not loop.reverse,
        loop.unroll,
    )
    d_consts = [
        jnp.astype(total, aval.dtype) for total, aval in zip(sums, wanted_avals, strict=True)
    ]
    return [*d_consts, *select(d_carry, linear_carry), *d_xs]


def _zeros(aval: Any) -> Any:
    return ad.zeros_like_aval(aval)
