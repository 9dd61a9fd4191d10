"""Time contenders side by side, and print tables."""

import os
import platform
import statistics
import time

import jax
import numpy as np


class Compiled:
    """A JAX function, compiled for its arguments."""

    def __init__(self, fn, *args, **compiler_options):
        started = time.perf_counter()
        self._run, self._args = jax.jit(fn).lower(*args).compile(compiler_options or None), args
        self.compile_seconds = time.perf_counter() - started
        self.megabytes = self._run.memory_analysis().temp_size_in_bytes / 1e6

    def __call__(self):
        return jax.block_until_ready(self._run(*self._args))


def check_equal(got, want, tolerance=2e-3):
    """Stops the benchmark unless two contenders compute the same."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max() + 1e-9)


def race(contenders, rounds=5, seconds=0.1):
    """Each contender's best milliseconds. They take turns, each running for at least `seconds`."""
    best = dict.fromkeys(contenders, np.inf)
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.02)  # the threads of the one before stop spinning
            until = time.perf_counter() + seconds
            while (started := time.perf_counter()) < until:
                run()
                best[name] = min(best[name], 1e3 * (time.perf_counter() - started))
    return best


def median_race(contenders, runs):
    """The milliseconds of the first contender, and each one's time over it: medians of `runs`."""
    results = [race(contenders) for _ in range(runs)]
    first = next(iter(contenders))
    ratios = {name: statistics.median(r[name] / r[first] for r in results) for name in contenders}
    return statistics.median(r[first] for r in results), ratios


def paired_race(contenders, rounds):
    """As `median_race`, from single calls in turn, which a change of speed affects alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            started = time.perf_counter()
            run()
            times[name].append(1e3 * (time.perf_counter() - started))
    first = np.array(next(iter(times.values())))
    return np.median(first), {name: np.median(each / first) for name, each in times.items()}


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def describe_machine():
    device = jax.devices()[0].device_kind
    print(f"{device}, {platform.machine()}, {os.cpu_count()} cores, jax {jax.__version__}")
