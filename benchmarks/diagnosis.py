"""How long `gk.find_nan` takes on a long scan, beside compiling and running its gradient."""

import time

import jax
import jax.numpy as jnp
from measure import describe_machine, header, row

import gradkit as gk
from gradkit import nn

STEPS, BATCH, HIDDEN = 10_000, 8, 64


def make_loss():
    """A new function each time, so that nothing is compiled already."""

    def loss(params, xs):
        def step(state, x):
            return nn.lstm(params["cell"], state, jnp.sqrt(params["gain"] * x))[0], None

        zeros = jnp.zeros((BATCH, HIDDEN))
        return gk.scan(step, (zeros, zeros), xs)[0][0].sum()

    return loss


def seconds(run):
    started = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - started, result


def main():
    describe_machine()
    params = {"cell": nn.lstm_init(jax.random.key(0), 4, HIDDEN), "gain": 1.0}
    xs = jnp.ones((STEPS, BATCH, 4))
    plain, _ = seconds(lambda: jax.jit(jax.grad(make_loss()))(params, xs))
    header("Fault", "`gk.find_nan`, s", "Relative to a first call of `jit(grad)`")
    for phase, value in (("forward", -1), ("backward", 0), ("none", 1)):
        faulty = xs.at[STEPS - 10, 3, 1].set(value)
        took, found = seconds(lambda xs=faulty: gk.find_nan(make_loss(), params, xs))
        assert (found.phase if found else "none") == phase
        row(phase, f"{took:.1f}", f"{took / plain:.1f}x")


if __name__ == "__main__":
    main()
