"""Functions whose gradient is deliberately not their derivative, each beside its rule."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from gradkit._core import (
    PyTree,
    cast_like,
    is_inexact,
    positive,
    same_structure,
    setting,
    spread,
    widened,
)
from gradkit.rules import Op, op

__all__ = [
    "clip_gradient",
    "feedback_matmul",
    "scale_gradient",
    "spike",
    "straight_through",
    "using_forward",
]


def straight_through(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fn`, exactly, with the gradient of the identity (Bengio et al. 2013, arXiv:1308.3432).

    Args:
        fn: Returns floats in the structure and shapes of its first argument, an array or pytree.
            Its other arguments get no gradient.

    Example:
        >>> rounded = gk.surrogate.straight_through(jnp.round)
        >>> print(rounded(2.8), jax.grad(rounded)(2.8))
        3.0 1.0
    """
    return _on_first_argument(_straight_through, "straight_through", fn)


@op(name="surrogate.straight_through")
def _straight_through(x: PyTree, *, fn: Callable[[PyTree], PyTree]) -> PyTree:
    """fn(x), with the gradient of the identity."""
    return fn(x)


@_straight_through.def_bprop(surrogate=True)
def _straight_through_bprop(
    x: PyTree, out: PyTree, dout: PyTree, *, fn: Callable[..., PyTree]
) -> PyTree:
    return (_cast_like(dout, x),)


@_straight_through.def_jvp
def _straight_through_jvp(
    inputs: PyTree, tangents: PyTree, out: PyTree, *, fn: Callable[..., PyTree]
) -> PyTree:
    return _cast_like(tangents[0], out)


def using_forward(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fn`, with `fn(dout)` as the gradient, as when a signal goes back through the same device.

    This is AnalogVNN's `BackwardUsingForward` (Shah and Youngblood 2023, arXiv:2210.10048).
    `fn` is as for `straight_through`.
    """
    return _on_first_argument(_using_forward, "using_forward", fn)


@op(name="surrogate.using_forward")
def _using_forward(x: PyTree, *, fn: Callable[[PyTree], PyTree]) -> PyTree:
    """fn(x), with fn(dout) as the gradient."""
    return fn(x)


@_using_forward.def_bprop(surrogate=True)
def _using_forward_bprop(
    x: PyTree, out: PyTree, dout: PyTree, *, fn: Callable[..., PyTree]
) -> PyTree:
    return (_cast_like(fn(dout), x),)


def _on_first_argument(carrier: Op, name: str, fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    if not callable(fn):
        raise TypeError(f"{name} takes a function, but got {fn!r}.")

    @functools.wraps(fn, updated=())
    def wrapped(x: PyTree, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        args, kwargs = jax.tree.map(_constant, (args, kwargs))
        out = carrier(x, fn=lambda x: fn(x, *args, **kwargs))
        if not same_structure(out, x) or jax.tree.map(jnp.shape, out) != jax.tree.map(jnp.shape, x):
            raise ValueError(
                f"{name}: the function must keep its argument's structure and shapes, but maps "
                f"{jax.tree.map(jnp.shape, x)} to {jax.tree.map(jnp.shape, out)}."
            )
        for before, after in zip(jax.tree.leaves(x), jax.tree.leaves(out), strict=True):
            if is_inexact(before) and not is_inexact(after):
                raise TypeError(
                    f"{name}: the function returns {after.dtype}, through which no gradient can "
                    "pass. Cast its result to a float."
                )
        return out

    return wrapped


def _constant(leaf: PyTree) -> PyTree:
    return lax.stop_gradient(leaf) if isinstance(leaf, jax.core.Tracer) else leaf


def _cast_like(change: PyTree, like: PyTree) -> PyTree:
    def cast(value: Array, change: Array) -> Array | None:
        return cast_like(change, value) if is_inexact(value) else None

    return jax.tree.map(cast, like, change)


# The slope of each shape at u = x / width. Each is 1 at 0.
_SLOPES: dict[str, Callable[[Array], Array]] = {
    "fast_sigmoid": lambda u: 1 / (1 + jnp.abs(u)) ** 2,
    "arctangent": lambda u: 1 / (1 + u**2),
    "triangle": lambda u: jnp.maximum(1 - jnp.abs(u), 0),
    "boxcar": lambda u: (jnp.abs(u) <= 1).astype(u.dtype),
    "sigmoid": lambda u: 4 * jax.nn.sigmoid(u) * jax.nn.sigmoid(-u),
}


def spike(x: ArrayLike, shape: str = "fast_sigmoid", width: ArrayLike = 1.0) -> Array:
    """1 where x > 0 and 0 elsewhere, with a bump at 0 as the slope.

    Every bump has a height of 1, whatever its width, so a paper's constant factor is left out.
    `scale_gradient(spike(x, shape, width), factor)` puts it back. For a bump of area 1, which is
    the derivative of a smooth step from 0 to 1, the factor is 1 / area.

    Args:
        x: Usually a membrane potential less its threshold.
        shape: The slope, at u = x / width.
            "fast_sigmoid": 1 / (1 + |u|)^2 (Zenke and Ganguli 2018, arXiv:1705.11146).
                Its area is 2 width. It is width times the derivative of u / (1 + |u|) in x.
            "arctangent": 1 / (1 + u^2) (Fang et al. 2021, arXiv:2007.05785).
                Its area is pi width. The derivative of arctan(pi x) / pi + 1/2 is width = 1 / pi
                with no factor.
            "triangle": max(1 - |u|, 0) (Bellec et al. 2018, arXiv:1803.09574).
                Its area is width. It leaves out the dampening factor, which is 0.3 in the authors'
                code, and the 1 / width that comes of their dividing x by the threshold.
            "boxcar": 1 where |u| <= 1 (Wu et al. 2018, arXiv:1706.02609).
                Its area is 2 width, so it leaves out the 1 / a of a rectangle of area 1 and full
                width a = 2 width. The authors' code has width = 0.5, where that factor is 1.
            "sigmoid": 4 s(u) s(-u), where s is the logistic function (Wu et al. 2018,
                arXiv:1706.02609). Its area is 4 width. The derivative of s(k x) is width = 1 / k
                with the factor k / 4.
        width: Above 0. It gets no gradient.

    Example:
        >>> print(gk.surrogate.spike(1.0), jax.grad(gk.surrogate.spike)(1.0))
        1.0 0.25
    """
    if not isinstance(shape, str) or shape not in _SLOPES:
        raise ValueError(f"shape must be one of {', '.join(_SLOPES)}, but is {shape!r}.")
    return _spike(*spread(x, positive("width", width)), shape=shape)


@op(name="surrogate.spike")
def _spike(x: Array, width: Array, *, shape: str) -> Array:
    """1 where x > 0 and 0 elsewhere, with a bump at 0 as the slope."""
    return (x > 0).astype(x.dtype)


@_spike.def_bprop(surrogate=True)
def _spike_bprop(x: Array, width: Array, out: Array, dout: Array, *, shape: str) -> PyTree:
    return (dout * _SLOPES[shape](x / width)).astype(x.dtype), None


@_spike.def_jvp
def _spike_jvp(inputs: PyTree, tangents: PyTree, out: Array, *, shape: str) -> Array:
    return _spike_bprop(inputs[0], inputs[1], out, tangents[0], shape=shape)[0]


def clip_gradient(x: PyTree, limit: ArrayLike, by: str = "value") -> PyTree:
    """The identity, with the gradient clipped on its way back.

    Args:
        x: An array or pytree.
        limit: A scalar above 0.
        by: "value" clips each entry to +-limit (Graves 2013, arXiv:1308.0850), a complex one by
            its parts. "norm" scales all of x's gradient down to an L2 norm of `limit`, if it is
            longer (Pascanu et al. 2013, arXiv:1211.5063).

    Example:
        >>> print(jax.grad(lambda x: 100 * gk.surrogate.clip_gradient(x, 2))(1.0))
        2.0
    """
    if by not in ("value", "norm"):
        raise ValueError(f"by must be 'value' or 'norm', but is {by!r}.")
    if jnp.ndim(limit):
        raise ValueError(f"limit must be a scalar, but has shape {jnp.shape(limit)}.")
    return _clip_gradient(x, setting("limit", limit, "above 0", lambda v: v > 0), by=by)


@op(name="surrogate.clip_gradient")
def _clip_gradient(x: PyTree, limit: Array, *, by: str) -> PyTree:
    """The identity, with the gradient clipped by value or by norm."""
    return x


@_clip_gradient.def_bprop(surrogate=True)
def _clip_gradient_bprop(x: PyTree, limit: Array, out: PyTree, dout: PyTree, *, by: str) -> PyTree:
    def clip(d: Array) -> Array:
        if jnp.iscomplexobj(d):
            return lax.complex(clip(d.real), clip(d.imag))
        return jnp.clip(d, -limit, limit)

    dout = _cast_like(dout, x)
    if by == "value":
        return _cast_like(jax.tree.map(clip, dout), x), None
    sizes = [widened(jnp.abs(d)) for d in jax.tree.leaves(dout)]
    # Squares of an exploding gradient would overflow, so measure in units of the largest entry.
    unit = lax.stop_gradient(jnp.array([size.max(initial=0) for size in sizes]).max(initial=0))
    unit = jnp.where(unit == 0, 1, unit)
    norm = jnp.sqrt(jnp.maximum(sum(((size / unit) ** 2).sum() for size in sizes), 0.5))
    fits = norm <= limit / unit
    scaled = jax.tree.map(
        lambda d: jnp.where(fits, d, d / unit / norm * jnp.where(fits, 1, limit)), dout
    )
    return _cast_like(scaled, x), None


def scale_gradient(x: PyTree, factor: ArrayLike) -> PyTree:
    """The identity on an array or pytree, with the gradient multiplied by the scalar `factor`.

    A negative factor gives gradient reversal (Ganin and Lempitsky 2015, arXiv:1409.7495).

    Example:
        >>> print(jax.grad(gk.surrogate.scale_gradient)(3.0, -0.5))
        -0.5
    """
    if jnp.ndim(factor):
        raise ValueError(f"factor must be a scalar, but has shape {jnp.shape(factor)}.")
    return _scale_gradient(x, setting("factor", factor, "finite", lambda v: v - v == 0))


@op(name="surrogate.scale_gradient")
def _scale_gradient(x: PyTree, factor: Array) -> PyTree:
    """The identity, with the gradient multiplied by a factor."""
    return x


@_scale_gradient.def_bprop(surrogate=True)
def _scale_gradient_bprop(x: PyTree, factor: Array, out: PyTree, dout: PyTree) -> PyTree:
    return _cast_like(jax.tree.map(lambda d: d * factor, _cast_like(dout, x)), x), None


@_scale_gradient.def_jvp
def _scale_gradient_jvp(inputs: PyTree, tangents: PyTree, out: PyTree) -> PyTree:
    return _scale_gradient_bprop(inputs[0], inputs[1], out, tangents[0])[0]


@op(name="surrogate.feedback_matmul")
def feedback_matmul(x: Array, w: Array, feedback: Array) -> Array:
    """x @ w, with `dout @ feedback` as the gradient of x.

    This is feedback alignment (Lillicrap et al. 2016, arXiv:1411.0247). `w` gets its true
    gradient, and `feedback` none.

    Args:
        x: (..., n_in).
        w: (n_in, n_out).
        feedback: (n_out, n_in), fixed and random.
    """
    if w.ndim != 2 or x.shape[-1:] != w.shape[:1] or feedback.shape != w.shape[::-1]:
        raise ValueError(
            "feedback_matmul takes x (..., n_in), w (n_in, n_out) and feedback (n_out, n_in), "
            f"but got {x.shape}, {w.shape} and {feedback.shape}."
        )
    return x @ w


@feedback_matmul.def_bprop(surrogate=True)
def _feedback_bprop(x: Array, w: Array, feedback: Array, out: Array, dout: Array) -> PyTree:
    rows = tuple(range(x.ndim - 1))
    return *_cast_like((dout @ feedback, jnp.tensordot(x, dout, (rows, rows))), (x, w)), None


@feedback_matmul.def_jvp
def _feedback_jvp(inputs: PyTree, tangents: PyTree, out: Array) -> Array:
    return _cast_like(tangents[0] @ inputs[2].T + inputs[0] @ tangents[1], out)
