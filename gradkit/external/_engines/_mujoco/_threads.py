"""Share independent pieces of work among threads. MuJoCo releases Python's lock while it runs."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

# One call in so many tries the way that has been slower.
_TRIAL_EVERY = 50


class Threads:
    """Up to `count` threads, the caller's among them. None stands for one on each core."""

    def __init__(self, count: int | None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._count = count or cores or 1
        self._pool = ThreadPoolExecutor(max(self._count - 1, 1), "gradkit-mujoco")
        self._busy = threading.Lock()
        self._calls: Counter[Hashable] = Counter()
        self._seconds: dict[tuple[Hashable, bool], float] = {}

    def for_each(self, kind: str, fn: Callable[[int], None], count: int) -> None:
        """Runs `fn(i)` for each i below `count`, and then raises an error of any that failed.

        Waking a thread and passing Python's lock can cost more than threads save. So the pieces run
        in turn if that has been faster for this `kind`, and also if the threads are in use.
        """
        helpers, key = min(count, self._count) - 1, (kind, count)
        if helpers < 1 or not self._busy.acquire(blocking=False):
            return self._run(fn, count, 0)
        try:
            self._calls[key] += 1
            together, in_turn = (self._seconds.get((key, way), 0.0) for way in (True, False))
            shares = (together <= 0.9 * in_turn) != (self._calls[key] % _TRIAL_EVERY == 0)
            started = time.perf_counter()
            self._run(fn, count, helpers * shares)
            seconds = time.perf_counter() - started
            usual = self._seconds.get((key, shares), seconds)
            self._seconds[key, shares] = 0.75 * usual + 0.25 * min(seconds, 2 * usual)
        finally:
            self._busy.release()

    def _run(self, fn: Callable[[int], None], count: int, helpers: int) -> None:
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
