"""What a Flax NNX model needs beyond being a pytree.

Flattening a module loses which of its variables are one object, as tied weights and shared random
streams are. A module that is declared with `pytree=False` cannot be flattened at all.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from jax.tree_util import DictKey

from gradkit._core import PyTree, is_nnx_variable, leaves_inside, library_class

_NNX = "flax.nnx"


def inside(tree: PyTree, kind: str) -> list[bool]:
    """For each leaf, whether it lies inside an instance of the class of NNX with this name."""
    found = library_class(_NNX, kind)
    return leaves_inside(tree, (found, _Graph) if kind == "Module" else found)


@jax.tree_util.register_pytree_with_keys_class
class _Graph:
    """Stands for a module that is no pytree. Its leaves have the paths of the module's."""

    def __init__(self, graphdef: Any, state: Any) -> None:
        self.graphdef, self.state = graphdef, dict(state)

    def tree_flatten_with_keys(self) -> Any:
        children = [(DictKey(name), child) for name, child in self.state.items()]
        return children, (self.graphdef, tuple(self.state))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        return cls(static[0], zip(static[1], children, strict=True))


def as_pytree(model: PyTree) -> PyTree:
    """`model`, with a pytree in place of each module that is none."""
    module = library_class(_NNX, "Module")
    if not any(isinstance(leaf, module) for leaf in jax.tree.leaves(model)):
        return model
    split = sys.modules[_NNX].split
    return jax.tree.map(
        lambda x: _Graph(*split(x)) if isinstance(x, module) else x, model, is_leaf=is_nnx_variable
    )


def first_occurrences(tree: PyTree) -> list[int]:
    """For each leaf, its own position, or an earlier one if its variable has occurred before."""
    sources: list[int] = []
    seen: dict[int, int] = {}
    nodes = jax.tree.leaves(tree, is_nnx_variable)
    for node in nodes:
        start = seen.setdefault(id(node), len(sources)) if is_nnx_variable(node) else len(sources)
        sources += range(start, start + len(jax.tree.leaves(node)))
    return sources


def mapped(model: PyTree, fn: Callable[[PyTree], PyTree]) -> PyTree:
    """Applies a function that changes the leaves of a pytree, and keeps tied variables tied."""
    tree = as_pytree(model)
    return as_model(fn(tree), first_occurrences(tree))


def as_model(tree: PyTree, sources: Sequence[int]) -> PyTree:
    """Undoes `as_pytree`, and ties the variables that `first_occurrences` found to be one."""
    nodes, outer = jax.tree.flatten(tree, is_nnx_variable)
    position, first = 0, dict[int, Any]()
    for index, node in enumerate(nodes):
        if count := len(jax.tree.leaves(node)):
            nodes[index] = first.setdefault(sources[position], node)
        position += count

    def is_whole(node: Any) -> bool:
        return isinstance(node, _Graph) or is_nnx_variable(node)

    def merged(node: Any) -> Any:
        if not isinstance(node, _Graph):
            return node
        nnx = sys.modules[_NNX]
        return nnx.merge(node.graphdef, nnx.State(node.state))

    return jax.tree.map(merged, jax.tree.unflatten(outer, nodes), is_leaf=is_whole)
