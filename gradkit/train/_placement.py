"""Put a run's state and batches on a mesh, for data parallelism."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import keystr

from gradkit._core import PyTree, is_key
from gradkit.sparse import Tensor
from gradkit.train._inputs import digest, is_local, numbers
from gradkit.train._state import State


@dataclass(frozen=True)
class Placement:
    """Splits each batch over one axis of a mesh.

    Attributes:
        batch_axis: An axis or None, or a prefix of the batch's pytree with one for each part.
    """

    mesh: Mesh
    batch_axis: Any

    def candidates(self) -> list["Placement"]:
        """The placements to try a loss under, in order.

        `jax.make_mesh` gives explicit axes, under which ordinary code such as `table[ids]` is an
        error. Automatic ones take any code but that which is written for the explicit mesh.
        """
        automatic = (AxisType.Auto,) * len(self.mesh.axis_names)
        if self.mesh.axis_types == automatic or not jax.sharding.get_abstract_mesh().empty:
            return [self]
        mesh = Mesh(self.mesh.devices, self.mesh.axis_names, axis_types=automatic)
        return [replace(self, mesh=mesh), self]

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def whole(self, tree: PyTree, name: str) -> Any:
        """What the user has sharded stays so, and the rest goes to every device."""
        return jax.tree.map_with_path(
            lambda path, x: self._put(x, self._own_spec(x, name + keystr(path))), tree
        )

    def state(self, state: State, batch: PyTree) -> State:
        """A leaf of the carry is split on its first axis that is as long as the batch."""
        sizes = {np.shape(x)[axis] for _, x, axis in self._axes(batch) if axis is not None}

        def carried(x: Array) -> Array:
            axis = next((i for i, size in enumerate(x.shape) if size in sizes), None)
            free = x.sharding.is_fully_replicated and axis is not None
            return self._put(x, self._split(axis)) if free else x

        state = State._make(map(self.whole, state, State._fields))
        return state._replace(carry=jax.tree.map(carried, state.carry))

    def batch(self, batch: PyTree) -> Any:
        leaves = []
        for name, x, axis in self._axes(batch):
            if axis is not None and np.shape(x)[axis] % self._parts:
                raise ValueError(
                    f"{name} has {np.shape(x)[axis]} rows along axis {axis}, which do not divide "
                    f"among the {self._parts} devices of the mesh's axis {self._name!r}. Pad or "
                    "drop a short batch. If this is not the batch's axis, set batch_axis."
                )
            spec = self._own_spec(x, name)
            leaves.append(self._put(x, spec if any(spec) or axis is None else self._split(axis)))
        return jax.tree.unflatten(jax.tree.structure(batch), leaves)

    def require_agreement(self, trees: dict[str, Any]) -> None:
        """Each process contributes its part of arrays that all must hold alike."""
        if not self.mesh.is_multi_process:
            return
        own = np.array([int(digest(tree)[:7], 16) for tree in trees.values()], np.int32)
        for name, digests in zip(trees, multihost_utils.process_allgather(own).T, strict=True):
            if len(set(digests)) > 1:
                raise ValueError(
                    f"The processes differ in {name}. Give each the same, or join their own parts "
                    "with jax.make_array_from_process_local_data."
                )

    @property
    def _name(self) -> Any:
        names = self.mesh.axis_names
        return next((name for name in ("data", "batch") if name in names), names[0])

    @property
    def _parts(self) -> int:
        return self.mesh.shape[self._name]

    def _split(self, axis: Any) -> PartitionSpec:
        return PartitionSpec(*[None] * axis, self._name)

    def _axes(self, batch: PyTree) -> list[tuple[str, Any, int | None]]:
        """Each leaf's name, array and batch axis. One that lacks the axis is shared."""

        def spread(axis: Any, part: Any) -> list[Any]:
            if axis is not None and not isinstance(axis, (int, np.integer)):
                raise TypeError(f"batch_axis must hold integers or None, but holds {axis!r}.")
            # The entries of a sparse tensor are not rows of the batch.
            items = jax.tree.leaves(part, is_leaf=lambda x: isinstance(x, Tensor))
            return [
                None if isinstance(item, Tensor) else _within(axis, np.ndim(leaf))
                for item in items
                for leaf in jax.tree.leaves(item)
            ]

        prefix: Any
        given, prefix = jax.tree.flatten(self.batch_axis, is_leaf=lambda x: x is None)
        try:
            parts = prefix.flatten_up_to(batch)
        except ValueError as error:
            raise ValueError(
                f"batch_axis is {self.batch_axis!r}, which does not fit a batch with the "
                f"structure {jax.tree.structure(batch)}."
            ) from error
        axes = [axis for pair in zip(given, parts, strict=True) for axis in spread(*pair)]
        pairs = zip(jax.tree.leaves_with_path(batch), axes, strict=True)
        named = [(f"batch{keystr(path)}", x, axis) for (path, x), axis in pairs]
        if isinstance(self.batch_axis, int) and all(axis is None for axis in axes):
            shapes = [np.shape(x) for _, x, _ in named]
            if any(shapes) and self.batch_axis:
                raise ValueError(f"batch_axis is {self.batch_axis}, but the batch has {shapes}.")
        return named

    def _own_spec(self, x: Any, name: str) -> PartitionSpec:
        if not isinstance(x, Array) or x.sharding.is_fully_replicated:
            return PartitionSpec()
        sharding: Any = x.sharding
        mesh = getattr(sharding, "mesh", None)
        if mesh is None or dict(mesh.shape) != dict(self.mesh.shape):
            raise ValueError(f"{name} is sharded as {sharding}, which is not on {self.mesh}.")
        return sharding.spec

    def _put(self, x: Any, spec: PartitionSpec) -> Array:
        sharding = NamedSharding(self.mesh, spec)
        if not self.mesh.is_multi_process or not is_local(x):
            return jax.device_put(x, sharding)
        # device_put would send each array to all other processes, to compare them.
        host = np.asarray(numbers(x))
        dtype = jax.dtypes.canonicalize_dtype(host.dtype)
        placed = jax.make_array_from_callback(
            host.shape, sharding, lambda index: np.array(host[index], dtype)
        )
        return (
            jax.random.wrap_key_data(placed, impl=jax.random.key_impl(x)) if is_key(x) else placed
        )


def _within(axis: Any, ndim: int) -> int | None:
    return axis % ndim if axis is not None and -ndim <= axis < ndim else None
