"""Steps with narrow products, casts, large offsets and extreme scales.

Each piece rounds only numbers that both scans compute alike, so the two may differ by no more than
the order of a float32 sum.
"""

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import normal

B, H = 4, 128
F8 = jnp.float8_e4m3fn


def outer(a, b, dtype=None, result=jnp.float32):
    return jnp.matmul(a.astype(dtype).T, b.astype(dtype), preferred_element_type=result)


# Each maps a (B, H) array of multiples of 1/8 to what a step adds to a running sum.
TERMS = {
    "difference": lambda a: (a + 1e4 + 0.01) - (a + 1e4),
    "sum with a negative": lambda a: (a * 1e4 + 1e4 + 0.01) + -(a * 1e4 + 1e4),
    "reduction that cancels": lambda a: jnp.stack([a + 1e4 + 0.01, -a - 1e4]).sum(0),
    "difference of products": lambda a: outer(a + 64, a + 64.125) - outer(a + 64, a + 64),
    "product less its mean": lambda a: outer(a + 256, a + 256) + -(2.0**18),
    "rounding error": lambda a: a * 1.1 - (a * 1.1).astype(F8).astype(a.dtype),
    "cast to float8": lambda a: outer(a, a).astype(F8).astype(a.dtype),
    "cast to integers": lambda a: outer(a, a).astype(int).astype(a.dtype),
    "float16 result": lambda a: outer(a + 9, a + 9, "float16", "float16").astype(a.dtype),
    "float16 operands": lambda a: outer(a * 64, a * 64, "float16"),
    "float8 operands": lambda a: outer(a, a, F8),
    "int8 operands": lambda a: outer(a * 8, a * 8, "int8"),
    "int8 to int32": lambda a: outer(a * 8, a * 8, "int8", "int32").astype(a.dtype),
    "int8 with a scale": lambda a: outer(a * 8, a * 8, "int8") * (a.max() / 127),
    "float16 with a tiny scale": lambda a: outer(a, a, "float16") * (a.max() * 1e-12),
    "float8 with a large scale": lambda a: outer(a, a, F8) * (a.max() * 1e6),
    "scale that an operand cannot take": lambda a: outer(a * 1e-20, a * 1e20) * (a.max() * 1e-25),
    "quotient of huge terms": lambda a: (jnp.abs(a) * 3e37) / 1e30,
    "huge product, scaled down": lambda a: outer(a * 1e18, a * 2e18) * 1e-30,
    "bfloat16 sum": lambda a: jnp.abs(a * 8).astype(jnp.bfloat16),
    "float16 sum": lambda a: jnp.abs(a * 64).astype(jnp.float16),
}


def with_weight_rule(rule):
    """`x @ w`, with `rule(x, dout)` for the gradient of `w`."""
    product = jax.custom_vjp(lambda x, w: x @ w)
    product.defvjp(
        lambda x, w: (x @ w, (x, w)), lambda saved, d: (d @ saved[1].T, rule(saved[0], d))
    )
    return product


def quantised(dtype, top):
    def rule(x, d):
        s, t = jnp.abs(x).max() / top, jnp.abs(d).max() / top
        # Without the margin, the last bit of a quotient would decide between 126 and 127.
        return outer(x / s * 0.999, d / t * 0.999, dtype) * (s * t)

    return with_weight_rule(rule)


# Each is a product of a step's input with a weight.
PRODUCTS = {
    "int8 rule": quantised("int8", 127),
    "float8 rule": quantised(F8, 448),
    "float16 rule": quantised("float16", 6e4),
    "rule that rounds its result": with_weight_rule(
        lambda x, d: outer(x, d).astype(F8).astype("f")
    ),
    "float16 copy of the weight": lambda x, w: (x + 300).astype("e") @ w.astype("e"),
    "scaled weight": lambda x, w: (jnp.abs(x) * 1e37) @ (w * 1e-30),
    "divided weight": lambda x, w: (jnp.abs(x) * 1e37) @ (w / 1e30),
}


def random_problem(seed):
    """Returns (run, args), where `run(scan, *args)` gives some sums and some weights' gradients."""
    rng = np.random.default_rng(seed)
    terms = [TERMS[name] for name in rng.choice(list(TERMS), 3)]
    products = [PRODUCTS[name] for name in rng.choice(list(PRODUCTS), 2)]
    length, reverse = int(rng.integers(24, 200)), bool(rng.integers(2))
    weights = [normal(rng, H, H, scale=0.05) for _ in range(3)]

    def loss(weights, scan, xs):
        def step(carry, inputs):
            (h, totals), (x, a) = carry, inputs
            h = jnp.tanh(x @ weights[0] + h @ weights[0])
            totals = [total + term(a) for total, term in zip(totals, terms, strict=True)]
            ys = [product(x, w) for product, w in zip(products, weights[1:], strict=True)]
            return (h, totals), [h, *ys]

        zeros = [jnp.zeros_like(jax.eval_shape(term, xs[0])) for term in terms]
        carry, ys = scan(step, (xs[0], zeros), (xs, jnp.round(8 * xs) / 8), reverse=reverse)
        return sum(y.astype("f").sum() for y in ys), carry

    def run(scan, weights, xs):
        return jax.grad(loss, has_aux=True)(weights, scan, xs)

    return run, (weights, normal(rng, length, B, H))
