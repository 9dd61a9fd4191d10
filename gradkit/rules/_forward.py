"""Forward mode through functions that have only a backward rule.

A backward rule is a linear map from the cotangents of the results to those of the inputs, so its
transpose is the forward rule that agrees with it. `forward_mode` traces the function, and gives
each call that lacks a forward rule that transpose, once the rule is checked to be linear.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from gradkit._core import Leaves, Value, is_inexact, merge, select, zero_cotangent
from gradkit._jaxpr import (
    Path,
    Replacer,
    bind,
    traced_call,
)
from gradkit.rules._attach import attach, lacks_jvp, on_rules, rules_of
from gradkit.rules._foreign import count_constants, detached_equation, swap_rule
from gradkit.rules._implied import transposed_jvp
from gradkit.rules._precision import at_precision, traced_precision
from gradkit.rules._reverse_only import reverse_only_p
from gradkit.rules._rules import Rules
from gradkit.rules._targets import label
from gradkit.rules._transposes import not_linear_p
from gradkit.rules._unreached import missed_custom_vjps

# These stand round an op's `custom_vjp`, and refuse what it cannot do.
_MARKS = (reverse_only_p, not_linear_p)


def forward_mode(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `jax.jvp`, `jacfwd` and `hessian` pass through every `custom_vjp` in a function.

    Each `custom_vjp`, and each op that has only a bprop, gets the transpose of its backward rule
    as its forward rule, so the two modes agree. If a rule is not linear in `dout`, forward mode
    through it raises a `TypeError` that names it.

    Args:
        fn: Any function that JAX can trace. Its arguments need not be arrays.

    Returns:
        A function with the same arguments and values as `fn`.

    Example:
        >>> halve = jax.custom_vjp(lambda x: x)
        >>> halve.defvjp(lambda x: (x, None), lambda _, dout: (dout / 2,))
        >>> print(jax.jacfwd(gk.forward_mode(halve))(3.0))
        0.5
    """
    if not callable(fn):
        raise TypeError(f"forward_mode takes a function, but got {fn!r}.")

    @functools.wraps(fn, updated=())
    def in_both_modes(*args: Any, **kwargs: Any) -> Any:
        program, rebuild = traced_call(lambda: fn(*args, **kwargs))
        for sentence in missed_custom_vjps(program):
            warnings.warn(f"forward_mode: {sentence}", stacklevel=2)
        return rebuild(Replacer("forward_mode", _stops_jvp, _with_jvp).run(program, []))

    return in_both_modes


def _stops_jvp(eqn: JaxprEqn) -> bool:
    return eqn.primitive in _MARKS or lacks_jvp(eqn)


def _with_jvp(path: Path, args: Leaves) -> list[Value]:
    eqn = path[-1]
    if eqn.primitive in _MARKS:
        return list(args)
    if rules_of(eqn) is not None:
        return on_rules(eqn, args, lambda old, inputs, outs: attach(_completed(old), inputs, outs))

    def bprop(wanted: Sequence[bool], inputs: Leaves, outs: Leaves, douts: Leaves) -> list[Value]:
        perturbed = [i >= count_constants(eqn) and flag for i, flag in enumerate(wanted)]
        fixed = select(inputs, perturbed, False)
        _, pullback = jax.vjp(
            lambda *xs: bind(eqn, merge(perturbed, xs, fixed)), *select(inputs, perturbed)
        )
        given = [zero_cotangent(y) if dy is None else dy for y, dy in zip(outs, douts, strict=True)]
        return merge(perturbed, pullback(given), [None] * len(inputs))

    name, precision = label(eqn) or "custom_vjp", traced_precision(eqn)
    count, swap = len(args), functools.partial(swap_rule, path, name)

    # With `symbolic_zeros` a rule sees which inputs are perturbed, and Equinox's refuse some.
    def only_for(perturbed: Sequence[bool]) -> Rules:
        rule = at_precision(precision, functools.partial(bprop, perturbed))
        rules = Rules(name, count, rule, rule, owner=eqn, swap=swap, precision=precision)
        return _completed(replace(rules, reverse_only=True))

    rules = replace(only_for(list(map(is_inexact, args))), only_for=only_for)
    return attach(rules, args, detached_equation(eqn, args))


def _completed(rules: Rules) -> Rules:
    """The same rules, with the bprop's transpose as the jvp if they have none."""
    assert rules.bprop is not None
    bprop = forward_mode(rules.bprop)  # a Hessian differentiates the rule, and whatever it calls
    rules = replace(rules, bprop=bprop, derivative=None)
    if not (rules.reverse_only or rules.implied):
        return rules
    return replace(rules, jvp=transposed_jvp(rules), reverse_only=False, implied=False)
