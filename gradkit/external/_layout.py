"""A pytree's structure, shapes and dtypes, and the check of host code's results against them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from gradkit._core import PyTree, Slot, TreeDef, Value, is_inexact, is_key


def inexact_leaves(tree: PyTree) -> list[Value]:
    """The float and complex leaves of a pytree, which are those that have gradients."""
    return list(filter(is_inexact, jax.tree.leaves(tree)))


@dataclass(frozen=True)
class Layout:
    """The structure of a pytree, and the shape and dtype of each leaf.

    A host call takes and returns flat lists of arrays. On the host, `take` turns such a list into
    a pytree for outside code, and `read` checks and flattens what that code returns. On JAX's
    side, `build` makes a pytree of the results. Each has a variant for derivatives, whose lists
    hold only the float and complex leaves.

    Attributes:
        label: What errors call the whole pytree, such as "state".
        names: What errors call each leaf, such as "state['q']".
    """

    structure: TreeDef
    slots: tuple[Slot, ...]
    label: str = field(compare=False)
    names: tuple[str, ...] = field(compare=False)

    @classmethod
    def of(cls, tree: PyTree, label: str, source: str = "") -> "Layout":
        """The layout of a pytree of arrays, numbers or `ShapeDtypeStruct`s from `source`."""
        pairs, structure = jax.tree.flatten_with_path(tree)
        names = tuple(label + jax.tree_util.keystr(path) for path, _ in pairs)
        slots = (_slot(x, name, source) for (_, x), name in zip(pairs, names, strict=True))
        return cls(structure, tuple(slots), label, names)

    def narrowed(self) -> "Layout":
        """This layout in JAX's dtypes, which have 32 bits unless `jax_enable_x64` is set."""
        slots = (Slot(shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype in self.slots)
        return replace(self, slots=tuple(slots))

    def stacked(self, length: int | None) -> "Layout":
        """This layout with an axis of `length` in front of each leaf, or as it is for None."""
        if length is None:
            return self
        return replace(self, slots=tuple(slot.stacked(length) for slot in self.slots))

    @cached_property
    def is_inexact(self) -> list[bool]:
        """For each leaf, whether it is float or complex, and so has a gradient."""
        return list(map(is_inexact, self.slots))

    @cached_property
    def inexact_slots(self) -> list[Slot]:
        """The slots of the float and complex leaves."""
        return list(filter(is_inexact, self.slots))

    def build(self, leaves: Iterable[Value]) -> PyTree:
        """The pytree with these leaves."""
        return self.structure.unflatten(leaves)

    def build_gradient(self, leaves: Iterable[Value]) -> PyTree:
        """The pytree with these as its float and complex leaves, and None for the others."""
        rest = iter(leaves)
        return self.build([next(rest) if inexact else None for inexact in self.is_inexact])

    # The methods below run on every host call, where even the cost of a `zip` can be measured.

    @cached_property
    def _rows(self) -> list[tuple[int, Slot, bool]]:
        return [(i, slot, is_inexact(slot)) for i, slot in enumerate(self.slots)]

    def take(self, arrays: Iterator[np.ndarray]) -> PyTree:
        """The pytree made of the next few of `arrays`, cast to this layout's dtypes."""
        return self.structure.unflatten([np.asarray(next(arrays), s.dtype) for s in self.slots])

    def take_gradient(self, arrays: Iterator[np.ndarray]) -> PyTree:
        """As `take`, where `arrays` has only the inexact leaves. The others become zeros."""
        return self.structure.unflatten(
            [np.asarray(next(arrays), s.dtype) if m else np.zeros(*s) for _, s, m in self._rows]
        )

    def read(self, result: PyTree, source: str, into: "Layout | None" = None) -> list[np.ndarray]:
        """Checked copies of the leaves of what `source` returned, in the dtypes of `into`."""
        try:
            leaves = self.structure.flatten_up_to(result)
        except (TypeError, ValueError):
            raise self._structure_error(result, source, self.label) from None
        kept = (into or self).slots
        for i, slot, _ in self._rows:
            leaves[i] = _copy(leaves[i], slot, kept[i].dtype, source, self.names[i])
        return leaves

    def read_gradient(
        self, result: PyTree, source: str, kind: str = "gradient"
    ) -> list[np.ndarray]:
        """As `read`, for the inexact leaves of a derivative, in which None means zero."""
        leaves = self.flatten_derivative(result, source, kind)
        return [
            np.zeros(*slot)
            if leaves[i] is None
            else _copy(leaves[i], slot, slot.dtype, source, self.names[i], kind)
            for i, slot, inexact in self._rows
            if inexact
        ]

    def flatten_derivative(
        self, result: PyTree, source: str, kind: str = "gradient"
    ) -> list[Value]:
        """One entry of a derivative for each leaf. A None may stand for a whole subtree."""
        try:
            return self.structure.flatten_up_to(result)
        except (TypeError, ValueError):
            pass
        try:
            whole = jax.tree.map(
                lambda x, part: jax.tree.map(lambda _: None, part) if x is None else x,
                result,
                self.build(range(len(self.slots))),
                is_leaf=lambda node: node is None,
            )
            return self.structure.flatten_up_to(whole)
        except (TypeError, ValueError):
            raise self._structure_error(result, source, f"the {kind} of {self.label}") from None

    def _structure_error(self, result: PyTree, source: str, what: str) -> TypeError:
        return TypeError(
            f"{source} returned the structure {jax.tree.structure(result)} for {what}, "
            f"where {self.structure} was expected."
        )

    def trial_values(self, leaves: Sequence[Value]) -> list[np.ndarray]:
        """Arguments for a trial call: concrete leaves as they are, and dummies for the rest."""
        return [
            _dummy(slot) if x is None else np.array(x, slot.dtype, order="C")
            for x, slot in zip(map(_concrete, leaves), self.slots, strict=True)
        ]


def leaf_names(**trees: PyTree) -> list[str]:
    """Each leaf's path from its tree's keyword, for errors."""
    return [name for label, tree in trees.items() for name in Layout.of(tree, label).names]


def _slot(leaf: Value, name: str, source: str) -> Slot:
    if is_key(leaf):
        leaf = jax.eval_shape(jax.random.key_data, leaf)
    like = leaf if isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct)) else np.asarray(leaf)
    if not _kind(like.dtype):
        raise TypeError(f"{source}: {name} must be an array of numbers, but is {leaf!r}.")
    return Slot(tuple(like.shape), np.dtype(like.dtype))


def _kind(dtype: np.dtype) -> str:
    """NumPy's letter for a kind of number, which is "f" for bfloat16 too; otherwise ""."""
    if dtype.kind in "biufc":
        return dtype.kind
    return "f" if jnp.issubdtype(dtype, jnp.floating) else ""


def _copy(
    leaf: Value, slot: Slot, dtype: np.dtype, source: str, name: str, kind: str = ""
) -> np.ndarray:
    """A copy of `leaf` in `dtype`, after checking it against `slot`."""
    array = np.asarray(leaf)
    if array.shape == slot.shape and array.dtype == dtype:
        return array.copy()
    if array.shape == slot.shape and array.dtype == np.float64 and dtype == np.float32:
        return array.astype(dtype, order="C")
    what = f"the {kind} of {name}" if kind else name
    if array.dtype.kind in "OSU":
        raise TypeError(f"{source} returned {leaf!r} for {what}, where {slot} was expected.")
    if array.shape != slot.shape:
        raise ValueError(
            f"{source} returned shape {array.shape} for {what}, where {slot.shape} was expected."
        )
    if not _may_stand_for(leaf, array.dtype, slot.dtype):
        raise TypeError(
            f"{source} returned dtype {array.dtype} for {what}, where {slot.dtype} was expected. "
            "Cast it with astype."
        )
    copy = array.astype(dtype, order="C")
    if dtype.kind in "iu" and (copy != array).any():
        raise ValueError(
            f"{source} returned a number for {what} that does not fit in {dtype}. Split it into "
            "32-bit words, or set jax_enable_x64."
        )
    return copy


def _may_stand_for(leaf: Value, got: np.dtype, wanted: np.dtype) -> bool:
    """Whether a result may be cast: it is wider and of the same kind, or a Python number."""
    if type(leaf) in (int, float):
        return _kind(wanted) in (("i", "u", "f", "c") if type(leaf) is int else ("f", "c"))
    return got == wanted or (_kind(got) == _kind(wanted) and got.itemsize > wanted.itemsize)


def _concrete(leaf: Value) -> Value:
    if is_key(leaf):
        leaf = jax.random.key_data(leaf)
    return None if isinstance(leaf, jax.core.Tracer) else leaf


def _dummy(slot: Slot) -> np.ndarray:
    """Numbers that most code accepts: in (0, 1), and positive definite if a square matrix."""
    if not is_inexact(slot):
        return np.zeros(*slot)
    x = np.random.default_rng(0).uniform(0.25, 0.75, slot.shape)
    if x.ndim >= 2 and (n := x.shape[-1]) == x.shape[-2] and n:
        x = (x + x.swapaxes(-1, -2)) / (4 * n) + np.eye(n) / 2
    return np.array(x, slot.dtype)
