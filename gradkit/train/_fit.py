"""`gk.fit`, which checks its arguments and puts a run together.

A `Trainer` holds the state and the compiled step. `take_up` brings it to where an earlier result or
a checkpoint left off. A `Run` then feeds it batches, while a `Monitor` reads the steps' reports.
"""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from operator import length_hint
from typing import Any

import jax
import optax
from jax import Array

from gradkit._core import PyTree, progress_bar
from gradkit.train._batches import Batches
from gradkit.train._carry import CarryGuard
from gradkit.train._checkpoints import Checkpoints
from gradkit.train._failure import non_finite_error
from gradkit.train._inputs import check_arguments, check_count, check_options
from gradkit.train._interrupts import Terminated, end_process
from gradkit.train._loss import Loss
from gradkit.train._monitor import Monitor
from gradkit.train._outline import types_of
from gradkit.train._placement import Placement
from gradkit.train._results import FitResult
from gradkit.train._resume import remember_key, take_up, values_of, warn_of_repeated_key
from gradkit.train._run import Run
from gradkit.train._state import StateMaker
from gradkit.train._store import Store
from gradkit.train._train_step import NonFinite
from gradkit.train._trainer import Trainer

_CHECKPOINT_EVERY = 1000


def fit(
    loss_fn: Callable[..., Any],
    params: PyTree,
    optimizer: optax.GradientTransformation,
    batches: Iterable[Any],
    *,
    carry: PyTree = None,
    key: Array | None = None,
    has_aux: bool = False,
    returns_grads: bool = False,
    trainable: Any = None,
    steps: int | None = None,
    callback: Callable[[FitResult], FitResult | None] | None = None,
    callback_every: int = 100,
    nonfinite: NonFinite = "raise",
    resume: FitResult | None = None,
    opt_state: PyTree = None,
    progress: bool = True,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    mesh: jax.sharding.Mesh | None = None,
    batch_axis: Any = 0,
) -> FitResult:
    """Takes one jitted optimiser step per batch. The model that you pass is left as it is.

    Args:
        loss_fn: `loss_fn(params, batch)` returns a scalar.
        params: Any pytree, such as a dict of arrays or an Equinox module, or a Flax NNX model.
            Its floating-point and complex arrays are trained, and its functions, strings and
            integers are constants. So are the Python floats in an Equinox module. Of an NNX model,
            the `Param`s are trained, and the other variables keep what the loss writes into them.
        optimizer: Any optax optimiser. It also gets `value`, `grad` and `value_fn`.
        batches: Any iterable of pytrees of arrays, read once.
        carry: State that runs from batch to batch, with no gradient through it. The loss is then
            `loss_fn(params, carry, batch)` and returns `(loss, carry)`.
        key: If given, `loss_fn` gets `fold_in(key, step)` as its last argument.
        has_aux: Whether `loss_fn` returns `(loss, aux)`, or `(loss, (carry, aux))`.
        returns_grads: Whether `loss_fn` returns `(its usual result, grads)` itself.
        trainable: A prefix of `params` with booleans as leaves, or a function from `params` to
            one, as for `optax.masked`. The leaves under a False are frozen.
        steps: The step to stop at. The steps of `resume` or of a checkpoint count too.
        callback: Gets a `FitResult` of the run so far, whose arrays it may keep. It can end the run
            with `raise StopIteration`. If it returns a `FitResult`, the run goes on from that
            one's `params`, `opt_state` and `carry`.
        callback_every: The number of steps between calls of `callback`.
        nonfinite: What to do with a step that is not finite. "raise" stops the run, "skip" leaves
            the state as it was, and "pass" hands the gradient to the optimiser.
        resume: An earlier result to go on from, with its state, steps and key. `batches` then holds
            only the new batches. With the same `loss_fn` and `optimizer`, it compiles nothing.
        opt_state: The optimiser's first state, in place of the one that its `init` gives.
        progress: Whether to show a progress bar, with the loss and the first scalars of aux.
        checkpoint_dir: Where to save the run. If it holds a checkpoint, the run resumes from that,
            after the batches that it has had. Needs `gradkit[checkpoint]`.
        checkpoint_every: Steps between checkpoints, by default 1000. One is also saved at the end,
            on Ctrl-C and on SIGTERM.
        mesh: Splits each batch and the carry over its axis "data" or "batch", or else its first.
            Parameters that are already sharded stay so, and the others go to every device.
        batch_axis: The axis to split: 1 for time-major data. Like `in_axes` of `jax.vmap`, it may
            be a pytree, with None for what is not split.

    Raises:
        NonFiniteError: At the first loss or gradient with a NaN or an infinity, or the first
            update that brings one into the parameters or the optimiser's statistics of them. With
            `nonfinite="pass"` only the update counts, and with `"skip"` neither does.
        ValueError: If another run is using `checkpoint_dir`, or its latest checkpoint is damaged
            or is that of another model.

    Example:
        >>> import optax
        >>> def loss(w, target):
        ...     return (w - target) ** 2
        >>> result = gk.fit(loss, 0.0, optax.sgd(0.25), [2.0, 2.0, 2.0], progress=False)
        >>> print(result.params, result.losses)
        1.75 [4.   1.   0.25]
    """
    check_arguments(optimizer, batches, mesh, checkpoint_dir)
    check_options(callback, callback_every, nonfinite, resume, opt_state, steps)
    check_count("checkpoint_every", checkpoint_every, 1)
    if checkpoint_every is not None and checkpoint_dir is None:
        raise ValueError("checkpoint_every has no effect without checkpoint_dir.")
    warn_of_repeated_key(params, opt_state, key)
    first, earlier = (resume.step, resume._continuation.train_step) if resume else (0, None)
    if resume is not None:
        params, opt_state, carry, key = values_of(resume, params, carry, key)

    source = Batches(batches, first, steps, checkpoint_dir is not None)
    loss = Loss(loss_fn, has_aux, returns_grads)
    integers = loss.trained_integers(params, trainable, carry, key, source.peek)
    placement = None if mesh is None else Placement(mesh, batch_axis)
    make = StateMaker(optimizer, trainable, integers)
    trainer = Trainer(loss, make, nonfinite, placement, earlier)
    trainer.hold(params, opt_state, carry, key, first, "resume." if resume else "")
    shared = trainer.is_multi_process

    try:
        with ExitStack() as stack:
            checkpoints = guard = None
            if checkpoint_dir is not None:
                store = stack.enter_context(Store(checkpoint_dir).reserved())
                fixed = trainer.model.untrained_paths()
                checkpoints = Checkpoints(store, types_of(trainer.parts()), has_aux, fixed)
                guard = CarryGuard(trainer.state.carry)
            history = take_up(trainer, source, resume, checkpoints.latest if checkpoints else None)
            start, length = len(history), length_hint(batches)
            limits = [n for n in (length and first + length, steps) if n]
            show = progress and not (shared and jax.process_index())
            total = min(limits, default=None)
            bar = stack.enter_context(progress_bar(total=total, disable=not show, unit="step"))
            monitor = Monitor(history, bar, trainer)
            run = Run(trainer, source, monitor, checkpoints, guard)
            try:
                run.train(checkpoint_every or _CHECKPOINT_EVERY, callback, callback_every)
            except BaseException as error:
                if monitor.failure is not None and isinstance(error, Exception):
                    raise non_finite_error(trainer, monitor) from error  # which happened first
                if run.in_order and len(history) and monitor.failure is None and not shared:
                    error.__dict__["fit_result"] = trainer.result(history, final=True)
                    error.add_note(f"This error's fit_result holds the first {len(history)} steps.")
                raise
    except Terminated:
        end_process()

    if monitor.failure is not None:
        raise non_finite_error(trainer, monitor)
    result = trainer.result(history, final=True)
    if message := _shortfall(result, source, start, steps, nonfinite):
        warnings.warn(f"gk.fit {message}", stacklevel=2)
    remember_key(result)
    return result


def _shortfall(
    result: FitResult, batches: Batches, start: int, steps: int | None, nonfinite: NonFinite
) -> str | None:
    """How a run that began at step `start` has done less than it was asked to, if it has."""
    taken = result.step - start
    if result.step == batches.first and steps != 0:
        if steps == result.step:
            return f"took no step: steps counts the {steps} steps of resume too."
        return "took no step: batches is empty or already used up."
    if taken and nonfinite == "skip" and (result.skipped >= start).sum() == taken:
        return (
            'skipped every step, since none was finite. nonfinite="raise" tells why. A loss scale '
            'that adapts needs nonfinite="pass".'
        )
    if steps is not None and batches.has_run_out:
        return f"ran out of batches after {result.step} steps, but steps is {steps}."
    return None
