"""Read one checkpoint, of any version."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from gradkit._core import PyTree, is_array, is_key
from gradkit.sparse import DynamicTensor, SparseTensor
from gradkit.train import _history_files, _record
from gradkit.train._columns import Column, Piece
from gradkit.train._history import LOSSES, SKIPPED, History
from gradkit.train._inputs import numbers, typed
from gradkit.train._literals import decoded
from gradkit.train._outline import array_type, nested
from gradkit.train._paths import is_setting, refilled
from gradkit.train._store import Store


class Saved:
    """A checkpoint whose record has been checked. `read` fetches its arrays."""

    def __init__(self, store: Store, step: int) -> None:
        self.step, self._store = step, store
        record = store.record(step)
        with self.reading():
            _record.check_record(record, step, str(self))
            self.record = _record.upgraded(record)
        self._arrays: dict[str, Any] = {}
        self._leaves: dict[str, Any] = {}
        self._tensors: dict[str, Any] = {}

    def __str__(self) -> str:
        return str(self._store.path(self.step))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Reports what is wrong with the checkpoint, with the remedy."""
        try:
            yield
        except _record.DamageError as error:
            raise self._store.damaged(self.step, str(error)) from None
        except (KeyError, TypeError, AttributeError) as error:
            raise self._store.damaged(self.step, f"Its record is malformed: {error!r}") from error

    def read(self, shardings: dict[str, Any]) -> None:
        """Reads all arrays, those with a sharding straight onto their devices."""
        record = self.record
        with self.reading():
            self._arrays = self._store.arrays(self.step, record["arrays"], shardings)
            _record.check_arrays(record, self._arrays)
            self._leaves = {name: decoded(data) for name, data in record["constants"].items()}
            for name, text in record["types"].items():
                if (kind := array_type(text)) and name not in (record["aux"] or ()):
                    self._leaves[name] = self._array(record["tied"].get(name, name), *kind)
            self._tensors = {name: self._tensor(name) for name in record["sparse"]}

    def _array(self, name: str, dtype: str, shape: tuple[int, ...]) -> Any:
        if not math.prod(shape):
            return jnp.zeros(shape, np.uint32 if dtype.startswith("key") else dtype)
        array = self._arrays[name]
        # Unless jax_enable_x64 is set, JAX would round a float64.
        fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        return typed(jnp.asarray(array), dtype) if fits else array

    def _tensor(self, name: str) -> Any:
        values, shape = self._leaves[f"{name}.values"], tuple(self.record["sparse"][name])
        if name not in self.record["types"]:
            # In an optimiser's state, the tensor has no indices.
            return DynamicTensor.tree_unflatten(
                shape, (self._leaves.get(f"{name}.indices"), values)
            )
        indices = self._arrays.get(self.record["types"][name], np.zeros((0, len(shape)), np.int32))
        # The values may be those of a stack of tensors, which the constructor would refuse.
        return jax.tree.map(lambda _: values, SparseTensor(indices, np.zeros(len(indices)), shape))

    def filled(self, part: str, like: PyTree, settings: bool) -> PyTree:
        """`like` with the saved arrays and patterns, and with the saved constants if `settings`."""

        def name(path: Any) -> str:
            return part + keystr(path)

        leaves = {}
        for path, old in jax.tree.leaves_with_path(like):
            new: Any = self._leaves.get(name(path))
            if is_array(new) and is_key(old) and not is_key(new):
                new = jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))
            if is_array(new) or (settings and is_setting(new)):
                leaves[name(path)] = new
        return refilled(like, leaves, self._tensors, name)

    def nested(self, part: str, values: dict[str, Any] | None = None) -> PyTree:
        """A part as dicts and lists, with sparse tensors whole."""
        values = self._leaves | self._tensors if values is None else values
        paths = self.record["paths"].items()
        items = [(path[1:], values[name]) for name, path in paths if path[0] == part]
        return nested(items) if items else None

    def history(self) -> History:
        """All steps' losses and aux. Raises DamageError if a file of earlier steps is damaged."""
        record, own = self.record, self.step - self.record["history"]["steps"]
        runs = {LOSSES: [[[], own]], SKIPPED: [[[], own]]} | (record["aux"] or {})
        # Empty arrays are not stored, and versions 1 and 2 could skip no step.
        absent = {name: np.zeros(0, numbers(self._aux_type(name)).dtype) for name in runs}
        arrays = absent | {SKIPPED: np.zeros(own, bool)} | self._arrays
        pieces = _history_files.read_all(self._store.root, record["history"]["file"])
        pieces.append({name: Piece(arrays[name], runs[name]) for name in runs})
        history = History({name: Column(*(piece[name] for piece in pieces)) for name in runs})
        if record["aux"]:
            # Each leaf's name stands in for it, since the dicts may order the leaves differently.
            names = self.nested("aux", dict.fromkeys(record["paths"]) | {n: n for n in runs})
            history.expect(jax.tree.map(self._aux_type, names), jax.tree.leaves(names))
        return history

    def _aux_type(self, name: str) -> Any:
        dtype, _ = array_type(self.record["types"].get(name, "float32[]")) or ("float32", ())
        if dtype.startswith("key"):
            return typed(np.zeros(2 if dtype == "key<fry>" else 4, np.uint32), dtype)
        return np.zeros((), jnp.dtype(dtype))
