"""Describe pytrees in JSON, so that they can be rebuilt without the code that made them.

Every leaf has a name, which is the name of its part followed by its path as JAX prints it, such as
`params['w']`. docs/checkpoints.md lists the fields of a description.
"""

import ast
import hashlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath, SequenceKey, keystr

from gradkit._core import PyTree, is_array, is_nnx_variable
from gradkit.sparse import SparseTensor, Tensor
from gradkit.train._literals import decoded, encoded
from gradkit.train._paths import is_setting, is_sparse, key_of

PATTERN = "the sparse pattern"
# Formats 1 and 2 print an index like a dict's integer key. No list is taken to have a larger gap.
_WIDEST_GAP = 100
_ENTRY = re.compile(
    r"""\.(?P<name>\w+) | \[<flat[ ]index[ ](?P<flat>\d+)>\] | \[(?P<index>\d+)\]
    | \[(?P<text>'(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*")\] | \[(?P<other>.*?)\](?=[.\[]|$)""",
    re.VERBOSE,
)


def named_leaves(parts: dict[str, PyTree], is_leaf: Any = None) -> dict[str, Any]:
    """Each leaf under its name. The order of a pytree's leaves may differ between runs."""
    return {
        part + keystr(path): leaf
        for part, tree in parts.items()
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)
    }


def types_of(parts: dict[str, PyTree]) -> dict[str, str]:
    """Each array's type, setting and sparse pattern, in terms that do not vary with JAX."""
    types = {
        name: f"{leaf.dtype}{list(leaf.shape)}" if is_array(leaf) else f"the constant {leaf!r}"
        for name, leaf in named_leaves(parts).items()
        if is_array(leaf) or _is_literal(leaf)
    }
    nodes = named_leaves(parts, is_sparse)
    return types | {name: pattern_name(node) for name, node in nodes.items() if is_sparse(node)}


def array_type(text: str) -> tuple[str, tuple[int, ...]] | None:
    """The dtype and shape in an entry of `types_of`, or None if it is not about an array."""
    match = re.fullmatch(r"(\S+)(\[[\d, ]*\])", text)
    return (match[1], tuple(ast.literal_eval(match[2]))) if match else None


def pattern_name(tensor: SparseTensor) -> str:
    indices = hashlib.sha256(np.asarray(tensor.indices, "<i4").tobytes()).hexdigest()
    return f"{PATTERN} {indices[:16]} of shape {list(tensor.shape)}"


def outline(parts: dict[str, PyTree]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that describe these pytrees, and the arrays to store with them, by name."""
    types, arrays, first = types_of(parts), dict[str, Any](), dict[int, str]()
    fields: dict[str, Any] = {"types": types, "paths": {}, "constants": {}, "sparse": {}}
    for part, tree in parts.items():
        for name, path, node in _nodes(tree, part, [part]):
            fields["paths"][name] = path
            if isinstance(node, Tensor):
                fields["sparse"][name] = list(node.shape)
                arrays |= {types[name]: node.indices} if is_sparse(node) else {}
            elif not is_array(node):
                blank: Any = (
                    [] if isinstance(node, (list, tuple)) else {} if type(node) is dict else None
                )
                fields["constants"][name] = encoded(node if _is_literal(node) else blank)
    leaves = {name: x for name, x in named_leaves(parts).items() if is_array(x) and x.size}
    sources = {name: first.setdefault(id(leaf), name) for name, leaf in leaves.items()}
    fields["tied"] = {name: source for name, source in sources.items() if source != name}
    return fields, {name: leaves[name] for name in first.values()} | arrays


def _is_literal(leaf: Any) -> bool:
    return is_setting(leaf) and type(leaf).__module__ == "builtins"  # and so no enum


def _nodes(tree: PyTree, name: str, path: list[Any]) -> Iterator[tuple[str, list[Any], Any]]:
    """The name and path of each leaf, sparse tensor and empty container."""
    children = jax.tree.leaves_with_path(tree, lambda node: node is not tree)
    if isinstance(tree, Tensor) or not children or not children[0][0]:
        yield name, path, tree
        return
    for entry, child in children:
        # A variable of NNX stands for its value.
        inner = path if is_nnx_variable(tree) else [*path, _step(entry)]
        yield from _nodes(child, name + keystr(entry), inner)


def _step(entry: KeyPath) -> Any:
    """One step of a stored path: an index, a string, or any other key of a dict in a list."""
    key = key_of(entry[0])
    if isinstance(entry[0], (SequenceKey, jax.tree_util.FlattenedIndexKey)) or type(key) is str:
        return key
    try:
        return [encoded(key)]
    except TypeError:
        return str(key)


def path_in(name: str) -> list[Any]:
    """The path that a name spells out, for the formats that store no paths."""
    part = re.split(r"[.\[]", name, maxsplit=1)[0]
    convert: dict[Any, Any] = {"flat": int, "index": int, "text": ast.literal_eval}
    entries = _ENTRY.finditer(name, len(part))
    return [part, *(convert.get(m.lastgroup, str)(m[m.lastgroup or 0]) for m in entries)]


def nested(items: list[tuple[list[Any], Any]]) -> Any:
    """The dicts and lists that hold each value at its path."""
    if not items[0][0]:
        return items[0][1]
    children: dict[Any, list[Any]] = {}
    for (step, *rest), value in items:
        key = decoded(step[0]) if isinstance(step, list) else step
        children.setdefault(key, []).append((rest, value))
    built = {key: nested(inner) for key, inner in children.items()}
    indexed = all(isinstance(path[0], int) for path, _ in items)
    if indexed and max(built) < len(built) + _WIDEST_GAP:
        return [built.get(index) for index in range(max(built) + 1)]
    return built
