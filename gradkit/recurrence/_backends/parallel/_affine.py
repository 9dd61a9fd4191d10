"""Recognise a recurrence that is affine in its state, and apply its linear part.

Derivatives are of no use here: integers have none, and those of a `stop_gradient` are not the
coefficients that the values follow.
"""

from collections.abc import Container, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from gradkit._core import is_inexact
from gradkit._jaxpr import Atom, Graph, aval_of, bind, kinds, name_of

# These are linear in all their operands together.
_SUMS = (
    kinds.ADDS
    | kinds.COMPLEX
    | kinds.CONCATENATE
    | kinds.IDENTITIES
    | kinds.PAD
    | kinds.STACK
    | kinds.SUB
)
# These are linear in their first operand.
_MAPS = (
    kinds.VIEWS
    | kinds.COMPLEX_PARTS
    | kinds.CUMULATIVE_SUM
    | kinds.DYNAMIC_SLICE
    | kinds.NEG
    | kinds.REDUCE_SUM
    | kinds.RESHARDS
    | kinds.REVERSE
    | kinds.SLICE
    | kinds.SPLIT
    | kinds.TILE
    | kinds.UNSTACK
)


def nonlinearity(eqns: Sequence[JaxprEqn], state: Sequence[Var]) -> str | None:
    """What keeps the results of `eqns` from being affine in `state`, or None."""
    linear = set(state)
    for eqn in eqns:
        used = {i for i, atom in enumerate(eqn.invars) if isinstance(atom, Var) and atom in linear}
        if eqn in kinds.MUL | kinds.DOT and len(used) > 1:
            return "multiplies the carry by itself"
        if not all(i in _terms(eqn) for i in used) and eqn not in kinds.MUL | kinds.DOT:
            return f"applies {name_of(eqn)} to the carry"
        linear.update(eqn.outvars)
    return None


def linear_part(
    graph: Graph, eqns: Sequence[JaxprEqn], probe: dict[Var, Array], env: dict[Var, Array]
) -> dict[Var, Array]:
    """The results of affine `eqns` on the state `probe`, with all that they add to it left out."""
    linear = dict(probe)
    for eqn in eqns:
        args = []
        for i, atom in enumerate(eqn.invars):
            if isinstance(atom, Var) and atom in linear:
                args.append(linear[atom])
            else:
                (value,) = graph.compute([atom], env)
                args.append(lax.full_like(value, 0) if i in _terms(eqn) else value)
        linear.update(zip(eqn.outvars, bind(eqn, args), strict=True))
    return linear


def _terms(eqn: JaxprEqn) -> Container[int]:
    """The operands in which `eqn` is linear, taken together. The others are its coefficients."""
    if eqn in _SUMS:
        return range(len(eqn.invars))
    if eqn in kinds.SELECT:
        return range(1, len(eqn.invars))
    if eqn in kinds.DYNAMIC_UPDATE_SLICE:
        return (0, 1)
    if eqn in kinds.SCATTER_SET | kinds.SCATTER_ADD:
        return (0, 2)
    if eqn in kinds.CAST:
        return (0,) if _precision(eqn.invars[0]) == _precision(eqn.outvars[0]) else ()
    if eqn in kinds.DIV:
        return (0,) if is_inexact(eqn.outvars[0].aval) else ()
    if eqn in kinds.GATHER:  # an index out of range adds the fill value, which is NaN by default
        return () if eqn.params["fill_value"] else (0,)
    return (0,) if eqn in _MAPS else ()


def _precision(var: Atom) -> jnp.dtype:
    """The dtype of `var`, or of its real part."""
    return jnp.finfo(aval_of(var).dtype).dtype if is_inexact(var.aval) else aval_of(var).dtype
