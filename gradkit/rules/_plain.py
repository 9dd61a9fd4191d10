"""`gk.plain_jax`: the same function, with none of gradkit's primitives in its jaxpr.

The end of each op call becomes a `jax.custom_jvp` with the op's rule. Its function is left open to
differentiation, since up to JAX 0.10 a second derivative inside a scan falls back on that.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from gradkit._core import Leaves, Value, is_inexact, zero_cotangent
from gradkit._jaxpr import Call, PlainRewriter, kinds, traced_call
from gradkit.rules._attach import rules_of
from gradkit.rules._implied import transposed_jvp
from gradkit.rules._rules import Rules


def plain_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fn` made of JAX's own primitives, for libraries that read jaxprs, such as asdex.

    The values and the gradients stay the same. Ops become `jax.custom_jvp` functions, gradkit's
    loops become JAX's, and sparse products become gathers and scatters, so the speed and the bounds
    on memory are lost. Code that runs outside JAX has no such form, and is an error.

    Args:
        fn: Any function that JAX can trace. Its arguments need not be arrays.

    Example:
        >>> "gradkit" in str(jax.make_jaxpr(gk.plain_jax(gk.nn.relu))(1.0))
        False
    """
    if not callable(fn):
        raise TypeError(f"plain_jax takes a function, but got {fn!r}.")

    @functools.wraps(fn, updated=())
    def plain(*args: Any, **kwargs: Any) -> Any:
        program, rebuild = traced_call(lambda: fn(*args, **kwargs))
        return rebuild(_Plain().run(program, []))

    return plain


class _Plain(PlainRewriter):
    name = "plain_jax"

    def equation(self, args: list[Value]) -> Leaves:
        if (rules := rules_of(self.eqn)) is None:
            return super().equation(args)
        if self.eqn not in kinds.ATTACH:
            return self.run(Call(self.eqn).body, args)
        return _with_custom_jvp(rules, args[: rules.num_inputs], args[rules.num_inputs :])


def _with_custom_jvp(rules: Rules, inputs: Leaves, outs: Leaves) -> list[Value]:
    def function(inputs: Leaves, outs: Leaves) -> list[Value]:
        if not rules.surrogate:
            return list(outs)
        # A reader that follows the values would miss what a surrogate's gradient depends on. So a
        # zero with that gradient is added to them.
        point, outs = lax.stop_gradient((inputs, outs))
        terms = _tangents(rules, point, outs, [x if is_inexact(x) else None for x in inputs])
        return [
            y if t is None else y + jnp.where(jnp.isfinite(t), t - lax.stop_gradient(t), 0)
            for y, t in zip(outs, terms, strict=True)
        ]

    def jvp(primals: Any, tangents: Any) -> tuple[Leaves, Leaves]:
        outs = call(*primals)
        given = [
            None if isinstance(t, SymbolicZero) or not is_inexact(t) else t for t in tangents[0]
        ]
        pairs = zip(outs, _tangents(rules, primals[0], outs, given), strict=True)
        return outs, [zero_cotangent(y) if dy is None else dy for y, dy in pairs]

    function.__name__ = rules.name
    call: Any = jax.custom_jvp(function)
    call.defjvp(jvp, symbolic_zeros=True)
    return call(list(inputs), list(outs))


def _tangents(rules: Rules, inputs: Leaves, outs: Leaves, tangents: Leaves) -> list[Value]:
    """The results' tangents, by a rule whose transpose is the op's own gradient."""
    perturbed = tuple(tangent is not None for tangent in tangents)
    if not any(perturbed) or not any(map(is_inexact, outs)):
        return [None] * len(outs)
    rules = rules if rules.only_for is None else rules.only_for(perturbed)
    if rules.bprop is None or not (rules.surrogate or rules.reverse_only):
        return plain_jax(rules.jvp)(inputs, outs, tangents)
    try:
        return plain_jax(transposed_jvp(rules))(inputs, outs, tangents)
    except TypeError as error:
        raise TypeError(
            f"plain_jax: the backward rule of {rules.name!r} is not linear in dout, or cannot be "
            "transposed, so no program of JAX's own primitives shows its gradient. Leave the op "
            "out of the function."
        ) from error
