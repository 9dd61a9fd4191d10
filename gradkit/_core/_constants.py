"""Set a model's arrays apart from its other leaves, such as functions, strings and sizes.

Equinox and Flax are looked up among the modules that are already imported. A model can come from
either only if the caller has imported it, so neither is a dependency.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from gradkit._core._trees import merge, select
from gradkit._core._types import PyTree, TreeDef, Value


def library_class(module: str, name: str) -> Any:
    """A class for `isinstance`, which nothing is an instance of if its module is not imported."""
    return getattr(sys.modules.get(module), name, ())


def is_nnx_variable(node: Any) -> bool:
    """Whether a node of a pytree is a `Variable` of Flax NNX."""
    return isinstance(node, library_class("flax.nnx", "Variable"))


def is_array(leaf: Any) -> bool:
    """Whether a leaf is an array of any library, or the type of one. A Python number is not."""
    if isinstance(leaf, type):
        return False
    converts = hasattr(leaf, "__array__") or hasattr(leaf, "__jax_array__")
    return converts or (hasattr(leaf, "shape") and hasattr(leaf, "dtype"))


def leaves_inside(tree: PyTree, kind: Any) -> list[bool]:
    """For each leaf of `tree`, whether it lies inside a node of the class `kind`."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, kind))
    return [isinstance(node, kind) for node in nodes for _ in jax.tree.leaves(node)]


def constant_leaves(tree: PyTree) -> list[bool]:
    """For each leaf, whether it is a Python constant, which is never traced or differentiated.

    That is everything but arrays and floats. Inside an Equinox module, floats are constants too.
    """
    leaves = jax.tree.leaves(tree)
    if all(isinstance(leaf, jax.Array) for leaf in leaves):
        return [False] * len(leaves)
    in_module = leaves_inside(tree, library_class("equinox", "Module"))
    return [
        not is_array(leaf) and (inside or not isinstance(leaf, (float, complex)))
        for leaf, inside in zip(leaves, in_module, strict=True)
    ]


@dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays. It can be a static argument of `jax.jit`."""

    structure: TreeDef
    is_constant: tuple[bool, ...]
    constants: tuple[Any, ...] = field(compare=False)
    _identity: tuple[Any, ...]

    def filled(self, arrays: Iterable[Value]) -> PyTree:
        """The whole pytree, with these arrays."""
        return self.structure.unflatten(merge(self.is_constant, self.constants, arrays))

    def without_constants(self, arrays: Iterable[Value]) -> PyTree:
        """The pytree with these arrays, and None in place of each constant."""
        blanks = [None] * len(self.constants)
        return self.structure.unflatten(merge(self.is_constant, blanks, arrays))


def split_constants(tree: PyTree, is_constant: Sequence[bool]) -> tuple[list[Value], Skeleton]:
    """The leaves of `tree` that are not flagged as constants, and all the rest of it."""
    leaves, structure = jax.tree.flatten(tree)
    constants = tuple(select(leaves, is_constant))
    skeleton = Skeleton(structure, tuple(is_constant), constants, tuple(map(_identity, constants)))
    return select(leaves, is_constant, False), skeleton


def _identity(constant: Any) -> Any:
    try:
        hash(constant)
    except TypeError:
        return id(constant)  # the skeleton keeps the object alive
    return type(constant), constant  # 1, 1.0 and True are equal, but trace differently
