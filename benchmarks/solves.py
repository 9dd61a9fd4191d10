"""A sparse solve, a maximum over neighbours and sparse @ sparse, each with its gradient."""

import argparse
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from measure import Compiled, check_equal, describe_machine, header, median_race, row
from products import WORKLOADS, label, make

from gradkit import sparse


def poisson(side):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line).tocsc()


def direct(runs):
    matrix = poisson(317)
    a, b = sparse.from_scipy(matrix), np.ones(matrix.shape[0], "f")
    # Each call gets new values, so that none finds the factors of an earlier one.
    scales = (1 + k / 2**20 for k in itertools.count())
    gradient = jax.jit(jax.grad(lambda a, b: (sparse.solve(a, b) ** 2).sum() / 2, (0, 1)))

    def ours():
        da, db = gradient(a.with_values(np.asarray(a.values) * next(scales)), b)
        return jax.block_until_ready((da.values, db))

    def scipy_in(dtype, **options):
        def run():
            factors = scipy.sparse.linalg.splu(matrix.astype(dtype), **options)
            x = factors.solve(b.astype(dtype))
            adjoint = factors.solve(x, "T")
            return -adjoint[a.indices[:, 0]] * x[a.indices[:, 1]], adjoint

        return run

    tuned = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
    peers = {"float64": scipy_in("d"), "float32": scipy_in("f"), "tuned": scipy_in("d", **tuned)}
    check_equal(ours(), peers["float64"]())
    ms, ratios = median_race({"ours": ours} | peers, runs)
    header("Unknowns", "ms", *(f"Time relative to SciPy, {name}" for name in peers))
    row(f"{len(b):,}", f"{ms:.0f}", *(f"{1 / ratios[name]:.2f}x" for name in peers))


def iterative(runs):
    a = sparse.from_scipy(poisson(100))
    b = jnp.asarray(np.random.default_rng(0).standard_normal(a.shape[0], "f"))

    def gradient(solve):
        return Compiled(jax.grad(lambda a, b: solve(a, b) @ b[::-1]), a, b)

    contenders = {
        "unchecked": gradient(lambda a, b: jax.scipy.sparse.linalg.cg(a, b, tol=5e-7)[0]),
        "default": gradient(lambda a, b: sparse.solve(a, b, method="cg")),
        "rcond=0": gradient(lambda a, b: sparse.solve(a, b, method="cg", rcond=0)),
    }
    check_equal(contenders["default"](), contenders["unchecked"]())
    ms, ratios = median_race(contenders, runs)
    header("Unknowns", "JAX's cg, ms", 'Time of method="cg"', "With rcond=0")
    row(f"{len(b):,}", f"{ms:.0f}", f"{ratios['default']:.2f}x", f"{ratios['rcond=0']:.2f}x")


def maxima(workload, runs):
    matrix, x = make(*workload)
    a = sparse.from_scipy(matrix)
    indices = jnp.asarray(a.indices)

    def gradient(reduce, native=True):
        os.environ["GRADKIT_NATIVE"] = str(int(native))
        jax.clear_caches()
        loss = jax.grad(lambda *args: (reduce(*args) ** 2).sum(), (0, 1))
        return Compiled(loss, a.values, x, indices)

    def by_hand(values, x, indices):
        terms = values[:, None] * x[indices[:, 1]]
        out = jax.ops.segment_max(terms, indices[:, 0], len(x), indices_are_sorted=True)
        return jnp.where(jnp.isfinite(out), out, 0)

    def static(values, x, _):
        return sparse.aggregate(a.with_values(values), x)

    contenders = {
        "native": gradient(static),
        "portable": gradient(static, native=False),
        "dynamic": gradient(
            lambda v, x, i: sparse.aggregate(sparse.DynamicTensor(i, v, a.shape), x)
        ),
        "by hand": gradient(by_hand),
    }
    for name in ("native", "portable", "dynamic"):
        check_equal(contenders[name](), contenders["by hand"](), 0.2)  # they differ at ties
    ms, ratios = median_race(contenders, runs)
    speeds = (
        f"{ratios['by hand'] / ratios[name]:.1f}x" for name in ("native", "portable", "dynamic")
    )
    memory = " / ".join(f"{contenders[n].megabytes:.0f}" for n in ("native", "portable", "by hand"))
    row(label(workload), f"{ms:.1f}", *speeds, memory)


def filled(name, matrix):
    a = sparse.from_scipy(matrix)
    run = Compiled(jax.grad(lambda a: ((a @ a).values ** 2).sum()), a)
    row(name, f"{a.nnz:,}", f"{median_race({'ours': run}, 1)[0]:.0f}", f"{run.megabytes:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of")
    runs = parser.parse_args().runs
    describe_machine()
    direct(runs)
    iterative(runs)
    names = "vs segment_max", "Portable", "DynamicTensor", "MB, native / portable / segment_max"
    header("Workload", "Native, ms", *names)
    for workload in [
        WORKLOADS[0],
        (20_000, 320_000, 16, "skewed"),
        (4_096, 200_000, 128, "uniform"),
    ]:
        maxima(workload, runs)
    header("A @ A", "Entries", "ms", "MB")
    block = scipy.sparse.random_array((500, 500), density=0.3, rng=0)
    filled("500 x 500, 30% full", block)
    filled(
        "100 such blocks of 100 x 100", scipy.sparse.block_diag([block.tocsr()[:100, :100]] * 100)
    )


if __name__ == "__main__":
    main()
