"""One call of an op: flatten its arguments, and hand JAX the rules that it has right now."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax

from gradkit._core import Leaves, Value
from gradkit._jaxpr import Scope, is_tracing
from gradkit.rules._attach import FlatFunction, Rules, with_rules
from gradkit.rules._closures import holds_tracer, with_closures_opened
from gradkit.rules._flat import Definition, FlatCall  # pickles look for `Definition` here too
from gradkit.rules._implied import implied_jvp
from gradkit.rules._linear import call_linear, check_transposable, not_transposable
from gradkit.rules._registry import is_reserved
from gradkit.rules._reverse_only import reverse_only


def call(definition: Definition, inputs: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """Runs an op on its positional `inputs`, given by name."""
    flat = FlatCall(definition, attributes)
    forward: FlatFunction = flat.forward
    leaves = flat.flat_inputs(inputs)
    rules = flat.rules(len(leaves))
    functions = [definition.fn, definition.bprop, definition.jvp]
    has_closure, has_jvp = (
        holds_tracer([functions, attributes, flat.constants]),
        bool(definition.jvp),
    )
    if definition.linear:
        if not is_tracing():
            return flat.output(forward(*leaves))
        return flat.output(call_linear(forward, rules, leaves, has_closure, has_jvp))
    if has_closure:
        forward, rules, leaves = with_closures_opened(forward, rules, leaves, has_jvp)
    # An error may advise `linear=True` only where the user can follow that advice.
    may_be_linear = not (definition.surrogate or is_reserved(definition.name))
    if definition.jvp or not definition.bprop:
        if may_be_linear:
            check = partial(check_transposable, rules.name, forward, list(map(jax.typeof, leaves)))
            rules = replace(rules, before_transpose=check)
        return flat.output(with_rules(forward, rules, leaves))
    if not definition.surrogate:
        rules = replace(rules, jvp=implied_jvp(forward, rules), reverse_only=False, implied=True)
    outs = _with_custom_vjp(forward, rules, leaves)
    return flat.output(not_transposable(rules.name, outs) if may_be_linear else outs)


def _with_custom_vjp(forward: FlatFunction, rules: Rules, leaves: Leaves) -> list[Value]:
    def run(*leaves: Any) -> list[Value]:
        with Scope.CARRIER.enter():  # where passes over the program find the rules
            return with_rules(forward, rules, leaves)

    def fwd(*leaves: Any) -> Any:
        # A second derivative differentiates this call, and must meet the rule again.
        outs = with_rules(forward, rules, leaves)
        return outs, (leaves, outs)

    def bwd(saved: Any, douts: Leaves) -> tuple[Any, ...]:
        assert rules.bprop is not None
        return tuple(rules.bprop(saved[0], saved[1], douts))

    run.__name__ = run.__qualname__ = rules.name
    carrier = jax.custom_vjp(run)
    carrier.defvjp(fwd, bwd)
    return carrier(*reverse_only(rules.name, leaves))
