"""The state of a run, and how one is made from the values that a user passes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from gradkit._core import PyTree, same_structure
from gradkit.train._inputs import copied
from gradkit.train._model import Model, check_trains_something, split_model
from gradkit.train._optimizers import advice_on_failure
from gradkit.train._paths import conformed


class State(NamedTuple):
    """What a step hands to the next. Once `healthy` is False, no step changes it.

    `params` holds the model's arrays alone, as `Model.stored_tree` gives them.
    """

    params: PyTree
    opt_state: PyTree
    carry: PyTree
    step: Array
    healthy: Array


@dataclass(frozen=True, eq=False)
class StateMaker:
    """Makes states whose arrays are copies, which a step may donate.

    Attributes:
        trainable: The mask that `gk.fit` was given, or None.
        integers: The positions of the integer arrays for which the loss returns a gradient.
    """

    optimizer: optax.GradientTransformation
    trainable: Any
    integers: Collection[int]

    def __call__(
        self, params: PyTree, opt_state: PyTree, carry: PyTree, step: int, origin: str = ""
    ) -> tuple[Model, State]:
        """`origin` names the result that the values are from, if they are from one."""
        model, arrays = split_model(params, self.trainable, self.integers)
        check_trains_something(model, arrays, self.trainable is not None)
        stored = copied(model.stored_tree(arrays), "params")
        trained = model.trained_tree(model.by_position(stored))
        if opt_state is None and not origin:
            with advice_on_failure(model):
                opt_state = self.optimizer.init(trained)
        elif origin or not model.is_all_trained:
            opt_state = self._for(trained, opt_state, origin)
        # The copy also parts buffers that the optimiser shares, which could not be donated twice.
        opt_state, carry = copied(opt_state, "opt_state"), copied(carry, "carry")
        counters = jax.device_put((np.uint32(step), np.True_))
        return model, State(stored, opt_state, carry, *counters)

    def _for(self, trained: PyTree, opt_state: PyTree, origin: str) -> PyTree:
        """`opt_state` in the optimiser's own containers, less its part for leaves not trained."""
        fresh = jax.eval_shape(self.optimizer.init, trained)
        if same_structure(fresh, opt_state):
            return opt_state
        try:
            return conformed(opt_state, fresh, f"{origin}opt_state", drops=True)
        except ValueError as error:
            raise ValueError(
                f"{error} It belongs to another optimiser, or to a run that trained other leaves. "
                "To start afresh from trained weights, pass them as params and nothing else."
            ) from None
