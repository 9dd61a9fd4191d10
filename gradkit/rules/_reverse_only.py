"""Name the op and the remedy when forward mode meets an op that `jax.custom_vjp` carries.

JAX's own refusal names neither, and under `jit` it comes while lowering, where no caller can catch
it. So the op's inputs pass through an identity whose derivative can be transposed but not run. That
derivative stands just before JAX's own in the program, and so is refused first.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from gradkit._core import Aval, Leaves, Value, is_inexact, merge, select
from gradkit._jaxpr import (
    define,
    is_linear_input,
    is_zero,
    marker,
    trace,
    uses_custom_vjp3,
    uses_remat3,
)
from gradkit.rules._implied import other_remedies, transposed_jvp
from gradkit.rules._rules import FlatFunction, FlatRule, Rules


def forward_refusal(function: FlatFunction, rules: Rules, types: Sequence[Aval]) -> FlatRule:
    """The jvp of a call that has none, with inputs of these types."""

    def refuse(*_: Any) -> list[Value]:
        if rules.bprop is None:
            raise NotImplementedError(
                f"Op {rules.name!r} is being differentiated, but has no backward rule. Give "
                "it one with def_bprop, or call it on stop_gradient of its arguments."
            )
        raise TypeError(
            f"Op {rules.name!r} has a surrogate bprop and no forward rule, which forward-mode "
            f"differentiation needs. {_remedies(function, rules, types)}"
        )

    return refuse


def _remedies(function: FlatFunction, rules: Rules, types: Sequence[Aval]) -> str:
    """What to do about a missing forward rule. `gk.forward_mode` is tried before it is named."""

    def attempt(*inputs: Value) -> list[Value]:
        tangents = [x if is_inexact(x) else None for x in inputs]
        return jax.tree.leaves(transposed_jvp(rules)(inputs, function(*inputs), tangents))

    try:
        trace(attempt, types)
    except Exception:  # a user's rule can fail in any way
        return other_remedies(rules)
    return (
        "Differentiate gk.forward_mode(fn) in place of fn. If the op is called by the rule of "
        "another function, apply it to the function that the rule calls."
    )


def reverse_only(function: FlatFunction, rules: Rules, inputs: Leaves) -> list[Value]:
    """The `inputs` of an op, unchanged, with a derivative in reverse mode alone."""
    traced = [isinstance(x, jax.core.Tracer) and is_inexact(x) for x in inputs]
    # With both flags, a checkpoint uses up the custom_vjp and would leave the mark behind, which
    # would then refuse a Hessian. JAX's own refusal has to do.
    if not any(traced) or (uses_remat3() and uses_custom_vjp3()):
        return list(inputs)
    types = list(map(jax.typeof, inputs))

    def refuse(*_: Any) -> list[Value]:
        raise TypeError(
            f"Op {rules.name!r} has a bprop and no forward rule, so it is a custom_vjp function, "
            "which JAX refuses in forward-mode differentiation (jvp, jacfwd). "
            + _remedies(function, rules, types)
        )

    # One equation for all the inputs, so that a derivative uses it up when it does the custom_vjp.
    marked = reverse_only_p.bind(*select(inputs, traced), op=replace(rules, jvp=refuse))
    return merge(traced, marked, select(inputs, traced, False))


def _refuse(*_: Any, op: Rules) -> Any:
    return op.jvp([], [], [])


def _jvp(primals: Leaves, tangents: Leaves, *, op: Rules) -> Any:
    # The primals lose the mark: forward over reverse mode, as in jax.hessian, meets no custom_vjp.
    nonzero = [not is_zero(tangent) for tangent in tangents]
    refused = _tangent_p.bind(*select(tangents, nonzero), op=op)
    return list(primals), merge(nonzero, refused, select(tangents, nonzero, False))


def _transpose(cotangents: Leaves, *args: Any, op: Rules) -> list[Value]:
    return [d if is_linear_input(x) else None for d, x in zip(cotangents, args, strict=True)]


reverse_only_p = marker("gradkit_reverse_only", jvp=_jvp)
_tangent_p = define(
    "gradkit_no_tangent",
    impl=_refuse,
    abstract_eval=lambda *avals, op: list(avals),
    jvp=_refuse,
    transpose=_transpose,
    batch=_refuse,
    is_high=uses_custom_vjp3,
)
