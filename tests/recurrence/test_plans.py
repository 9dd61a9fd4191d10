"""What gets moved out of the loop at ordinary sizes, and what that does to memory."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from gradkit import nn
from tests.helpers import assert_close, temp_bytes

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="figures are the CPU's")

B, H, V = 8, 64, 100


def language_model(length, layers=1, vocabulary=V):
    keys = jax.random.split(jax.random.key(0), layers + 3)
    params = {
        "table": nn.embedding_init(keys[0], vocabulary, H),
        "cells": [nn.lstm_init(key, H, H) for key in keys[3:]],
        "head": nn.affine_init(keys[1], H, vocabulary),
    }
    return params, jax.random.randint(keys[2], (length, B), 0, vocabulary)


def step(params, carry, ids):
    cells = gk.recurrence.stack(*(partial(nn.lstm, cell) for cell in params["cells"]))
    carry, h = cells(carry, nn.embedding(params["table"], ids))
    return carry, nn.cross_entropy(nn.affine(params["head"], h), ids)


def blank(params):
    return [(jnp.zeros((B, H)),) * 2 for _ in params["cells"]]


def loss(params, ids, scan=gk.scan, **options):
    return scan(partial(step, params), blank(params), ids, **options)[1].mean()


def products_in_loops(plans):
    stages = [stage for plan in plans for stage in plan.stages]
    return sum(eqn.primitive.name == "dot_general" for stage in stages for eqn in stage.eqns)


RAGGED = np.arange(24)[:, None] < 3 * np.arange(B)
OPTIONS = {
    "plain": {},
    "truncate": {"truncate": 5},
    "mask and reset": {"mask": RAGGED, "reset": ~RAGGED},
    "last with a mask": {"mask": RAGGED, "truncate": gk.Last(4)},
    "scales": {"param_scales": np.linspace(0, 1, 24)},
    "scales and a mask": {"param_scales": np.linspace(0, 1, 24), "mask": RAGGED},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS.keys())
def test_only_recurrent_products_stay_in_loops(options, plans):
    jax.jit(jax.grad(partial(loss, **options))).lower(*language_model(24, layers=2))
    assert len(plans) == 2
    assert products_in_loops(plans) == 4  # two layers, forward and backward


@pytest.mark.against_lax_scan
def test_the_split_language_model_equals_lax_scan():
    args = language_model(70, layers=2)
    assert_close(
        *(jax.jit(jax.value_and_grad(partial(loss, scan=s)))(*args) for s in (gk.scan, lax.scan))
    )


def test_a_product_with_a_concatenation_is_cut(plans):
    def run(w, xs):
        def joined(h, x):
            return jnp.tanh(jnp.concatenate([x, h], -1) @ w), None

        return gk.scan(joined, xs[0], xs, method="sequential")[0].sum()

    jax.jit(jax.grad(run, (0, 1))).lower(jnp.ones((2 * H, H)), jnp.ones((20, B, H)))
    eqns = [eqn for plan in plans for stage in plan.stages for eqn in stage.eqns]
    weights = [eqn.invars[1].aval.shape for eqn in eqns if eqn.primitive.name == "dot_general"]
    assert weights == [(H, H), (H, H)]


def test_a_step_without_products_is_left_alone(plans):
    jax.jit(jax.grad(lambda xs: gk.scan(lambda h, x: (jnp.sin(h) + x, None), 0.0, xs)[0])).lower(
        jnp.ones(50)
    )
    assert not plans


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["values", "grad"])
@pytest.mark.parametrize(("length", "vocabulary"), [(4096, V), (64, 50_000)])
@pytest.mark.long
def test_memory_stays_near_that_of_lax_scan(transform, length, vocabulary):
    args = language_model(length, vocabulary=vocabulary)
    ours, theirs = (
        temp_bytes(transform(partial(loss, scan=s)), *args) for s in (gk.scan, lax.scan)
    )
    assert ours <= 1.5 * theirs + 16e6


def gradient_bytes(length, **options):
    return temp_bytes(jax.grad(partial(loss, **options)), *language_model(length))


@pytest.mark.long
def test_options_save_memory():
    full = gradient_bytes(1000)
    assert gradient_bytes(1000, checkpoint="auto") < 0.1 * full
    assert gradient_bytes(1000, truncate=20) < 0.1 * full
    assert gradient_bytes(1000, truncate=gk.Sliding(10, 20)) < 0.1 * full


@pytest.mark.parametrize(
    ("options", "argnums"),
    [
        ({"checkpoint": "auto"}, 0),
        ({"checkpoint": 64, "reverse": True}, (0, 1)),
        ({"truncate": 50}, (0, 1)),
        ({"truncate": gk.Last(9001), "checkpoint": 100}, 0),
    ],
    ids=str,
)
@pytest.mark.default_xla
def test_a_length_that_the_windows_do_not_divide_does_not_copy_xs(options, argnums):
    def final(w, xs):
        step = lambda h, x: (jnp.tanh(x @ w + h @ w), None)  # noqa: E731
        return gk.scan(step, jnp.zeros((B, H)), xs, **options)[0].sum()

    xs = jax.ShapeDtypeStruct((10_007, B, H), "float32")
    gradient = jax.grad(final, argnums)
    assert temp_bytes(gradient, jnp.ones((H, H)), xs) < xs.size * 4 / 8
    # Nor is a whole array added to the gradient of xs for each window.
    eqns = jax.make_jaxpr(gradient)(jnp.ones((H, H)), xs).eqns
    inside = [e for eqn in eqns if "length" in eqn.params for e in eqn.params["jaxpr"].eqns]
    adds = [e for e in inside if e.primitive.name in ("add", "add_any")]
    assert adds and all(e.outvars[0].aval.shape != xs.shape for e in adds)


def test_memory_that_does_not_grow_with_length():
    def last(length):
        def final(w, xs):
            run = partial(gk.scan, truncate=gk.Last(16))
            return run(lambda h, x: (jnp.tanh(x @ w + h @ w), None), xs[0], xs)[0].sum()

        return temp_bytes(jax.grad(final), jnp.ones((H, H)), jnp.ones((length, B, H)))

    def tbptt(length):
        params, ids = language_model(length)
        return temp_bytes(gk.tbptt(step, 32), params, blank(params), ids, ids > 0)

    assert last(16 + 4096) <= 1.2 * last(16 + 256)
    assert tbptt(4096) <= 1.2 * tbptt(256)


@pytest.mark.parametrize(
    "options",
    [
        {"truncate": 16},
        {"truncate": gk.Last(16)},
        {"truncate": gk.Sliding(8, 16)},
        {"checkpoint": 16},
    ],
    ids=str,
)
@pytest.mark.long
def test_program_size_does_not_grow_with_length(options):
    def lines(length):
        lowered = jax.jit(jax.grad(partial(loss, **options))).lower(*language_model(length))
        return lowered.as_text().count("\n")

    assert lines(16 + 16384) <= 1.1 * lines(16 + 256)
