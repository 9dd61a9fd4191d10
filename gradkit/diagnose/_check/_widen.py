"""Run a program in float32 wherever it has a narrower float, such as bfloat16.

With 8 bits of precision, no step is both short enough for a function's curvature and long enough
for its rounding. But a rule's formula is as right or wrong in float32, where differences decide.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gradkit._core import Aval, Leaves, PyTree, Value, is_inexact, tree_like, wide_dtype, widened
from gradkit._jaxpr import (
    Call,
    Cond,
    Opaque,
    Rewriter,
    Scan,
    Solve,
    While,
    bind,
    kinds,
    nested,
)

_FOR_ANY_FLOAT = (kinds.PURE | kinds.HARMLESS | kinds.DATA_MOVEMENT | kinds.DEVICE_PUT) - (
    kinds.BITCAST | kinds.SCATTERS
)


class CannotWidenError(Exception):
    """The program has an operation that is tied to its dtype, such as a call to the host."""


def is_narrow(x: Value | Aval) -> bool:
    """Whether a value, or the type of one, is a float of fewer than 32 bits."""
    return hasattr(x, "dtype") and is_inexact(x) and wide_dtype(x.dtype) != x.dtype


def in_float32(fn: Callable[..., PyTree], *args: PyTree) -> Callable[..., PyTree]:
    """`fn` as it is traced on `args`, compiled to take, compute and return wider arrays.

    Its results have the values of `fn`'s, but not its custom derivatives.
    """
    program, result = jax.make_jaxpr(fn, return_shape=True)(*args)
    return jax.jit(lambda *wide: tree_like(result, _Widener().run(program, jax.tree.leaves(wide))))


def _has_narrow(eqn: JaxprEqn) -> bool:
    inner = (path[-1] for path in nested([eqn]))
    return any(is_narrow(atom.aval) for each in inner for atom in (*each.invars, *each.outvars))


def _wide_parameter(value: Any) -> Any:
    return wide_dtype(value) if isinstance(value, np.dtype) else value


class _Widener(Rewriter):
    def constant(self, value: Value, aval: Aval) -> Value:
        return widened(jax.numpy.asarray(value, aval.dtype)) if is_narrow(aval) else value

    def equation(self, args: list[Value]) -> Leaves:
        return super().equation(args) if _has_narrow(self.eqn) else bind(self.eqn, args)

    def primitive(self, args: list[Value]) -> Leaves:
        eqn, params = self.eqn, self.eqn.params
        if eqn in kinds.REDUCE_PRECISION:
            return args
        if eqn in kinds.SCATTER_ADD | kinds.SCATTER_SET:
            scatter = lax.scatter_add if eqn in kinds.SCATTER_ADD else lax.scatter
            into, indices, updates = args
            return [
                scatter(into, indices, updates, params["dimension_numbers"], mode=params["mode"])
            ]
        if eqn in _FOR_ANY_FLOAT | kinds.PRINTS:
            wide = {name: _wide_parameter(value) for name, value in params.items()}
            return bind(eqn.replace(params=wide), args)
        if any(is_narrow(atom.aval) for atom in eqn.invars) or eqn not in kinds.BITCAST:
            raise CannotWidenError
        return list(map(widened, bind(eqn, args)))  # random numbers are made from bits

    def call(self, call: Call, args: list[Value]) -> Leaves:
        return self.run(call.body, args)

    def scan(self, scan: Scan, args: list[Value]) -> Leaves:
        return scan.run_plain(partial(self.run, scan.body), args, 1)

    def while_loop(self, loop: While, args: list[Value]) -> Leaves:
        if loop.rows:
            raise CannotWidenError
        test_consts, consts, init = loop.inputs(args)
        return lax.while_loop(
            lambda carry: self.run(loop.test, [*test_consts, *carry])[0],
            lambda carry: self.run(loop.body, [*consts, *carry]),
            init,
        )

    def cond(self, cond: Cond, args: list[Value]) -> Leaves:
        if cond.platforms is not None:
            return self.run(cond.local_branch, args[1:])
        return lax.switch(args[0], [partial(self.run, body) for body in cond.branches], args[1:])

    def solve(self, solve: Solve, args: list[Value]) -> Leaves:
        return self.run(solve.solver, solve.solver_inputs(args))

    def opaque(self, opaque: Opaque, args: list[Value]) -> Leaves:
        raise CannotWidenError
