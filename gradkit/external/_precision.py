"""Carry an engine's float64 state through a JAX that holds float32, without rounding it.

Each number travels as three float32s whose sum it is. The first is what the user sees, and has
the gradient. The other two, for all leaves together, make one further array: the remainder.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from gradkit.external._layout import Layout, Slot

_LARGEST = float(np.finfo(np.float32).max)


class StateFormat:
    """Turns an engine's state into the arrays that JAX carries, and back.

    Attributes:
        own: The state's layout in the engine's dtypes.
        shown: Its layout in JAX's.
        slots: Those of `shown`, and then the remainder's, if there is one.
    """

    def __init__(self, own: Layout) -> None:
        self.own, self.shown = own, own.narrowed()
        pairs = list(zip(own.slots, self.shown.slots, strict=True))
        self._split = [i for i, (a, b) in enumerate(pairs) if a.dtype == "f8" and b.dtype == "f4"]
        ends = [0, *accumulate(prod(own.slots[i].shape) for i in self._split)]
        self._spans = [
            (i, slice(*span)) for i, span in zip(self._split, pairwise(ends), strict=True)
        ]
        self.remainder = [Slot((2, ends[-1]), np.dtype("f4"))] if self._split else []
        self.slots = [*self.shown.slots, *self.remainder]
        kept = (a if i in self._split else b for i, (a, b) in enumerate(pairs))
        self._kept = Layout(own.structure, tuple(kept), own.label, own.names)

    def read(self, state: Any, source: str) -> list[np.ndarray]:
        """The arrays for a state that `source` returned."""
        leaves = self.shown.read(state, source, self._kept)
        if not self._split:
            return leaves
        exact = self._joined(leaves)
        parts = np.zeros((3, exact.size), np.float32)
        if np.abs(exact).max(initial=0) < _LARGEST:  # inf - inf would warn, and needs no remainder
            for part in parts:
                part[:] = exact
                exact -= part
        else:
            parts[0] = exact
        for i, span in self._spans:
            leaves[i] = parts[0, span].reshape(leaves[i].shape)
        return [*leaves, parts[1:]]

    def take(self, arrays: Iterator[np.ndarray]) -> Any:
        """The engine's state, from the next few of `arrays`."""
        leaves = [next(arrays) for _ in self.own.slots]
        if self._split:
            shown, (middle, low) = self._joined(leaves), next(arrays)
            exact = shown.astype(np.float64) + middle + low
            # Where the user has changed a number, its remainder no longer belongs to it.
            np.copyto(exact, shown, where=(exact.astype(np.float32) != shown) | (middle == 0))
            for i, span in self._spans:
                leaves[i] = exact[span].reshape(leaves[i].shape)
        return self.own.take(leaves)

    def _joined(self, leaves: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([leaves[i] for i in self._split], axis=None)
