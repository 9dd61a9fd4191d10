"""`gk.tbptt`: a loop over windows, each of which takes its own gradient and adds it to a sum."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradkit._core import Carry, PyTree
from gradkit._jaxpr import in_blocks, pointing_to_reverse_mode, steps_from, varying, varying_axes
from gradkit.recurrence._models import JittedOnModels
from gradkit.recurrence._options import (
    check_concrete_length,
    checked_flags,
    checked_method,
    count_steps,
    positive_integer,
)
from gradkit.recurrence._scan import scan
from gradkit.recurrence._schedule import Method, widen
from gradkit.recurrence._timeline import Timeline
from gradkit.recurrence._traced import trace_step


class _Totals(NamedTuple):
    """Sums over the windows so far, in at least float32. `lost` is what rounding took of `loss`."""

    loss: Array
    lost: Array
    grads: PyTree
    real_steps: Array

    def add(self, loss: Array, grads: PyTree, real_steps: Array | int) -> "_Totals":
        # Kahan's summation: a plain sum of a million steps' losses is off in the fourth digit.
        term = loss + self.lost
        total = self.loss + term
        lost = jnp.where(jnp.isfinite(total), term - (total - self.loss), 0)
        grads = jax.tree.map(lambda old, new: old + widen(new), self.grads, grads)
        return _Totals(total, lost, grads, self.real_steps + real_steps)


def tbptt(
    step: Callable[[PyTree, Carry, PyTree], tuple[Carry, Array]],
    window: int,
    *,
    split: bool = True,
    method: Method = "auto",
) -> Callable[..., tuple[tuple[Array, Carry], PyTree]]:
    """Returns a function that gives a sequence's mean loss and its truncated gradient.

    This is truncated backpropagation through time. The gradient is that of
    `gk.scan(truncate=window)`, but it is taken inside each window, so the memory does not grow with
    the number of steps T. Only `params` gets a gradient; for that of the inputs, use `gk.scan`.

    Args:
        step: `step(params, carry, x)` returns `(carry, loss)`. The loss is a scalar, or has shape
            (B,) with one entry per row.
        window: The number of steps in a window.
        split: Whether to move work out of the loop, as in `gk.scan`.
        method: How each window's loop runs, as in `gk.scan`.

    Returns:
        A jitted function `(params, carry, xs, mask=None, reset=None, reset_to=None)` that returns
        `((loss, carry), grads)`. `xs` is a pytree of arrays (T, ...), and the other arguments are
        those of `gk.scan`. The loss is the mean over the entries that are not masked, or 0 if there
        are none. `params` may be a whole model. Its functions, strings and integers, and the
        Python floats of an Equinox module, are constants, and have None as their gradient.

    Example:
        >>> def step(w, h, x):
        ...     return w * h + x, h**2
        >>> (loss, h), grad = gk.tbptt(step, 2)(0.5, 1.0, jnp.zeros(4))
        >>> print(loss, h, grad)
        0.33203125 0.0625 0.265625
    """
    window, method = positive_integer("window", window), checked_method(method)

    @pointing_to_reverse_mode()
    def value_and_grad(
        model_of: Callable[[PyTree], PyTree],
        params: PyTree,
        carry: Carry,
        xs: PyTree,
        mask: Array | None = None,
        reset: Array | None = None,
        reset_to: Carry = None,
    ) -> tuple[tuple[Array, Carry], PyTree]:
        if not jax.tree.leaves(xs):
            raise ValueError("xs holds no array, so the number of steps is unknown.")
        time = Timeline(count_steps(xs, None), reverse=False)
        check_concrete_length("gk.tbptt", time.length)
        mask, reset = (
            checked_flags("mask", mask, time.length),
            checked_flags("reset", reset, time.length),
        )
        # Under shard_map each device takes its own mean, and shared parameters get the sum.
        axes, given = varying_axes((params, carry, xs, mask, reset)), params
        params, carry = varying((params, carry), axes)
        traced, carry = trace_step(partial(step, model_of(params)), carry, xs)
        entries = _entries_per_flag(traced.y, mask)

        def window_loss(
            params: PyTree, carry: Carry, xs: PyTree, mask: Array | None, reset: Array | None
        ) -> tuple[Array, Carry]:
            carry, losses = scan(
                partial(step, model_of(params)),
                carry,
                xs,
                mask=mask,
                reset=reset,
                reset_to=reset_to,
                split=split,
                method=method,
            )
            return widen(losses).sum(), carry

        def advance(
            first: Array | int, size: int, state: tuple[Carry, _Totals]
        ) -> tuple[Carry, _Totals]:
            piece = time.take((xs, mask, reset), first, size)
            (loss, carry), grads = jax.value_and_grad(window_loss, has_aux=True)(
                params, state[0], *piece
            )
            real_steps = size if mask is None else piece[1].sum(dtype=jnp.uint32)
            return carry, state[1].add(loss, grads, real_steps)

        zero = widen(jnp.zeros((), traced.y.dtype))
        no_grads = jax.tree.map(lambda p: widen(jnp.zeros_like(p)), params)
        state = (carry, varying(_Totals(zero, zero, no_grads, jnp.uint32(0)), axes))
        count, left = divmod(time.length, window)
        if count:
            with in_blocks(window, time.length):
                state = lax.fori_loop(
                    0, count, lambda i, state: advance(i * window, window, state), state
                )
        if left:
            with steps_from("window", count * window):
                state = advance(count * window, left, state)
        carry, totals = state
        divisor = jnp.maximum(totals.real_steps.astype(zero.dtype) * entries, 1)

        def mean(total: Array, param: Array) -> Array:
            shared = tuple(sorted(axes - varying_axes(param)))
            own = total / divisor.astype(total.dtype)
            return (lax.psum(own, shared) if shared else own).astype(param.dtype)

        return (totals.loss / divisor, carry), jax.tree.map(mean, totals.grads, given)

    return JittedOnModels(value_and_grad)


def _entries_per_flag(loss: PyTree, mask: Array | None) -> int:
    """How many entries of the loss one True in the mask stands for."""
    if not hasattr(loss, "shape") or loss.ndim > 1 or not jnp.issubdtype(loss.dtype, jnp.floating):
        got = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", loss)
        raise TypeError(f"step's loss must be a float, or one float per row, but is {got}.")
    if mask is None or mask.ndim == 1:
        return loss.size
    if loss.shape != mask.shape[1:]:
        raise ValueError(
            f"With a mask of shape {mask.shape}, step must return one loss per row, of shape "
            f"{mask.shape[1:]}, so that padding can be left out. It returns shape {loss.shape}."
        )
    return 1
