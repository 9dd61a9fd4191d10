"""Match the leaves of two pytrees by their paths.

The same model can come in several kinds of container: as a module, as its `nnx.State`, or as the
nested dicts that `gk.load_checkpoint` gives. A plain path, such as `("layers", "0", "bias")`, is
the same in all of them.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
from jax.tree_util import GetAttrKey, KeyPath, SequenceKey, keystr

from gradkit._core import PyTree, constant_leaves, is_array, tree_like
from gradkit.sparse import SparseTensor

Naming = Callable[[KeyPath], Hashable]


def key_of(entry: Any) -> Any:
    """The attribute's name, the index or the dict's key that one entry of a path stands for."""
    if isinstance(entry, GetAttrKey):
        return entry.name
    return entry.idx if isinstance(entry, SequenceKey) else getattr(entry, "key", entry)


def plain(path: KeyPath) -> tuple[str, ...]:
    return tuple(str(key_of(entry)) for entry in path)


def address(path: KeyPath) -> tuple[str, ...]:
    """A plain path that is also the same with or without an `nnx.Variable` around the leaf.

    A variable holds its leaf under the key "value". That key is dropped only at the end of a path,
    or before the field of a sparse tensor, where it cannot make two paths equal.
    """
    keys = list(plain(path))
    field = [keys.pop()] if keys[-1:] in (["values"], ["indices"]) else []
    while keys[-1:] == ["value"]:
        keys.pop()
    return (*keys, *field)


def is_setting(leaf: Any) -> bool:
    """Whether a leaf is a Python number or string."""
    return isinstance(leaf, (int, float, complex, str)) and not is_array(leaf)


def is_sparse(node: Any) -> bool:
    return isinstance(node, SparseTensor)


def refilled(
    like: PyTree,
    leaves: Mapping[Any, Any],
    tensors: Mapping[Any, SparseTensor],
    naming: Naming,
) -> PyTree:
    """`like`, with every leaf and sparse pattern that the mappings hold under its path's name."""
    like = jax.tree.map_with_path(
        lambda path, x: tensors.get(naming(path), x) if is_sparse(x) else x, like, is_leaf=is_sparse
    )
    pairs = jax.tree.leaves_with_path(like)
    return tree_like(like, [leaves.get(naming(path), leaf) for path, leaf in pairs])


def with_settings_of(like: PyTree, tree: PyTree) -> PyTree:
    """`tree`, with a Python number wherever `like` has a constant.

    Formats 1 and 2 hold such a constant as an array, which was trained.
    """
    pairs = zip(jax.tree.leaves(tree), constant_leaves(like), strict=True)
    return tree_like(tree, [x.item() if fixed and is_array(x) else x for x, fixed in pairs])


def conformed(tree: PyTree, like: PyTree, name: str, drops: bool = False) -> PyTree:
    """The arrays, numbers and sparse patterns of `tree` in the containers of `like`.

    Args:
        tree: The pytree whose contents are kept.
        like: The pytree whose containers and functions are kept.
        name: What to call `tree` in an error.
        drops: Whether `tree` may have arrays for which `like` has no place.
    """
    own, wanted = (
        {address(path): (path, leaf) for path, leaf in jax.tree.leaves_with_path(t)}
        for t in (tree, like)
    )
    for place, (path, leaf) in wanted.items():
        if is_array(leaf) and place not in own:
            raise ValueError(f"{name} has no array at {keystr(path) or 'its root'}.")
    for place, (path, leaf) in own.items():
        if is_array(leaf) and place not in wanted and not drops:
            raise ValueError(f"{name}{keystr(path)} has no counterpart in this run.")
    leaves = {place: x for place, (_, x) in own.items() if is_array(x) or is_setting(x)}
    nodes = jax.tree.leaves_with_path(tree, is_sparse)
    tensors = {address(path): node for path, node in nodes if is_sparse(node)}
    return refilled(like, leaves, tensors, address)
