"""Find what a backward step gives for a finished row, whose cotangents are zeros.

A derivative is linear, so it gives zeros. A custom rule need not be. One that normalises its
cotangent gives NaN, and one that adds a penalty's gradient gives a number.
"""

from collections.abc import Sequence
from enum import IntEnum

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from gradkit._core import Aval, Value, is_inexact
from gradkit._jaxpr import Analysis, Opaque, Solve, is_reference, kinds

_LINEAR = kinds.JOINTLY_LINEAR | kinds.DATA_MOVEMENT | kinds.GATHER | kinds.REDUCE_SUM


class Response(IntEnum):
    """How a value depends on the cotangents. The first two are zero wherever those are."""

    ZERO = 0
    LINEAR = 1
    NONLINEAR = 2  # zero or NaN, as after clipping or normalising
    OFFSET = 3  # it has a term that does not depend on them


def responses(undo: ClosedJaxpr, num_cotangents: int) -> list[Response]:
    """The response of what a `Reversal`'s `undo` adds to each of its sums."""
    count = len(undo.out_avals)
    args = [Response.OFFSET] * (len(undo.in_avals) - count) + [Response.LINEAR] * num_cotangents
    outs = _Responses().run(undo, args + [Response.ZERO] * (count - num_cotangents))
    return outs[num_cotangents:]


class _Responses(Analysis[Response]):
    def constant(self, value: Value, aval: Aval) -> Response:
        readable = not (isinstance(value, jax.core.Tracer) or is_reference(aval))
        zero = readable and is_inexact(aval) and not np.asarray(value).any()
        return Response.ZERO if zero else Response.OFFSET

    def join(self, facts: Sequence[Response]) -> Response:
        return max(facts, default=Response.OFFSET)

    def primitive(self, args: list[Response]) -> Sequence[Response]:
        eqn = self.eqn
        floats = [x for x, atom in zip(args, eqn.invars, strict=True) if is_inexact(atom.aval)]
        factors = [x for x in args if x in (Response.LINEAR, Response.NONLINEAR)]
        if eqn in kinds.SELECT and args[0] is Response.NONLINEAR:
            fact = Response.NONLINEAR
        elif eqn in _LINEAR:
            fact = self.join(floats or args)
        elif eqn in kinds.PRODUCTS | kinds.MUL and len(factors) < 2:
            fact = min(args)
        elif eqn in kinds.DIV and args[1] not in factors:
            fact = args[0]
        elif factors:
            fact = Response.NONLINEAR
        else:
            # An array of zeros may be the first cotangent of an inner loop. The 0 in relu is not.
            pairs = zip(args, eqn.invars, strict=True)
            fact = min(
                (x for x, atom in pairs if not isinstance(atom, Literal)), default=Response.OFFSET
            )
        return [fact] * len(eqn.outvars)

    def solve(self, solve: Solve, args: list[Response]) -> Sequence[Response]:
        return [self.join(args[solve.num_consts :])] * len(self.eqn.outvars)

    def opaque(self, opaque: Opaque, args: list[Response]) -> Sequence[Response]:
        return self.primitive(args) if opaque.body is None else self.run(opaque.body, args)
