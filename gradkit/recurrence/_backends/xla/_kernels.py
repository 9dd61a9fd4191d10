"""Run a `dot_general` without batch axes on the kernels of native/dense.cc.

The kernels take matrices in either order. The attributes `turned`, `left_turned` and `right_turned`
of their interface say that a matrix is transposed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gradkit import _native
from gradkit._jaxpr import aval_of, kinds, varying, varying_axes
from gradkit.recurrence._schedule import Target

_PANEL = 16  # as in native/tiles.h


def can_call(target: Target) -> bool:
    """Whether a program for `target` may call the kernels, and this CPU runs them at full speed."""
    return target.is_local_cpu and _native.has_wide_vectors()


def accepts(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a product that the kernels can compute."""
    if eqn not in kinds.DOT or eqn.params["dimension_numbers"][1][0]:
        return False
    plain = eqn.params["precision"] is None or isinstance(eqn.params["precision"], tuple)
    avals = map(aval_of, (*eqn.invars, *eqn.outvars))
    return plain and all(x.dtype == jnp.float32 and _is_positive(x.size) for x in avals)


def _is_positive(size: object) -> bool:
    return isinstance(size, int) and size > 0


class Operand(NamedTuple):
    """An array, and its axes that the product sums over."""

    array: Array
    contracted: Sequence[int]

    @property
    def free(self) -> list[int]:
        """The sizes of its other axes."""
        return [n for axis, n in enumerate(self.array.shape) if axis not in self.contracted]

    def matrix(self, *, may_lead: bool = True) -> tuple[Array, bool]:
        """The array as a matrix, and whether the contracted axis is its first.

        That axis is first if `may_lead` allows it and a reshape is then enough, to save a copy.
        """
        width = math.prod(self.free)
        if may_lead and list(self.contracted) == list(range(len(self.contracted))):
            return self.array.reshape(-1, width), True
        free = [axis for axis in range(self.array.ndim) if axis not in self.contracted]
        return lax.transpose(self.array, (*free, *self.contracted)).reshape(width, -1), False


def contracted_axes(product: JaxprEqn, side: int) -> Sequence[int]:
    """The axes of one operand that a `dot_general` sums over."""
    return product.params["dimension_numbers"][0][side]


def pack(weight: Operand) -> Array:
    """A copy of a weight with shape (panels, depth, 16), which `thin_product` reads in order."""
    matrix, leads = weight.matrix()
    depth, columns = matrix.shape if leads else matrix.shape[::-1]
    return _call("pack", (-(-columns // _PANEL), depth, _PANEL), matrix, turned=not leads)


def thin_product(x: Operand, packed: Array, free: Sequence[int]) -> Array:
    """A few rows times a packed weight, whose free axes come last in the result."""
    rows, _ = x.matrix(may_lead=False)
    out = _call("thin_product", (len(rows), math.prod(free)), rows, packed)
    return out.reshape([*x.free, *free])


def block_product(left: Operand, right: Operand, start: Array | None = None) -> Array:
    """A product with many rows. If `start` is given, the product is added to it in place."""
    (a, a_leads), (b, b_leads) = left.matrix(), right.matrix()
    shape = math.prod(left.free), math.prod(right.free)
    aliases = {} if start is None else {2: 0}
    start = jnp.zeros((0, 0), jnp.float32) if start is None else start.reshape(shape)
    transposed = {"left_turned": a_leads, "right_turned": not b_leads}
    out = _call("block_product", shape, a, b, start, aliases=aliases, **transposed)
    return out.reshape([*left.free, *right.free])


def _call(
    name: str,
    shape: Sequence[int],
    *args: Array,
    aliases: dict[int, int] | None = None,
    **flags: bool,
) -> Array:
    result, axes = jax.ShapeDtypeStruct(shape, jnp.float32), varying_axes(args)
    call = jax.ffi.ffi_call(f"gradkit_{name}", result, input_output_aliases=aliases)
    return varying(call(*varying(args, axes), **flags), axes)
