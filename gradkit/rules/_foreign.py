"""Give rules to a call that is no op's: one of a JAX primitive, `custom_jvp` or `custom_vjp`."""

import copy
import warnings
from contextlib import suppress
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from gradkit._core import Leaves, Value
from gradkit._jaxpr import Path, bind, line_of, params_of
from gradkit.rules._attach import detached_call
from gradkit.rules._definition import Definition
from gradkit.rules._examples import by_example
from gradkit.rules._flat import FlatCall
from gradkit.rules._precision import product_precisions, traced_precision


class _ForeignCall(FlatCall):
    """The call that ends `path`. Its equation is the owner of its rules."""

    def __init__(self, path: Path, name: str, mixed_precision: bool):
        super().__init__(Definition(name, lambda *_: None, owner=path[-1]), {})
        self._path, self._precision = path, traced_precision(path[-1])
        self._precision_unknown = mixed_precision and not product_precisions(path[-1:])

    def cotangents(self, leaves: Leaves, outs: Leaves, douts: Leaves) -> list[Value]:
        return by_example(self._path, self._op.name, self._of_example, leaves, outs, douts)

    def _of_example(self, *args: Leaves) -> list[Value]:
        cotangents = super().cotangents(*args)
        if self._precision_unknown and self._uses_default_precision(*args):
            warnings.warn(
                f"override: the rule for {self._op.name} has a product with no precision of its "
                "own, and the function sets a precision for some of its products. JAX does not "
                f"record which held at {line_of(self._path)}, so the rule gets that of "
                "the overridden function's caller. Pass precision= in the rule.",
                stacklevel=2,
            )
        return cotangents

    def _uses_default_precision(self, *args: Leaves) -> bool:
        unset = copy.copy(self)
        unset._precision = None
        with suppress(jax.errors.JAXTypeError):  # the rule reads values, and cannot be traced
            program = jax.make_jaxpr(lambda: FlatCall.cotangents(unset, *args))()
            return None in product_precisions(program.jaxpr.eqns)
        return False


def count_constants(eqn: JaxprEqn) -> int:
    """How many of the first operands the function closes over. No rule gives them a gradient."""
    return params_of(eqn).get("num_consts", 0)


def detached_equation(eqn: JaxprEqn, args: Leaves) -> list[Value]:
    """The results of the call, ready for other rules."""
    count = count_constants(eqn)
    return detached_call(lambda *inputs: bind(eqn, [*args[:count], *inputs]), args[count:])


def swap_rule(
    path: Path,
    name: str,
    rule: Any,
    args: Leaves,
    outs: Leaves,
    mixed_precision: bool = False,
) -> list[Value]:
    """Gives the results of `detached_equation` a user's backward rule.

    Args:
        mixed_precision: Whether the program has products of a precision that is not in force.
    """
    inputs = args[count_constants(path[-1]) :]
    names = ["x"] if len(inputs) == 1 else [f"x{i}" for i in range(len(inputs))]
    flat = _ForeignCall(path, name, mixed_precision)
    given = flat.flat_inputs(dict(zip(names, inputs, strict=True)))
    leaves = flat.flat_outputs(outs[0] if len(outs) == 1 else tuple(outs))
    return flat.swap(rule, given, leaves)
