"""Share independent pieces of work among threads. MuJoCo releases Python's lock while it runs."""

import os
import statistics
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# One call in so many tries the way that has been slower.
_TRIAL_EVERY = 50
# A thread slows the code that follows it too, by about this many seconds.
_AFTERMATH = 4e-4


class _Trials:
    """Finds whether threads pay. It compares neighbouring calls, as a machine's speed drifts."""

    def __init__(self) -> None:
        self._ratios: deque[float] = deque(maxlen=5)
        self._calls, self._shared, self._seconds, self._pays = 0, False, 0.0, True

    def shares_next(self) -> bool:
        """Whether the next call should use threads. The first few calls take turns."""
        if len(self._ratios) != self._ratios.maxlen:
            return not self._shared
        return self._pays != (self._calls % _TRIAL_EVERY == 0)

    def record(self, shared: bool, seconds: float) -> None:
        """Notes how a call ran, and how long it took."""
        seconds += _AFTERMATH * shared
        if shared != self._shared and seconds and self._seconds:
            self._ratios.append(seconds / self._seconds if shared else self._seconds / seconds)
            self._pays = statistics.median(self._ratios) < 0.9
        self._calls, self._shared, self._seconds = self._calls + 1, shared, seconds


class Threads:
    """Up to `count` threads, the caller's among them. None stands for one on each core."""

    def __init__(self, count: int | None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._count = count or cores or 1
        self._pool = ThreadPoolExecutor(max(self._count - 1, 1), "gradkit-mujoco")
        self._busy = threading.Lock()
        self._trials: defaultdict[tuple[str, int], _Trials] = defaultdict(_Trials)

    def for_each(self, kind: str, fn: Callable[[int], None], count: int) -> None:
        """Runs `fn(i)` for each i below `count`, and then raises an error of any that failed.

        Waking a thread and passing Python's lock can cost more than threads save. So the pieces run
        in turn unless threads have been faster for this `kind`, and also if the threads are in use.
        """
        if (helpers := min(count, self._count) - 1) < 1 or not self._busy.acquire(blocking=False):
            return _in_turn(fn, count)
        try:
            trials, started = self._trials[kind, count], time.perf_counter()
            if shares := trials.shares_next():
                self._share(fn, count, helpers)
            else:
                _in_turn(fn, count)
            trials.record(shares, time.perf_counter() - started)
        finally:
            self._busy.release()

    def _share(self, fn: Callable[[int], None], count: int, helpers: int) -> None:
        pending, failed = iter(range(count)), threading.Event()

        def work() -> None:
            for i in pending:
                if failed.is_set():
                    return
                try:
                    fn(i)
                except BaseException:
                    failed.set()
                    raise

        jobs = []
        try:
            jobs += [self._pool.submit(work) for _ in range(helpers)]
            work()
        finally:
            errors = [job.exception() for job in jobs if not job.cancel()]
        for error in filter(None, errors):
            raise error


def _in_turn(fn: Callable[[int], None], count: int) -> None:
    for i in range(count):
        fn(i)
