"""The ops of docs/writing-ops.md, against plain JAX and against the same `jax.custom_vjp`."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers import assert_close, normal, score, temp_bytes
from tests.test_docs import ROOT, examples

pytestmark = pytest.mark.long


@pytest.fixture
def page():
    """Run for each test, so that the page's ops go into that test's own registry."""
    names = {"__name__": __name__}
    exec(re.sub(r"(?m)^print.*", "", examples(ROOT / "docs/writing-ops.md")), names)
    return SimpleNamespace(**names)


def as_custom_vjp(forward, bprop):
    """JAX's own form of an op with `def_forward`. It leaves XLA to drop what is not read."""
    fn = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])

    def fwd(*inputs):
        out, saved = forward(*inputs)
        return out, (inputs, out, saved)

    fn.defvjp(fwd, lambda kept, dout: bprop(*kept[0], kept[1], dout, saved=kept[2]))
    return fn


def layer_norm(page, size):
    def stack(norm, x, w, gain, bias):
        return lax.scan(lambda x, w: (norm(x @ w, gain, bias), None), x, w)[0]

    def plain(x, gain, bias):
        return jax.nn.standardize(x, epsilon=1e-5) * gain[None] + bias[None]

    rules = (partial(f, eps=1e-5) for f in (page.layer_norm_forward, page.layer_norm_bprop))
    shapes = [(2 * size, size), (8, size, size), (size,), (size,)]
    return [partial(stack, f) for f in (page.layer_norm, as_custom_vjp(*rules), plain)], shapes


def attention(page, size):
    def plain(q, k, v):
        return jax.nn.softmax(q @ k.T) @ v

    block = size // 2
    rules = (partial(f, block=block) for f in (page.attention_forward, page.attention_bprop))
    shapes = [(8 * size, size // 2), (6 * size, size // 2), (6 * size, size // 4)]
    return [partial(page.attention, block=block), as_custom_vjp(*rules), plain], shapes


def fixed_point(page, size):
    solve = jax.custom_vjp(lambda step, start: page.iterate(step, start))
    solve.defvjp(
        lambda step, start: (out := solve(step, start), (step, start, out)),
        lambda kept, dout: page.solve_bprop(*kept, dout),
    )

    def layer(find, w, x):
        return find(lambda z: jnp.tanh(z @ w / size + x), jnp.zeros_like(x))

    def by_hand(step, start):
        return solve(page.as_pytree(step, start), start)

    def unrolled(step, start):
        return lax.fori_loop(0, 40, lambda _, z: step(z), start)

    shapes = [(size, size), (2 * size, size)]
    return [partial(layer, f) for f in (page.fixed_point, by_hand, unrolled)], shapes


def derivatives(fn):
    """The gradient, and a Hessian-vector product in forward and in reverse mode."""
    gradient = jax.grad(lambda args: score(fn(*args)))

    def forward(args, v):
        return jax.jvp(gradient, (args,), (v,))[1]

    def reverse(args, v):
        return jax.vjp(gradient, args)[1](v)[0]

    return [lambda args, v: gradient(args), forward, reverse]


EXAMPLES = pytest.mark.parametrize("example", [layer_norm, attention, fixed_point])


@EXAMPLES
def test_to_second_order(page, example):
    (op, _, plain), shapes = example(page, 8)
    rng = np.random.default_rng(0)
    args, v = ([normal(rng, *shape, scale=0.7) for shape in shapes] for _ in range(2))
    gradient, product, _ = (jax.jit(f) for f in derivatives(plain))
    want = [gradient(args, v), *[product(args, v)] * 2]
    assert_close([jax.jit(f)(args, v) for f in derivatives(op)], want, 1e-3)


@EXAMPLES
@pytest.mark.default_xla
def test_in_no_more_memory_than_a_custom_vjp(page, example):
    (op, by_hand, _), shapes = example(page, 128)
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    ours, theirs = (temp_bytes(derivatives(f)[0], args, args) for f in (op, by_hand))
    assert ours <= theirs
    # JAX refuses forward mode on the fixed point, whose forward rule calls the `custom_vjp`.
    second = 2 if example is fixed_point else 1
    ours, theirs = (temp_bytes(derivatives(f)[second], args, args) for f in (op, by_hand))
    assert ours <= theirs + 1024  # the scalars of one more loop
