"""Run a sequence so that its gradient goes back as far as `truncate` says, in little memory.

An integer `truncate` only stops the carry's gradient at some steps. `Last` runs the early steps on
constants, so that nothing is stored for them. `Sliding` runs one window for each group of outputs.
Any of these can then run in segments, which keep only the carry between them and are recomputed
for the backward pass. `checkpoint` asks for that, and a long truncated sequence gets it unasked.
With `Snapshots`, only some of the carries between segments are kept.
"""

import math
import operator
import warnings
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradkit._core import Carry, Leaves, PyTree
from gradkit._jaxpr import Scan, Scope, constants_as_inputs, in_blocks, row_type, steps_from
from gradkit.recurrence._body import Inputs, Shared, run_step
from gradkit.recurrence._constant import constant
from gradkit.recurrence._options import Checkpoint, Last, Sliding, Snapshots, Truncate
from gradkit.recurrence._padding import with_stand_in
from gradkit.recurrence._row_data import row_axes
from gradkit.recurrence._schedule import (
    NAMED,
    PLATFORMS,
    Target,
    divisor_near,
    holds_state,
    segment_length,
)
from gradkit.recurrence._timeline import Timeline
from gradkit.recurrence._traced import Step, TracedStep

# A truncated sequence is recomputed window by window if it has more steps than this, and
# several windows. Shorter ones would pay a third more time for little memory.
_LONG = 128
_SEVERAL = 4
# Shorter segments would leave loop splitting nothing to work with.
_LEAST_SEGMENT = 16


def run(
    step: TracedStep,
    time: Timeline,
    truncate: Truncate,
    checkpoint: Checkpoint,
    shared: Shared,
    init: Leaves,
    inputs: Inputs,
) -> tuple[Carry, PyTree]:
    """The final carry and the stacked outputs."""
    if time.length == 0 or (inputs.mask is not None and 0 in inputs.mask.shape):
        return time.run(partial(run_step, step, shared), init, Inputs(inputs.xs))
    if inputs.mask is not None:
        axes = row_axes(step, inputs.mask.shape[1:])
        shared = with_stand_in(shared, init, inputs, inputs.mask, time, axes)
    body = partial(run_step, step, shared)
    stateful = any(map(holds_state, step.program.jaxpr.eqns))
    if stateful:
        _object_to_recomputing(truncate, checkpoint, time)
        checkpoint = None
    concrete = isinstance(time.length, int)

    def is_long(window: int) -> bool:
        # Recomputing would repeat the step's effects, which nobody asked for.
        repeatable = not step.program.effects and not stateful
        return concrete and repeatable and time.length > max(_LONG, _SEVERAL * window - 1)

    if isinstance(truncate, int) and (not concrete or truncate < time.length):
        order = time.order()
        inputs = inputs._replace(linked=(order % truncate != 0) | (order == 0))
        if checkpoint is None and is_long(truncate):
            checkpoint = divisor_near(time.length, max(truncate, _LEAST_SEGMENT), time.length)
    elif isinstance(truncate, Last) and truncate.rho < time.length:
        if inputs.mask is not None:
            inputs = inputs._replace(live=_last_real_steps(inputs.mask, truncate.rho, time))
        else:
            frozen = partial(run_step, step, constant(shared))
            return _last(frozen, body, init, inputs, time, truncate.rho, checkpoint)
    elif isinstance(truncate, Sliding) and truncate.k2 < time.length:
        recompute = checkpoint is not None or is_long(truncate.k1)
        return _sliding(body, init, inputs, time, truncate, checkpoint, recompute)
    return _in_segments(body, init, inputs, time, checkpoint)


def _object_to_recomputing(truncate: Truncate, checkpoint: Checkpoint, time: Timeline) -> None:
    """Refuses, or warns of, the options that run a stateful step a second time."""
    cause = "step calls lax.rng_uniform, which draws other numbers each time that it runs"
    remedy = "Draw them with jax.random and a key instead."
    if isinstance(truncate, Sliding) and truncate.k1 < truncate.k2 < time.length:
        raise ValueError(f"gk.Sliding runs steps more than once, but {cause}. {remedy}")
    if checkpoint is not None:
        warnings.warn(f"checkpoint is ignored, because {cause}. {remedy}", stacklevel=4)


def _in_segments(
    body: Step, carry: Carry, xs: PyTree, time: Timeline, checkpoint: Checkpoint, first: int = 0
) -> tuple[Carry, PyTree]:
    """Runs the steps from `first` on, keeping only the carry between segments.

    Each segment runs again for the backward pass.
    """
    length = time.length - first
    size, snapshots = _segments(body, carry, xs, time.of(length), checkpoint)
    if size is None or size >= length:
        xs = time.take(xs, first, length) if first else xs
        return time.of(length).run(body, carry, xs, snapshots if size is None else None)
    # With snapshots the last segment is always apart, so that every length gives one program.
    count = (length - 1 if snapshots else length) // size
    left, segments = length - count * size, time.outer(count)
    segment: Step = partial(time.of(size).run, body)
    if not snapshots:
        segment = _checkpointed(segment, prevent_cse=count == 1)

    def indexed(carry: Carry, start: Array) -> tuple[Carry, PyTree]:
        # A slice of all whole segments would be a copy of that much of xs.
        with Scope.SEGMENT.enter():
            rows = time.take(xs, start, size)
        return segment(carry, rows)

    with in_blocks(size, length):
        if first or left:
            carry, ys = segments.run(indexed, carry, first + segments.order() * size, snapshots)
        else:
            whole = jax.tree.map(lambda x: x.reshape(count, size, *x.shape[1:]), xs)
            carry, ys = segments.run(segment, carry, whole)
    ys = _flattened(ys)
    if not left:
        return carry, ys
    with steps_from("rest", count * size):
        carry, rest = time.of(left).run(body, carry, time.take(xs, time.length - left, left))
    return carry, time.join(ys, rest)


def _checkpointed(segment: Step, prevent_cse: bool) -> Step:
    """`jax.checkpoint`, but a leaf of the carry that comes back unchanged is seen to do so.

    `lax.scan` then makes it a const, and does not store it for each segment. Flax NNX keeps a
    model's weights in the carry.
    """
    unchanged: list[PyTree] = []

    @partial(jax.checkpoint, prevent_cse=prevent_cse)
    def run(carry: Carry, xs: PyTree) -> tuple[Carry, PyTree]:
        new, ys = segment(carry, xs)
        unchanged[:] = [jax.tree.map(operator.is_, carry, new)]
        return new, ys

    def forwarding(carry: Carry, xs: PyTree) -> tuple[Carry, PyTree]:
        new, ys = run(carry, xs)
        return jax.tree.map(lambda same, a, b: a if same else b, *unchanged, carry, new), ys

    return forwarding


def _segments(
    body: Step, carry: Carry, xs: PyTree, time: Timeline, checkpoint: Checkpoint
) -> tuple[int | None, int | None]:
    """The number of steps in a segment, and the number of snapshots. Either may be None."""
    if checkpoint == "auto":
        return divisor_near(time.length, math.isqrt(time.length), time.length), None
    if not isinstance(checkpoint, Snapshots):
        return checkpoint, None
    if not time.split and time.method not in NAMED:
        return None, checkpoint.n
    step = constants_as_inputs(jax.make_jaxpr(body)(carry, jax.tree.map(row_type, xs)))
    num_carry = len(jax.tree.leaves(carry))
    num_consts = len(step.in_avals) - num_carry - len(jax.tree.leaves(xs))
    loop = Scan(step, num_consts, num_carry, time.length, time.reverse, 1)
    size = segment_length(loop, Target(PLATFORMS.get(jax.default_backend())), time.method)
    return (size if size > 1 else None), checkpoint.n


def _flattened(stacks: PyTree) -> PyTree:
    return jax.tree.map(lambda y: y.reshape(y.shape[0] * y.shape[1], *y.shape[2:]), stacks)


def _last(
    frozen: Step,
    body: Step,
    carry: Carry,
    xs: PyTree,
    time: Timeline,
    rho: int,
    checkpoint: Checkpoint,
) -> tuple[Carry, PyTree]:
    """Runs the early steps on constants, so that nothing is stored for them."""
    early, all_xs = time.length - rho, constant(xs)

    def early_step(state: Carry, _: None) -> tuple[Carry, PyTree]:
        # Each step indexes xs, because a slice would copy nearly all of it.
        number, carry = state
        carry, y = frozen(carry, jax.tree.map(lambda x: x[0], time.take(all_xs, number, 1)))
        return (number + 1, carry), y

    # The results are marked constant too, since gk.grad_flow adds inputs inside the step.
    span = replace(time, length=early, checked=False)
    (_, carry), ys = constant(span.run(early_step, (jnp.int32(0), constant(carry)), None))
    with steps_from("late", early):
        carry, rest = _in_segments(body, carry, xs, time, checkpoint, early)
    return carry, time.join(ys, rest)


def _last_real_steps(mask: Array, rho: int, time: Timeline) -> Array:
    """True from each row's rho-th last real step on, and throughout a row with no more."""
    to_come = lax.cumsum(mask.astype(jnp.int32), reverse=not time.reverse)
    few = to_come.max(0, keepdims=True) <= rho
    return few | (to_come < rho) | ((to_come == rho) & mask)


def _sliding(
    body: Step,
    carry: Carry,
    xs: PyTree,
    time: Timeline,
    sliding: Sliding,
    checkpoint: Checkpoint,
    recompute: bool,
) -> tuple[Carry, PyTree]:
    """Runs one window per group of outputs, each from a constant carry."""
    k1, k2 = sliding.k1, sliding.k2
    head = k2 // k1 * k1  # the groups whose windows reach step 0 share one
    groups = time.outer(-((head - time.length) // k1))

    def start(group: Array | int) -> Array:
        return jnp.minimum(head + (group + 1) * k1, time.length) - k2

    def window(span: Timeline, carry: Carry, xs: PyTree, ahead: Array) -> tuple[Carry, PyTree]:
        """Runs one window, and keeps the carry after `ahead` steps for the next to start from."""

        def keeping(state: Carry, inputs: PyTree) -> tuple[Carry, PyTree]:
            (carry, kept), (x, keep) = state, inputs
            carry, y = body(carry, x)
            with Scope.SCHEDULE.enter():
                return (carry, jax.tree.map(partial(lax.select, keep), constant(carry), kept)), y

        inputs = (xs, span.order() + 1 == ahead)
        return _in_segments(keeping, (carry, constant(carry)), inputs, span, checkpoint)

    def next_group(state: Carry, group: Array) -> tuple[Carry, PyTree]:
        first, span = start(group), time.of(k2)
        state, ys = window(span, state[1], time.take(xs, first, k2), start(group + 1) - first)
        return state, span.take(ys, k2 - k1, k1)

    state, first_ys = window(time.of(head), carry, time.take(xs, 0, head), start(0))
    snapshots = checkpoint.n if isinstance(checkpoint, Snapshots) else None
    each = next_group
    if recompute and not snapshots:
        each = jax.checkpoint(next_group, prevent_cse=groups.length == 1)
    second = min(head + k1, time.length) - k2
    with steps_from("groups", second), in_blocks(k1, time.length - k2 - second):
        (carry, _), ys = groups.run(each, state, groups.order(), snapshots)
    # The last window ends with the sequence, so its outputs may overlap those before.
    span, ys = time.of(groups.length * k1), _flattened(ys)
    full = span.length - k1
    left = time.length - head - full
    return carry, time.join(
        first_ys, span.take(ys, 0, full), span.take(ys, span.length - left, left)
    )
