"""The gradient of sum((A @ X) ** 2) for A's values and X, beside JAX's formats and PyTorch."""

import argparse
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from measure import Compiled, check_equal, describe_machine, header, median_race, row

from gradkit import sparse

# rows, entries, columns of X, and how the rows are drawn
WORKLOADS = [
    (20_000, 320_000, 64, "uniform"),
    (100_000, 1_600_000, 64, "skewed"),
    (4_096, 800_000, 128, "uniform"),
]


def make(rows, entries, columns, law):
    """A SciPy CSR matrix with exactly this many entries, and X."""
    rng = np.random.default_rng(0)
    weights = np.arange(1, rows + 1) ** (-0.7 if law == "skewed" else 0.0)
    keys = np.zeros(0, int)
    while len(keys) < entries:
        drawn = rng.choice(rows, entries, p=weights / weights.sum())
        keys = np.union1d(keys, drawn * rows + rng.integers(rows, size=entries))
    keys = rng.permutation(keys)[:entries]
    at = [axis.astype(np.int32) for axis in np.divmod(keys, rows)]
    matrix = scipy.sparse.csr_array((rng.standard_normal(entries, "f"), at), (rows, rows))
    return matrix, jnp.asarray(rng.standard_normal((rows, columns), "f"))


def gradient(build, matrix, x, *indices):
    def loss(values, x, *indices):
        return ((build(values, *indices) @ x) ** 2).sum()

    return Compiled(jax.grad(loss, (0, 1)), jnp.asarray(matrix.data), x, *indices)


def ours(matrix, x, native, dynamic=False):
    os.environ["GRADKIT_NATIVE"] = str(int(native))
    jax.clear_caches()
    a = sparse.from_scipy(matrix)
    if dynamic:
        indices = jnp.asarray(a.indices)
        return gradient(lambda v, i: sparse.DynamicTensor(i, v, a.shape), matrix, x, indices)
    return gradient(a.with_values, matrix, x)


def jax_formats(matrix, x):
    options = {"shape": matrix.shape, "indices_sorted": True, "unique_indices": True}
    coo, csr = [np.stack(matrix.tocoo().coords, 1)], [matrix.indices, matrix.indptr]
    return {
        "BCOO": gradient(lambda *parts: BCOO(parts, **options), matrix, x, *jax.device_put(coo)),
        "BCSR": gradient(lambda *parts: BCSR(parts, **options), matrix, x, *jax.device_put(csr)),
    }


def pytorch(matrix, x):
    import torch

    warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    parts = (matrix.indptr, matrix.indices, matrix.data, np.asarray(x))
    *csr, x = (torch.tensor(part, device=device) for part in parts)
    a = torch.sparse_csr_tensor(*csr, matrix.shape).requires_grad_()
    x.requires_grad_()

    def run():
        da, dx = torch.autograd.grad((torch.sparse.mm(a, x) ** 2).sum(), (a, x))
        dx[0, 0].item()  # waits for the device
        return da.values(), dx

    return run


def compare(workload, runs):
    matrix, x = make(*workload)
    contenders = {
        "native": ours(matrix, x, True),
        "portable": ours(matrix, x, False),
        "dynamic": ours(matrix, x, True, dynamic=True),
        **jax_formats(matrix, x),
        "PyTorch": pytorch(matrix, x),
    }
    for name, run in contenders.items():
        got = [part.cpu().numpy() for part in run()] if name == "PyTorch" else run()
        check_equal(got, contenders["BCOO"]())
    ms, ratios = median_race(contenders, runs)
    best = min(ratios["BCOO"], ratios["BCSR"])
    speedups = best, ratios["PyTorch"], best / ratios["portable"], best / ratios["dynamic"]
    memory = " / ".join(f"{contenders[n].megabytes:.0f}" for n in ("native", "portable", "BCOO"))
    row(label(workload), f"{ms:.1f}", *(f"{speedup:.1f}x" for speedup in speedups), memory)


def scale(workload, runs):
    matrix, x = make(*workload)
    contenders = {"native": ours(matrix, x, True), "portable": ours(matrix, x, False)}
    check_equal(*(run() for run in contenders.values()))
    ms, ratios = median_race(contenders, runs)
    cells = (
        f"{ms * ratios[name]:.0f} ms, {run.megabytes:.0f} MB, {run.compile_seconds:.1f} s"
        for name, run in contenders.items()
    )
    row(label(workload), *cells)


def label(workload):
    return "{:,} rows, {:,} entries, {} columns, {}".format(*workload).replace(
        " 1 columns", " 1 column"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of")
    runs = parser.parse_args().runs
    describe_machine()
    names = "vs JAX", "vs PyTorch", "Portable vs JAX", "`DynamicTensor` vs JAX"
    header("Workload", "Native, ms", *names, "MB, native / portable / BCOO")
    for width in (None, 16, 1):
        for rows, entries, columns, law in WORKLOADS:
            compare((rows, entries, width or columns, law), runs)
    header("Ten times the entries", "Native: time, memory, compiling", "Portable")
    for rows, entries, columns, law in WORKLOADS:
        scale((rows, 10 * entries, columns, law), 1)


if __name__ == "__main__":
    main()
