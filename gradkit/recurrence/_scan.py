"""`gk.scan`, which checks its options and hands the step to the loop primitive.

With no option, the step goes there as it is. Otherwise it is traced once, so that what it closes
over is at hand, and `_windows` wraps it and cuts the sequence as the options ask.
"""

from collections.abc import Callable, Hashable
from functools import partial
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from gradkit._core import Carry, Leaves, PyTree, tree_like
from gradkit._jaxpr import evaluate, is_tracing, varying, varying_axes
from gradkit.recurrence import _options, _windows
from gradkit.recurrence._body import Inputs, Shared, reset_values
from gradkit.recurrence._loop import loop
from gradkit.recurrence._raw_keys import unwrapped, wrapped
from gradkit.recurrence._rows import check_rows
from gradkit.recurrence._schedule import Method
from gradkit.recurrence._timeline import Timeline
from gradkit.recurrence._traced import Step, trace_step

_REQUIRED = object()


def scan(
    step: Step | None = None,
    init: Carry = _REQUIRED,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    truncate: _options.Truncate = None,
    checkpoint: _options.Checkpoint = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_to: Carry = None,
    param_scales: ArrayLike | None = None,
    split: bool = True,
    method: Method = "auto",
    f: Step | None = None,
) -> tuple[Carry, PyTree]:
    """Scans `step` over a sequence like `jax.lax.scan`, but faster, and with gradient options.

    With no keyword-only option, values and derivatives are those of `lax.scan`, up to rounding.
    The gain in speed comes from running the step's matrix products for many steps at once, wherever
    the recurrence allows that. On a CPU, the rest of the loop is compiled to one kernel. On an
    accelerator, it runs in parallel over time or in unrolled chunks.
    Below, T is the number of steps and B the batch size. Steps are counted in the order they run,
    while arrays keep their order under `reverse`.

    Args:
        step: `step(carry, x)` returns `(carry, y)`.
        init: The first carry, a pytree of arrays.
        xs: A pytree of arrays (T, ...), or None.
        length: T. It is needed only if `xs` holds no array.
        reverse: Whether to run from the last position to the first.
        unroll: The number of steps in one iteration of the compiled loop. On an accelerator, the
            default of 1 leaves that to gradkit, unless `split` is False.
        truncate: How far back the gradient goes. With an integer k, no gradient passes through the
            carry that enters steps k, 2k, ... It can also be `gk.Last(rho)` or
            `gk.Sliding(k1, k2)`. Values do not change.
        checkpoint: Saves memory by storing only the carry between segments of this many steps, and
            recomputing each segment for the backward pass. "auto" takes about sqrt(T) steps.
            `gk.Snapshots(n)` stores n carries at any length. Values and gradients do not change.
        mask: A boolean array (T,) or (T, B) that is True for a real step and False for padding. At
            padding the carry is held, y is zero, and x reaches no value or gradient, even if it is
            NaN. With (T, B), the step must treat rows independently, and B must be the first axis
            of each leaf of the carry, x and y, except for scalars and keys, which all rows share.
        reset: A boolean array (T,) or (T, B). Where it is True, the carry becomes `reset_to` before
            the step.
        reset_to: A pytree like the carry, whose leaves broadcast to the carry's. By default the
            carry is reset to zeros, except for its random keys, which are left as they are.
        param_scales: An array (T,). Entry t multiplies step t's share of the gradient of the arrays
            that `step` closes over. The gradients of `init` and `xs` are not scaled.
        split: Whether to move work out of the loop. `gk.recurrence.explain` shows what moves.
        method: How the loop runs. "sequential" is XLA's loop. "kernel" makes the whole loop one
            kernel: machine code on a CPU, and Pallas on a GPU or TPU. "parallel" runs all steps at
            once if the step is affine in the carry, and "newton" does so for any smooth step, by
            iterating. Each of these three raises an error if no part of the loop can use it.
            "auto" takes what is expected to be fastest, forward and backward separately. It never
            takes "newton", or a Pallas kernel.
        f: Another name for `step`, which is the one that `lax.scan` uses.

    Returns:
        The last carry, and each y stacked to (T, ...).

    Example:
        >>> def last(x, **options):
        ...     return gk.scan(lambda h, x: (h / 2 + x, None), 0.0, x, **options)[0]
        >>> print(jax.grad(last)(jnp.ones(4)), jax.grad(last)(jnp.ones(4), truncate=2))
        [0.125 0.25  0.5   1.   ] [0.  0.  0.5 1. ]
    """
    if step is not None and f is not None:
        raise TypeError("scan() got both step and f, which are two names for one argument.")
    step = f if step is None else step
    if step is None or init is _REQUIRED:
        missing = "step" if step is None else "init"
        raise TypeError(f"scan() is missing the required argument {missing!r}.")
    if reset_to is not None and reset is None:
        raise ValueError("reset_to has no effect without reset, which says where to reset.")
    method = _options.checked_method(method)
    if all(option is None for option in (truncate, checkpoint, mask, reset, param_scales)):
        return loop(step, init, xs, length, reverse, unroll, bool(split), method)

    truncate = _options.checked_truncate(truncate)
    checkpoint = _options.checked_checkpoint(checkpoint)
    xs = jax.tree.map(jnp.asarray, xs)
    time = Timeline(_options.count_steps(xs, length), bool(reverse), unroll, bool(split), method)
    if checkpoint is not None:
        _options.check_concrete_length("checkpoint", time.length)
    if isinstance(truncate, (_options.Last, _options.Sliding)):
        _options.check_concrete_length(f"gk.{type(truncate).__name__}", time.length)
    mask = _options.checked_flags("mask", mask, time.length)
    reset = _options.checked_flags("reset", reset, time.length)
    # Under shard_map, what each device's own flags choose differs from device to device.
    init, xs = varying(init, varying_axes((mask, reset))), varying(xs, varying_axes(mask))
    scale = _options.checked_scales(param_scales, time.length)
    traced, init = trace_step(step, init, xs)
    if mask is not None or reset is not None:
        traced = traced.with_typed_keys()
    check_rows(traced, mask, reset)
    starts = [] if reset is None else reset_values(reset_to, init, traced.raw_in)
    shared = Shared(traced.weights, starts)
    init, xs = wrapped((init, xs), traced.raw_in)
    inputs = Inputs(jax.tree.leaves(xs), mask, reset, scale)

    run = partial(_windows.run, traced, time, truncate, checkpoint)
    args = (shared, jax.tree.leaves(init), inputs)
    if is_tracing():
        carry, ys = run(*args)
    else:
        carry, ys = _run_eagerly(traced.program, (time, truncate, checkpoint), run, args)
    carry, ys = unwrapped((carry, ys), traced.raw_out)
    return tree_like(init, carry), tree_like(traced.y, ys)


_programs: WeakKeyDictionary[
    ClosedJaxpr, dict[Hashable, tuple[Callable[[Leaves], Leaves], PyTree]]
] = WeakKeyDictionary()


def _run_eagerly(
    step: ClosedJaxpr, options: Hashable, run: Callable[..., PyTree], args: PyTree
) -> PyTree:
    """Returns `run(*args)`. As with `lax.scan`, a second call with this step compiles nothing."""
    leaves, structure = jax.tree.flatten(args)
    cache, key = _programs.setdefault(step, {}), (options, structure, *map(jax.typeof, leaves))
    if key not in cache:
        program, shapes = jax.make_jaxpr(run, return_shape=True)(*args)
        # As one call, so that jax_debug_nans does not take NaN padding for a fault.
        cache[key] = jax.jit(partial(evaluate, program)), shapes
    compiled, shapes = cache[key]
    return tree_like(shapes, compiled(leaves))
