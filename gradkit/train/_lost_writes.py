"""Notice that a loss has changed a copy of an NNX model, where `gk.fit` cannot see the change.

`jax.jit`, `jax.checkpoint` and `jax.tree.map` all make such a copy. What the loss depends on tells
that apart from a layer in evaluation mode, which also leaves its variables unchanged. A random
stream that the loss depends on has been drawn from. A layer that the loss uses, without depending
on its batch statistics, is in training mode.
"""

import warnings
from collections.abc import Callable, Collection

import jax
from jax import Array

from gradkit._jaxpr import inputs_read, trace
from gradkit.train import _nnx
from gradkit.train._model import Model
from gradkit.train._paths import address


def warn_of_lost_writes(
    model: Model,
    arrays: dict[int, Array],
    written: Collection[int],
    loss: Callable[[dict[int, Array]], Array],
) -> None:
    """Traces `loss` once more, but only if it has left a statistic or a stream unchanged."""
    tree = model.pytree(arrays)
    statistics, streams, params = (
        [i for i, inside in enumerate(_nnx.inside(tree, kind)) if inside and i in arrays]
        for kind in ("BatchStat", "RngCount", "Param")
    )
    if not (unchanged := [i for i in statistics + streams if i not in written]):
        return
    program = trace(
        lambda *leaves: [loss(dict(zip(arrays, leaves, strict=True)))],
        map(jax.typeof, arrays.values()),
    )
    needed = dict(zip(arrays, inputs_read(program, [True]), strict=True))

    def is_lost(i: int) -> bool:
        if i in streams:
            return needed[i]
        layer = address(model.paths[i])[:-1]
        used = [needed[j] for j in params if address(model.paths[j])[:-1] == layer]
        return not needed[i] and any(used or [True])

    if lost := list(filter(is_lost, unchanged)):
        warnings.warn(
            f"gk.fit: loss_fn runs a layer in training mode, but {model.name(lost[0])} does not "
            "change, so batch statistics are lost or every step repeats the same random numbers. "
            "JAX's transforms and jax.tree.map work on a copy of the model. Use nnx.jit, nnx.remat "
            "or nnx.value_and_grad, or write the copy's variables back with nnx.update.",
            stacklevel=2,
        )
