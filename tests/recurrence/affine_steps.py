"""Steps that are affine in their carry, composed at random."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Each maps (weights, h, x) to an array like h. It is affine in h, and does not amplify it.
ELEMENTWISE = {
    "gate": lambda p, h, x: (1 - jax.nn.sigmoid(x @ p["w"])) * h + jnp.tanh(x),
    "leak": lambda p, h, x: h + jnp.cos(p["v"]) ** 2 * (x - h),
    "division": lambda p, h, x: -h / (1 + x**2),
    "select": lambda p, h, x: jnp.where(x > 0.5, p["v"], h),
    "twice": lambda p, h, x: h / 2 - jnp.sin(x) * h / 2,
    "stopped": lambda p, h, x: (lax.stop_gradient(h) + h) / 2,
    "transposed": lambda p, h, x: (h.T * jnp.cos(x).T).T,
    "inner jit": lambda p, h, x: jax.jit(jnp.subtract)(x, h[None])[0],
}
# These couple the entries along the last axis.
BLOCKS = {
    "product": lambda p, h, x: h @ p["w"] / (1 + jnp.abs(p["w"]).sum(0).max()),
    "roll": lambda p, h, x: jnp.roll(h, 1, -1),
    "mean": lambda p, h, x: (h - h.mean(-1, keepdims=True)) / 2,
    "delay line": lambda p, h, x: jnp.concatenate([x[..., :1], h[..., :-1]], -1),
    "column": lambda p, h, x: h.at[..., 0].set(h[..., -1] * jnp.cos(x[..., 0])),
    "cumsum": lambda p, h, x: jnp.cumsum(h[..., ::-1], -1) / h.shape[-1],
    "complex": lambda p, h, x: ((h + 1j * h[..., ::-1]) * jnp.exp(1j * x)).conj().real / 2,
}
SHAPES = [(1,), (3,), (4, 2), (3, 3), (2, 1, 4), (5, 3, 2)]


def random_problem(seed, dtype=np.float32):
    """Returns (run, (weights, h, x)), where `run(scan, weights, h, x)` scans a random step.

    The carry has a counter and up to two states, of which the second may read the first in any way.
    """
    rng = np.random.default_rng(seed)
    shape, length = SHAPES[rng.integers(len(SHAPES))], int(rng.choice([2, 7, 19, 70]))
    pieces = ELEMENTWISE | BLOCKS if rng.integers(2) else ELEMENTWISE
    chains = [rng.choice(list(pieces), rng.integers(1, 4)) for _ in range(rng.integers(1, 3))]
    reverse = bool(rng.integers(2))

    def normal(*shape):
        return jnp.asarray(rng.normal(size=shape), dtype)

    def run(scan, weights, h, x):
        def step(carry, x):
            (hs, count), new = carry, []
            x = x + jnp.sin(count).astype(dtype)
            for h, chain in zip(hs, chains, strict=True):
                for name in chain:
                    h = pieces[name](weights, h, x)
                new.append(0.95 * h + x / 2)
                x = jnp.tanh(new[-1])
            return (new, count + 1), (x * hs[0], new[-1].sum())

        with jax.numpy_rank_promotion("allow"):
            return scan(step, (h, 0), x, reverse=reverse)

    weights = {"v": normal(shape[-1]), "w": normal(shape[-1], shape[-1])}
    return run, (weights, [normal(*shape) for _ in chains], normal(length, *shape))
