"""Run a thin product on the kernel of native/dense.cc, with its weight packed once."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from gradkit._jaxpr import varying, varying_axes
from gradkit.recurrence._split._step import aval_of

_PANEL = 16  # as in native/dense.cc


def can_pack(eqn: JaxprEqn) -> bool:
    """Whether the kernel gives what this `dot_general` asks for."""
    avals = list(map(aval_of, (*eqn.invars, *eqn.outvars)))
    plain = eqn.params["precision"] is None or isinstance(eqn.params["precision"], tuple)
    batched = eqn.params["dimension_numbers"][1][0]
    return plain and not batched and all(x.dtype == jnp.float32 and x.size for x in avals)


def pack(eqn: JaxprEqn, side: int, weight: Any) -> Any:
    """The operand on `side` as (panels, depth, 16), with zeros after its last column."""
    matrix = _as_rows(weight, eqn.params["dimension_numbers"][0][side])
    padded = jnp.pad(matrix, ((0, -len(matrix) % _PANEL), (0, 0)))
    return padded.reshape(-1, _PANEL, matrix.shape[1]).mT


def packed_product(eqn: JaxprEqn, side: int, x: Any, packed: Any) -> list[Any]:
    """The result of `eqn`, given its weight from `pack` and its other operand."""
    contracted = eqn.params["dimension_numbers"][0]
    own, other = (
        [n for axis, n in enumerate(aval_of(eqn.invars[i]).shape) if axis not in contracted[i]]
        for i in (1 - side, side)
    )
    rows = _as_rows(x, contracted[1 - side])
    shape = jax.ShapeDtypeStruct((len(rows), math.prod(other)), jnp.float32)
    out = varying(jax.ffi.ffi_call("gradkit_thin_product", shape)(rows, packed), varying_axes(x))
    return [out.reshape([*own, *other]) if side else out.T.reshape([*other, *own])]


def _as_rows(x: Any, contracted: Sequence[int]) -> Any:
    """A matrix whose second axis is the contracted ones."""
    free = [axis for axis in range(x.ndim) if axis not in contracted]
    depth = math.prod(x.shape[axis] for axis in contracted)
    return lax.transpose(x, (*free, *contracted)).reshape(-1, depth)
