"""Every registered sparse op has true rules, which can be replaced."""

import jax
import jax.numpy as jnp
import pytest

import gradkit as gk
from tests.helpers import assert_close, score
from tests.sparse.op_examples import EXAMPLES

NAMES = [name for name in gk.registry() if name.startswith("sparse.")]


def test_every_op_has_an_example():
    assert set(EXAMPLES) == {name for name in gk.registry() if "sparse" in name.lower()}


@pytest.mark.parametrize("name", NAMES)
def test_the_bprop_agrees_with_the_jvp_and_can_be_overridden(name):
    op, (fn, args) = gk.registry()[name], EXAMPLES[name]()

    def loss(args):
        return score(fn(*args))

    def doubled(*args, **attributes):
        return jax.tree.map(lambda d: 2 * d, op.bprop(*args, **attributes))

    @jax.jit
    def both(args):
        twice = jax.tree.map(lambda d: 2 * d, grads := jax.grad(loss)(args))
        slope = sum(
            jnp.vdot(*pair) for pair in zip(*map(jax.tree.leaves, (grads, args)), strict=True)
        )
        return (
            jax.grad(gk.override(loss, {name: doubled}))(args),
            jax.jvp(loss, (args,), (args,))[1],
        ), (twice, slope)

    assert not op.surrogate
    assert_close(*both(args))
