"""Undo a step that was not finite afterwards, so that the steps that are finite pay little for it.

A step that guards its own update reads and writes the whole state twice more. Most steps therefore
check only their loss and gradient. After each group of steps the state is copied and checked once,
since a NaN or an infinity stays in it. If anything is wrong, the group is replayed from the copy
before it, up to the step at fault.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradkit._core import PyTree
from gradkit._jaxpr import evaluate, kinds, nested, traced_call

# Up to two copies of the state are alive. A larger one guards each step, which needs none.
_MOST_BYTES = 2**28

# The steps after a failure run on NaN, on which a loop that waits for convergence may never end.
_REPLAYABLE = (kinds.PURE | kinds.HARMLESS) - kinds.WHILE - kinds.ITERATIVE

# Returns a copy of a later state, and whether each watched leaf is fine, given an earlier one.
Snapshot = Callable[[list[Array], list[Array]], tuple[list[Array], Array]]


def can_copy(state: PyTree) -> bool:
    """Whether a state is small enough to keep copies of, and lies in this process alone."""
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    return size <= _MOST_BYTES and jax.process_count() == 1


@dataclass
class Screen:
    """Calls functions under `jit`, and notes whether all are safe to run twice, and on NaN."""

    is_safe: bool

    def __call__(self, fn: Callable[[], PyTree]) -> Any:
        if not self.is_safe:
            return fn()
        program, result = traced_call(fn)
        paths = nested(program.jaxpr.eqns)
        self.is_safe = not program.effects and all(path[-1] in _REPLAYABLE for path in paths)
        outs = zip(evaluate(program, []), program.out_avals, strict=True)
        return result([x if isinstance(x, Array) else jnp.asarray(x, t.dtype) for x, t in outs])


class Rollback:
    """Holds the state from before the steps whose reports have not been read."""

    def __init__(self, snapshot: Snapshot, leaves: list[Array]) -> None:
        self._snapshot = snapshot
        self._start, self._fine = snapshot(leaves, leaves)
        self._end = self._start

    def end_group(self, leaves: list[Array]) -> None:
        """Takes the state after a group's last step, without waiting for it."""
        self._end, self._fine = self._snapshot(self._start, leaves)

    def first_failure(
        self, passed: Sequence[bool], step: Callable[[list[Array], int], list[Array]]
    ) -> tuple[int, list[Array], np.ndarray] | None:
        """Checks the group that has ended.

        Args:
            passed: For each of its steps, whether the loss and the gradient were finite.
            step: Takes the step with a given index in the group. It uses up the state it gets.

        Returns:
            None if all is fine. Otherwise the index of the first step at fault, the state before
            that step, and whether each watched leaf was fine after it.
        """
        at_end = np.asarray(self._fine)
        if all(passed) and at_end.all():
            self._start = self._end
            return None
        last, before = int(np.argmin([*passed[:-1], False])), self._start
        leaves, _ = self._snapshot(before, before)
        for index in range(last):
            leaves = step(leaves, index)
            after, fine = self._snapshot(before, leaves)
            if not np.asarray(fine).all():
                return index, before, np.asarray(fine)
            before = after
        return last, before, at_end
