"""`gk.scan` against `lax.scan` on random steps. GRADKIT_SEEDS=200 tries more of them."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import gradkit as gk
from tests.helpers import assert_close, score
from tests.recurrence.random_steps import random_problem

SEEDS = int(os.environ.get("GRADKIT_SEEDS", 3))


def loss_of(run):
    return lambda args: score(run(*args))


def direction(args):
    return jax.tree.map(jnp.cos, args)


def hessian_vector(run, args):
    return jax.jvp(jax.grad(loss_of(run)), (args,), (direction(args),))


def batched_gradient(run, args):
    weights, h, x = args
    return jax.vmap(lambda x: jax.grad(loss_of(run))((weights, h, x)))(jnp.stack([x, -x]))


def gradient_of_ensemble(run, args):
    both = jax.tree.map(lambda x: jnp.stack([x, x / 2]), args)
    return jax.grad(lambda both: jax.vmap(loss_of(run))(both).sum())(both)


MODES = {
    "values": lambda run, args: run(*args),
    "grad": lambda run, args: jax.value_and_grad(loss_of(run))(args),
    "grad of some": lambda run, args: jax.grad(lambda w: score(run(w, *args[1:])[0]))(args[0]),
    "grad of jit": lambda run, args: jax.grad(jax.jit(loss_of(run)))(args),
    "grad of checkpoint": lambda run, args: jax.grad(jax.checkpoint(loss_of(run)))(args),
    "vmap of grad": batched_gradient,
    "grad of vmap": gradient_of_ensemble,
    "jvp": lambda run, args: jax.jvp(loss_of(run), (args,), (direction(args),)),
    "linearize": lambda run, args: jax.linearize(loss_of(run), args)[1](direction(args)),
    "hvp": hessian_vector,
    "grad of grad": lambda run, args: jax.grad(lambda a: score(jax.grad(loss_of(run))(a)))(args),
}
FORWARD = {"jvp", "linearize", "hvp"}
SLOW = {"grad of grad", "vmap of grad", "grad of vmap", "linearize", "grad of jit"}
CASES = [
    (mode, 1000 * number + seed)
    for number, mode in enumerate(MODES)
    for seed in range(-(-SEEDS // 3) if mode in SLOW else 3 * SEEDS if mode == "grad" else SEEDS)
]


@pytest.mark.against_lax_scan
@pytest.mark.parametrize(("mode", "seed"), CASES)
@pytest.mark.long
def test_equals_lax_scan(mode, seed, split_everything):
    run, args = random_problem(seed, reverse_only=mode not in FORWARD)
    got, want = (jax.jit(partial(MODES[mode], partial(run, s)))(args) for s in (gk.scan, lax.scan))
    assert_close(got, want, 2e-3 if mode in ("hvp", "grad of grad") else 2e-4)


def test_most_random_steps_do_get_split(split_everything):
    for seed in range(6):
        run, args = random_problem(seed)
        jax.jit(jax.grad(loss_of(partial(run, gk.scan)))).lower(args)
    assert len(split_everything) >= 6
