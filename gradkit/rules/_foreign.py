"""Give rules to a call that is no op's: one of a JAX primitive, `custom_jvp` or `custom_vjp`."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from gradkit._jaxpr import bind
from gradkit.rules._attach import detached_call
from gradkit.rules._call import Definition, FlatCall


def count_constants(eqn: JaxprEqn) -> int:
    """How many of the first operands the function closes over. No rule gives them a gradient."""
    return eqn.params.get("num_consts", 0)


def detached_equation(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """The results of the call, ready for other rules."""
    count = count_constants(eqn)
    return detached_call(lambda *inputs: bind(eqn, [*args[:count], *inputs]), args[count:])


def swap_rule(
    eqn: JaxprEqn, name: str, rule: Any, args: Sequence[Any], outs: Sequence[Any]
) -> list[Any]:
    """Gives the results of `detached_equation` a user's backward rule, whose owner is `eqn`."""
    inputs = args[count_constants(eqn) :]
    names = ["x"] if len(inputs) == 1 else [f"x{i}" for i in range(len(inputs))]
    definition = Definition(name, lambda *_: None, owner=eqn)
    flat = FlatCall(definition, {})
    given = flat.flat_inputs(dict(zip(names, inputs, strict=True)))
    leaves = flat.flat_outputs(outs[0] if len(outs) == 1 else tuple(outs))
    return flat.swap(rule, given, leaves)
