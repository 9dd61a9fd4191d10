"""`value_and_row_grad`: a gradient in which each embedding table is a `RowTensor`.

It traces the ordinary dense gradient, and has `_tracker.py` find the scattered rows that make up
each table's gradient. The dense tables are then dead code, which is removed before it runs.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.tree_util import keystr

from gradkit._core import PyTree, TreeDef, tree_like
from gradkit._jaxpr import evaluate, pointing_to_reverse_mode, pruned, traced_call
from gradkit.sparse._row_grad._empty_lookups import tables_with_empty_lookups
from gradkit.sparse._row_grad._terms import ZERO, Terms
from gradkit.sparse._row_grad._tracker import run_with_terms
from gradkit.sparse._rows import RowTensor, row_tensor
from gradkit.sparse._tensor import Tensor


def value_and_row_grad(
    fn: Callable[..., PyTree], tables: PyTree = None, *, has_aux: bool = False
) -> Callable[..., PyTree]:
    """Like `jax.value_and_grad`, but a table's gradient holds only the rows that were looked up.

    A table is an array in `fn`'s first argument that `fn` reads only by rows: with `table[ids]`,
    `jnp.take`, `sparse.segment_reduce` or `A @ table`, any number of times. Its gradient is a
    coalesced `RowTensor`, and all other gradients are dense. `fn` is traced, as under `jit`.

    Args:
        fn: A function that returns a scalar. It is differentiated with respect to its first
            argument.
        tables: Which parameters are tables, as an optax mask: booleans in the structure of the
            parameters or a prefix of it, or a function from the parameters to such booleans. By
            default, every parameter that is looked up is a table.
        has_aux: Whether `fn` returns `(loss, aux)`.

    Returns:
        A function with the arguments of `fn` that returns `fn`'s result and the gradients.

    Example:
        >>> def loss(params, ids):
        ...     return (params["table"][ids] @ params["w"]).sum()
        >>> params = {"table": jnp.ones((1000, 2)), "w": jnp.array([1.0, 2.0])}
        >>> _, grads = gk.sparse.value_and_row_grad(loss)(params, jnp.array([7, 3, 7]))
        >>> print(grads["table"].indices, grads["table"].values.tolist(), grads["w"])
        [   3    7 1000] [[1.0, 2.0], [2.0, 4.0], [0.0, 0.0]] [3. 3.]
    """
    if not callable(fn):
        raise TypeError(f"value_and_row_grad takes a function, but got {fn!r}.")

    @functools.wraps(fn)
    def run(params: PyTree, *args: PyTree, **kwargs: PyTree) -> PyTree:
        named, leaves = jax.tree.leaves_with_path(params), jax.tree.leaves(params)
        allowed = _mask(params, tables)
        sizes = frozenset(jnp.size(x) for x, flag in zip(leaves, allowed, strict=True) if flag)

        @pointing_to_reverse_mode()
        def dense() -> PyTree:
            out, grads = jax.value_and_grad(fn, has_aux=has_aux)(params, *args, **kwargs)
            return list(map(jnp.asarray, jax.tree.leaves(grads))), out

        def by_rows() -> PyTree:
            program, build = traced_call(dense)
            outs, found = run_with_terms(program, sizes)
            grads, out = build(outs)
            chosen = [
                flag and _is_table(f"params{keystr(path)}", grad, terms, tables is not None)
                for (path, _), flag, grad, terms in zip(named, allowed, grads, found, strict=False)
            ]
            if tables is None:
                chosen = _with_empty_lookups(program, chosen, allowed, grads, found)
            if tables is None and not any(chosen):
                raise ValueError(
                    "value_and_row_grad found no table: the function looks up the rows of no array "
                    f"in its first argument. {_LOOKUPS} For dense gradients use jax.value_and_grad."
                )
            pairs = zip(chosen, grads, found, strict=False)
            return out, tree_like(params, [_rows(g, t) if flag else g for flag, g, t in pairs])

        return _pruned(by_rows)

    return run


_LOOKUPS = (
    "A lookup is table[ids], jnp.take on axis 0, sparse.segment_reduce or A @ table. It counts as "
    "reading the whole array if it is inside a shard_map, a while loop, lax.platform_dependent, "
    "or a cond whose predicate vmap maps over."
)


def _mask(params: PyTree, tables: PyTree) -> list[bool]:
    """For each leaf, whether it may be a table. A sparse tensor's values never are."""
    mask = True if tables is None else tables
    # A mask for an Equinox model can be called, as the model can.
    if callable(mask) and any(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)

    def broadcast(flag: PyTree, part: PyTree) -> list[bool]:
        if flag not in (True, False):
            raise ValueError(f"it holds {flag!r}")
        nodes = jax.tree.leaves(part, is_leaf=lambda node: isinstance(node, Tensor))
        return [
            bool(flag) and not isinstance(node, Tensor)
            for node in nodes
            for _ in jax.tree.leaves(node)
        ]

    structure: TreeDef
    flags, structure = jax.tree.flatten(mask)
    try:
        pairs = zip(flags, structure.flatten_up_to(params), strict=True)
        return [each for flag, part in pairs for each in broadcast(flag, part)]
    except ValueError as error:
        raise ValueError(
            f"tables must be booleans in the structure of the parameters, "
            f"{jax.tree.structure(params)}, or a prefix of it, but is {mask!r}."
        ) from error


def _is_table(name: str, grad: Array, terms: Terms, required: bool) -> bool:
    if required and grad.shape[:1] == (0,):
        return True
    fits = grad.ndim and not terms.dense and all(part.rows == len(grad) for part in terms.parts)
    if terms.dense and terms.looked_up:
        raise ValueError(
            f"{name} of shape {grad.shape} is looked up, but also read as a whole, as a tied "
            "output layer or a penalty on all of it does, so every row has a gradient. Penalise "
            "only the looked-up rows, or give it a dense gradient: pass tables, with False for it. "
            + _LOOKUPS
        )
    if required and not fits:
        raise ValueError(
            f"tables marks {name} of shape {grad.shape}, but the function reads it in another way "
            f"than by looking up rows. {_LOOKUPS}"
        )
    return bool(fits) and (required or terms.looked_up)


def _with_empty_lookups(
    program: ClosedJaxpr,
    chosen: list[bool],
    allowed: list[bool],
    grads: list[Array],
    found: list[Terms],
) -> list[bool]:
    """Adds to `chosen` the tables with empty lookups, which leave no trace in the gradient."""
    unread = {k for k, grad in enumerate(grads) if allowed[k] and grad.ndim and found[k] == ZERO}
    candidates = {k: grad for k, grad in enumerate(grads) if chosen[k] or k in unread}
    tables = tables_with_empty_lookups(program, candidates) if unread else set()
    if not (tables or any(chosen)):  # `jnp.take` hands back a table of no rows as its result
        tables = {k for k, grad in enumerate(grads) if allowed[k] and grad.shape[:1] == (0,)}
    return [flag or k in tables for k, flag in enumerate(chosen)]


def _rows(grad: Array, terms: Terms) -> RowTensor:
    ids = jnp.concatenate([jnp.zeros(0, jnp.int32), *(part.ids for part in terms.parts)])
    parts = [part.values.reshape(len(part.ids), *grad.shape[1:]) for part in terms.parts]
    values = jnp.concatenate([jnp.zeros((0, *grad.shape[1:]), grad.dtype), *parts])
    return row_tensor(ids, values, grad.shape).coalesce()


def _pruned(fn: Callable[[], PyTree]) -> PyTree:
    """Runs `fn()` without its dead code, which outside `jit` nothing else would remove."""
    program, build = traced_call(fn)
    return build(evaluate(pruned(program), []))
