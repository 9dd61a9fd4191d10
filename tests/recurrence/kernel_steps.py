"""Steps of any shape, composed at random from what a kernel can hold."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.custom_vjp
def _halve_gradient(x):
    return x


_halve_gradient.defvjp(lambda x: (_halve_gradient(x), None), lambda _, d: (d / 2,))


def _through_complex(p, a, b, e):
    z = jnp.exp(1j * p["v"] - 0.1) * (a + 1j * b) / (2 + jnp.tanh(b) + 0.5j)
    return (z.conj() ** 2).real / 4 + jnp.abs(z + 3) - 3 + (z @ (p["w"] * (1 + 1j))).imag / 2


def _solve(p, a, b, e):
    matrix = jnp.stack([2 + jnp.tanh(a), 3 + jnp.tanh(b), jnp.sin(a) + 2.5, -jnp.cos(b) - 3], -1)
    matrix = matrix.reshape(*a.shape, 2, 2)
    return jnp.linalg.solve(matrix, jnp.stack([a, b], -1)[..., None])[..., 0, 0]


def _picked(p, a, b, e):
    rows = jnp.broadcast_to(e["rows"].reshape(-1, *[1] * (a.ndim - 1)), (*a.shape[:-1], 1))
    return jnp.take_along_axis(a, rows % a.shape[-1], -1) * b


# Each maps (weights, a, b, the step's other inputs) to an array of the shape of a and b.
PIECES = {
    "sum": lambda p, a, b, e: a + e["dt"] * b,
    "gate": lambda p, a, b, e: jax.nn.sigmoid(a) * b,
    "scalar weight": lambda p, a, b, e: p["s"] * jnp.sin(a) - b * jnp.exp(p["s"]) / 3,
    "vector weight": lambda p, a, b, e: a * p["v"] - jnp.cos(p["v"] + b),
    "full weight": lambda p, a, b, e: jnp.tanh(a * p["full"]),
    "functions": lambda p, a, b, e: jax.nn.softplus(a) - jnp.arctan(b) + jnp.exp(-(a**2)),
    "roots": lambda p, a, b, e: jnp.sqrt(1 + a * a) * lax.rsqrt(2 + b**4) + jnp.log(2 + b**2),
    "power": lambda p, a, b, e: (1.5 + jnp.sin(a)) ** jnp.cos(b) + jax.nn.gelu(a, False),
    "kinks": lambda p, a, b, e: jax.nn.relu(a - 0.1) - jnp.clip(b, -0.5, 0.7) + jnp.abs(a + 0.3),
    "select": lambda p, a, b, e: jnp.where((e["count"] % 3 == 1) | (e["x"] > 0), a, b / 2),
    "product": lambda p, a, b, e: a @ p["w"],
    "transposed product": lambda p, a, b, e: a @ p["w"].T + b,
    "gates": lambda p, a, b, e: jnp.multiply(*jnp.split(jnp.tanh(a @ p["wide"]), 2, -1)),
    "joined": lambda p, a, b, e: jnp.concatenate([a, b], -1) @ p["wide"].T,
    "outer": lambda p, a, b, e: jnp.tanh(a[..., None] * b[..., None, :] * p["w"]).mean(-2),
    "own matrix": lambda p, a, b, e: jnp.einsum("...i,...ij->...j", a, b[..., None] * p["w"]),
    "norm": lambda p, a, b, e: a / jnp.sqrt(1 + (a * b).var(-1, keepdims=True)),
    "softmax": lambda p, a, b, e: jax.nn.softmax(a) * b,
    "mean of rows": lambda p, a, b, e: a - b.mean(0, keepdims=True) / 2,
    "roll": lambda p, a, b, e: jnp.roll(a, 1, -1) - b[..., ::-1] / 2,
    "roll of rows": lambda p, a, b, e: jnp.roll(a, -2, 0) * jnp.cos(b),
    "strides": lambda p, a, b, e: jnp.stack([a, b], -1).reshape(*a.shape[:-1], -1)[..., ::2] + b,
    "reshape": lambda p, a, b, e: a.T.reshape(a.shape) / 2 + b.ravel()[::-1].reshape(a.shape) / 2,
    "pad": lambda p, a, b, e: lax.pad(a, p["s"], [(0, 0, 0)] * (a.ndim - 1) + [(1, -1, 0)]),
    "column": lambda p, a, b, e: a.at[..., 0].set(b[..., -1]).at[0].add(0.5),
    "moving column": lambda p, a, b, e: b.at[..., e["count"] % 5].add(a[..., e["count"] - 9]),
    "picked": _picked,
    "positions": lambda p, a, b, e: a * jnp.cos(sum(jnp.indices(a.shape, a.dtype))),
    "cumsum": lambda p, a, b, e: jnp.cumsum(jnp.stack([a, b, a * b]), 0)[1:].prod(0) / 4,
    "cond": lambda p, a, b, e: lax.cond(e["dt"] > 0, lambda: a * p["v"], lambda: jnp.cos(b)),
    "inner loop": lambda p, a, b, e: lax.fori_loop(0, 3, lambda i, a: a + i * jnp.sin(a) / 4, a),
    "stopped": lambda p, a, b, e: lax.stop_gradient(a) * p["v"] + b * lax.stop_gradient(p["s"]),
    "checkpoint": lambda p, a, b, e: jax.checkpoint(lambda a: jnp.sin(a * p["v"]))(a),
    "complex": _through_complex,
    "solve": _solve,
}
REVERSE_ONLY = {"custom rule": lambda p, a, b, e: _halve_gradient(a * _halve_gradient(p["v"]))}
SHAPES = [(1,), (5,), (37,), (1, 1), (3, 2), (2, 17), (19, 3), (35, 1), (9, 24), (70, 4), (8, 50)]
SHAPES += [(2, 3, 5), (17, 2, 3), (4, 9, 16), (33, 33)]


def random_problem(seed, reverse_only=False, dtype=np.float32):
    """Returns (run, (weights, h, x)), where `run(scan, weights, h, x)` scans a random step."""
    rng = np.random.default_rng(seed)
    pieces = PIECES | REVERSE_ONLY if reverse_only else PIECES
    shape, length = SHAPES[rng.integers(len(SHAPES))], int(rng.choice([2, 5, 11]))
    layers, reverse, n = int(rng.integers(1, 3)), bool(rng.integers(2)), shape[-1]

    def normal(*shape, scale=1.0):
        return jnp.asarray(rng.normal(size=shape) * scale, dtype)

    weights = {"s": normal() / 2, "v": normal(n), "full": normal(*shape)}
    weights |= {"w": normal(n, n, scale=n**-0.5), "wide": normal(n, 2 * n, scale=n**-0.5)}
    extras = {"dt": normal(length), "rows": rng.integers(99, size=(length, shape[0]))}
    usable = [name for name in pieces if name != "picked" or len(shape) > 1]
    names = rng.choice(usable, rng.integers(2, 6))
    known = layers + 1
    wiring = [(name, *rng.integers(known + i, size=2)) for i, name in enumerate(names)]
    carried, shown = (rng.integers(1, known + len(names), size=k) for k in (layers, 2))

    def run(scan, weights, h, x):
        def step(carry, inputs):
            (hs, total, count), (x, extras) = carry, inputs
            values, extras = [x, *hs], extras | {"count": count, "x": x}
            for name, a, b in wiring:
                values.append(pieces[name](weights, values[a], values[b], extras))
            new = [jnp.tanh(values[i] + values[-1 - k]) / 2 + x / 2 for k, i in enumerate(carried)]
            ys = values[shown[1]], values[-1].mean(), (x > 0).sum(-1), x.argmax(0)
            return (new, total + values[shown[0]].mean(), count + 1), ys

        with jax.numpy_rank_promotion("allow"):
            return scan(step, (h, jnp.zeros((), dtype), 0), (x, extras), reverse=reverse)

    return run, (weights, [normal(*shape) for _ in range(layers)], normal(length, *shape))
