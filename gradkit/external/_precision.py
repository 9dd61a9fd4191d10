"""Carry an engine's float64 state through a JAX that holds float32, without rounding it.

JAX code sees the numbers rounded to float32, and the gradient belongs to those. One further array
travels with them and holds the bits of the exact numbers, 16 bits in each float32. An integer array
would make `jax.grad` refuse a state, and with 32 bits in each float32 some would read as NaN.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import prod

import numpy as np

from gradkit._core import PyTree, Slot
from gradkit.external._layout import Layout


class StateFormat:
    """Turns an engine's state into the arrays that JAX carries, and back.

    Attributes:
        in_engine: The state's layout in the engine's dtypes.
        in_jax: Its layout in JAX's dtypes.
        bits: The slot of the array of exact bits, in a list that is empty if nothing is rounded.
        slots: The slots of all the arrays that JAX carries.
    """

    def __init__(self, layout: Layout) -> None:
        self.in_engine, self.in_jax = layout, layout.narrowed()
        self._narrowed: list[tuple[int, slice]] = []
        kept, size = list(self.in_jax.slots), 0
        for i, slot in enumerate(layout.slots):
            if slot.dtype == np.float64 and kept[i].dtype == np.float32:
                self._narrowed.append((i, slice(size, size := size + prod(slot.shape))))
                kept[i] = slot
        self._kept = replace(layout, slots=tuple(kept))
        self.bits = [Slot((4 * size,), np.dtype(np.float32))] if self._narrowed else []
        self.slots = [*self.in_jax.slots, *self.bits]
        self._is_batch = False

    def stacked(self, size: int | None) -> "StateFormat":
        """The format of a batch of states, each with a row of bits, or this one for None."""
        if size is None:
            return self
        new = copy.copy(self)
        new.in_engine, new.in_jax = self.in_engine.stacked(size), self.in_jax.stacked(size)
        new.bits, new.slots = ([x.stacked(size) for x in xs] for xs in (self.bits, self.slots))
        new._kept, new._is_batch = self._kept.stacked(size), True
        return new

    def read(self, state: PyTree, source: str) -> list[np.ndarray]:
        """The arrays for a state that `source` returned."""
        leaves = self.in_jax.read(state, source, self._kept)
        if self.bits:
            exact = np.ndarray(self.bits[0].shape, np.uint16, self._bytes(leaves))
            for i, _ in self._narrowed:
                leaves[i] = leaves[i].astype(np.float32)
            leaves.append(exact.astype(np.float32))
        return leaves

    def take(self, arrays: Iterator[np.ndarray]) -> PyTree:
        """The engine's state, from the next few of `arrays`."""
        if not self.bits:
            return self.in_engine.take(arrays)
        *leaves, bits = islice(arrays, len(self.slots))
        exact = _exact(bits, self._bytes(leaves))
        for i, span in self._narrowed:
            leaves[i] = np.ascontiguousarray(exact[..., span]).reshape(leaves[i].shape)
        return self.in_engine.take(iter(leaves))

    def _bytes(self, leaves: list[np.ndarray]) -> bytes:
        """The numbers of the leaves that JAX rounds, one state after another."""
        if not self._is_batch:
            return b"".join([leaves[i].tobytes() for i, _ in self._narrowed])
        rows = [leaves[i].reshape(len(leaves[i]), s.stop - s.start) for i, s in self._narrowed]
        return np.concatenate(rows, 1).tobytes()


@np.errstate(all="ignore")  # arithmetic on a whole state makes nonsense of its bits
def _exact(bits: np.ndarray, visible: bytes) -> np.ndarray:
    """The float64 numbers in `bits`, but the float32 ones in `visible` where those were changed."""
    exact = bits.astype(np.uint16).view(np.float64)
    rounded = exact.astype(np.float32)
    if rounded.tobytes() != visible:
        given = np.ndarray(exact.shape, np.float32, visible)
        np.copyto(exact, given, where=rounded.view(np.int32) != given.view(np.int32))
    return exact
