"""Pack the weight of a product into panels, which the product then reads from first byte to last.

A panel is as many columns as the product keeps sums for in registers. The weight is packed once,
before the loop.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradkit.recurrence._backends._calls import call_native
from gradkit.recurrence._backends.cpu_kernel._layout import Layout
from gradkit.recurrence._backends.cpu_kernel._loops import Machine, register_tile
from gradkit.recurrence._kernel import (
    Access,
    Index,
    Program,
    Role,
    Statement,
    Tensor,
    loops_of,
    substituted,
)

_PANEL = 16  # as in native/tiles.h


class Packed(NamedTuple):
    """The key of a packed copy of `weight`, whose shape is (panels, ..., width).

    `order` lists the weight's axes as the copy has them. The last is the one cut into panels.
    """

    weight: Tensor
    order: tuple[int, ...]
    width: int

    def of(self, array: Array) -> Array:
        """The packed copy, given the weight."""
        if array.dtype == jnp.float32 and array.ndim == 2 and not self.width % _PANEL:
            shape = -(-array.shape[self.order[1]] // self.width), array.shape[self.order[0]]
            aval = jax.core.ShapedArray((*shape, self.width), array.dtype)
            return call_native("pack", [array], [aval], {}, turned=self.order == (1, 0))[0]
        array = lax.transpose(array, self.order)
        padding = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % self.width)]
        panels = jnp.pad(array, padding).reshape(*array.shape[:-1], -1, self.width)
        return jnp.moveaxis(panels, -2, 0)


def with_weights_packed(program: Program, layout: Layout, machine: Machine) -> Program:
    """The program, with each product that gains by it reading a packed weight."""
    copies: dict[Packed, Tensor] = {}
    step = [new for old in program.step for new in _packed(old, layout, machine, copies) or [old]]
    return program._replace(step=step)


def _packed(
    product: Statement, layout: Layout, machine: Machine, copies: dict[Packed, Tensor]
) -> list[Statement]:
    """A product over the whole panels and one over the last columns, or nothing."""
    if not product.is_product or not product.out.index:
        return []
    (column, _), *_ = product.out.index[-1].terms
    sides = [side for side, x in enumerate(product.operands) if column in loops_of(x)]
    weight = product.operands[sides[0]] if len(sides) == 1 else None
    if not isinstance(weight, Access) or not _is_plain_weight(weight, product, layout):
        return []
    extents, count = layout.extents(product), len(product.extents)
    rows = math.prod(n for loop, n in enumerate(extents) if loop not in loops_of(weight))
    vector = machine.width(weight.dtype)
    width = vector * register_tile(rows, -(-extents[column] // vector), machine)[1]
    loops = [index.terms[0][0] for index in weight.index]
    order = sorted(range(len(loops)), key=lambda axis: (loops[axis] == column, loops[axis]))
    key = Packed(weight.tensor, tuple(order), width)
    full, left = divmod(extents[column], width)
    shape = (full + bool(left), *(weight.tensor.shape[axis] for axis in order[:-1]), width)
    copy = copies.setdefault(key, Tensor(shape, weight.dtype, Role.INVARIANT, key))

    def part(first: int, panels: int, columns: int) -> Statement:
        counters = list(map(Index.of, range(count)))
        counters[column] = Index(first * width, ((column, 1), (count, width)))
        operands = [substituted(x, counters) for x in product.operands]
        index = (Index.of(count, first), *(weight.index[axis] for axis in order))
        operands[sides[0]] = Access(copy, index)
        out = substituted(product.out, counters)
        assert isinstance(out, Access)
        sizes = [columns if loop == column else n for loop, n in enumerate(product.extents)]
        return Statement((*sizes, panels), "mul", tuple(operands), out, "add")

    return [part(*span) for span in [(0, full, width), (full, 1, left)] if 0 not in span[1:]]


def _is_plain_weight(access: Access, product: Statement, layout: Layout) -> bool:
    """Whether an operand is all of an invariant matrix, which all lanes share."""
    tensor = access.tensor
    loops = [index.terms[0][0] for index in access.index if index.terms]
    plain = list(access.index) == list(map(Index.of, loops)) and len(set(loops)) > 1
    whole = [product.extents[loop] for loop in loops] == list(tensor.shape)
    shared = tensor.role is Role.INVARIANT and tensor not in layout.lanes.axes
    return plain and whole and shared and len(set(loops)) == len(loops)
