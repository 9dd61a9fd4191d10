"""A second back end needs only to be put in the list, and the planner chooses by its answers."""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import gradkit as gk
from gradkit.recurrence import explain
from gradkit.recurrence._backends import BACKENDS
from gradkit.recurrence._schedule import Estimate, Results, weight_product
from tests.helpers import assert_close, normal, score

RNG = np.random.default_rng(0)
T, B, H = 11, 4, 64
WEIGHTS, XS = normal(RNG, 3, H, H, scale=0.1), normal(RNG, T, B, H)


@dataclass
class Scanned:
    """Runs a stage that has no product as a `lax.scan` over the block's rows."""

    share: float = 0.25
    needs: dict = field(default_factory=dict)
    name: str = "scanned"
    prepared: list = field(default_factory=list)
    sizes: list = field(default_factory=list)

    def is_candidate(self, target, method):
        return True

    def objection(self, task):
        if any(weight_product(task.step, eqn) for eqn in task.stage.eqns):
            return "it multiplies by a weight"
        return None

    def estimate(self, task):
        return Estimate(self.share * task.plain_cost, **self.needs)

    def prepare(self, task, invariant):
        self.prepared.append(task)

        def run(block):
            self.sizes.append(block.size)
            rows = block.rows()

            def step(carry, row):
                env = block.invariants | dict(zip(rows, row, strict=True))
                carry, ys, writes = task.run_step(carry, env)
                return carry, (ys, writes)

            stacks = list(rows.values())
            carry, (ys, writes) = lax.scan(step, block.carry, stacks, block.size, task.loop.reverse)
            return Results(carry, block.filled_ys(ys), writes)

        return run


@pytest.fixture
def register():
    """Adds a back end for one test, to a list that has only XLA's."""
    usual = list(BACKENDS)
    del BACKENDS[1:]
    yield lambda backend: BACKENDS.append(backend) or backend
    BACKENDS[:] = usual


def two_layers(scan, weights, xs, **options):
    """An elementwise recurrence under a dense one, with a product between them that can move."""

    def step(carry, x):
        low = jnp.sin(carry[0]) / 2 + x @ weights[0]
        high = jnp.tanh(low @ weights[1] + carry[1] @ weights[2])
        return (low, high), (low, high)

    return scan(step, (xs[0], xs[1]), xs, **options)


def no_products(scan, weights, xs, **options):
    def step(h, x):
        h = weights[0, :B] * jnp.sin(h) + x
        return h, h**2

    return scan(step, xs[0], xs, **options)


def chosen(plans):
    return [[choice.backend.name for choice in plan.choices] for plan in plans]


def lower(model):
    return jax.jit(partial(model, gk.scan)).lower(WEIGHTS, XS)


@pytest.mark.against_lax_scan
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("model", "stages"),
    [
        (two_layers, [["scanned", "xla"], ["xla", "scanned"]]),
        (no_products, [["scanned"], ["scanned"]]),
    ],
    ids=["two layers", "no products"],
)
def test_it_gives_the_values_and_gradients_of_lax_scan(model, stages, reverse, register, plans):
    backend = register(Scanned(needs={"block": 4}))

    def run(scan):
        def loss(weights, xs):
            out = model(scan, weights, xs, reverse=reverse)
            return score(out), out

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(WEIGHTS, XS)

    assert_close(run(gk.scan), run(lax.scan))
    assert chosen(plans) == stages  # the forward loop, and the backward one
    assert len(backend.prepared) == 2 and backend.sizes


def test_explain_shows_where_it_is_chosen_and_why_it_is_declined(register):
    run = partial(two_layers, gk.scan)
    assert "Stage" not in explain(run, WEIGHTS, XS)
    register(Scanned())
    first, second = explain(run, WEIGHTS, XS).splitlines()[-2:]
    assert "Stage 1: scanned runs it at 0.25x" in first and "xla would run it at 1.00x" in first
    assert "Stage 2: xla runs it" in second
    assert "scanned is declined, since it multiplies by a weight" in second


@pytest.mark.parametrize("share", [1, 2])
def test_it_is_not_chosen_unless_it_is_cheaper(share, register, plans):
    before = [lower(model).as_text() for model in (two_layers, no_products)]
    backend = register(Scanned(share))
    assert [lower(model).as_text() for model in (two_layers, no_products)] == before
    assert chosen(plans) == [["xla", "xla"]] * 2 and not backend.prepared


def test_it_prepares_once_and_gets_the_block_size_that_it_asks_for(register):
    backend = register(Scanned(needs={"block": 4}))
    lower(no_products)
    assert len(backend.prepared) == 1 and backend.sizes == [4, T % 4]


@pytest.mark.parametrize(("memory", "block"), [(0, T), (7 * 2**20, 5)])
def test_its_memory_limits_the_block(memory, block, register, plans):
    register(Scanned(needs={"block": T, "memory": memory, "memory_per_step": 2**20}))
    lower(no_products)
    assert [plan.block for plan in plans] == [block]


@pytest.mark.parametrize("what", ["memory", "memory_per_step"])
def test_it_is_declined_if_it_takes_too_much_memory(what, register, plans):
    register(Scanned(needs={what: 2**30}))
    text = explain(partial(two_layers, gk.scan), WEIGHTS, XS)
    assert "scanned is declined, since it would take too much memory" in text
    lower(two_layers)
    assert chosen(plans) == [["xla", "xla"]]


def test_a_stage_that_no_back_end_takes_leaves_the_loop_unsplit(register, plans):
    BACKENDS[:] = [Scanned()]
    text = explain(partial(two_layers, gk.scan), WEIGHTS, XS)
    assert "not split, since no back end can run its stage 2" in text
    assert "scanned is declined" in text
    lower(two_layers)
    assert not plans


@pytest.mark.parametrize(
    ("platforms", "seen"),
    [(["cuda"], ["gpu"]), (["tpu"], ["tpu"]), (["cpu", "cuda", "tpu"], ["cpu", None])],
    ids=str,
)
def test_it_is_told_where_the_program_will_run(platforms, seen, register):
    backend = register(Scanned(share=0.01))
    export.export(jax.jit(partial(no_products, gk.scan)), platforms=platforms)(WEIGHTS, XS)
    assert [task.target.platform for task in backend.prepared] == seen
    assert all(task.target.exported for task in backend.prepared)
