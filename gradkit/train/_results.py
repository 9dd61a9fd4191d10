"""The two ways in which `gk.fit` ends."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradkit._core import PyTree


@dataclass(frozen=True, eq=False)
class Continuation:
    """What `resume=` needs beyond a result's public fields: the key, and the compiled step."""

    key: Any = None
    train_step: Any = None

    def __reduce__(self) -> Any:
        return Continuation, (self.key,)


@dataclass(frozen=True, eq=False, kw_only=True)
class FitResult:
    """What `gk.fit` returns, and what its callback gets. Change one with `dataclasses.replace`.

    Attributes:
        params: The model or parameters after the last step.
        opt_state: The optimiser's state after the last step.
        carry: The carry after the last step, or None if there was none.
        losses: (steps,). Each step's loss, from before its update.
        aux: With `has_aux`, each leaf stacked over the steps, or a list by step if its shape
            varies. Otherwise None.
        skipped: The numbers of the steps that were not finite, counting from 0. With
            `nonfinite="skip"` they changed nothing, and with `"pass"` the optimiser got them.
    """

    params: PyTree = field(repr=False)
    opt_state: PyTree = field(repr=False)
    carry: PyTree = field(repr=False)
    losses: np.ndarray
    aux: PyTree = field(repr=False)
    skipped: np.ndarray = field(default_factory=lambda: np.zeros(0, int), repr=False)
    _continuation: Continuation = field(default=Continuation(), repr=False)

    @property
    def step(self) -> int:
        """The number of steps so far, which includes those before the run was resumed."""
        return len(self.losses)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of an earlier release has no `skipped`.
        vars(self).update({"skipped": np.zeros(0, int)} | state)


class NonFiniteError(FloatingPointError):
    """A step of `gk.fit` met a NaN or an infinity. Its update was not applied.

    Attributes:
        step: The step, counting from 0.
        params, opt_state, carry: The state that went into that step.
        batch, key: What else the loss got, so that calling it again shows the fault.
        inputs: All that the loss got, in order: `gk.find_nan(loss_fn, *error.inputs)`.
        losses: The losses of the steps before it.
    """

    step: int
    params: PyTree
    opt_state: PyTree
    carry: PyTree
    batch: PyTree
    key: Any
    inputs: tuple[Any, ...]
    losses: np.ndarray
