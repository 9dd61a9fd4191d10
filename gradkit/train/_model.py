"""Take a model apart into what is trained, what is carried along, and Python constants.

A run holds each of the model's arrays once, in a pytree of the model's own structure that has None
for every other leaf. The optimiser sees the same structure with None for all that is not trained,
as it would after `equinox.filter`.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath, keystr

from gradkit._core import (
    PyTree,
    Skeleton,
    constant_leaves,
    is_array,
    is_inexact,
    select,
    split_constants,
)
from gradkit.sparse import _is_rows as is_rows
from gradkit.train import _nnx
from gradkit.train._mask import ON_FUNCTIONS, Mask
from gradkit.train._paths import address, is_setting


@dataclass(frozen=True)
class Model:
    """All of a model but its arrays. A leaf is known by its position among the model's leaves.

    Attributes:
        sources: For each leaf, the position of its first occurrence. A tied weight has several.
        stored: The positions of the arrays that a run holds.
        trained: The positions of those that the optimiser gets.
        is_nnx: Whether it has NNX variables, which a loss can change in place.
    """

    skeleton: Skeleton
    sources: tuple[int, ...]
    stored: tuple[int, ...]
    trained: tuple[int, ...]
    is_nnx: bool
    paths: tuple[KeyPath, ...] = field(compare=False)

    @property
    def is_all_trained(self) -> bool:
        return len(self.trained) == len(self.paths)

    def name(self, position: int) -> str:
        return f"params{keystr(self.paths[position])}"

    def untrained_paths(self) -> list[str]:
        trained = set(self.trained)
        return [keystr(path) for i, path in enumerate(self.paths) if i not in trained]

    def by_position(self, stored: PyTree) -> dict[int, Array]:
        return dict(zip(self.stored, jax.tree.leaves(stored), strict=True))

    def stored_tree(self, arrays: dict[int, Any]) -> PyTree:
        return self._only(self.stored, arrays)

    def trained_tree(self, arrays: dict[int, Any]) -> PyTree:
        return self._only(self.trained, arrays)

    def from_trained(self, trained: PyTree) -> dict[int, Array]:
        return dict(zip(self.trained, jax.tree.leaves(trained), strict=True))

    def pytree(self, arrays: dict[int, Any]) -> PyTree:
        """The model as a pytree with all its leaves."""
        sources = select(self.sources, self.skeleton.is_constant, False)
        return self.skeleton.filled(arrays[source] for source in sources)

    def whole(self, arrays: dict[int, Any]) -> PyTree:
        """The model as the user knows it."""
        tree = self.pytree(arrays)
        return _nnx.as_model(tree, self.sources) if self.is_nnx else tree

    def written(self, used: PyTree, arrays: dict[int, Array]) -> dict[int, Array]:
        """The arrays that a loss has replaced in `used`, which was made as `whole(arrays)`."""
        if not self.is_nnx:
            return {}
        tree = _nnx.as_pytree(used)
        found, known = jax.tree.leaves_with_path(tree), set(self.paths)
        for (path, _), sown in zip(found, _nnx.inside(tree, "Intermediate"), strict=True):
            if path not in known and not sown:
                raise ValueError(
                    f"loss_fn added params{keystr(path)} to the model, where gk.fit cannot keep "
                    "it. Create that variable before training."
                )
        leaves = dict(found)
        changed = {i: leaves.get(self.paths[i], old) for i, old in arrays.items()}
        changed = {i: new for i, new in changed.items() if new is not arrays[i]}
        for i, new in changed.items():
            if jnp.shape(new) != arrays[i].shape:
                raise ValueError(
                    f"loss_fn changed the shape of {self.name(i)} from {arrays[i].shape} to "
                    f"{jnp.shape(new)}. A variable must keep its shape from step to step."
                )
        return changed

    def gradients(self, grads: PyTree) -> dict[int, Any]:
        """What a loss has returned as the gradient of each array, in whichever containers."""
        positions = dict(zip(map(address, self.paths), self.sources, strict=True))
        repeats = {
            address(path)
            for i, ((path, _), first) in enumerate(
                zip(jax.tree.leaves_with_path(grads), _nnx.first_occurrences(grads), strict=True)
            )
            if first != i
        }
        found: dict[int, Any] = {}
        for path, grad in jax.tree.leaves_with_path(grads, is_rows):
            if address(path) not in positions:
                raise TypeError(
                    f"loss_fn returned grads{keystr(path)}, but params has no such leaf."
                )
            if address(path) not in repeats and getattr(grad, "dtype", None) != jax.dtypes.float0:
                position = positions[address(path)]
                # Each use of a tied weight has its own part of the gradient.
                found[position] = found[position] + grad if position in found else grad
        return found

    def _only(self, positions: tuple[int, ...], arrays: dict[int, Any]) -> PyTree:
        kept = {position: arrays[position] for position in positions}
        return self.skeleton.structure.unflatten(map(kept.get, range(len(self.paths))))


def split_model(
    params: PyTree, trainable: Any = None, integers: Collection[int] = ()
) -> tuple[Model, dict[int, Any]]:
    """A model's description, and its arrays by position.

    Args:
        params: The model.
        trainable: The mask that `gk.fit` was given, or None.
        integers: The positions of the integer arrays for which the loss returns a gradient.
    """
    tree = _nnx.as_pytree(params)
    pairs = jax.tree.leaves_with_path(tree)
    paths, leaves = tuple(path for path, _ in pairs), [leaf for _, leaf in pairs]
    in_module, in_variable, in_param, in_statistic = (
        _nnx.inside(tree, kind) for kind in ("Module", "Variable", "Param", "BatchStat")
    )
    is_constant = constant_leaves(tree)
    for i, leaf in enumerate(leaves):
        if (in_module[i] or in_variable[i]) and is_setting(leaf):
            is_constant[i] = isinstance(leaf, str) or not in_variable[i]
    sources = tuple(_nnx.first_occurrences(tree))
    uses = defaultdict(list)
    for path, source in zip(paths, sources, strict=True):
        uses[source].append(path)
    mask = Mask(True if trainable is None else trainable, params, paths)

    def trains(i: int) -> bool:
        # Outside a module, as in an nnx.State, the user has already chosen the variables.
        is_parameter = in_param[i] if in_module[i] else not in_statistic[i]
        return is_parameter and (is_inexact(leaves[i]) or i in integers) and mask.allows(uses[i])

    for i in uses:
        if is_constant[i] and _hides_weights(leaves[i]) and mask.allows(uses[i]):
            raise TypeError(
                f"params{keystr(paths[i])} is a {type(leaves[i]).__name__}, which holds arrays but "
                "is no pytree, so they would not be trained. Register its class as a pytree, or "
                "freeze it with trainable=."
            )
    stored = tuple(i for i in uses if not is_constant[i])
    _, skeleton = split_constants(tree, is_constant)
    is_nnx = any(in_module) or any(in_variable)
    model = Model(skeleton, sources, stored, tuple(filter(trains, stored)), is_nnx, paths)
    return model, {i: leaves[i] for i in stored}


def _hides_weights(constant: Any) -> bool:
    held = jax.tree.leaves(list(getattr(constant, "__dict__", {}).values()))
    return not isinstance(constant, type) and any(is_array(x) and is_inexact(x) for x in held)


def check_trains_something(model: Model, arrays: dict[int, Any], masked: bool) -> None:
    if model.trained or not model.paths:
        return
    first = jax.tree.leaves(model.pytree(arrays))[0]
    if masked:
        cause = f"trainable freezes every parameter. {ON_FUNCTIONS}"
    elif model.is_nnx:
        cause = "the model has no nnx.Param"
    elif is_array(first) or isinstance(first, int):
        dtype = jnp.result_type(first)
        cause = f"{model.name(0)} has dtype {dtype}, which has no gradient. Make it a float"
    else:
        cause = f"{model.name(0)} must be an array to be trained, but is {first!r}"
    raise TypeError(f"There is nothing to train: {cause}.")
