"""Bring a signal into the range that a device can carry."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradkit._core import PyTree, as_float, setting, spread, widened
from gradkit.analog._identity import with_identity_gradient
from gradkit.rules import op

_LEAST_NORM = 1e-4


def clamp(x: ArrayLike, low: ArrayLike = -1, high: ArrayLike = 1) -> Array:
    """Clips to [low, high]. The gradient passes in full inside the range, both ends included.

    Outside it, the gradient goes to the bound. Traced bounds in the wrong order give NaN.
    """
    low, high = (
        setting(n, v, "a number", lambda v: v == v) for n, v in (("low", low), ("high", high))
    )
    if not isinstance(low, jax.Array) and not isinstance(high, jax.Array) and np.any(low > high):
        raise ValueError(f"low must not be above high, but low is {low} and high is {high}.")
    x, low, high = spread(x, low, high)
    return _clamp(x, *(jnp.broadcast_to(jnp.asarray(b, x.dtype), x.shape) for b in (low, high)))


@op(name="analog.clamp")
def _clamp(x: Array, low: Array, high: Array) -> Array:
    """x clipped to [low, high]."""
    return _clamped(x, low, high)


@_clamp.def_forward
def _clamp_forward(x: Array, low: Array, high: Array) -> tuple[Array, Array]:
    return _clamped(x, low, high), _side(x, low, high)


def _clamped(x: Array, low: Array, high: Array) -> Array:
    return jnp.where(low <= high, jnp.clip(x, low, high), jnp.nan)


def _side(x: Array, low: Array, high: Array) -> Array:
    """-1 below the range, 1 above it and 0 inside, in one byte."""
    return jnp.where(x < low, jnp.int8(-1), (x > high).astype(jnp.int8))


@_clamp.def_bprop
def _clamp_bprop(
    x: Array, low: Array, high: Array, out: Array, dout: Array, *, saved: Array | None = None
) -> PyTree:
    side = _side(x, low, high) if saved is None else saved
    return tuple(jnp.where(side == own, dout, 0) for own in (0, -1, 1))


@_clamp.def_jvp
def _clamp_jvp(
    inputs: PyTree, tangents: PyTree, out: Array, *, saved: Array | None = None
) -> Array:
    side, (dx, d_low, d_high) = _side(*inputs) if saved is None else saved, tangents
    return jnp.where(side < 0, d_low, jnp.where(side > 0, d_high, dx))


def normalize(
    x: ArrayLike,
    p: int = 2,
    *,
    whole: bool = False,
    make_max_1: bool = False,
    gradient: str = "identity",
) -> Array:
    """Divides each example by its L1 or L2 norm, or by 1e-4 if that is larger.

    Args:
        x: (batch, ...), or one example (n,).
        p: 1 or 2.
        whole: Take one norm over the whole array.
        make_max_1: Then divide by the largest absolute entry of the whole result, unless it is 0.
        gradient: "identity" hands the gradient back unchanged; "exact" is the derivative.

    Example:
        >>> print(gk.analog.normalize(jnp.array([1.0, -3.0]), p=1))
        [ 0.25 -0.75]
    """
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, but is {p!r}.")
    if gradient not in ("identity", "exact"):
        raise ValueError(f"gradient must be 'identity' or 'exact', but is {gradient!r}.")
    run = _normalized if gradient == "exact" else _normalize
    return run(as_float(x), p=p, whole=whole, make_max_1=make_max_1)


def _normalized(x: Array, *, p: int, whole: bool, make_max_1: bool) -> Array:
    """x divided by its L1 or L2 norm."""
    wide, axes = widened(x), None if whole or x.ndim < 2 else tuple(range(1, x.ndim))
    sizes = jnp.where(wide == 0, 0, jnp.abs(wide))  # JAX gives |x| a slope of 1 at 0
    # In units of the largest entry, squares cannot overflow. The floor goes inside the root,
    # whose slope at 0 is infinite.
    unit = jax.lax.stop_gradient(sizes.max(axes, keepdims=True, initial=_LEAST_NORM))
    total = jnp.maximum(((sizes / unit) ** p).sum(axes, keepdims=True), (_LEAST_NORM / unit) ** p)
    out = wide / unit / (jnp.sqrt(total) if p == 2 else total)
    if make_max_1:
        top = jnp.abs(out).max(initial=0)
        out = out / jnp.where(top == 0, 1, top)
    return out.astype(x.dtype)


_normalize = with_identity_gradient("analog.normalize")(_normalized)
