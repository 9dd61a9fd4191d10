"""The loss and aux of every step so far, on the host."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from gradkit._core import PyTree, is_array, is_inexact, is_key, same_structure, tree_like
from gradkit.train._columns import Column, piece_of
from gradkit.train._inputs import numbers, typed
from gradkit.train._paths import address
from gradkit.train._results import FitResult

LOSSES, SKIPPED = "losses", "skipped"


class History:
    """One column for the losses, one for whether each step was skipped, and one per leaf of aux.

    Attributes:
        columns: The columns by name. That of a leaf is "aux" followed by its path.
        aux_type: The structure of one step's aux, with each leaf's dtype.
    """

    def __init__(self, columns: dict[str, Column] | None = None) -> None:
        self.columns = columns or {LOSSES: Column(), SKIPPED: Column()}
        self.aux_type: PyTree = None
        self._names: list[str] = []

    def __len__(self) -> int:
        return self.columns[LOSSES].steps

    def expect(self, aux: PyTree, names: Sequence[str] = ()) -> None:
        """Takes note of the structure of one step's aux, which must fit the steps so far."""
        pairs = jax.tree.leaves_with_path(aux)
        names = list(names) or ["aux" + keystr(path) for path, _ in pairs]
        earlier = self.columns.keys() - {LOSSES, SKIPPED}
        if len(self) and earlier != set(names):
            raise ValueError(
                f"Earlier steps gave {sorted(earlier)}, but loss_fn now returns {sorted(names)}. "
                "The aux of one run must keep its structure."
            )
        self.columns = {name: Column() for name in names} | self.columns
        self.aux_type = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), aux)
        self._names = names

    def extend(self, losses: list[Any], skipped: list[bool], aux: list[PyTree]) -> None:
        """Adds one step or more."""
        if aux[-1] is not None or self._names:
            if not same_structure(aux[-1], self.aux_type):
                self.expect(aux[-1])
            by_leaf = zip(*map(jax.tree.leaves, aux), strict=True)
            for name, values in zip(self._names, by_leaf, strict=True):
                if is_key(values[0]):
                    values = tuple(np.asarray(numbers(value)) for value in values)
                self.columns[name].extend(piece_of(values))
        self.columns[LOSSES].extend(piece_of(np.array(losses)))
        self.columns[SKIPPED].extend(piece_of(np.array(skipped)))

    def losses(self, copy: bool = True) -> np.ndarray:
        return self.columns[LOSSES].values(copy)

    def skipped(self) -> np.ndarray:
        return np.flatnonzero(self.columns[SKIPPED].values(copy=False))

    def aux(self, copy: bool = True) -> PyTree:
        def values(name: str, leaf: Any) -> Any:
            stacked = self.columns[name].values(copy)
            return [typed(x, str(leaf.dtype)) for x in stacked] if is_key(leaf) else stacked

        leaves = map(values, self._names, jax.tree.leaves(self.aux_type))
        return tree_like(self.aux_type, leaves) if len(self) else None


def aux_type_of(result: FitResult) -> PyTree:
    """The type of one step's aux, as far as a result shows it."""

    def is_by_step(node: Any) -> bool:
        if type(node) is not list or len(node) != result.step or not all(map(is_array, node)):
            return False
        return any(is_key(x) or x.shape[:1] != (result.step,) for x in node)

    return jax.tree.map(lambda x: x[0], result.aux, is_leaf=is_by_step)


def history_of(result: FitResult, aux_type: PyTree) -> History:
    """The history in a result's public fields, for a loss that returns aux of this type."""
    history = History()
    history.expect(aux_type)
    if not result.step:
        return history
    skipped = np.isin(np.arange(result.step), result.skipped)
    history.columns[LOSSES].extend(piece_of(np.asarray(result.losses)))
    history.columns[SKIPPED].extend(piece_of(skipped))
    names = {address(path): "aux" + keystr(path) for path, _ in jax.tree.leaves_with_path(aux_type)}
    by_step, aux = defaultdict(list), result.aux
    if aux is None and np.isnan(result.losses).all():  # loaded without its history
        aux = jax.tree.map(partial(_unknown, result.step), aux_type)
    for path, leaf in jax.tree.leaves_with_path(aux):
        if address(path) in names:
            history.columns[names[address(path)]].extend(piece_of(np.asarray(leaf)))
        else:  # an entry of a list by step
            by_step[names.get(address(path[:-1]))].append(np.asarray(numbers(leaf)))
    for name, values in by_step.items():
        if name is not None:
            history.columns[name].extend(piece_of(values))
    if None in by_step or any(c.steps != result.step for c in history.columns.values()):
        raise ValueError(
            f"resume.aux does not hold {sorted(names.values()) or None} for each of its "
            f"{result.step} steps. The aux of one run must keep its structure, so give both calls "
            "the same has_aux."
        )
    return history


def _unknown(steps: int, leaf: Any) -> np.ndarray:
    data = jax.eval_shape(numbers, leaf)
    return np.full((steps, *data.shape), np.nan if is_inexact(data) else 0, data.dtype)
