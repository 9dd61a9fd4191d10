"""Check the numeric settings of built-in ops, which may be known or traced."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def setting(name: str, value: Any, expected: str, holds: Callable[[Any], Any]) -> Any:
    """A real setting for which `holds` is True. Otherwise an error if known, and NaN if traced."""
    if isinstance(value, jax.core.Tracer):
        return jnp.where(holds(value), value, jnp.nan)
    try:
        known = np.asarray(value).astype(float, casting="same_kind")
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be {expected}, but is {value!r}.") from None
    if not np.all(holds(known)):
        raise ValueError(f"{name} must be {expected}, but is {value}.")
    return known if known.ndim else float(known)


def positive(name: str, value: Any) -> Any:
    """A setting above 0 and finite."""
    return setting(name, value, "a finite number above 0", lambda x: (x > 0) & (x < np.inf))


def as_float(x: Any) -> jax.Array:
    """`x` as an array of a type that has gradients."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)


def widened(x: jax.Array) -> jax.Array:
    """`x` in at least 32 bits."""
    return x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)


def spread(x: Any, *settings: Any) -> tuple[Any, ...]:
    """`x` as floats, broadcast to the shape that the settings give the result, and the settings."""
    shape = jnp.broadcast_shapes(*map(jnp.shape, (jnp.asarray(x), *settings)))
    return jnp.broadcast_to(as_float(x), shape), *settings
