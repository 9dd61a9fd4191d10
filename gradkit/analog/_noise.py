"""Add noise of a given width, or of the width that gives a leakage at a precision."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradkit.analog._identity import with_identity_gradient
from gradkit.analog._leakage import solve_noise
from gradkit.rules._settings import positive, setting, spread, widened


def gaussian_noise(
    key: Array, x: ArrayLike, width: Any = None, *, leakage: Any = None, precision: Any = None
) -> Array:
    """x plus normal noise. Give its standard deviation `width`, or `leakage` and `precision`."""
    return _added("gaussian", jax.random.normal, key, x, width, leakage, precision)


def laplace_noise(
    key: Array, x: ArrayLike, width: Any = None, *, leakage: Any = None, precision: Any = None
) -> Array:
    """x plus Laplace noise. Give its scale `width`, or `leakage` and `precision`."""
    return _added("laplace", jax.random.laplace, key, x, width, leakage, precision)


def uniform_noise(
    key: Array, x: ArrayLike, width: Any = None, *, leakage: Any = None, precision: Any = None
) -> Array:
    """x plus noise uniform in +-width / 2. Give `width`, or `leakage` and `precision`."""
    draw = partial(jax.random.uniform, minval=-0.5, maxval=0.5)
    return _added("uniform", draw, key, x, width, leakage, precision)


def _added(
    kind: str,
    draw: Callable[..., Array],
    key: Array,
    x: Any,
    width: Any,
    leakage: Any,
    precision: Any,
) -> Array:
    if width is None or leakage is not None or precision is not None:
        width = solve_noise(kind, width=width, leakage=leakage, precision=precision).width
    width = setting("width", width, "finite and at least 0", lambda w: (w >= 0) & (w < jnp.inf))
    x, width = spread(x, width)
    return (x + width * draw(key, x.shape, widened(x).dtype)).astype(x.dtype)


def poisson_noise(
    key: Array, x: ArrayLike, width: Any = None, *, leakage: Any = None, precision: Any = None
) -> Array:
    """Shot noise: sign(x) * Poisson(k |x|) / k, with the gradient of the identity.

    k is width * precision. Give two of `width`, `leakage` and `precision`.
    """
    if width is None or leakage is not None or precision is None:
        width, _, precision = solve_noise(
            "poisson", width=width, leakage=leakage, precision=precision
        )
    return _poisson(*spread(x, positive("width", width) * positive("precision", precision)), key)


@with_identity_gradient("analog.poisson_noise")
def _poisson(x: Array, rate: Array, key: Array) -> Array:
    """sign(x) * Poisson(rate * |x|) / rate."""
    mean = rate * jnp.abs(widened(x))
    # JAX's sampler works in float32 and int32, and loses accuracy on large means. There the
    # distribution is as good as normal.
    large, keys = ~(mean < 1e4), jax.random.split(key)
    counts = jax.random.poisson(keys[0], jnp.where(large, 0, mean))
    normal = jnp.round(mean + jnp.sqrt(mean) * jax.random.normal(keys[1], mean.shape, mean.dtype))
    return (jnp.sign(x) * jnp.where(large, normal, counts) / rate).astype(x.dtype)
