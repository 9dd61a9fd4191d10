"""What each option of `gk.scan` costs in time and memory, and `gk.tbptt` on long sequences."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import language_model as lm
from jax import lax
from measure import Compiled, check_equal, describe_machine, header, median_race, row

import gradkit as gk

BATCH, HIDDEN, VOCABULARY, WINDOW = 16, 128, 128, 32


def make(length, batch=BATCH, hidden=HIDDEN):
    return lm.make(length, batch, hidden, VOCABULARY, 1)


def by_hand(step, init, xs, truncate=None, mask=None):
    """The usual few lines: `stop_gradient` between windows, and `where` for padding."""

    def wrapped(carry, inputs):
        t, real, x = inputs
        if truncate:
            carry = jax.tree.map(lambda c: jnp.where(t % truncate, c, lax.stop_gradient(c)), carry)
        new, y = step(carry, x)
        if real is None:
            return new, y
        return jax.tree.map(partial(jnp.where, real[:, None]), new, carry), jnp.where(real, y, 0)

    return lax.scan(wrapped, init, (jnp.arange(len(xs[0])), mask, xs))


def gradient(scan, args, **options):
    return Compiled(jax.value_and_grad(partial(lm.loss, scan, **options)), *args)


def options_table(length=1000):
    args = make(length)
    mask = gk.recurrence.length_mask(jnp.linspace(length // 2, length, BATCH).astype(int), length)
    options = {
        "no option": {},
        '`checkpoint="auto"`': {"checkpoint": "auto"},
        "`checkpoint=gk.Snapshots(8)`": {"checkpoint": gk.Snapshots(8)},
        "`truncate=25`": {"truncate": 25},
        "`truncate=gk.Last(25)`": {"truncate": gk.Last(25)},
        "`truncate=gk.Sliding(25, 50)`": {"truncate": gk.Sliding(25, 50)},
        "`mask`": {"mask": mask},
        "`mask`, `truncate=25`": {"mask": mask, "truncate": 25},
        "`reset`": {"reset": ~mask},
        "`param_scales`": {"param_scales": jnp.linspace(0, 1, length)},
    }
    contenders = {name: gradient(gk.scan, args, **own) for name, own in options.items()}
    contenders["`lax.scan`"] = gradient(lax.scan, args)
    hand_written = "`lax.scan`, masked and truncated by hand"
    contenders[hand_written] = gradient(by_hand, args, truncate=25, mask=mask)
    for name in ('`checkpoint="auto"`', "`checkpoint=gk.Snapshots(8)`", "`lax.scan`"):
        check_equal(contenders[name](), contenders["no option"]())
    check_equal(contenders["`mask`, `truncate=25`"](), contenders[hand_written]())
    ms, ratios = median_race(contenders, 3)
    header(f"T = {length}", f"Time, relative to {ms:.0f} ms", "MB")
    for name, compiled in contenders.items():
        row(name, f"{ratios[name]:.2f}", f"{compiled.megabytes:.1f}")


def tbptt(args):
    params, pairs = args
    state = lm.blank_state(params, pairs[0].shape[1])
    return Compiled(gk.tbptt(lm.step, WINDOW), params, state, pairs)


def growth_table():
    header("T", "`gk.tbptt`, MB", "`lax.scan` with `stop_gradient`, MB")
    for length in (256, 4096):
        args = make(length)
        ours, theirs = tbptt(args), gradient(by_hand, args, truncate=WINDOW)
        (loss, _), grads = ours()
        check_equal((loss, grads), theirs())
        row(length, f"{ours.megabytes:.1f}", f"{theirs.megabytes:.1f}")


def a_million_steps():
    compiled = tbptt(make(1_000_000, batch=4, hidden=32))
    started = time.perf_counter()
    (loss, _), grads = compiled()
    seconds = time.perf_counter() - started
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves((loss, grads)))
    print(f"\n1,000,000 steps, batch 4, hidden 32: {seconds:.1f} s, {compiled.megabytes:.2f} MB")


if __name__ == "__main__":
    describe_machine()
    options_table()
    growth_table()
    a_million_steps()
