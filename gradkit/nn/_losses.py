"""Losses over integer labels, each beside its rules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradkit._core import PyTree
from gradkit.nn._checks import check_indices, past_the_end
from gradkit.nn._undefined import detach_undefined
from gradkit.rules import _checked_by, op


def _check_labels(scores: Any, labels: Any) -> None:
    shape = jnp.asarray(scores).shape
    if not shape:
        raise ValueError("A loss needs scores of shape (..., n_classes), but got a scalar.")
    if (got := jnp.asarray(labels).shape) != shape[:-1]:
        raise ValueError(
            f"labels must have shape {shape[:-1]}, one class index for each row of the scores "
            f"{shape}, but have shape {got}."
        )
    check_indices("labels", labels, shape[-1])


@_checked_by(_check_labels)
@op(name="nn.log_loss")
def log_loss(probs: Array, labels: Array) -> Array:
    """-log(probs[label]) for each example. With logits at hand, `cross_entropy` is more stable.

    Args:
        probs: (..., n_classes).
        labels: (...) integers. One out of range is an error if known, and gives NaN if traced.
    """
    return _minus_log(probs, labels)


@log_loss.def_forward
def _log_loss_forward(probs: Array, labels: Array) -> tuple[Array, Array]:
    return _minus_log(probs, labels), _pick(probs, labels, otherwise=1)


def _minus_log(probs: Array, labels: Array) -> Array:
    return _at_label(lambda p: -jnp.log(p), probs, labels)


@log_loss.def_bprop
def _log_loss_bprop(
    probs: Array, labels: Array, out: Array, dout: Array, *, saved: Array | None = None
) -> tuple[Array, None]:
    picked = _pick(probs, labels, otherwise=1) if saved is None else saved
    slope = -dout / jnp.where(_is_singular(picked) & (dout == 0), jnp.inf, picked)
    zeros = _nan_if_used(jnp.zeros_like(dout), labels, probs, dout)
    return jnp.where(_one_hot(labels, probs), slope[..., None], zeros[..., None]), None


@log_loss.def_jvp
def _log_loss_jvp(inputs: PyTree, tangents: PyTree, out: Array) -> Array:
    probs, labels = inputs
    return _at_label(lambda p: -_pick(tangents[0], labels) / p, probs, labels)


def _is_singular(prob: Array) -> Array:
    return (prob == 0) | jnp.isnan(prob)


def _at_label(fn: Callable[[Array], Array], probs: Array, labels: Array) -> Array:
    """fn(probs[label]), whose derivative brings no 0 / 0 out of an example that is dropped."""
    picked = _pick(probs, labels)
    singular = _is_singular(picked)
    return jnp.where(
        singular, jax.lax.stop_gradient(fn(picked)), fn(jnp.where(singular, 1, picked))
    )


@_checked_by(_check_labels)
@op(name="nn.cross_entropy")
def cross_entropy(logits: Array, labels: Array) -> Array:
    """-log(softmax(logits)[label]) for each example, without overflow or underflow.

    Args:
        logits: (..., n_classes). A class may be ruled out with -inf. A row of only -inf gives
            NaN, and has a gradient of zero if its loss is masked away.
        labels: (...) integers. One out of range is an error if known, and gives NaN if traced.

    Example:
        >>> print(gk.nn.cross_entropy(jnp.array([[1000.0, 0.0]]), jnp.array([1])))
        [1000.]
    """
    wide = detach_undefined(_wide(logits))
    top = wide.max(-1)
    loss = jnp.log(jnp.exp(wide - top[..., None]).sum(-1)) + (top - _pick(wide, labels))
    return loss.astype(jnp.result_type(logits, float))


@cross_entropy.def_bprop
def _cross_entropy_bprop(logits: Array, labels: Array, out: Array, dout: Array) -> PyTree:
    dropped = (dout == 0)[..., None]
    probs = jax.nn.softmax(detach_undefined(_wide(logits), where=dropped))
    slope = jnp.where(_one_hot(labels, logits), probs - 1, probs)
    scale = _wide(_nan_if_used(dout, labels, logits, dout))[..., None]
    return (jnp.where(dropped & jnp.isnan(slope), 0, slope) * scale).astype(out.dtype), None


@cross_entropy.def_jvp
def _cross_entropy_jvp(inputs: PyTree, tangents: PyTree, out: Array) -> Array:
    (logits, labels), change = inputs, _wide(tangents[0])
    probs = jax.nn.softmax(detach_undefined(_wide(logits)))
    undefined = jnp.isnan(probs)
    mean = (jnp.where(undefined, 0, probs) * change).sum(-1)
    return jnp.where(undefined.any(-1), jnp.nan, mean - _pick(change, labels)).astype(out.dtype)


def _wide(x: Array) -> Array:
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def _pick(scores: Array, labels: Array, otherwise: float = jnp.nan) -> Array:
    index = past_the_end(labels, scores.shape[-1])[..., None]
    scores = scores.astype(jnp.result_type(scores, float))
    return jnp.take_along_axis(scores, index, -1, mode="fill", fill_value=otherwise)[..., 0]


def _one_hot(labels: Array, scores: Array) -> Array:
    classes = jax.lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)
    return past_the_end(labels, scores.shape[-1])[..., None] == classes


def _nan_if_used(value: Array, labels: Array, scores: Array, dout: Array) -> Array:
    """NaN for a label out of range, unless the caller has masked that example's loss away."""
    count = scores.shape[-1]
    return jnp.where((past_the_end(labels, count) == count) & (dout != 0), jnp.nan, value)
