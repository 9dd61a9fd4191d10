"""Share independent pieces of work among threads. MuJoCo releases Python's lock while it runs."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# Below this many seconds for one piece, threads spend more on Python's lock than they save.
_WORTH_A_THREAD = 2e-4


class Threads:
    """Up to `count` threads, the caller's among them. None stands for one on each core."""

    def __init__(self, count: int | None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._count = count or cores or 1
        self._pool = ThreadPoolExecutor(max(self._count - 1, 1), "gradkit-mujoco")
        self._busy = threading.Lock()
        self._seconds: dict[str, float] = {}

    def for_each(self, kind: str, fn: Callable[[int], None], count: int) -> None:
        """Runs `fn(i)` for each i below `count`, and then raises an error of any that failed.

        The pieces run in turn if the last of this `kind` were short, or if the threads are in use.
        """
        pending, failed = iter(range(count)), threading.Event()

        def work() -> None:
            for i in pending:
                if failed.is_set():
                    return
                started = time.thread_time()
                try:
                    fn(i)
                except BaseException:
                    failed.set()
                    raise
                self._seconds[kind] = time.thread_time() - started

        helpers = min(count, self._count) - 1
        is_long = self._seconds.get(kind, _WORTH_A_THREAD) >= _WORTH_A_THREAD
        if not (helpers and is_long and self._busy.acquire(blocking=False)):
            return work()
        jobs = []
        try:
            jobs += [self._pool.submit(work) for _ in range(helpers)]
            work()
        finally:
            errors = [job.exception() for job in jobs if not job.cancel()]
            self._busy.release()
        for error in filter(None, errors):
            raise error
