"""Activations, each beside its rules."""

import jax
import jax.numpy as jnp
from jax import Array

from gradkit._core import PyTree, as_float
from gradkit.nn._undefined import detach_undefined
from gradkit.rules import op


@op(name="nn.sigmoid")
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), with no clamping.

    Example:
        >>> print(gk.nn.sigmoid(0.0), jax.grad(gk.nn.sigmoid)(0.0))
        0.5 0.25
    """
    return jax.nn.sigmoid(as_float(x))


@sigmoid.def_bprop
def _sigmoid_bprop(x: Array, out: Array, dout: Array) -> tuple[Array]:
    return (dout * out * (1 - out),)


@sigmoid.def_jvp
def _sigmoid_jvp(inputs: PyTree, tangents: PyTree, out: Array) -> Array:
    return tangents[0] * out * (1 - out)


@op(name="nn.relu")
def relu(x: Array) -> Array:
    """max(x, 0). The derivative at 0 is 0."""
    return jnp.maximum(x, 0)


@relu.def_forward
def _relu_forward(x: Array) -> tuple[Array, Array]:
    return jnp.maximum(x, 0), x > 0


# Users call the rules of built-in ops from their own, and then pass no `saved`.
@relu.def_bprop
def _relu_bprop(x: Array, out: Array, dout: Array, *, saved: Array | None = None) -> tuple[Array]:
    return (jnp.where(out > 0 if saved is None else saved, dout, 0),)


@relu.def_jvp
def _relu_jvp(inputs: PyTree, tangents: PyTree, out: Array, *, saved: Array | None = None) -> Array:
    return _relu_bprop(inputs[0], out, tangents[0], saved=saved)[0]


@op(name="nn.softmax")
def softmax(x: Array, *, axis: int = -1) -> Array:
    """exp(x) / sum(exp(x)) along `axis`, without overflow. An entry of -inf gets 0.

    A row of only -inf gives NaN, and has a gradient of zero if the result is masked away.
    """
    return jax.nn.softmax(detach_undefined(as_float(x), axis), axis)


@softmax.def_bprop
def _softmax_bprop(x: Array, out: Array, dout: Array, *, axis: int) -> tuple[Array]:
    # If any entry of a row of NaN is used, the sum spreads its NaN over the row.
    out = jnp.where(jnp.isnan(out) & (dout == 0), 0, out)
    return (_times_jacobian(out, dout, axis),)


@softmax.def_jvp
def _softmax_jvp(inputs: PyTree, tangents: PyTree, out: Array, *, axis: int) -> Array:
    undefined = jnp.isnan(out)
    change = _times_jacobian(jnp.where(undefined, 0, out), tangents[0], axis)
    return jnp.where(undefined, jnp.nan, change)


def _times_jacobian(probs: Array, vector: Array, axis: int) -> Array:
    """The Jacobian of softmax is symmetric, so both modes multiply by it alike."""
    return probs * (vector - (probs * vector).sum(axis, keepdims=True))
