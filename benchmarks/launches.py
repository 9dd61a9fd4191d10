"""Kernel launches, memory and compile time of gradients on an H100. No GPU is needed."""

from functools import partial

import gpu_workloads as workloads
import h100
import jax
import products
from jax import lax
from measure import header, row

import gradkit as gk

SCANS = {
    "`lax.scan`": lax.scan,
    "`unroll=8`": workloads.unrolled,
    "`gk.scan`": gk.scan,
    '`method="kernel"`': partial(gk.scan, method="kernel"),
}


def cell(fn, *args):
    count = h100.count(fn, *args)
    loops = f" and {count.open_loops} open loops" if count.open_loops else ""
    return f"{count.launches:,}{loops}; {count.megabytes:.0f} MB; {count.compile_seconds:.1f} s"


def main():
    print(f"Counts from XLA's compiler for the H100, jax {jax.__version__}. They are not timings.")
    h100.count(jax.numpy.sin, jax.ShapeDtypeStruct((8,), "f"))  # start the compiler
    header("Launches; memory; compile time", *SCANS)
    for name, size in workloads.SIZES.items():
        loss, args = workloads.loop(name)
        # A dense cell has no independent lanes that fit a kernel.
        scans = list(SCANS.values())[: 3 if "LSTM" in name else 4]
        cells = [cell(jax.grad(partial(loss, scan)), *args) for scan in scans]
        row(f"{name}, {size}", *cells, *[""] * (len(SCANS) - len(cells)))
    header("Sparse product", "BCOO", "gradkit")
    for law in "uniform", "skewed":
        size = (*workloads.SPARSE_SIZE, law)
        ours, theirs, args = workloads.sparse_gradients(*products.make(*size))
        row(products.label(size), cell(theirs, *args), cell(ours, *args))


if __name__ == "__main__":
    main()
