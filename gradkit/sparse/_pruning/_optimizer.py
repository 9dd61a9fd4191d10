"""Keep an optimiser away from a `DynamicTensor`'s indices, and its state on the right entries.

An optimiser sees such a tensor with None for its indices, as it does under `gk.fit` or after
`equinox.filter`. So its state holds tensors that have only values, at the parameters' own paths.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath, keystr

from gradkit._core import PyTree, is_inexact
from gradkit.sparse._checks import check_optimizer
from gradkit.sparse._ops import coordinates, find_entries, is_valid, operand
from gradkit.sparse._tensor import DynamicTensor


def values_only(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an optax optimiser so that it sees the values of each `DynamicTensor`, not its indices.

    It takes the gradients that `jax.grad(loss, allow_int=True)` gives, and its updates leave the
    indices exactly as they are. `gk.fit` does this by itself.

    Example:
        >>> import optax
        >>> A = gk.sparse.DynamicTensor([[100]], [2.0], (200,))
        >>> optimizer = gk.sparse.values_only(optax.adamw(0.5, weight_decay=0.5))
        >>> grads = jax.grad(lambda A: A.sum(), allow_int=True)(A)
        >>> updates, state = optimizer.update(grads, optimizer.init(A), A)
        >>> A = optax.apply_updates(A, updates)
        >>> print(A.indices, A.values.round(3))
        [[100]] [1.]
    """
    check_optimizer(optimizer, "values_only")
    inner = optax.with_extra_args_support(optimizer)

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> Any:
        if "grad" in extra:
            extra["grad"] = _without_indices(extra["grad"])
        if "value_fn" in extra and params is not None:
            value_fn = extra["value_fn"]
            extra["value_fn"] = lambda own, **kw: value_fn(_with_indices(params, own), **kw)
        changes, state = inner.update(
            _without_indices(updates), state, _without_indices(params), **extra
        )
        zeros = _each_tensor(_zero_indices, updates)
        if isinstance(changes, optax.LookaheadParams):
            zeros = optax.LookaheadParams(zeros, zeros)
        return _with_indices(zeros, changes), state

    return optax.GradientTransformationExtraArgs(lambda p: inner.init(_without_indices(p)), update)


def _is_tensor(node: Any) -> bool:
    return isinstance(node, DynamicTensor)


def _each_tensor(indices_for: Any, tree: PyTree) -> PyTree:
    def replaced(node: Any) -> Any:
        if not _is_tensor(node) or node.indices is None:
            return node
        return DynamicTensor.tree_unflatten(node.shape, (indices_for(node), node.values))

    return jax.tree.map(replaced, tree, is_leaf=_is_tensor)


def _without_indices(tree: PyTree) -> PyTree:
    return _each_tensor(lambda _: None, tree)


def _zero_indices(tensor: DynamicTensor) -> Array:
    return jnp.zeros(tensor.indices.shape, jnp.int32)


def _with_indices(source: PyTree, tree: PyTree) -> PyTree:
    """`tree`, whose tensors have no indices, with those of `source`."""

    def joined(own: Any, other: Any) -> Any:
        if not _is_tensor(own):
            return own
        return DynamicTensor.tree_unflatten(own.shape, (other.indices, own.values))

    return jax.tree.map(joined, tree, source, is_leaf=lambda x: x is None or _is_tensor(x))


def remap_state(opt_state: PyTree, old: PyTree, new: PyTree) -> PyTree:
    """Moves an optimiser's state from the entries of the parameters `old` to those of `new`.

    An entry whose position is in both keeps its state, such as its momentum. A new entry starts
    from zeros. The rest of the state, such as the count of steps, stays as it is.

    Args:
        opt_state: The state of `values_only(optimizer)`, or the `opt_state` of a `FitResult`.
        old: All the parameters, as the optimiser last saw them.
        new: The same, with some `DynamicTensor`s pruned and grown.
    """
    before, after = _tensors(old), _tensors(new)
    types = [{keystr(p): repr(x) for p, x in tree.items()} for tree in (before, after)]
    if types[0] != types[1] or not before:
        raise ValueError(
            "remap_state needs old and new to hold the same DynamicTensors but for their entries, "
            f"and at least one. They hold {types[0]} and {types[1]}."
        )
    sources = {path: _sources(before[path], after[path]) for path in before}
    roots = set(_roots(opt_state, ()))
    _check_not_flattened(opt_state, old, min(tensor.nnz for tensor in before.values()))

    def moved(path: KeyPath, node: Any) -> Any:
        if not _is_tensor(node):
            return node
        rests = (path[k:] for k in range(len(path) + 1) if path[:k] in roots)
        own = next((rest for rest in rests if rest in before), None)
        if own is None or before[own].shape != node.shape:
            raise ValueError(
                f"opt_state{keystr(path)} belongs to none of the tensors in old, which are "
                f"{types[0]}. Pass all the parameters, in the structure that the optimiser has."
            )
        if jax.tree.leaves(node.indices):
            raise ValueError(
                f"opt_state{keystr(path)} has state for the indices of a tensor. Wrap the "
                "optimiser in sparse.values_only."
            )

        def follow(x: Array) -> Array:
            if x.shape[-1:] != sources[own].shape:  # such as a norm of the whole tensor
                return x
            # Rprop only ever multiplies a step size, so a zero would stay.
            start = x.mean() if GetAttrKey("step_sizes") in path[: len(path) - len(own)] else 0
            return jnp.take(jnp.insert(x, x.shape[-1], start, -1), sources[own], -1)

        return jax.tree.map(follow, node)

    return jax.tree.map_with_path(moved, opt_state, is_leaf=_is_tensor)


def _check_not_flattened(opt_state: PyTree, params: PyTree, nnz: int) -> None:
    """Refuses a state that may hold the tensors' entries in an array that is like no parameter."""
    nodes = jax.tree.leaves_with_path(opt_state, _is_tensor)
    if any(_is_tensor(node) for _, node in nodes):
        return
    shapes = [
        getattr(x, "shape", None) for x in jax.tree.leaves(params, _is_tensor) if not _is_tensor(x)
    ]
    for path, x in nodes:
        if is_inexact(x) and jnp.ndim(x) and x.size >= nnz and x.shape not in shapes:
            raise ValueError(
                f"remap_state cannot tell which numbers of opt_state{keystr(path)} belong to which "
                "entries. The state must have the structure of the parameters, which it lacks "
                "under optax.flatten."
            )


def _roots(state: PyTree, path: KeyPath, is_field: bool = True) -> Iterator[KeyPath]:
    """The paths at which a copy of the parameters' structure may begin: the fields of tuples."""
    if is_field:
        yield path
    for entry, child in jax.tree.leaves_with_path(state, lambda node: node is not state):
        if entry:
            yield from _roots(child, (*path, *entry), isinstance(state, tuple))


def _tensors(tree: PyTree) -> dict[KeyPath, DynamicTensor]:
    nodes = jax.tree.leaves_with_path(tree, _is_tensor)
    return {path: operand(node, "remap_state") for path, node in nodes if _is_tensor(node)}


@jax.jit
def _sources(old: DynamicTensor, new: DynamicTensor) -> Array:
    """For each entry of `new`, the entry of `old` at its position, or `old.nnz`."""
    stays = is_valid(new) & (coordinates(old) == coordinates(new)).all(1)
    own = jnp.arange(new.nnz, dtype=jnp.int32)
    return jnp.where(stays, own, find_entries(old, coordinates(new)))
