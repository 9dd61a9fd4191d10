"""Hold Ctrl-C and SIGTERM back while a run's state is in no shape to be saved."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn


class Terminated(BaseException):
    """Unwinds a run that got SIGTERM, so that it saves and unlocks before the process ends."""


def end_process() -> NoReturn:
    """Does what SIGTERM does by default."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    signal.raise_signal(signal.SIGTERM)
    # The first process of a container is not ended by a signal for which it has no handler.
    raise SystemExit(128 + signal.SIGTERM)


class Interrupts:
    """While `holding`, a signal only sets `pending`. A second Ctrl-C always gets through.

    Attributes:
        pending: The number of the signal that waits, or 0. SIGTERM has the larger number.
    """

    def __init__(self) -> None:
        self.holding, self.pending = False, 0
        self._previous: dict[int, Any] = {}

    @contextmanager
    def caught(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.getsignal(number)
                if callable(handler) or (number, handler) == (signal.SIGTERM, signal.SIG_DFL):
                    self._previous[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for caught, handler in self._previous.items():
                signal.signal(caught, handler)

    def deliver(self, number: int) -> None:
        """Does what the signal would have done. A handler of the user's may let the run go on."""
        handler = self._previous.get(number)
        if number == signal.SIGTERM and not callable(handler):
            # Schedulers often send it twice, and the second must not cut the save short.
            self.holding, self.pending = True, number
            raise Terminated
        self.pending = 0
        (handler if callable(handler) else signal.default_int_handler)(number, None)

    def _handle(self, number: int, _: Any) -> None:
        if self.holding and (number == signal.SIGTERM or not self.pending):
            self.pending = number
        else:
            self.deliver(number)
