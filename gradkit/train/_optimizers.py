"""Give an optimiser what it needs besides the gradient.

An optax optimiser does not declare its extra arguments, and some refuse any that they do not use.
Those with needs of their own are therefore known by the class of their state.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import optax
from jax import Array

from gradkit._core import PyTree
from gradkit.train._model import Model


def _has(opt_state: PyTree, kind: type) -> bool:
    nodes = jax.tree.leaves(opt_state, lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


def extra_arguments(
    opt_state: PyTree,
    loss: Array,
    grads: PyTree,
    value_fn: Callable[[PyTree], Array],
    grad_fn: Callable[[PyTree], PyTree],
) -> dict[str, Any]:
    """The keywords for `optimizer.update`. Both functions evaluate this step's batch."""
    if _has(opt_state, optax.contrib.SAMState):
        return {"grad_fn": lambda params, _: grad_fn(params)}
    usual = {"value": loss, "grad": grads, "value_fn": value_fn}
    return usual | {"obj_fn": value_fn} if _has(opt_state, optax.contrib.SophiaState) else usual


@contextmanager
def advice_on_failure(model: Model, opt_state: PyTree = None) -> Iterator[None]:
    """Adds the likely cause to an optimiser's own complaint about the pytrees that it got."""
    try:
        yield
    except (AttributeError, TypeError, ValueError) as error:
        if _has(opt_state, optax.LookaheadState):
            error.add_note(
                "For optax.lookahead, pass optax.LookaheadParams.init_synced(params) to gk.fit and "
                "have the loss read params.fast. Then give the optimiser only the fast gradient: "
                "optax.GradientTransformation(opt.init, lambda g, s, p: opt.update(g.fast, s, p))."
            )
        elif model.is_nnx or not model.is_all_trained:
            error.add_note(
                "gk.fit gives the optimiser a pytree of the model's own class, with None for each "
                "leaf that is not trained. Pass masks and labels as functions of that pytree."
            )
        raise


def needs_examples(opt_state: PyTree) -> bool:
    """Whether the optimiser takes one gradient for each example, stacked on a first axis."""
    return _has(opt_state, optax.contrib.DifferentiallyPrivateAggregateState)


PER_EXAMPLE = (
    "A differentially private optimiser needs one gradient for each example. Pass "
    "returns_grads=True, and have loss_fn return the mean loss and the stacked gradients of "
    "jax.vmap(jax.value_and_grad(loss_of_one_example), in_axes=(None, 0))."
)
