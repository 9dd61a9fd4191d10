"""Hold Ctrl-C back while a run's state is in no shape to be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupts:
    """While `holding`, a first Ctrl-C only sets `pending`. A second always gets through."""

    def __init__(self) -> None:
        self.holding = self.pending = False
        self._previous: Any = None

    @contextmanager
    def caught(self) -> Iterator[None]:
        self._previous = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(
            self._previous
        ):
            yield
            return
        signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, self._previous)

    def deliver(self) -> None:
        """Does what Ctrl-C would have done."""
        self.pending = False
        handler = self._previous if callable(self._previous) else signal.default_int_handler
        handler(signal.SIGINT, None)

    def _handle(self, *_: Any) -> None:
        if self.holding and not self.pending:
            self.pending = True
        else:
            self.deliver()
