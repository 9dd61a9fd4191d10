"""Carry an engine's float64 state through a JAX that holds float32, without rounding it.

The user sees the rounded numbers, which have the gradient. Beside them travels one further array
with the bits of the exact ones, sixteen to a float32. Were it of integers, `jax.grad` would refuse
a state; were it the bits themselves, some would look like NaN.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import prod
from typing import Any

import numpy as np

from gradkit.external._layout import Layout, Slot


class StateFormat:
    """Turns an engine's state into the arrays that JAX carries, and back.

    Attributes:
        own: The state's layout in the engine's dtypes.
        shown: Its layout in JAX's.
        bits: The slot of the further array, if there is one.
    """

    def __init__(self, own: Layout) -> None:
        self.own, self.shown = own, own.narrowed()
        self._rounded: list[tuple[int, slice]] = []
        kept, size = list(self.shown.slots), 0
        for i, slot in enumerate(own.slots):
            if slot.dtype == np.float64 and kept[i].dtype == np.float32:
                self._rounded.append((i, slice(size, size := size + prod(slot.shape))))
                kept[i] = slot
        self._kept = replace(own, slots=tuple(kept))
        self.bits = [Slot((4 * size,), np.dtype(np.float32))] if self._rounded else []
        self.slots = [*self.shown.slots, *self.bits]

    def read(self, state: Any, source: str) -> list[np.ndarray]:
        """The arrays for a state that `source` returned."""
        leaves = self.shown.read(state, source, self._kept)
        if self.bits:
            exact = []
            for i, _ in self._rounded:
                exact.append(leaves[i].tobytes())
                leaves[i] = leaves[i].astype(np.float32)
            leaves.append(np.frombuffer(b"".join(exact), np.uint16).astype(np.float32))
        return leaves

    def take(self, arrays: Iterator[np.ndarray]) -> Any:
        """The engine's state, from the next few of `arrays`."""
        if not self.bits:
            return self.own.take(arrays)
        *leaves, bits = islice(arrays, len(self.slots))
        exact = _exact(bits, b"".join([leaves[i].tobytes() for i, _ in self._rounded]))
        for i, span in self._rounded:
            leaves[i] = exact[span].reshape(leaves[i].shape)
        return self.own.take(iter(leaves))


@np.errstate(all="ignore")  # arithmetic on a whole state makes nonsense of its bits
def _exact(bits: np.ndarray, shown: bytes) -> np.ndarray:
    """The numbers in `bits`, except where they are not what was rounded to `shown`."""
    exact = bits.astype(np.uint16).view(np.float64)
    rounded = exact.astype(np.float32)
    if rounded.tobytes() != shown:
        given = np.frombuffer(shown, np.float32)
        np.copyto(exact, given, where=rounded.view(np.int32) != given.view(np.int32))
    return exact
