"""The loop of `gk.fit`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax

from gradkit._core import PyTree
from gradkit.train._batches import Batches
from gradkit.train._carry import CarryGuard
from gradkit.train._checkpoints import Checkpoints
from gradkit.train._inputs import digest, is_local
from gradkit.train._interrupts import Interrupts
from gradkit.train._monitor import SHARED_GROUP, Monitor
from gradkit.train._processes import from_each_process, in_any_process, largest
from gradkit.train._results import FitResult
from gradkit.train._trainer import Trainer

Callback = Callable[[FitResult], Any]


class Run:
    """Feeds batches to a trainer, and calls back and saves in between.

    Attributes:
        in_order: Whether the trainer's state is that after all the steps that the monitor has.
    """

    def __init__(
        self,
        trainer: Trainer,
        batches: Batches,
        monitor: Monitor,
        checkpoints: Checkpoints | None,
        guard: CarryGuard | None,
    ) -> None:
        self._trainer, self._batches, self._monitor = trainer, batches, monitor
        self._checkpoints, self._guard = checkpoints, guard
        self._together = trainer.is_multi_process
        self._interrupts = Interrupts()
        self._last: tuple[PyTree, Any] | None = None  # a batch, and its source's state after it
        self.in_order = True

    def train(self, save_every: int, callback: Callback | None, call_every: int) -> None:
        """Takes a step per batch, until one fails or the callback ends the run."""
        with self._interrupts.caught() if self._checkpoints else nullcontext():
            try:
                self._steps(save_every, callback, call_every)
            except BaseException:
                # A process on its own would wait for the others for ever.
                if self.in_order and not self._together:
                    self._save(wait=True)
                raise
            self._save(wait=True)
        if number := self._pending_signal():
            self._interrupts.deliver(number)

    def _steps(self, save_every: int, callback: Callback | None, call_every: int) -> None:
        self._interrupts.holding = self._together
        for batch, position in self._batches:
            self._interrupts.holding, count = True, self._batches.count
            self._step(batch, position)
            if callback is not None and count % call_every == 0 and not self._call(callback, batch):
                return
            if self._checkpoints is not None:
                if count % save_every == 0:
                    self._save(wait=False)
                elif not self._together:
                    self._checkpoints.poll()
            if self._monitor.failure is not None:
                return
            if not (self._together and count % SHARED_GROUP) and (number := self._pending_signal()):
                self._save(wait=True)
                self._interrupts.deliver(number)
            # A loader may block, so a signal must get through while it has its turn.
            self._interrupts.holding = self._together

    def _step(self, batch: PyTree, position: Any) -> None:
        placed = self._trainer.placed(batch)
        self.in_order = False
        try:
            report = self._trainer.step(placed)
        except Exception:
            self.in_order = self._trainer.is_intact  # as when a new shape fails to trace
            raise
        self._monitor.add(batch, report)
        self._last, self.in_order = (batch, position), True

    def _finish(self) -> bool:
        """Waits for all steps, and tells whether they went well."""
        self._interrupts.holding, self.in_order = True, False
        self._monitor.finish()
        self.in_order = True
        return self._monitor.failure is None

    def _call(self, callback: Callback, batch: PyTree) -> bool:
        """Calls back, and tells whether the run goes on."""
        if not self._finish():
            return False
        run = self._trainer.result(self._monitor.history, False)
        try:
            returned, stops = callback(run), False
        except StopIteration:
            returned, stops = None, True
        is_model = type(returned) is type(run.params) and getattr(returned, "shape", None) != ()
        if isinstance(returned, FitResult):
            self._trainer.go_on_from(returned, self._batches.count, [batch])
        elif is_model or isinstance(returned, (bool, dict, tuple)):
            raise TypeError(
                f"callback must return a FitResult or None, but gave a {type(returned).__name__}. "
                "To end the run, raise StopIteration. To change it, return "
                "dataclasses.replace(run, params=...)."
            )
        return not (in_any_process(stops) if self._together else stops)

    def _pending_signal(self) -> int:
        shared = self._together and self._checkpoints is not None
        return largest(self._interrupts.pending) if shared else self._interrupts.pending

    def _save(self, wait: bool) -> None:
        """Waits for all steps, and saves if they went well."""
        went_well, checkpoints = self._finish(), self._checkpoints
        if checkpoints is None or self._guard is None or checkpoints.has_failed:
            return
        history, trainer = self._monitor.history, self._trainer
        if went_well and self._last is not None and len(history) != checkpoints.step:
            batch, position = self._last
            if self._guard.allows(trainer.state, lambda: trainer.is_finite_on(batch)):
                states = from_each_process(self._batches.storable(position))
                fields = {
                    "last_batch": batch_digest(batch),
                    "batches": {
                        "first": self._batches.first,
                        "states": None if None in states else states,
                    },
                }
                checkpoints.save(trainer.parts(), history, fields)
        if wait:
            checkpoints.wait()


def batch_digest(batch: PyTree) -> str | None:
    return digest(batch) if all(map(is_local, jax.tree.leaves(batch))) else None
