"""Seeded random while loops, written once for any way to run a loop."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.helpers import normal

SIZE = 3
LIMIT = 24


def python_loop(cond_fun, body_fun, carry, last=None):
    """A while loop that needs concrete flags. With `last`, earlier carries are constants."""
    carries = [jax.tree.map(jnp.asarray, carry)]
    while cond_fun(carries[-1]):
        carries.append(body_fun(carries[-1]))
    if last is None or len(carries) <= last + 1:
        return carries[-1]
    carry = lax.stop_gradient(carries[-1 - last])
    for _ in range(last):
        carry = body_fun(carry)
    return carry


def _scaled(v, x, w):
    return v * x


def _multiplied(v, x, w):
    return v @ w


def _shifted(v, shift):
    return jnp.sin(v + shift), None


def problem(seed):
    """`run(loop, params, x, limit)`, and some params and x. The loop takes `limit` steps.

    Any step past those, on this row's operands, makes a NaN that meets the shared weight.
    """
    rng = np.random.default_rng(seed)
    nests, draws, branches, records, scans = rng.random(5) < 0.5
    params = {"w": normal(rng, SIZE, SIZE, scale=0.6), "table": normal(rng, 32, SIZE, scale=0.3)}

    def run(loop, params, x, limit):
        def body(state):
            i, h = state["i"], state["h"]
            key, draw = jax.random.split(state["key"])
            room = jnp.sqrt(limit - i - 0.5)
            new = jnp.tanh((h * jnp.cos(room)) @ params["w"] + params["table"][i] + x) + h / 2
            if draws:
                new += 0.1 * jax.random.normal(draw, h.shape)
            if branches:
                new = lax.cond(i % 2 == 0, _scaled, _multiplied, new, x, params["w"])
            if scans:
                new = lax.scan(_shifted, new, params["table"][:2])[0]
            if nests:
                inner = (0, new)
                new = loop(
                    lambda s: s[0] < (i + limit) % 3,
                    lambda s: (s[0] + 1, s[1] + 0.2 * jnp.sin(s[1] @ params["w"] + h)),
                    inner,
                )[1]
            trail = state["trail"].at[i].set(new) if records else state["trail"]
            total = state["total"] + (new**2).sum()
            return {"i": i + 1, "h": new, "key": key, "trail": trail, "total": total}

        start = {"i": 0, "h": x / 2, "key": jax.random.key(seed), "total": x[0]}
        start["trail"] = jnp.zeros((32, SIZE))
        return loop(lambda state: state["i"] < limit, body, start)

    return run, params, normal(rng, SIZE)


def fixed(cond_fun, body_fun, carry):
    """A while loop of at most `LIMIT` steps, as a scan that JAX can differentiate."""

    def step(carry, _):
        return lax.cond(cond_fun(carry), body_fun, lambda same: same, carry), None

    return lax.scan(step, carry, length=LIMIT)[0]


def damped(loop, w, x, count):
    """A scalar from `count` steps, each of which matters to its gradient."""

    def body(state):
        i, h = state
        return i + 1, h + jnp.sin(h @ w + i) / 8

    return (loop(lambda state: state[0] < count, body, (count * 0, x))[1] ** 2).sum()


def fixed_point(loop, update, start):
    return loop(lambda x: abs(update(x) - x) > 1e-6, update, start)


def counting(calls, x):
    """sin(x), by a callback that appends to `calls` each time that the program runs it."""

    def on_host(x):
        calls.append(x)
        return np.sin(x), np.cos(x)

    @jax.custom_jvp
    def both(x):
        return jax.pure_callback(on_host, (jax.typeof(x),) * 2, x)

    @both.defjvp
    def _(primals, tangents):
        sin, cos = both(*primals)
        return (sin, cos), (cos * tangents[0], -sin * tangents[0])

    return both(jnp.float32(x))[0]
