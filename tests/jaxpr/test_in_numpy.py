"""Equations that are run in NumPy give what JAX gives."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradkit._jaxpr import bind_concrete, evaluate, inline, name_of
from gradkit._jaxpr._compat import in_numpy

X = np.array([[1.5, -0.0, np.nan], [np.inf, -2, 3e38]], "f")


def everything(x, i):
    a, b = x[:1, ::2], lax.reshape(x, (3, 2), (1, 0))
    flags = ((x < 1) | (x >= 2)) & ~(x == 3) & (x != 4) | (x > 5) & (x <= 6) | jnp.isfinite(x)
    sums = jax.grad(lambda x: (x * x).sum())(x)
    moved = jnp.pad(a, ((1, 0), (2, 1))), jnp.split(x, [1], 1), jnp.concatenate([x, b.T]), x[1]
    taken = x[i], x[:, i], jnp.take(x, i + 1, 0), lax.pad(x, 1.0, [(0, -1, 0), (0, 0, 1)])
    arithmetic = abs(-x) - x * 2 + lax.stop_gradient(x), jnp.where(flags, x, 0), flags.astype("f")
    return sums, moved, taken, arithmetic, flags.all(1), i * 2**30 * 4, lax.select_n(i, i, -i)


def test_every_function_agrees_with_jax():
    indices, in_host = np.array([1, 0, 1], "i"), set()

    def apply(eqn, args):
        outs = bind_concrete(eqn, args)
        in_host.update(name_of(eqn) for out in outs if isinstance(out, np.ndarray))
        return outs

    program = inline(jax.make_jaxpr(everything)(X, indices), keep_rules=False)
    wanted = jax.tree.leaves(jax.jit(everything)(X, indices))
    for got, want in zip(evaluate(program, [X, indices], apply), wanted, strict=True):
        np.testing.assert_array_equal(np.asarray(got), np.asarray(want), strict=True)
    assert in_host == set(in_numpy._FUNCTIONS)


def test_subnormal_numbers_are_left_to_xla():
    def fn(x):
        return x * x, x > 0

    for x in np.array([1e-20, 1e-40], "f"):
        got = evaluate(jax.make_jaxpr(fn)(x), [x], bind_concrete)
        assert [y.item() for y in got] == [y.item() for y in fn(jnp.asarray(x))]
