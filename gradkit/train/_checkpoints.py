"""Save a run while it goes on.

The run waits only while its arrays are copied to the host. A thread computes their checksums and
writes them. With several processes, whatever needs them all to take part is done before the run
goes on, since two threads must not both start collectives.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gradkit._core import PyTree
from gradkit.train import _history_files, _record
from gradkit.train._history import LOSSES, SKIPPED, History
from gradkit.train._inputs import numbers
from gradkit.train._outline import outline
from gradkit.train._saved import Saved
from gradkit.train._store import Store

# A checkpoint holds this many bytes of history itself, so that frequent saves make few files.
_OWN_BYTES = 4096


class Checkpoints:
    """The checkpoints of one run.

    Attributes:
        latest: The checkpoint that the folder held when the run started, or None.
        step: That of the last checkpoint that was found or begun, or 0.
        has_failed: Whether a save has failed, after which no other is tried.
    """

    def __init__(
        self, store: Store, model: dict[str, str], has_aux: bool, fixed: list[str]
    ) -> None:
        """Refuses a folder that holds the checkpoint of another model.

        Args:
            store: The folder.
            model: The types of the leaves that the run starts from.
            has_aux: Whether the run has aux.
            fixed: The paths of the leaves of the parameters that are not trained.
        """
        self._store, self._model, self._has_aux = store, model, has_aux
        self.step, self.has_failed = max(store.steps(), default=0), False
        self.latest = Saved(store, self.step) if self.step else None
        self._history: dict[str, Any] = {"steps": 0, "file": None}
        self._writing: Future[None] | None = None
        if (latest := self.latest) is not None:
            with latest.reading():
                _record.check_model(latest.record, model, has_aux, fixed, str(latest))
                self._history = latest.record["history"]
                if latest.record["version"] >= 3:
                    self._model = latest.record["model"]

    def save(self, parts: dict[str, PyTree], history: History, fields: dict[str, Any]) -> None:
        """Starts to save a state all of whose steps are in `history`. The record gets `fields`."""
        self.wait()
        self.has_failed = True
        step, files = len(history), {}
        pieces = {name: c.since(self._history["steps"]) for name, c in history.columns.items()}
        if sum(piece.numbers.nbytes for piece in pieces.values()) > _OWN_BYTES:
            name, data = _history_files.packed(pieces, self._history["file"], step)
            files[f"{_history_files.FOLDER}/{name}"] = data
            self._history = {"steps": step, "file": name}
            pieces = {name: column.since(step) for name, column in history.columns.items()}
        described, arrays = outline(parts | {"aux": history.aux_type})
        arrays = {name: numbers(x) for name, x in arrays.items() if name not in pieces}
        arrays |= {name: piece.numbers for name, piece in sorted(pieces.items())}
        arrays = {name: array for name, array in arrays.items() if array.size}
        aux = {name: piece.runs for name, piece in pieces.items() if name not in (LOSSES, SKIPPED)}
        fields = fields | described | {"step": step, "model": self._model, "history": self._history}
        fields["aux"] = aux if self._has_aux else None

        def begin() -> Any:
            record = _record.new_record(arrays, fields)
            return self._store.begin_save(step, record, list(arrays.values()), files)

        pool = ThreadPoolExecutor(1, "gradkit-checkpoint")
        if jax.process_count() > 1:
            self._writing = pool.submit(begin())
        else:
            fetched = jax.device_get(list(arrays.values()))
            arrays = dict(zip(arrays, map(_own_copy, fetched), strict=True))
            self._writing = pool.submit(lambda: begin()())
        pool.shutdown(wait=False)
        self.step, self.has_failed = step, False

    def poll(self) -> None:
        """Raises the error of a save that has failed by now."""
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the save that is under way, and raises its error."""
        if self._writing is not None:
            error, self._writing = self._writing.exception(), None
            if error is not None:
                self.has_failed = True
                raise error


def _own_copy(array: np.ndarray) -> np.ndarray:
    """On a CPU, a fetched array is a view of a buffer that the next step is to overwrite."""
    return array if array.flags.owndata else array.copy()
