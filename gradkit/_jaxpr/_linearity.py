"""Find what keeps a program from being linear. `jax.linear_transpose` lets an added constant by."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from gradkit._jaxpr._loop import Loop
from gradkit._jaxpr._walk import inline

_Kind = Enum("_Kind", "ZERO CONSTANT LINEAR")

# Linear in their floating-point operands together; integer operands only choose among them.
_SUMS = frozenset(
    "add add_any broadcast_in_dim complex concatenate convert_element_type copy"
    " dynamic_update_slice neg pad pvary reshape scatter scatter-add select_n slice squeeze stack"
    " sub transpose".split()
)
_PRODUCTS = frozenset({"conv_general_dilated", "div", "dot_general", "mul"})


class NotLinearError(Exception):
    """Says how a program fails to be linear."""


class AffineError(NotLinearError):
    """The one way that `jax.linear_transpose` does not refuse."""


def check_linear(program: ClosedJaxpr) -> None:
    """Raises if the program adds a constant to its inputs, or multiplies or compares them.

    Other nonlinear primitives have no transpose, so JAX refuses them itself.
    """
    if _Kind.CONSTANT in _kinds(program, [_Kind.LINEAR] * len(program.in_avals)):
        raise AffineError("it is affine: it returns a value that does not depend on dout")


def _kinds(program: ClosedJaxpr, inputs: Sequence[_Kind]) -> list[_Kind]:
    program = inline(program, keep_rules=False)
    jaxpr = program.jaxpr
    env = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*map(_known, program.consts), *inputs], strict=True)
    )

    def read(atoms: Sequence[Any]) -> list[_Kind]:
        return [_known(atom.val) if isinstance(atom, Literal) else env[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        env.update(zip(eqn.outvars, _results(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _known(value: Any) -> _Kind:
    if isinstance(value, jax.core.Tracer) or jnp.issubdtype(
        jax.typeof(value).dtype, jax.dtypes.extended
    ):
        return _Kind.CONSTANT
    return _Kind.CONSTANT if np.asarray(value).any() else _Kind.ZERO


def _results(eqn: JaxprEqn, kinds: list[_Kind]) -> list[_Kind]:
    name = eqn.primitive.name
    if _Kind.LINEAR in kinds and name == "cond":
        branches = (_kinds(branch, kinds[1:]) for branch in eqn.params["branches"])
        return list(map(_sum, zip(*branches, strict=True)))
    if _Kind.LINEAR in kinds and name in ("scan", "gradkit_scan"):
        return _scan(Loop.of(eqn.params), kinds)
    if name in _SUMS:
        floats = [kind for kind, x in zip(kinds, eqn.invars, strict=True) if _is_float(x)]
        kind = _sum(floats or kinds)
    elif name in _PRODUCTS:
        if kinds[1] is _Kind.LINEAR and (kinds[0] is _Kind.LINEAR or name == "div"):
            raise NotLinearError(f"it is nonlinear: it applies {name} to dout")
        kind = (
            _Kind.LINEAR
            if _Kind.LINEAR in kinds
            else _Kind.ZERO
            if _Kind.ZERO in kinds
            else _Kind.CONSTANT
        )
    else:
        kind = _Kind.LINEAR if _Kind.LINEAR in kinds else _Kind.CONSTANT
    if kind is _Kind.LINEAR and not all(map(_is_float, eqn.outvars)):
        raise NotLinearError(f"it is nonlinear: it applies {name} to dout")
    return [kind] * len(eqn.outvars)


def _is_float(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _sum(kinds: Sequence[_Kind]) -> _Kind:
    if _Kind.LINEAR in kinds and _Kind.CONSTANT in kinds:
        raise AffineError("it is affine: it mixes dout with a value that does not depend on it")
    return max(kinds, key=lambda kind: kind.value, default=_Kind.CONSTANT)


def _scan(loop: Loop, kinds: list[_Kind]) -> list[_Kind]:
    consts, carry, xs = loop.inputs(kinds)
    while True:
        after, ys = loop.outputs(_kinds(loop.body, [*consts, *carry, *xs]))
        joined = list(map(_sum, zip(carry, after, strict=True)))
        if joined == carry:
            return [*carry, *ys]
        carry = joined
