"""Run one step with the options that act step by step: truncation, resets, masks and scales."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from gradkit._core import Carry, Leaves, is_key, same_structure
from gradkit.recurrence._constant import has_gradient
from gradkit.recurrence._loop import scale_gradient
from gradkit.recurrence._raw_keys import wrapped
from gradkit.recurrence._rows import choose, has_rows
from gradkit.recurrence._traced import TracedStep


class Inputs(NamedTuple):
    """What changes from step to step, with or without the time axis. None turns an option off.

    Attributes:
        xs: The leaves of xs.
        mask: Whether the step is real, and not padding.
        reset: Whether the carry is reset before the step.
        scale: The step's entry of `param_scales`.
        linked: Whether a gradient passes through the entering carry.
        live: Whether the step is differentiated at all.
    """

    xs: Leaves
    mask: Array | None = None
    reset: Array | None = None
    scale: Array | None = None
    linked: Array | None = None
    live: Array | None = None


class Shared(NamedTuple):
    """What all steps share.

    Attributes:
        weights: The arrays that the step closes over.
        reset_to: One array per leaf of the carry, or None for a leaf that resets leave alone.
        stand_in: The carry and input that a masked step computes with, in place of its own.
    """

    weights: Leaves
    reset_to: list[Array | None]
    stand_in: tuple[Leaves, Leaves] = ([], [])


def run_step(step: TracedStep, shared: Shared, carry: Leaves, now: Inputs) -> tuple[Leaves, Leaves]:
    """Returns the next carry and the outputs."""
    weights = shared.weights
    if now.scale is not None:
        weights = [scale_gradient(w, now.scale) if has_gradient(w) else w for w in weights]
    carry = with_resets(now.reset, shared.reset_to, gated(now.linked, carry))
    carry, x = gated(now.live, carry), gated(now.live, now.xs)
    if now.mask is None:
        return step(weights, carry, x)
    new, y = step(weights, *jax.tree.map(partial(choose, now.mask), (carry, x), shared.stand_in))
    new = [choose(now.mask, a, b) for a, b in zip(new, carry, strict=True)]
    y = [choose(now.mask, leaf, jnp.zeros_like(leaf)) for leaf in map(jnp.asarray, y)]
    return gated(now.live, new), gated(now.live, y)


def gated(flags: Array | None, values: Sequence[Array]) -> Leaves:
    """The same values, with a gradient only where `flags` is set. Not even NaN gets past."""
    if flags is None:
        return list(values)
    return [choose(flags, x, lax.stop_gradient(x)) if has_gradient(x) else x for x in values]


def with_resets(
    flags: Array | None, reset_to: Sequence[Array | None], carry: Sequence[Array]
) -> Leaves:
    """The carry, reset where `flags` is set. Flags per row leave the leaves without rows alone."""
    if flags is None:
        return list(carry)
    return [
        old
        if new is None or (flags.ndim and not has_rows(old, flags.shape[0]))
        else choose(flags, new, old)
        for new, old in zip(reset_to, carry, strict=True)
    ]


def reset_values(reset_to: Carry, init: Carry, raw_keys: Sequence[bool]) -> list[Array | None]:
    """`reset_to` as one array per leaf of the carry. By default zeros, and None for keys."""
    leaves = jax.tree.leaves(init)
    raw_keys = raw_keys[: len(leaves)]
    if reset_to is None:
        return [None if is_key(x) else jnp.zeros_like(x) for x in wrapped(leaves, raw_keys)]
    if not same_structure(reset_to, init):
        raise TypeError(
            f"reset_to must have the carry's structure {jax.tree.structure(init)}, "
            f"but has {jax.tree.structure(reset_to)}."
        )
    return wrapped(jax.tree.leaves(jax.tree.map_with_path(_fitted, reset_to, init)), raw_keys)


def _fitted(path: KeyPath, value: ArrayLike, like: Array) -> Array:
    value = jnp.asarray(value)
    if jax.typeof(value).weak_type and not is_key(like):
        value = value.astype(jnp.result_type(value, like.dtype))
    if value.dtype != like.dtype:
        raise TypeError(
            f"reset_to{keystr(path)} has dtype {value.dtype}, but the carry has {like.dtype}."
        )
    try:
        return jnp.broadcast_to(value, like.shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"reset_to{keystr(path)} has shape {value.shape}, which does not broadcast to the "
            f"carry's {like.shape}."
        ) from None
