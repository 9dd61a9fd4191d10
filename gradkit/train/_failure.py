"""Explain the step that was not finite."""

import jax
import numpy as np

from gradkit._core import select
from gradkit.train._loss import loss_arguments
from gradkit.train._monitor import Monitor
from gradkit.train._results import NonFiniteError
from gradkit.train._trainer import Trainer


def non_finite_error(trainer: Trainer, monitor: Monitor) -> NonFiniteError:
    assert monitor.failure is not None
    (batch, report), train_step, state = monitor.failure, trainer.train_step, trainer.state
    step = len(monitor.history)
    before, after = np.split(report.finite, [len(train_step.checked)])
    faults = select(train_step.checked, before, False) or select(train_step.watched, after, False)
    others = f" and of {len(faults) - 1} more" if len(faults) > 1 else ""
    option = ", returns_grads=True" * train_step.loss.returns_grads
    remedy = f"To find the line that is at fault, call gk.find_nan(loss_fn, *error.inputs{option})."
    if not report.finite[0]:
        cause = f"the loss is {report.loss}"
    elif not before.all():
        cause = f"the loss is finite, but {faults[0]}{others} is not"
    else:
        cause = (
            "the loss and its gradient are finite, but after the update the value of "
            f"{faults[0]}{others} is not"
        )
        remedy = (
            "The fault arises in the optimiser: check its learning rate and epsilon, clip the "
            "gradient, or use a wider dtype."
        )
    if train_step.nonfinite == "raise":
        remedy += (
            ' To train on past such steps, set nonfinite="skip", or "pass" for an optimiser that '
            "deals with them, such as optax.apply_if_finite."
        )
    elif not before.all():
        cause += f", and the optimiser let that into {select(train_step.watched, after, False)[0]}"
    error = NonFiniteError(
        f"Training stopped at step {step}: {cause}. This error holds the params, opt_state, "
        f"carry, batch and key that went into that step. {remedy}"
    )
    error.step, error.batch, error.losses = step, batch, monitor.history.losses()
    error.params = trainer.model.whole(trainer.model.by_position(state.params))
    error.opt_state, error.carry = state.opt_state, state.carry
    error.key = None if trainer.key is None else jax.random.fold_in(trainer.key, step)
    error.inputs = (error.params, *loss_arguments(error.carry, batch, error.key))
    return error
