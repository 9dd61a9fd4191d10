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
    """An array, and its axes that the product sums over.

    `source` may give a longer stack of which the array is a slice, and the row where that begins.
    """

    array: Array
    contracted: Sequence[int]
    source: tuple[Array, Array | int] | None = None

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

    def window(self) -> tuple[Array, bool, list[Array | int]]:
        """As `matrix`, but uncut if that saves a copy. Then the first row, and the row count."""
        matrix, leads = self.matrix()
        rank, count = self.array.ndim, len(self.contracted)
        in_order = leads or list(self.contracted) == list(range(rank - count, rank))
        per_step, mixed = divmod(len(matrix), len(self.array))
        if self.source is None or mixed or not in_order or self.source[0].size >= 2**31:
            return matrix, leads, [0, len(matrix)]
        stack, first = self.source
        return stack.reshape(-1, matrix.shape[1]), leads, [first * per_step, len(matrix)]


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
    (a, a_leads, a_rows), (b, b_leads, b_rows) = left.window(), right.window()
    windows = jnp.stack(list(map(jnp.int32, [*a_rows, *b_rows])))
    shape = math.prod(left.free), math.prod(right.free)
    aliases = {} if start is None else {2: 0}
    start = jnp.zeros((0, 0), jnp.float32) if start is None else start.reshape(shape)
    transposed = {"left_turned": a_leads, "right_turned": not b_leads}
    out = _call("block_product", shape, a, b, start, windows, aliases=aliases, **transposed)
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
