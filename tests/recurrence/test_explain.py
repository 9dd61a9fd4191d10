"""Seeing what loop splitting does, and turning it off."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradkit as gk
from gradkit.recurrence import explain
from tests.helpers import assert_close, normal

rng = np.random.default_rng(0)
PARAMS = {"in": normal(rng, 96, 128, scale=0.1), "h": jnp.eye(128), "out": normal(rng, 128, 2)}
XS = normal(rng, 12, 4, 96)


def step(params, h, x):
    h = jnp.tanh(x @ params["in"] + h @ params["h"])
    return h, jnp.sin(h @ params["out"]).sum(-1)


def loss(params, **options):
    return gk.scan(partial(step, params), jnp.zeros((4, 128)), XS, **options)[1].sum()


def lines_with(text, *parts):
    return [line for line in text.splitlines() if all(part in line for part in parts)]


def test_says_what_moves_and_what_stays_with_the_line_and_the_reason():
    text = explain(jax.grad(partial(loss, method="sequential")), PARAMS, platform="cpu")
    assert len(lines_with(text, "Loop", "12 steps", "in blocks of")) == 2
    assert lines_with(text, f"Loop 1 (test_explain.py:{loss.__code__.co_firstlineno + 1})")
    line = f"test_explain.py:{step.__code__.co_firstlineno + 1}"
    assert lines_with(text, "moves", "[4, 96] @ [96, 128]", line)
    assert len(lines_with(text, "stays", "[128, 128]", line, "needs the one before")) == 2
    assert len(lines_with(text, "moves", "adds to a sum")) == 3


def test_agrees_with_what_is_compiled(plans):
    jax.jit(jax.grad(loss)).lower(PARAMS)
    eqns = [eqn for plan in plans for stage in plan.stages for eqn in stage.eqns]
    stays = lines_with(explain(jax.grad(loss), PARAMS), "stays")
    assert len(stays) == sum(eqn.primitive.name == "dot_general" for eqn in eqns) > 0


def test_the_platform_decides():
    def tiny(w):
        def step(h, x):
            jax.debug.print("{}", x)
            return h @ w + x @ w, None

        return gk.scan(step, w, jnp.ones((90, 2, 2)))[0]

    on_cpu, on_gpu = (explain(tiny, jnp.eye(2), platform=name) for name in ("cpu", "gpu"))
    assert "not split, since nothing in it gains" in on_cpu and "too small" in on_cpu
    assert lines_with(on_gpu, "moves") and lines_with(on_gpu, "stays", "debug", "does not move")
    with pytest.raises(ValueError, match="platform"):
        explain(tiny, jnp.eye(2), platform="abacus")
    assert "no loop" in explain(jnp.sin, 1.0)


@pytest.mark.parametrize(
    "options", [{}, {"checkpoint": 5}, {"truncate": gk.Sliding(2, 4)}], ids=str
)
def test_split_false_moves_nothing_and_changes_no_result(options, plans):
    off = jax.value_and_grad(partial(loss, split=False, **options))
    got = jax.jit(off)(PARAMS)
    assert not plans
    assert all("split is False" in line for line in explain(off, PARAMS).splitlines())
    assert_close(got, jax.jit(jax.value_and_grad(partial(loss, **options)))(PARAMS))
    assert plans


def test_split_false_in_tbptt(plans):
    gk.tbptt(step, 6, split=False).lower(PARAMS, jnp.zeros((4, 128)), XS)
    assert not plans
    gk.tbptt(step, 6).lower(PARAMS, jnp.zeros((4, 128)), XS)
    assert plans
