"""Show what a long search is doing."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gradkit._core import progress_bar

# A search that ends within this many seconds shows nothing.
_QUIET = 5.0
_REFRESH = 0.5


@dataclass
class Progress:
    """The state of a search, as the user is told it."""

    stage: str = "tracing the loss"
    detail: str = ""
    operations: int = 0

    def __str__(self) -> str:
        parts = (self.stage, self.detail, f"{self.operations:,} operations")
        return "find_nan: " + ", ".join(filter(None, parts))


@contextmanager
def shown(show: bool) -> Iterator[Progress]:
    """A `Progress` that a thread draws, so that its clock also runs while XLA compiles."""
    progress, ended = Progress(), threading.Event()

    def draw() -> None:
        if not show or ended.wait(_QUIET):
            return
        with progress_bar(desc=str(progress), bar_format="{desc} [{elapsed}]", leave=False) as bar:
            bar.start_t -= _QUIET
            while not ended.wait(_REFRESH):
                bar.set_description_str(str(progress))

    thread = threading.Thread(target=draw, daemon=True)
    thread.start()
    try:
        yield progress
    finally:
        ended.set()
        thread.join()
