"""Seeded functions whose gradients JAX has right."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SMOOTH = {
    "sin": jnp.sin,
    "fast": lambda x: jnp.sin(30 * x),
    "tanh": jnp.tanh,
    "exp": lambda x: jnp.exp(x / (1 + x**2) ** 0.25),
    "cube": lambda x: x**3,
    "log": lambda x: jnp.log(x**2 + 0.01),
    "ratio": lambda x: x / (1 + x**2),
    "softplus": jax.nn.softplus,
    "gelu": jax.nn.gelu,
    "erf": jax.scipy.special.erf,
    "lgamma": lambda x: lax.lgamma(x**2 + 0.5),
    "softmax": jax.nn.softmax,
    "logsumexp": lambda x: jax.nn.logsumexp(x, -1, keepdims=True) + x,
    "normalize": lambda x: x / jnp.sqrt(jnp.sum(x**2) + 1),
    "gram": lambda x: x @ x.T @ x,
    "solve": lambda x: jnp.linalg.solve(x @ x.T + (1 + jnp.sum(x**2)) * jnp.eye(len(x)), x),
    "cumsum": lambda x: jnp.cumsum(x, -1),
    "spectrum": lambda x: jnp.abs(jnp.fft.fft(x)) ** 2,
    "recurrence": lambda x: lax.scan(lambda h, x: (jnp.tanh(h + x),) * 2, x[0], x)[1],
}

ROUGH = {
    "relu": jax.nn.relu,
    "abs": jnp.abs,
    "max": lambda x: x.max(-1, keepdims=True) * x,
    "sort": jnp.sort,
    "clip": lambda x: jnp.clip(x, -1, 1),
    "floor": lambda x: x - jnp.floor(x),
    "step": lambda x: jnp.where(x > 0, x + 1, x / 2),
    "bfloat16": lambda x: x.astype(jnp.bfloat16).astype(x.dtype),
    "offset": lambda x: (x + 3000) - lax.optimization_barrier(jnp.float32(3000)),
    "chaos": lambda x: lax.fori_loop(0, 25, lambda _, h: 3.9 * h * (1 - h), jax.nn.sigmoid(x)),
}

ENDINGS = [lambda y: y, jnp.sum, lambda y: jnp.mean(y**2), lambda y: {"a": y[0], "b": y.sum()}]
SHAPES = [(1, 1), (2, 3), (5, 4), (16, 32)]


def structure(seed, smooth):
    """`fn(x, scale, offset)`, the shape of x, and a description."""
    rng = np.random.default_rng([seed, smooth])
    tables = [SMOOTH] * int(rng.integers(1, 3)) if smooth else [ROUGH, SMOOTH]
    names = [str(rng.choice(list(table))) for table in tables]
    ending, shape = ENDINGS[rng.integers(4)], SHAPES[rng.integers(4)]

    def fn(x, scale, offset):
        for name, table in zip(names, tables, strict=True):
            x = table[name](x)
        return jax.tree.map(lambda y: scale * (y + offset), ending(x))

    return fn, shape, (*names, ENDINGS.index(ending), shape)


def point(seed, shape, smooth):
    """Arguments at one of many scales. Half of the rough functions get points on their kinks."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=shape) * rng.choice([0.1, 0.5, 1.0])
    x = x if smooth or seed % 2 else np.round(2 * x)
    return jnp.asarray(x, jnp.float32), 10 ** rng.uniform(-6, 6), rng.choice([0.0, 0.0, 1.0, 5.0])
