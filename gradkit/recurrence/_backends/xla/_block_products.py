"""Run the products that have left the loop, for a whole block of steps at once.

They are outside every stage, so they run here whichever back ends the stages have.
"""

import math
from collections.abc import Sequence

from jax import Array
from jax.extend.core import JaxprEqn

from gradkit.recurrence._backends.xla import _kernels
from gradkit.recurrence._backends.xla._kernels import Operand, contracted_axes
from gradkit.recurrence._backends.xla._weights import move_last_axes, stored_weight
from gradkit.recurrence._schedule import Invariant, StepGraph, Target

# A product with a shorter side does not repay the packing that the native kernel begins with.
LEAST_SIDE = 96


class BlockProducts:
    """The native kernel for products of many rows, where it is faster than XLA's `dot_general`.

    A method returns None where it is not, and the caller then leaves the product to XLA.
    """

    def __init__(self, target: Target) -> None:
        self._target = target

    def accepts(self, eqn: JaxprEqn) -> bool:
        """Whether `eqn` is a product of a kind and a dtype that the kernel can compute."""
        return _kernels.accepts(eqn)

    def with_weight(
        self, step: StepGraph, eqn: JaxprEqn, stack: Array, invariant: Invariant
    ) -> Array | None:
        """The results (size, ...) of a product with a weight, whose other operand is `stack`."""
        side = step.weight_side(eqn)
        x = Operand(stack, [axis + 1 for axis in contracted_axes(eqn, 1 - side)])
        weight = stored_weight(step, eqn, invariant)
        if not self._gains(x, weight):
            return None
        out = _kernels.block_product(x, weight)
        return out if side else move_last_axes(out, len(weight.free), 1)

    def of_stacks(
        self, stacks: Sequence[Array], contracted: Sequence[Sequence[int]], start: Array | None
    ) -> Array | None:
        """The product of two stacks over their `contracted` axes, added to `start` if given."""
        left, right = map(Operand, stacks, contracted)
        return _kernels.block_product(left, right, start) if self._gains(left, right) else None

    def _gains(self, left: Operand, right: Operand) -> bool:
        rows, columns = math.prod(left.free), math.prod(right.free)
        large = min(rows, left.array.size // rows, columns) >= LEAST_SIDE
        return large and _kernels.can_call(self._target)
