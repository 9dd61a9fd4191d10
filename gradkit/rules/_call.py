"""One call of an op: flatten its arguments, and hand JAX the rules that it has right now."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax

from gradkit._core import Leaves, Value
from gradkit._jaxpr import Scope, is_tracing
from gradkit.rules._attach import with_rules
from gradkit.rules._closures import holds_tracer, is_being_opened, partial_functions
from gradkit.rules._definition import Definition  # pickles also look for it in this module
from gradkit.rules._flat import FlatCall
from gradkit.rules._linear import call_linear
from gradkit.rules._registry import is_reserved
from gradkit.rules._reverse_only import reverse_only
from gradkit.rules._rules import FlatFunction, Rules
from gradkit.rules._saved import Saving
from gradkit.rules._transposes import check_transposable, not_transposable


def call(definition: Definition, inputs: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """Runs an op on its positional `inputs`, given by name."""
    flat = FlatCall(definition, attributes)
    leaves = flat.flat_inputs(inputs)
    functions = [definition.fn, definition.forward, definition.bprop, definition.jvp]
    held = [functions, partial_functions(list(inputs.values())), attributes, flat.constants]
    has_closure, is_nested = holds_tracer(held), is_being_opened(definition.owner)
    if definition.linear:
        # If the op's own bprop makes this call, the outer call has the rules for it.
        if is_nested or not is_tracing():
            return flat.output(flat.forward(*leaves))
        has_jvp = definition.jvp is not None
        return flat.output(call_linear(flat.forward, flat.rules(), leaves, has_closure, has_jvp))
    forward, rules, leaves, saving = flat.prepared(
        flat.forward, leaves, has_closure and not is_nested
    )
    # An error may advise `linear=True` only where the user can follow that advice.
    may_be_linear = not (definition.surrogate or saving or is_reserved(definition.name))
    if definition.jvp or not definition.bprop:
        if may_be_linear:
            types, remedy = list(map(jax.typeof, leaves)), definition.transpose_remedy
            check = partial(check_transposable, rules.name, forward, types, remedy=remedy)
            rules = replace(rules, before_transpose=check)
        return flat.output(with_rules(forward, rules, leaves))
    outs = _with_custom_vjp(forward, rules, leaves, saving)
    return flat.output(not_transposable(rules, outs) if may_be_linear else outs)


def _with_custom_vjp(
    forward: FlatFunction, rules: Rules, leaves: Leaves, saving: Saving | None
) -> list[Value]:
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
    if saving is None:
        carrier.defvjp(fwd, bwd)
    else:
        carrier.defvjp(saving.with_pullback, lambda pullback, douts: tuple(pullback(douts)))
    return carrier(*reverse_only(forward, rules, leaves))
