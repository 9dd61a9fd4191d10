"""Questions about dtypes, and the casts that derivatives and sums need."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradkit._core._types import Aval, DType, Value


def is_inexact(value: Value | Aval) -> bool:
    """Whether a value, or the type of one, is floating-point or complex, and so has a gradient."""
    dtype: DType = getattr(value, "dtype", type(value))
    return _is_inexact_dtype(dtype)


@cache  # host calls ask at every step
def _is_inexact_dtype(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_key(value: Value | Aval) -> bool:
    """Whether a value, or the type of one, is a typed random key."""
    return bool(jnp.issubdtype(getattr(value, "dtype", type(value)), jax.dtypes.prng_key))


def as_float(x: Value) -> Array:
    """`x` as an array that has a gradient. Integers and booleans become the default float."""
    x = jnp.asarray(x)
    return x if is_inexact(x) else x.astype(float)


def wide_dtype(dtype: DType) -> DType:
    """float32 for a narrower float, whose sums would stall. Any other dtype is returned as is."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if narrow else dtype


def widened(x: Value) -> Array:
    """`x`, cast to float32 if it is a narrower float."""
    x = jnp.asarray(x)
    return x if wide_dtype(x.dtype) == x.dtype else x.astype(jnp.float32)


def cast_like(gradient: Array, value: Value) -> Array:
    """`gradient` in the dtype of `value`, which undoes the promotion of `value` to a wider type."""
    return (gradient if jnp.iscomplexobj(value) else gradient.real).astype(value.dtype)


def in_double(x: Value) -> np.ndarray:
    """`x` as a NumPy array of float64 or complex128."""
    return np.asarray(x).astype(np.complex128 if jnp.iscomplexobj(x) else np.float64)


def zero_cotangent(value: Value) -> Value:
    """The zeros that a pullback takes for a result. An integer's have the dtype float0."""
    return jnp.zeros_like(value) if is_inexact(value) else np.zeros(value.shape, jax.dtypes.float0)
