"""Lay arrays out for a kernel, with all lanes in the last axis and all other entries before it.

The lanes are several of the program's independent axes together, such as the batch and the units of
an elementwise step. An array that lacks one of those axes is broadcast along it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from gradkit.recurrence._backends.pallas._operations import vector_dtype
from gradkit.recurrence._kernel import Lanes, Program, Tensor, tilings


@dataclass(frozen=True)
class Layout:
    """The axes that make up the lanes, which are padded to a multiple of `tile`."""

    axes: Sequence[Lanes]
    tile: int

    @classmethod
    def of(cls, program: Program, tile: int) -> "Layout":
        """As many lanes as one tensor has, among the axes that nothing is summed over."""
        free = [tiling.lanes for tiling in tilings(program)]
        free = [lanes for lanes in free if not any(map(lanes.crosses, program.statements()))]

        def axes_of(tensor: Tensor) -> list[Lanes]:
            own = (lanes for lanes in free if tensor in lanes.axes)
            return sorted(own, key=lambda lanes: lanes.axes[tensor])

        options = (cls(axes_of(tensor), tile) for tensor in program.tensors())
        return max(options, key=lambda layout: layout.lanes, default=cls([], tile))

    @property
    def lanes(self) -> int:
        """The number of lanes, without the padding."""
        return math.prod(lanes.count for lanes in self.axes)

    @property
    def tiles(self) -> int:
        """The number of tiles."""
        return -(-self.lanes // self.tile)

    def inner_axes(self, tensor: Tensor) -> list[int]:
        """The axes of a tensor that are not lanes."""
        used = {lanes.axes.get(tensor) for lanes in self.axes}
        return [axis for axis in range(len(tensor.shape)) if axis not in used]

    def shape(self, tensor: Tensor) -> tuple[int, int]:
        """The shape of a tensor in this layout: (its vectors, padded lanes)."""
        vectors = math.prod(tensor.shape[axis] for axis in self.inner_axes(tensor))
        return vectors, self.tiles * self.tile

    def pack(self, tensor: Tensor, x: Array) -> Array:
        """An operand in this layout. A complex one has its parts in the tensor's last axis."""
        x = jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else jnp.asarray(x)
        x = jnp.transpose(x.astype(vector_dtype(tensor.dtype)), self._order(tensor))
        vectors, padded = self.shape(tensor)
        sizes = [lanes.count if tensor in lanes.axes else 1 for lanes in self.axes]
        x = jnp.broadcast_to(x.reshape(vectors, *sizes), (vectors, *(a.count for a in self.axes)))
        return jnp.pad(x.reshape(vectors, self.lanes), [(0, 0), (0, padded - self.lanes)])

    def unpack(self, tensor: Tensor, is_complex: bool, x: Array) -> Array:
        """The inverse of `pack`."""
        x = x[:, : self.lanes].reshape(len(x), *(lanes.count for lanes in self.axes))
        x = x[(slice(None), *(slice(None) if tensor in a.axes else 0 for a in self.axes))]
        order = self._order(tensor)
        x = jnp.moveaxis(
            x.reshape([tensor.shape[axis] for axis in order]), range(len(order)), order
        )
        return lax.complex(x[..., 0], x[..., 1]) if is_complex else x.astype(tensor.dtype)

    def _order(self, tensor: Tensor) -> list[int]:
        lanes = [lanes.axes[tensor] for lanes in self.axes if tensor in lanes.axes]
        return [*self.inner_axes(tensor), *lanes]
