"""Read the reports of many steps at once, a little after they were started, and show progress."""

import time
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradkit._core import PyTree
from gradkit.train._history import History
from gradkit.train._paths import plain
from gradkit.train._train_step import Report
from gradkit.train._trainer import Trainer

# How far the host may run ahead of what it has read. This bounds the batches held in memory.
_MOST_STEPS = 64
_SECONDS = 0.25
# Processes must all stop after the same step, so they read by count, and not by the clock.
SHARED_GROUP = 8
_MOST_SHOWN = 4
_LONG_STALL = 20


class Monitor:
    """Adds steps to a history, up to the first one that ends the run.

    Attributes:
        failure: The batch and report of that step.
    """

    def __init__(self, history: History, bar: Any, trainer: Trainer) -> None:
        self.history = history
        self.failure: tuple[Any, Report] | None = None
        self._bar, self._trainer, self._shared = bar, trainer, trainer.is_multi_process
        self._pending: list[tuple[Any, Report]] = []
        self._group = SHARED_GROUP if self._shared else 1
        self._read_at, self._most, self._stall = time.monotonic(), _MOST_STEPS, 0
        if len(history):
            bar.n = bar.last_print_n = bar.initial = len(history)
            bar.refresh()

    def add(self, batch: PyTree, report: Report) -> None:
        """Takes a step that may still be running."""
        self._pending.append((batch, report))
        if len(self._pending) > self._group:
            # The newest step keeps the device busy while the host waits for the others.
            self._read(self._group)
            self._regroup()
        if len(self._pending) == self._group and self.failure is None:
            self._trainer.end_group()

    def finish(self) -> None:
        """Waits for all steps."""
        if self.failure is None and self._pending:
            if len(self._pending) < self._group:
                self._trainer.end_group()
            self._read(len(self._pending))

    def _read(self, count: int) -> None:
        done, self._pending = self._pending[:count], self._pending[count:]
        reports = _fetched([report for _, report in done])
        batches, skipped = [batch for batch, _ in done], [not r.finite.all() for r in reports]
        if found := self._trainer.first_failure(batches, reports, np.array(skipped)):
            index, report = found
            self.failure = batches[index], report
            reports, skipped = reports[:index], skipped[:index]
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(batches[0])):
            self._most = 1  # a loader deletes or donates its batches, so none can be replayed
        self._note_stall(skipped)
        if reports:
            self.history.extend([r.loss for r in reports], skipped, [r.aux for r in reports])
            if not self._bar.disable:
                self._bar.set_postfix(_shown(reports[-1]), refresh=False)
                self._bar.update(len(reports))

    def _note_stall(self, skipped: list[bool]) -> None:
        for step, was_skipped in enumerate(skipped, len(self.history)):
            self._stall = self._stall + 1 if was_skipped else 0
            if self._stall == _LONG_STALL and self._trainer.train_step.nonfinite == "skip":
                warnings.warn(
                    f"gk.fit has skipped {_LONG_STALL} steps in a row, up to step {step}. The "
                    'state itself may be at fault. nonfinite="raise" tells what is not finite.',
                    stacklevel=2,
                )

    def _regroup(self) -> None:
        if not self._shared:
            now = time.monotonic()
            fitting = int(self._group * _SECONDS / max(now - self._read_at, 1e-9))
            self._group, self._read_at = max(1, min(fitting, 4 * self._group, self._most)), now


def _fetched(reports: list[Report]) -> list[Report]:
    if jax.default_backend() != "cpu":
        return jax.device_get(reports)
    # NumPy reads a CPU's buffer in place, at a fraction of the cost. It cannot read aux's keys.
    pairs = zip(reports, jax.device_get([report.aux for report in reports]), strict=True)
    return [Report(np.asarray(r.loss), np.asarray(r.finite), aux) for r, aux in pairs]


def _shown(report: Report) -> dict[str, str]:
    """The loss, and the first few real scalars of aux by name."""
    scalars = {
        ".".join(plain(path)) or "aux": x
        for path, x in jax.tree.leaves_with_path(report.aux)
        if not x.shape and jnp.issubdtype(x.dtype, jnp.number) and not jnp.iscomplexobj(x)
    }
    values = dict(list(scalars.items())[:_MOST_SHOWN])
    values = {"loss": report.loss} | {
        "aux.loss" if k == "loss" else k: x for k, x in values.items()
    }
    return {name: f"{float(x):.4g}" for name, x in values.items()}
