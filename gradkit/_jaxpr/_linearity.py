"""Find what keeps a program from being linear.

`jax.linear_transpose` refuses a nonlinear primitive, but accepts an added constant, and then gives
the transpose of the linear part alone.
"""

from collections.abc import Sequence
from enum import IntEnum

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from gradkit._core import Aval, Value, is_inexact
from gradkit._jaxpr._compat import kinds
from gradkit._jaxpr._compat.conventions import is_reference, name_of
from gradkit._jaxpr._control_flow import Call, Opaque, Solve
from gradkit._jaxpr._interpreter import Analysis

_BILINEAR = kinds.PRODUCTS | kinds.MUL | kinds.DIV


class NotLinearError(Exception):
    """Says how a program fails to be linear."""


class AffineError(NotLinearError):
    """The program adds a constant, which `jax.linear_transpose` would not refuse."""


class _Degree(IntEnum):
    """How a value depends on the program's inputs."""

    ZERO = 0
    CONSTANT = 1
    LINEAR = 2


def check_linear(program: ClosedJaxpr) -> None:
    """Raises if the program adds a constant to its inputs, or multiplies or compares them.

    Other nonlinear primitives have no transpose, so JAX refuses them itself.
    """
    if _Degree.CONSTANT in _Linearity().run(program, [_Degree.LINEAR] * len(program.in_avals)):
        raise AffineError("it is affine: it returns a value that does not depend on dout")


class _Linearity(Analysis[_Degree]):
    def constant(self, value: Value, aval: Aval) -> _Degree:
        unreadable = isinstance(value, jax.core.Tracer) or is_reference(aval)
        if unreadable or jnp.issubdtype(aval.dtype, jax.dtypes.extended):
            return _Degree.CONSTANT
        return _Degree.CONSTANT if np.asarray(value).any() else _Degree.ZERO

    def join(self, facts: Sequence[_Degree]) -> _Degree:
        if _Degree.LINEAR in facts and _Degree.CONSTANT in facts:
            raise AffineError("it is affine: it mixes dout with a value that does not depend on it")
        return max(facts, default=_Degree.CONSTANT)

    def primitive(self, args: list[_Degree]) -> Sequence[_Degree]:
        eqn = self.eqn
        if eqn in kinds.JOINTLY_LINEAR:
            floats = [x for x, atom in zip(args, eqn.invars, strict=True) if is_inexact(atom.aval)]
            degree = self.join(floats or args)
        elif eqn in _BILINEAR:
            if args[1] is _Degree.LINEAR and (args[0] is _Degree.LINEAR or eqn in kinds.DIV):
                raise self._nonlinear()
            degree = _Degree.LINEAR if _Degree.LINEAR in args else min(args)
        else:
            degree = max([_Degree.CONSTANT, *args])
        if degree is _Degree.LINEAR and not all(is_inexact(var.aval) for var in eqn.outvars):
            raise self._nonlinear()
        return [degree] * len(eqn.outvars)

    def call(self, call: Call, args: list[_Degree]) -> Sequence[_Degree]:
        # An op that is declared linear may compute its result in any way.
        if self.eqn in kinds.SEALED:
            return [max([_Degree.CONSTANT, *args])] * len(self.eqn.outvars)
        return super().call(call, args)

    def solve(self, solve: Solve, args: list[_Degree]) -> Sequence[_Degree]:
        # A solve is linear in its right-hand side, although an iterative solver is not.
        if _Degree.LINEAR in args[: solve.num_consts]:
            raise self._nonlinear()
        return [self.join(args[solve.num_consts :])] * len(self.eqn.outvars)

    def opaque(self, opaque: Opaque, args: list[_Degree]) -> Sequence[_Degree]:
        if opaque.body is not None:
            return self.run(opaque.body, args)
        if _Degree.LINEAR in args and self.eqn not in kinds.LINEAR_CALL:
            raise NotLinearError(
                f"it passes dout to {name_of(self.eqn)}, whose program gradkit cannot check"
            )
        return self.primitive(args)

    def _nonlinear(self) -> NotLinearError:
        return NotLinearError(f"it is nonlinear: it applies {name_of(self.eqn)} to dout")
