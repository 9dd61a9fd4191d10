"""`gk.scan` beside `lax.scan` on the gradients of steps with little or no matrix arithmetic."""

import argparse
from functools import partial

import jax
import small_steps
from jax import lax
from measure import Compiled, check_equal, describe_machine, header, median_race, row

import gradkit as gk

WORKLOADS = {
    "Lorenz system, 10,000 x (64, 3)": small_steps.lorenz,
    "Selective scan, 512 x (8, 128, 16)": small_steps.selective_scan,
    "Integrate-and-fire, 500 x (32, 128)": small_steps.integrate_and_fire,
    "minGRU, 2,048 x (8, 128)": small_steps.min_gru,
    "Kalman filter, 2,000 x (32, 4, 4)": small_steps.kalman_filter,
    "Hodgkin-Huxley, 4,000 x 256": small_steps.hodgkin_huxley,
}
SCANS = {
    "ours": gk.scan,
    "plain": lax.scan,
    "unrolled": partial(lax.scan, unroll=8),
    "sequential": partial(gk.scan, method="sequential"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of")
    runs = parser.parse_args().runs
    describe_machine()
    both = "`gk.scan` / `lax.scan`"
    header(
        "Step, T x state",
        "ms",
        "vs lax.scan",
        'vs `"sequential"`',
        f"MB, {both}",
        f"Compile s, {both}",
    )
    for name, make in WORKLOADS.items():
        loss, args = make()
        each = {n: Compiled(jax.value_and_grad(partial(loss, s)), *args) for n, s in SCANS.items()}
        ours, plain = each["ours"], each["plain"]
        check_equal(ours(), plain())
        ms, ratios = median_race(each, runs)
        row(
            name,
            f"{ms:.1f}",
            f"{min(ratios['plain'], ratios['unrolled']):.1f}x",
            f"{ratios['sequential']:.1f}x",
            f"{ours.megabytes:.0f} / {plain.megabytes:.0f}",
            f"{ours.compile_seconds:.1f} / {plain.compile_seconds:.1f}",
        )


if __name__ == "__main__":
    main()
