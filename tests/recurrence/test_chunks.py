"""The plain XLA that an accelerator gets with no option set, run on the CPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from gradkit._jaxpr import kinds
from gradkit.recurrence import explain
from gradkit.recurrence._schedule import _accelerators, _launches
from tests.helpers import assert_close, normal, score
from tests.recurrence import affine_steps, kernel_steps, random_steps
from tests.recurrence.test_random_steps import MODES, SEEDS

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _on_a_gpu(planned_for):
    planned_for("gpu")


@pytest.mark.against_lax_scan
@pytest.mark.parametrize("seed", range(SEEDS // 3))
@pytest.mark.parametrize(
    "steps", [affine_steps, kernel_steps, random_steps], ids=["affine", "lanes", "dense"]
)
@pytest.mark.long
def test_random_steps(steps, seed, plans, monkeypatch):
    monkeypatch.setattr(_accelerators, "_CLEARLY_LESS", np.inf)  # these loops are too short to gain
    # XLA's compiler for CPUs takes exponential time on a long chunk of a stencil.
    monkeypatch.setattr(_launches, "USUAL_CHUNK", 2)
    run, args = steps.random_problem(seed)
    got, want = (
        jax.jit(partial(MODES["grad"], partial(run, s)))(args) for s in (gk.scan, lax.scan)
    )
    assert_close(got, want, 2e-4)
    assert len(plans) == 2


@pytest.mark.against_lax_scan
@pytest.mark.parametrize(("length", "reverse", "unroll"), [(37, False, 1), (37, True, 5)])
def test_products_that_share_an_input_or_a_sum_are_merged(length, reverse, unroll, plans):
    def loss(scan, w, xs):
        def step(h, x):
            gates = h @ w[0], h @ w[1, :, :1], (w[2] @ h.T).T, h @ w[3]
            h = jnp.tanh(gates[0] + x @ w[4]) * jnp.cos(gates[1]) + jnp.sin(gates[2] * gates[3]) / 4
            return h, h @ w[5]

        return score(scan(step, xs[0], xs, reverse=reverse, unroll=unroll))

    args = normal(RNG, 6, 4, 4, scale=0.4), normal(RNG, length, 2, 4)
    assert_close(*(jax.jit(jax.grad(partial(loss, s), (0, 1)))(*args) for s in (gk.scan, lax.scan)))
    # The weight on the left has a product of its own.
    assert [sum(eqn in kinds.DOT for eqn in plan.stages[0].eqns) for plan in plans] == [2, 2]


def test_a_loop_that_is_not_split_is_unrolled_with_its_effects_in_order():
    seen = []

    def run(xs, **options):
        def step(h, x):
            jax.debug.callback(lambda h: seen.append(int(h)), h, ordered=True)
            return h + x, h

        return gk.scan(step, 0, xs, reverse=True, **options)[1]

    xs = jnp.arange(23)
    assert np.array_equal(jax.block_until_ready(run(xs))[::-1], np.cumsum(xs[::-1]) - xs[::-1])
    jax.effects_barrier()
    assert seen == (np.cumsum(xs[::-1]) - xs[::-1]).tolist()
    calls = [jax.jit(partial(run, **o)).lower(xs).as_text() for o in ({}, {"split": False})]
    assert calls[0].count("call @") >= 8 > calls[1].count("call @")


def test_a_step_that_keeps_the_device_busy_and_a_loop_of_segments_are_not_unrolled():
    def layers(size):
        def run():
            weights = jnp.ones((24, size, size))
            return gk.scan(lambda h, w: (jnp.tanh(h @ w), None), weights[0], weights)

        return explain(run, platform="gpu")

    assert "are unrolled" in layers(64) and "are unrolled" not in layers(8192)
    segments = partial(gk.scan, lambda h, x: (jnp.sin(h), h), 1.0, length=1024, checkpoint=32)
    outer = explain(segments, platform="gpu").split("Loop 2")[0]
    assert "32 steps" in outer and "are unrolled" not in outer
