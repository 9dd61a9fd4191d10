"""Read a run's batches, and know where in them the run is."""

import copy
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import jax
import numpy as np

from gradkit._core import PyTree
from gradkit.train._literals import encoded


class Batches:
    """An iterator that can look one batch ahead. If its source has a state, it keeps track of that.

    Attributes:
        first: The number of the step that the source's first batch is for.
        count: The number of the step that the next batch is for.
        has_run_out: Whether the source has ended.
    """

    def __init__(self, source: Iterable[Any], first: int, steps: int | None, saved: bool) -> None:
        self.first = self.count = first
        self.has_run_out = False
        self._source, self._iterator, self._steps = source, iter(source), steps
        stateful = [
            x
            for x in (self._iterator, source)
            if hasattr(x, "get_state") and hasattr(x, "set_state")
        ]
        self._stateful: Any = stateful[0] if stateful and saved else None
        self._ahead: list[tuple[PyTree, Any]] = []

    def __iter__(self) -> Iterator[tuple[PyTree, Any]]:
        """Yields each batch, with the source's state after it."""
        while self.peek():
            self.count += 1
            yield self._ahead.pop()

    def peek(self) -> list[PyTree]:
        """A list of the next batch, which is empty if the run has no more."""
        if self.count == self._steps:
            return []
        if not self._ahead and not self.has_run_out:
            try:
                batch = next(self._iterator)
            except StopIteration:
                self.has_run_out = True
                return []
            # JAX reads a NumPy array later and in place, by when a loader may have reused it.
            batch = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)
            # Asked at every step, since a run may be interrupted while the source is under way.
            self._ahead.append((batch, self._state()))
        return [batch for batch, _ in self._ahead]

    def skip_to(self, step: int) -> list[PyTree]:
        """Reads on towards the batch of this step. Returns a list of the last one read, if any."""
        if self._steps is not None:
            step = min(step, self._steps)
        last = deque((batch for batch, _ in self._ahead), maxlen=1)
        self.count, self._ahead = self.count + len(last), []
        for batch in islice(self._iterator, max(step - self.count, 0)):
            last.append(batch)
            self.count += 1
        return list(last)

    def jump_to(self, step: int, state: Any) -> bool:
        """Gives the source its state before this step. Returns False if it cannot take one."""
        if self._stateful is None or (self._steps is not None and self._steps < step):
            return False
        self._stateful.set_state(state)
        if self._stateful is not self._iterator:
            self._iterator = iter(self._source)
        self.count, self._ahead, self.has_run_out = step, [], False
        return True

    def _state(self) -> Any:
        return None if self._stateful is None else copy.deepcopy(self._stateful.get_state())

    def storable(self, state: Any) -> Any:
        """A state of the source as JSON, or None."""
        try:
            return encoded(state)
        except TypeError as error:
            self._stateful = None
            warnings.warn(
                f"gk.fit cannot store the state of batches, since {error}. A resumed run will "
                "read the batches from their start. Have get_state return bytes, or numbers, "
                "strings and NumPy arrays in dicts, lists and tuples.",
                stacklevel=2,
            )
            return None
