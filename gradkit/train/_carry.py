"""Keep a carry that has become NaN from replacing the checkpoints that a run can resume from.

A NaN in the carry is no error by itself: it may be a metric of 0 / 0 that the loss never reads.
So the step is tried once with it, and the checkpoint is left out only if that fails.
"""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from gradkit._core import PyTree, is_inexact
from gradkit.train._state import State


class CarryGuard:
    """Watches the arrays of a carry that start without a NaN."""

    def __init__(self, carry: PyTree) -> None:
        self._from_the_start = set(_with_nan(carry))
        self._warned: set[bool] = set()

    def allows(self, state: State, passes: Callable[[], bool]) -> bool:
        """Whether to save `state`. Warns once for each answer that a NaN leads to.

        `passes` tells whether a step from that state on the last batch is finite.
        """
        names = [name for name in _with_nan(state.carry) if name not in self._from_the_start]
        if not names:
            return True
        harmless = passes()
        if harmless not in self._warned and jax.process_index() == 0:
            self._warned.add(harmless)
            outcome = (
                "A step from it is still finite, so it is saved with the checkpoint."
                if harmless
                else "A step from it is not finite, so no checkpoint is saved while that lasts."
            )
            warnings.warn(
                f"gk.fit: {names[0]} holds a NaN after {int(state.step)} steps. {outcome}",
                stacklevel=2,
            )
        return harmless


def _with_nan(carry: PyTree) -> list[str]:
    return [
        f"carry{keystr(path)}"
        for path, leaf in jax.tree.leaves_with_path(carry)
        if is_inexact(leaf) and jnp.isnan(leaf).any()
    ]
