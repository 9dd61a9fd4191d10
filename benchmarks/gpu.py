"""Check gradkit's results on a real GPU, and then race it against its peers there.

It needs no network. A contender that fails is reported, and the others still run. No new work
starts once the time is nearly up. The exit status is 1 if a result of gradkit's was wrong or
missing.
"""

import argparse
import os
import sys
import time
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too

import gpu_workloads as workloads
import jax
import jax.numpy as jnp
import language_model
import numpy as np
import products
import small_steps
from jax import lax
from measure import Compiled, check_equal, describe_machine, header, race, row

import gradkit as gk
from gradkit import nn

# Time for the last compilation to end in.
MARGIN_SECONDS = 75
COMMAND_BUFFERS = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUSTOM_CALL,CONDITIONAL,WHILE"}
SMALL = {
    "minGRU": (70, 3, 20),
    "Spiking layer": (37, 3, 50),
    "LSTM language model": (19, 2, 8, 9, 1),
}
SMALL_SPARSE = 300, 4000, 5


class Report:
    """Runs pieces of work until the deadline, and remembers which of gradkit's did not succeed."""

    def __init__(self, seconds):
        self._deadline, self.failures = time.monotonic() + seconds - MARGIN_SECONDS, []

    def attempt(self, name, work, ours=True):
        """The result of `work()` and None, or else None and what went wrong."""
        try:
            if time.monotonic() > self._deadline:
                raise TimeoutError("there was no time left")
            return work(), None
        except Exception as error:
            self.failures += [name] if ours else []
            return None, f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def gru(length, batch, width):
    def loss(scan, params, xs):
        return (scan(partial(nn.gru, params), xs[0], xs)[1] ** 2).mean()

    params = nn.gru_init(jax.random.key(0), width, width)
    return loss, (params, small_steps.normal(1, length, batch, width))


def check_method(method, make):
    loss, args = make()
    scans = partial(gk.scan, method=method), lax.scan
    with jax.default_matmul_precision("highest"):
        check_equal(*(jax.jit(jax.value_and_grad(partial(loss, s)))(*args) for s in scans), 2e-4)


def check_overflow():
    xs = jnp.zeros((600, 3)).at[590].set(1)
    scans = partial(gk.scan, method="parallel"), lax.scan
    check_equal(*(scan(lambda h, x: (3 * h + x,) * 2, xs[0], xs) for scan in scans), 1e-6)


def check_sparse():
    matrix, x = products.make(*SMALL_SPARSE, "skewed")
    ours, _, args = workloads.sparse_gradients(matrix, x)
    first, second = (jax.device_get(jax.jit(ours)(*args)) for _ in range(2))
    d = 2 * (matrix @ np.asarray(x))
    check_equal(first, ((d @ np.asarray(x).T)[matrix.nonzero()], matrix.T @ d), 1e-4)
    check_equal(second, first, 0)


CHECKS = {
    "auto, minGRU": partial(check_method, "auto", partial(small_steps.min_gru, 300, 3, 20)),
    "auto, GRU": partial(check_method, "auto", partial(gru, 37, 3, 20)),
    "parallel, selective scan": partial(
        check_method, "parallel", partial(small_steps.selective_scan, 70, 2, 5, 3)
    ),
    "parallel, overflow": check_overflow,
    "newton, GRU": partial(check_method, "newton", partial(gru, 150, 2, 4)),
    "kernel, Hodgkin-Huxley": partial(
        check_method, "kernel", partial(small_steps.hodgkin_huxley, 61, 150)
    ),
    "sparse product, which must repeat bit for bit": check_sparse,
}


def loop_contenders(name, size):
    """For each contender, a function that compiles it. The first is the baseline."""
    loss, args = workloads.LOOPS[name](*size)

    def compiled(scan, **options):
        return partial(Compiled, jax.value_and_grad(partial(loss, scan)), *args, **options)

    contenders = {"lax.scan, unroll=8": compiled(workloads.unrolled), "gk.scan": compiled(gk.scan)}
    if "LSTM" in name:
        contenders["PyTorch (cuDNN on a GPU)"] = partial(language_model.Torch, *args)
    else:
        contenders['gk.scan, method="kernel"'] = compiled(partial(gk.scan, method="kernel"))
    contenders["lax.scan"] = compiled(lax.scan)
    if jax.default_backend() == "gpu":
        contenders["unroll=8, command buffers"] = compiled(workloads.unrolled, **COMMAND_BUFFERS)
    if name == "minGRU":
        by_hand = jax.value_and_grad(workloads.associative_min_gru)
        contenders["lax.associative_scan"] = partial(Compiled, by_hand, *args)
    return contenders


def sparse_contenders(size):
    matrix, x = products.make(*size, "skewed")
    ours, theirs, args = workloads.sparse_gradients(matrix, x)
    return {
        "BCOO": partial(Compiled, theirs, *args),
        "gk.sparse": partial(Compiled, ours, *args),
        "PyTorch (cuSPARSE on a GPU)": partial(products.pytorch, matrix, x),
    }


def results_of(run):
    if isinstance(run, language_model.Torch):
        return run.in_jax_layout()
    return jax.tree.map(lambda x: x.cpu() if hasattr(x, "cpu") else x, run())


def run_race(report, title, contenders, rounds):
    ready, problems = {}, {}

    def prepare(make):
        run = make()
        got = jax.tree.map(np.asarray, results_of(run))
        # Products round to TF32 on a GPU, as they do for users.
        check_equal(got, results_of(next(iter(ready.values()), run)), 2e-2)
        return run

    for name, make in contenders.items():
        label, ours = f"{title}: {name}", name.startswith("gk.")
        run, problems[name] = report.attempt(label, partial(prepare, make), ours)
        ready |= {name: run} if run else {}
    times = race(ready, rounds)
    header(title, "ms", f"Speed over {next(iter(ready), 'none')}")
    for name, problem in problems.items():
        cells = [problem, ""] if problem else [f"{times[name]:.3g}", speed(times, name)]
        row(name, *cells)


def speed(times, name):
    return f"{next(iter(times.values())) / times[name]:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=480, help="the time that it may take")
    parser.add_argument("--small", action="store_true", help="try the script itself, on any device")
    options = parser.parse_args()
    if jax.default_backend() != "gpu" and not options.small:
        sys.exit(f"JAX runs on the {jax.default_backend()}, and not on a GPU. Try --small.")
    report, rounds = Report(options.seconds), 1 if options.small else 5
    describe_machine()
    header("Check", "Result")
    for name, check in CHECKS.items():
        row(name, report.attempt(name, check)[1] or "right")
    size = SMALL_SPARSE if options.small else workloads.SPARSE_SIZE
    run_race(report, f"Sparse product, {size}", sparse_contenders(size), rounds)
    for name in "Spiking layer", "LSTM language model", "minGRU":
        size = (SMALL if options.small else workloads.SIZES)[name]
        run_race(report, f"{name}, {size}", loop_contenders(name, size), rounds)
    if report.failures:
        sys.exit(f"Wrong or missing: {'; '.join(report.failures)}.")


if __name__ == "__main__":
    main()
