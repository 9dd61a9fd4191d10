"""Sample neighbours and cut out subgraphs, with results whose sizes do not depend on the nodes."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gradkit._core import Value, is_inexact
from gradkit.sparse._checks import check_size, integers, is_traced, narrowed, static_integer
from gradkit.sparse._guard import guard
from gradkit.sparse._ops import coordinates, operand, padding, picked, take, tensor_at, unfoldable
from gradkit.sparse._pattern import Pattern, on_device
from gradkit.sparse._tensor import Tensor


def subgraph(
    graph: Tensor,
    rows: ArrayLike,
    columns: ArrayLike | None = None,
    *,
    nnz: int | None = None,
    return_entries: bool = False,
) -> Any:
    """Computes `graph[rows][:, columns]` as a `DynamicTensor`, so that no choice compiles again.

    The nodes may be traced, and may repeat. To pad them, use the number of nodes in the graph,
    which gives an empty row or column. The edges keep their order, and their values get gradients.

    Args:
        graph: A sparse matrix (m, n).
        rows: A vector of integers. Row k of the result is row `rows[k]` of the graph.
        columns: The same for the columns. By default it equals `rows`.
        nnz: The number of entries to pad to, by default that of the graph. If the subgraph has
            more, that is an error, also under `jit`.
        return_entries: Whether to return also, for each edge, its number (nnz,) among the entries
            of `graph`, with which to look up its features. For padding that is -1.

    Example:
        >>> A = gk.sparse.from_dense([[0, 1, 2], [3, 0, 4], [5, 6, 0]])
        >>> print(gk.sparse.subgraph(A, [2, 0], nnz=4).todense().tolist())
        [[0, 5], [2, 0]]
    """
    graph = operand(graph, "subgraph", 2)
    chosen = (
        _nodes(rows, graph.shape[0], "rows"),
        _nodes(rows if columns is None else columns, graph.shape[1], "columns"),
    )
    nnz = graph.nnz if nnz is None else static_integer(nnz, "nnz", 0)
    check_size(nnz, "nnz is")
    if graph._pattern is None or is_traced(chosen):
        indices, entries, count = _traced_edges(coordinates(graph), *chosen, graph.shape, nnz)
        values = picked(graph, entries)
        failed = guard(_too_many, count > nnz, count, nnz)
        indices, entries = jnp.where(failed, 0, indices), jnp.where(failed, -1, entries)
        values = jnp.where(
            failed, jnp.array(jnp.nan if is_inexact(values) else 0, values.dtype), values
        )
    else:
        indices, entries = map(jax.device_put, _static_edges(graph._pattern, *chosen, nnz))
        values = picked(graph, entries)
    result = tensor_at(indices, values, (len(chosen[0]), len(chosen[1])))
    return (result, entries) if return_entries else result


def _nodes(given: Any, size: int, name: str) -> Any:
    """A vector of int32, with `size` for padding."""
    nodes = integers(given, name)
    if nodes.ndim != 1:
        raise ValueError(f"{name} must be a vector of nodes, but has shape {nodes.shape}.")
    if is_traced(nodes):
        nodes = narrowed(nodes)
        return jnp.where((nodes < 0) | (nodes > size), size, nodes)
    if (outside := (nodes < 0) | (nodes > np.int64(size))).any():
        raise ValueError(
            f"{name}[{outside.argmax()}] is {nodes[outside][0]}, which is negative or out of range "
            f"for {size} nodes. To pad, use {size}."
        )
    return nodes.astype(np.int32)


def _too_many(count: int, nnz: int) -> Exception:
    return ValueError(f"nnz is {nnz}, but the subgraph has {count} entries. Raise it to hold them.")


def _static_edges(pattern: Pattern, rows: Value, columns: Value, nnz: int) -> list[np.ndarray]:
    """The subgraph's indices and entries, in time that follows the degrees of the chosen rows."""

    def numbered() -> Any:
        from scipy.sparse import csr_array

        (m, n), order = pattern.shape, np.argsort(pattern.indices[:, 0], kind="stable")
        starts = np.searchsorted(pattern.indices[order, 0], np.arange(m + 2))
        return csr_array((order, pattern.indices[order, 1], starts), (m + 1, n + 1))

    part = pattern.derived("numbered", numbered)[rows][:, columns].tocoo()
    if part.nnz > nnz:
        raise _too_many(part.nnz, nnz)
    order = np.lexsort((part.col, part.row, part.data))
    indices, entries = np.tile(np.int32(part.shape), (nnz, 1)), np.full(nnz, -1, np.int32)
    indices[: part.nnz], entries[: part.nnz] = np.stack(part.coords, 1)[order], part.data[order]
    return [indices, entries]


@partial(jax.jit, static_argnums=(3, 4))
def _traced_edges(
    edges: Array, rows: Array, columns: Array, shape: tuple[int, int], nnz: int
) -> tuple[Array, Array, Array]:
    """The subgraph's indices and entries, and its number of edges, which may exceed `nnz`."""

    def occurrences(nodes: Array, axis: int) -> tuple[Array, Array, Array]:
        """The places of the sorted nodes, and for each edge the start and size of its run."""
        counts = jnp.zeros(shape[axis], jnp.int32).at[nodes].add(1, mode="drop")
        starts = jnp.cumsum(counts, dtype=jnp.int32) - counts
        return jnp.argsort(nodes), take(starts, edges[:, axis]), take(counts, edges[:, axis])

    (row_places, row_starts, height), (places, starts, width) = map(
        occurrences, (rows, columns), (0, 1)
    )
    copies = height * width
    ends = jnp.cumsum(copies, dtype=jnp.int32)
    count = ends[-1] if len(ends) else jnp.int32(0)
    # Repeated nodes can make more edges than int32 counts.
    count = jnp.where(jnp.dot(height * 1.0, width * 1.0) >= 2**31 - 2**12, 2**31 - 1, count)
    slots = jnp.arange(nnz, dtype=jnp.int32)
    entries = jnp.where(slots < count, jnp.searchsorted(ends, slots, "right"), -1).astype(jnp.int32)
    down, across = jnp.divmod(
        slots - take(ends - copies, entries), jnp.maximum(take(width, entries), 1)
    )
    i = take(row_places, take(row_starts, entries) + down)
    j = take(places, take(starts, entries) + across)
    blank = padding((len(rows), len(columns)), nnz)
    indices = jnp.where((slots < count)[:, None], jnp.stack([i, j], 1).astype(jnp.int32), blank)
    return indices, entries, count


def sample_neighbors(key: Array, graph: Tensor, nodes: ArrayLike, count: int) -> Array:
    """Draws up to `count` of the entries in each of some rows, uniformly and without replacement.

    Args:
        key: A random key.
        graph: A sparse matrix (m, n). Its values are not used.
        nodes: A vector of rows, which may be traced. The number m is padding, and has no entries.
        count: How many to draw for each node. A node with fewer entries gets them all.

    Returns:
        The columns of the entries, (len(nodes), count), padded with n.

    Example:
        >>> A = gk.sparse.from_dense([[0, 1, 1], [0, 0, 0], [1, 0, 0]])
        >>> print(gk.sparse.sample_neighbors(jax.random.key(0), A, [0, 1, 2], 2).tolist())
        [[1, 2], [3, 3], [0, 3]]
    """
    graph, count = operand(graph, "sample_neighbors", 2), static_integer(count, "count", 0)
    nodes = _nodes(nodes, graph.shape[0], "nodes")
    if (pattern := graph._pattern) is None:
        starts, columns = graph.to_csr()[:2]
    else:
        starts, columns = pattern.derived("csr", lambda: list(map(on_device, graph.to_csr()[:2])))
    return _sampled(key, starts, columns, nodes, graph.shape[1], count)


@partial(jax.jit, static_argnums=(4, 5))
def _sampled(key: Array, starts: Array, columns: Array, nodes: Array, n: int, count: int) -> Array:
    starts = unfoldable(starts).astype(jnp.int32)
    degrees, every = take(jnp.diff(starts), nodes), jnp.arange(count, dtype=jnp.int32)

    def draw(step: Array, picks: Array) -> Array:
        """A step of Floyd's algorithm, which takes the last candidate in place of a repeat."""
        last = jnp.maximum(degrees - count, 0) + step
        pick = jax.random.randint(jax.random.fold_in(key, step), last.shape, 0, last + 1, jnp.int32)
        is_taken = (picks == pick[:, None]).any(1)
        return picks.at[:, step].set(jnp.where(is_taken, last, pick))

    picks = jnp.full((len(nodes), count), -1, jnp.int32)
    if count:
        picks = jnp.sort(lax.fori_loop(jnp.int32(0), jnp.int32(count), draw, picks), 1)
    found = take(columns, (take(starts, nodes)[:, None] + picks).ravel()).reshape(picks.shape)
    return jnp.where(every[None] < degrees[:, None], found, n)
