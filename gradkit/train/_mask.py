"""Read `trainable=`, a mask in the manner of optax."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from gradkit._core import PyTree
from gradkit.train._paths import plain

ON_FUNCTIONS = (
    "A function passed as trainable gets the whole model and returns a pytree of booleans, as "
    "jax.tree.map_with_path can make. It is no filter of Equinox or NNX, which gets a single leaf"
)


class Mask:
    """A prefix of a model's pytree with booleans as leaves, or a function that returns one.

    It is matched by path, so the mask of a module may also be a dict or an `nnx.State`.
    """

    def __init__(self, mask: Any, params: PyTree, paths: Sequence[KeyPath]) -> None:
        # A mask that is made from a module is callable too, but its leaves are not.
        leaves = jax.tree.leaves(mask)
        if callable(mask) and all(map(callable, leaves)) and not isinstance(mask, type):
            try:
                mask = mask(params)
            except TypeError as error:
                error.add_note(f"{ON_FUNCTIONS}.")
                raise
        self._flags = {plain(path): flag for path, flag in jax.tree.leaves_with_path(mask)}
        known = {plain(path[:end]) for path in paths for end in range(len(path) + 1)}
        for path, _ in jax.tree.leaves_with_path(mask):
            if plain(path) not in known:
                raise ValueError(f"trainable has an entry at {keystr(path)}, but params has none.")

    def allows(self, paths: Sequence[KeyPath]) -> bool:
        """Whether to train a leaf. It has several paths if it is a tied weight."""
        name = f"params{keystr(paths[0])}"
        prefixes = [plain(path[:end]) for path in paths for end in range(len(path) + 1)]
        flags = [self._flags[prefix] for prefix in prefixes if prefix in self._flags]
        if not flags:
            raise ValueError(f"trainable has no entry for {name}. Give it True or False.")
        for flag in flags:
            if np.shape(flag) or getattr(flag, "dtype", type(flag)) != np.dtype(bool):
                raise TypeError(
                    f"trainable must hold one True or False for {name}, but holds {flag!r}."
                )
        if any(flags) != all(flags):
            raise ValueError(f"{name} is a tied weight, and trainable both trains and freezes it.")
        return all(flags)
