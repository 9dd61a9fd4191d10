"""The step of `gk.fit` as a pure function, for the tests that lower it without running it."""

import jax
import jax.numpy as jnp

from gradkit.train._loss import Loss
from gradkit.train._model import split_model
from gradkit.train._state import State
from gradkit.train._train_step import TrainStep


def step_and_state(value_and_grad, optimizer, params, opt_state):
    state = State(params, opt_state, None, jnp.uint32(0), jnp.bool(True))
    loss, (model, _) = Loss(value_and_grad, False, True), split_model(params)
    return TrainStep(loss, optimizer, "raise", model, jax.tree.structure(state)), state
