"""What each option of `gk.scan` means, as plain Python loops over single rows."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

import gradkit as gk


def run_row(step, params, init, xs, real, resets, reset_to, scales, truncate):
    """One row, with lists in the order the steps run. Returns the carry and a list of outputs."""
    length = len(xs)
    blank = jax.eval_shape(step, params, init, xs[0])[1] if xs else None

    def advance(t, carry):
        if resets[t]:
            carry = reset_to
        if not real[t]:
            return carry, jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), blank)
        scaled = jax.tree.map(
            lambda w: stop_gradient(w) + scales[t] * (w - stop_gradient(w)), params
        )
        return step(scaled, carry, xs[t])

    def window(start, end):
        """Steps up to `end`, of which those before `start` are constants."""
        carry, ys = init, []
        for t in range(end):
            if isinstance(truncate, int) and t and t % truncate == 0:
                carry = stop_gradient(carry)
            carry, y = advance(t, carry)
            if t < start:
                carry, y = stop_gradient((carry, y))
            ys.append(y)
        return carry, ys

    if isinstance(truncate, gk.Sliding):
        carry, ys = init, []
        for first in range(0, length, truncate.k1):
            end = min(first + truncate.k1, length)
            carry, own = window(end - truncate.k2, end)
            ys += own[first:]
        return carry, ys
    steps = [t for t in range(length) if real[t]]
    if isinstance(truncate, gk.Last) and len(steps) > truncate.rho:
        return window(steps[-truncate.rho], length)
    return window(0, length)


def looped_scan(
    step, params, init, xs, *, reverse, truncate, mask, reset, reset_to, param_scales, checkpoint
):
    """`step(params, carry, x)` sees one row. `xs` is (T, B, ...), and carries are (B, ...)."""
    del checkpoint  # it must change nothing
    step = jax.jit(step)
    length, batch = xs.shape[:2]
    order = list(range(length))[:: -1 if reverse else 1]

    def flags(given, row, default):
        return [default if given is None else given[(t, row)[: given.ndim]] for t in order]

    def one(row):
        own = jax.tree.map(lambda leaf: leaf[row], init)
        zeros = jax.tree.map(jnp.zeros_like, own)
        carry, ys = run_row(
            step,
            params,
            own,
            [xs[t, row] for t in order],
            flags(mask, row, True),
            flags(reset, row, False),
            zeros if reset_to is None else reset_to,
            flags(param_scales, row, 1.0),
            truncate,
        )
        return carry, jax.tree.map(lambda *y: jnp.stack(y), *ys[:: -1 if reverse else 1])

    carries, ys = zip(*map(one, range(batch)), strict=True)
    return jax.tree.map(lambda *c: jnp.stack(c), *carries), jax.tree.map(
        lambda *y: jnp.stack(y, 1), *ys
    )
