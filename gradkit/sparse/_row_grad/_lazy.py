"""Run an optax optimiser on only the rows that have a gradient.

Each update gathers the rows named by a `RowTensor` gradient from the table and from the optimiser's
state, runs the optimiser on those small dense arrays, and scatters the new state back in place.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import ShapeDtypeStruct
from jax.tree_util import keystr

from gradkit._core import PyTree, Value, same_structure, tree_like
from gradkit.sparse._checks import check_optimizer
from gradkit.sparse._row_grad._in_place import put_rows, take_rows
from gradkit.sparse._rows import RowTensor, is_rows, row_tensor

# These keep a gradient for a later step, whose rows would be different ones.
_ACCUMULATING = (optax.MultiStepsState, optax.ApplyEvery)


def lazy(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an optax optimiser so that it takes `RowTensor` gradients and updates only their rows.

    The wrapped optimiser sees each table, its gradient and its state cut down to the rows that were
    looked up, with repeated rows added. The other rows and their state do not change, so their
    momentum does not decay. Dense parameters are treated as usual.

    Args:
        optimizer: Any optax optimiser whose state for a table has the table's shape. If it is an
            `optax.chain`, wrap the whole chain.

    Returns:
        An optimiser with the same state as `optimizer`. Its update for a table is a `RowTensor`,
        which `optax.apply_updates` accepts.

    Example:
        >>> import optax
        >>> table, optimizer = jnp.zeros((3, 1)), gk.sparse.lazy(optax.sgd(0.5))
        >>> grads = gk.sparse.RowTensor([2, 2], [[1.0], [3.0]], table.shape)
        >>> updates, state = optimizer.update(grads, optimizer.init(table), table)
        >>> print(optax.apply_updates(table, updates).tolist())
        [[0.0], [0.0], [-2.0]]
    """
    check_optimizer(optimizer, "lazy")
    inner = optax.with_extra_args_support(optimizer)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[Any, Any]:
        nodes = jax.tree.leaves(updates, is_leaf=is_rows)
        if not any(map(is_rows, nodes)):
            return inner.update(updates, state, params, **extra)
        grads = jax.tree.map(lambda g: g.coalesce() if is_rows(g) else g, updates, is_leaf=is_rows)
        tables = list(filter(is_rows, jax.tree.leaves(grads, is_leaf=is_rows)))
        owners, wholes = _owners(inner, grads, state), jax.tree.leaves(state)
        row_ids = [None if owner is None else tables[owner].indices for owner in owners]
        pairs = zip(wholes, row_ids, strict=True)
        rows = [whole if ids is None else take_rows(whole, ids) for whole, ids in pairs]

        if "grad" in extra:
            extra["grad"] = _gather_rows(grads, extra["grad"], "grad")
        if "value_fn" in extra and params is not None:
            value_fn = extra["value_fn"]
            extra["value_fn"] = lambda cut, **kw: value_fn(_scatter_rows(grads, params, cut), **kw)
        changes, new = inner.update(
            _gather_rows(grads, grads, "updates"),
            tree_like(state, rows),
            None if params is None else _gather_rows(grads, params, "params"),
            **extra,
        )

        triples = zip(wholes, row_ids, jax.tree.leaves(new), strict=True)
        written = [x if ids is None else put_rows(whole, ids, x) for whole, ids, x in triples]
        return jax.tree.map(_as_rows, grads, changes, is_leaf=is_rows), tree_like(new, written)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _gather_rows(grads: PyTree, tree: PyTree, name: str) -> Any:
    """`tree` with each table cut down to the rows of its gradient."""

    def cut(path: jax.tree_util.KeyPath, grad: PyTree, whole: PyTree) -> Any:
        if not is_rows(grad):
            return whole
        if whole.shape != grad.shape:
            raise ValueError(
                f"{name}{keystr(path)} has shape {whole.shape}, but its gradient is a RowTensor "
                f"of shape {grad.shape}."
            )
        if is_rows(whole):
            return whole.coalesce().values
        return take_rows(whole, grad.indices)

    return jax.tree.map_with_path(cut, grads, tree, is_leaf=is_rows)


def _scatter_rows(grads: PyTree, params: PyTree, cut: PyTree) -> Any:
    """Writes the rows in `cut` back into the tables in `params`, which undoes `_gather_rows`."""

    def paste(grad: PyTree, whole: PyTree, rows: Value) -> Any:
        return put_rows(whole, grad.indices, rows) if is_rows(grad) else rows

    return jax.tree.map(paste, grads, params, cut, is_leaf=is_rows)


def _as_rows(grad: PyTree, change: PyTree) -> Any:
    return row_tensor(grad.indices, change, grad.shape, coalesced=True) if is_rows(grad) else change


def _owners(optimizer: Any, grads: PyTree, state: PyTree) -> list[int | None]:
    """For each leaf of `state`, the number of the table that it belongs to, or None.

    Shapes alone cannot tell, since a dense parameter may have a table's shape. So the optimiser's
    `init` is traced with k + 1 extra rows in table k, to see which leaves grow by as many.
    """
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _ACCUMULATING)):
        if isinstance(node, _ACCUMULATING):
            raise TypeError(
                f"lazy cannot run an optimiser with a {type(node).__name__}, which would lose the "
                "rows of earlier steps. To accumulate gradients, add the RowTensors with +."
            )
    tables: list[RowTensor] = []

    def longer(grad: PyTree) -> Any:
        if not is_rows(grad):
            return grad
        tables.append(grad)
        return ShapeDtypeStruct((grad.shape[0] + len(tables), *grad.shape[1:]), grad.dtype)

    probe = jax.eval_shape(optimizer.init, jax.tree.map(longer, grads, is_leaf=is_rows))
    if not same_structure(probe, state):
        raise TypeError(
            f"For these gradients the optimiser's state must have the structure "
            f"{jax.tree.structure(probe)}, but it has {jax.tree.structure(state)}."
        )
    shapes = [(t.shape, (t.shape[0] + k + 1, *t.shape[1:])) for k, t in enumerate(tables)]

    def owner(path: jax.tree_util.KeyPath, leaf: Value, grown: Value) -> int | None:
        pair = jnp.shape(leaf), grown.shape
        if pair[0] != pair[1] and pair not in shapes:
            raise ValueError(
                f"lazy needs a table's state to have the table's shape, but state{keystr(path)} "
                f"has shape {pair[0]}, and the RowTensors have {[t.shape for t in tables]}. Use "
                "an optimiser that treats each element alone, with the state that its init gave."
            )
        return shapes.index(pair) if pair in shapes else None

    pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(probe), strict=True)
    return [owner(path, leaf, grown) for (path, leaf), grown in pairs]
