"""`gk.scan(checkpoint=gk.Snapshots(n))`. test_options.py combines it with the other options."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import gradkit as gk
from tests.helpers import assert_close, normal, score, temp_bytes
from tests.recurrence.random_whiles import counting

RNG = np.random.default_rng(0)
PARAMS, XS = (normal(RNG, 3, 3), normal(RNG, 3, 3, scale=0.5)), normal(RNG, 150, 2, 3)


def rnn(scan, params, xs):
    def step(carry, x):
        h, key = carry
        key, own = jax.random.split(key)
        h = jnp.tanh(x @ params[0] + h @ params[1] + jax.random.uniform(own))
        return (h, key), (h.sum(-1), h > 0)

    return scan(step, (jnp.zeros_like(xs[0]), jax.random.key(0)), xs)


def loss(scan, params, xs):
    return score(rnn(scan, params, xs))


def snapshots(n, **options):
    return partial(gk.scan, checkpoint=gk.Snapshots(n), **options)


@pytest.mark.against_lax_scan
@pytest.mark.parametrize(
    ("length", "n", "options"),
    [(150, 2, {}), (64, 1, {"reverse": True}), (33, 9, {}), (1, 3, {}), (19, 3, {"split": False})],
)
def test_gradients_equal_those_of_lax_scan(length, n, options, split_everything):
    def gradients(scan):
        return jax.jit(jax.value_and_grad(partial(loss, scan), (0, 1)))(PARAMS, XS[:length])

    want = gradients(partial(lax.scan, reverse=options.get("reverse", False)))
    assert_close(gradients(snapshots(n, **options)), want)
    if length > 32:
        assert any(plan.loop.length == 32 for plan in split_everything), "segments are split"


TRANSFORMS = {
    "vmap of grad": lambda f: jax.vmap(jax.grad(f), (None, 1)),
    "grad of vmap": lambda f: jax.grad(lambda *args: jax.vmap(f, (None, 1))(*args).sum(), (0, 1)),
    "forward over reverse": lambda f: lambda *args: jax.jvp(jax.grad(f), args, args),
    "reverse over reverse": lambda f: jax.grad(lambda *args: score(jax.grad(f)(*args))),
    "checkpoint": lambda f: jax.grad(lambda *args: jnp.sin(jax.checkpoint(f)(*args))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.long
def test_transformations(name):
    def simple(scan, params, xs):
        return score(scan(lambda h, x: (jnp.tanh(x + h @ params[1]), h), xs[0], xs))

    def run(scan):
        return jax.jit(TRANSFORMS[name](partial(simple, scan)))(PARAMS, XS[:7])

    assert_close(run(snapshots(2, split=False)), run(lax.scan), 3e-4)


@functools.cache
def fewest(steps, stored):
    """The fewest steps that must run again to undo `steps` from a snapshot, by trying every cut."""
    if steps == 1 or stored == 1:
        return steps * (steps - 1) // 2
    return min(m + fewest(steps - m, stored - 1) + fewest(m, stored) for m in range(1, steps))


@pytest.mark.parametrize(("length", "n"), [(4, 4), (30, 2), (57, 4)])
def test_no_schedule_recomputes_less(length, n):
    calls = []

    def last(x):
        return snapshots(n, split=False)(lambda h, _: (counting(calls, h), None), x, length=length)

    jax.jit(jax.value_and_grad(lambda x: last(x)[0]))(1.0)[1].block_until_ready()
    # Undoing a step runs it once. The forward pass is the first sweep of one step more.
    assert len(calls) - length == fewest(length + 1, n)


@pytest.mark.parametrize("options", [{}, {"truncate": 50}, {"truncate": gk.Sliding(4, 8)}], ids=str)
def test_neither_memory_nor_the_program_grows_with_the_length(options):
    def final(w, length):
        def step(h, _):
            return jnp.tanh(h @ w), None

        return snapshots(4, **options)(step, jnp.ones((8, 64)), length=length)[0].sum()

    w, sizes = jnp.eye(64), []
    for length in (1_000, 49_992):  # which leave the same number of steps for the last segment
        gradient = jax.grad(partial(final, length=length))
        sizes.append((temp_bytes(gradient, w), str(jax.make_jaxpr(gradient)(w)).count("\n")))
    # Only a flag or a step's number may be stored for each step.
    assert sizes[1][0] - sizes[0][0] < 48_992 * 2
    assert sizes[1][1] < sizes[0][1] * 1.1


def test_callbacks_run_once_for_each_step():
    seen = []

    def noting(h, x):
        jax.debug.callback(seen.append, x)
        return jnp.sin(h) + x, None

    jax.grad(lambda h: snapshots(2)(noting, h, jnp.arange(100.0))[0])(0.0)
    jax.effects_barrier()
    assert sorted(map(int, seen)) == list(range(100))


def test_a_step_that_reads_the_outside_is_refused():
    def reading(h, _):
        return h * io_callback(lambda: np.float32(2), jax.typeof(jnp.float32(0))), None

    with pytest.raises(NotImplementedError, match="io_callback"):
        jax.make_jaxpr(jax.grad(lambda h: snapshots(2)(reading, h, length=100)[0]))(1.0)
