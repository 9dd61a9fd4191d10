"""`gk.while_loop` beside Equinox's checkpointed loop, and its memory on a million steps."""

import statistics
import time
from functools import partial

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from measure import Compiled, check_equal, describe_machine, header, median_race, row

import gradkit as gk


def normal(*shape):
    return jax.random.normal(jax.random.key(sum(shape)), shape)


def pendulums(size):
    def step(params, state):
        angle, speed = state
        speed = speed - 0.01 * (params[0] * jnp.sin(angle) + params[1] * speed)
        return angle + 0.01 * speed, speed

    return step, jnp.array([9.8, 0.1]), (normal(size) / 2, jnp.zeros(size))


def neural_ode(batch, width):
    def step(w, h):
        return h + 0.01 * (jnp.tanh(h @ w) - h)

    return step, normal(width, width) / width**0.5, normal(batch, width)


def heat(side):
    def step(rate, u):
        around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return u + rate * (around - 4 * u) - 0.001 * u**3

    return step, jnp.full((side, side), 0.1), normal(side, side)


# The problem, the number of iterations, and the number of stored carries.
WORKLOADS = {
    "Pendulum": (partial(pendulums, 1), 10_000, 16),
    "1,024 pendulums": (partial(pendulums, 1024), 1000, 16),
    "Neural ODE, batch 1, width 128": (partial(neural_ode, 1, 128), 1000, 16),
    "Neural ODE, batch 32, width 128": (partial(neural_ode, 32, 128), 200, 8),
    "Neural ODE, batch 64, width 512": (partial(neural_ode, 64, 512), 50, 16),
    "Heat equation, 128 x 128": (partial(heat, 128), 500, 32),
}


def gradkit_loop(stored):
    return partial(gk.while_loop, checkpoint=gk.Snapshots(stored))


def equinox_loop(stored):
    return partial(eqxi.while_loop, kind="checkpointed", checkpoints=stored)


def loss(loop, step, params, init, count):
    _, last = loop(lambda s: s[0] < count, lambda s: (s[0] + 1, step(params, s[1])), (0, init))
    return sum((x**2).sum() for x in jax.tree.leaves(last))


def gradient(loop, step):
    return jax.value_and_grad(partial(loss, loop, step), (0, 1))


def compare(name, make_gradient, stored, *args):
    """Prints one row, and returns how many times faster gradkit is."""
    ours, theirs = (Compiled(make_gradient(x(stored)), *args) for x in (gradkit_loop, equinox_loop))
    check_equal(ours(), theirs())
    ms, ratios = median_race({"gradkit": ours, "equinox": theirs}, 3)
    memory = f"{ours.megabytes:.2f} / {theirs.megabytes:.2f}"
    seconds = f"{ours.compile_seconds:.1f} / {theirs.compile_seconds:.1f}"
    row(name, stored, f"{ms:.1f}", f"{ratios['equinox']:.2f}x", memory, seconds)
    return ratios["equinox"]


def beside_equinox():
    header("Loop", "Stored", "ms", "vs Equinox", "MB, ours / Equinox's", "Compile s")
    ratios = []
    for name, (make, count, stored) in WORKLOADS.items():
        step, params, init = make()
        make_gradient = partial(gradient, step=step)
        ratios.append(
            compare(f"{name}, {count:,} steps", make_gradient, stored, params, init, count)
        )

    step, params, init = neural_ode(32, 128)
    counts = jnp.linspace(50, 200, 32).astype(int)

    def batched(loop):
        losses = jax.vmap(partial(loss, loop, step), (None, 0, 0))
        return jax.value_and_grad(lambda *args: losses(*args).sum(), (0, 1))

    ratios.append(compare("`vmap` of 32 ODEs, 50 to 200 steps", batched, 16, params, init, counts))
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x")


def a_million_steps():
    step, params, init = pendulums(1024)
    compiled = Compiled(gradient(gk.while_loop, step), params, init, 1_000_000)
    started = time.perf_counter()
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(compiled()))
    seconds, carries = (
        time.perf_counter() - started,
        compiled.megabytes * 1e6 / (2 * init[0].nbytes),
    )
    print(
        f"\n1,024 pendulums, 1,000,000 steps: {seconds:.0f} s, and {carries:.1f} carries of memory"
    )


if __name__ == "__main__":
    describe_machine()
    beside_equinox()
    a_million_steps()
