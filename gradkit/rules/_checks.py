"""Check what an op's rules return."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradkit._core import Aval, Leaves, PyTree, TreeDef, Value, as_arrays, is_inexact, is_key


def zeros_for(value: Value) -> Any:
    """What a rule gets for a zero tangent: zeros of the same dtype, or None for a key."""
    return None if is_key(value) else jnp.zeros_like(value)


def filled(tangents: Leaves, values: Leaves) -> list[Value]:
    """The tangents of `values`, with `zeros_for` a value in the place of each None."""
    pairs = zip(tangents, values, strict=True)
    return [jnp.asarray(t) if t is not None and is_inexact(x) else zeros_for(x) for t, x in pairs]


def matched_leaves(result: PyTree, like: PyTree, source: str, label: str) -> list[Value]:
    """One tangent or None for each array of `like`, from a rule's `result`.

    Args:
        result: Has the structure of `like`, with None in place of any part that is zero.
        like: The argument or output that `result` is a derivative for.
        source: Names the rule and its op.
        label: Names `like`.
    """

    def structure_error() -> TypeError:
        return TypeError(
            f"{source} returned the structure {jax.tree.structure(result)} for {label}, "
            f"which has the structure {jax.tree.structure(like)}."
        )

    structure: TreeDef
    entries, structure = jax.tree.flatten_with_path(result, is_leaf=lambda node: node is None)
    try:
        parts = structure.flatten_up_to(like)
    except ValueError as error:
        raise structure_error() from error
    leaves: list[Value] = []
    for (path, entry), part in zip(entries, parts, strict=True):
        if entry is None:
            leaves += [None for leaf in jax.tree.leaves(part) if isinstance(leaf, jax.Array)]
        elif isinstance(part, jax.Array):
            leaves.append(_matched(entry, part, source, label + jax.tree_util.keystr(path)))
        elif not jax.tree_util.all_leaves([part]):  # whatever stands for a constant is dropped
            raise structure_error()
    return leaves


def check_same_result(out: PyTree, structure: TreeDef, types: list[Aval], source: str) -> None:
    """Raises unless `out` has the structure, shapes and dtypes of the function's result."""

    def described(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)

    got, want = described(out), described(structure.unflatten(types))
    if jax.tree.flatten(got) != jax.tree.flatten(want):
        raise TypeError(
            f"{source} must return (out, saved), where out is the result of the function. It "
            f"returned {got} as out, but the function returns {want}."
        )


def _matched(entry: Value, like: Value, source: str, label: str) -> Any:
    if getattr(entry, "dtype", None) != jax.dtypes.float0:
        entry = as_arrays(entry, f"{source} returned something else for {label}: it")
    if np.shape(entry) != like.shape:
        raise ValueError(
            f"{source} returned shape {np.shape(entry)} for {label}, which has shape {like.shape}. "
            "If the op broadcasts it, sum over the broadcast axes."
        )
    if not is_inexact(like):
        return None
    if entry.dtype == like.dtype:
        return entry
    # A Python number has no precision of its own, so either side being one is no mistake.
    weak = jax.typeof(entry).weak_type or (jax.typeof(like).weak_type and is_inexact(entry))
    if weak and (jnp.iscomplexobj(like) or not jnp.iscomplexobj(entry)):
        return entry.astype(like.dtype)
    raise TypeError(
        f"{source} returned dtype {entry.dtype} for {label}, which has dtype {like.dtype}. "
        "Cast it with astype, or take the real part for a real value."
    )
