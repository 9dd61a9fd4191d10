"""Read the reports of many steps at once, a little after they were started."""

import time
from typing import Any

import jax
import numpy as np

from gradkit.train._step import Report

# How far the host may run ahead of what it has read. This bounds the batches held in memory.
_MOST_STEPS = 64
_SECONDS = 0.25


class History:
    """The losses and aux of the steps that went well, and the first step that did not.

    Attributes:
        failure: The batch and report of the first step that was not finite.
    """

    def __init__(self, bar: Any) -> None:
        self.failure: tuple[Any, Report] | None = None
        self._bar = bar
        self._pending: list[tuple[Any, Report]] = []
        self._losses: list[Any] = []
        self._aux: list[Any] = []
        self._group = 1
        self._read_at = time.monotonic()

    def add(self, batch: Any, report: Report) -> None:
        """Takes a step that may still be running."""
        self._pending.append((batch, report))
        if len(self._pending) > self._group:
            # The newest step keeps the device busy while the host waits for the others.
            self._read(self._group)

    def finish(self) -> None:
        """Waits for all steps."""
        if self.failure is None:
            self._read(len(self._pending))

    def losses(self) -> np.ndarray:
        return np.array(self._losses, dtype=None if self._losses else np.float32)

    def aux(self) -> Any:
        return jax.tree.map(_by_step, *self._aux) if self._aux else None

    def _read(self, count: int) -> None:
        done, self._pending = self._pending[:count], self._pending[count:]
        reports = jax.device_get([report for _, report in done])
        for (batch, _), report in zip(done, reports, strict=True):
            if not report.finite.all():
                self.failure = batch, report
                return
            self._losses.append(report.loss)
            self._aux.append(report.aux)
        if done:
            self._bar.set_postfix(loss=f"{float(self._losses[-1]):.4g}", refresh=False)
            self._bar.update(count)
        now = time.monotonic()
        fitting = int(count * _SECONDS / max(now - self._read_at, 1e-9))
        self._group, self._read_at = max(1, min(fitting, 4 * count, _MOST_STEPS)), now


def _by_step(*values: Any) -> Any:
    stackable = all(isinstance(v, np.ndarray) and v.shape == values[0].shape for v in values)
    return np.stack(values) if stackable else list(values)
