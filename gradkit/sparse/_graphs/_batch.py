"""Join small graphs into one of a fixed size. This runs on the host, and compiles nothing."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from gradkit._core import PyTree
from gradkit.sparse._checks import is_traced, static_integer
from gradkit.sparse._tensor import DynamicTensor, Tensor, checked_tensor, in_range


class GraphBatch(NamedTuple):
    """Several graphs as one, whose padding nodes and padding edges come last.

    Attributes:
        adjacency: A block diagonal `DynamicTensor` (num_nodes, num_nodes).
        nodes: The features of the nodes, (num_nodes, ...), with zeros for padding.
        edges: The features of the edges, (nnz, ...), in the order of `adjacency.values`.
        graph_ids: (num_nodes,), the graph of each node. For padding it is `num_graphs`.
        membership: A `DynamicTensor` (num_graphs, num_nodes) with an entry of 1 for each real node,
            so that `aggregate(membership, h, mode)` pools the nodes of each graph.
    """

    adjacency: DynamicTensor
    nodes: PyTree
    edges: PyTree
    graph_ids: Array
    membership: DynamicTensor


def batch_graphs(
    graphs: Iterable[Tensor],
    nodes: Sequence[PyTree] | None = None,
    edges: Sequence[PyTree] | None = None,
    *,
    num_nodes: int | None = None,
    nnz: int | None = None,
    num_graphs: int | None = None,
) -> GraphBatch:
    """Joins graphs into one, and pads it so that all batches share a compiled program.

    Args:
        graphs: Square sparse matrices, which cannot be traced.
        nodes: For each graph, an array (its nodes, ...) of features, or a pytree of such arrays.
        edges: Likewise, with a row for each of the graph's entries.
        num_nodes, nnz, num_graphs: The numbers of nodes, edges and graphs to pad to. By default
            there is no padding. It is an error if the graphs do not fit.

    Example:
        >>> pair, single = gk.sparse.from_dense([[0, 1], [1, 0]]), gk.sparse.from_dense([[1]])
        >>> features = [jnp.array([1.0, 3.0]), jnp.array([5.0])]
        >>> batch = gk.sparse.batch_graphs([pair, single], features, num_nodes=4, nnz=8)
        >>> print(batch.graph_ids, gk.sparse.aggregate(batch.membership, batch.nodes, "mean"))
        [0 0 1 2] [2. 5.]
    """
    graphs = [checked_tensor(graph, "batch_graphs", 2) for graph in graphs]
    if is_traced((graphs, nodes, edges)):
        raise TypeError(
            "batch_graphs prepares data on the host, but got traced values. Call it outside the "
            "transform, or use sparse.block_diag."
        )
    if not graphs or any(graph.shape[0] != graph.shape[1] for graph in graphs):
        shapes = [graph.shape for graph in graphs]
        raise ValueError(
            f"batch_graphs takes one or more square matrices, but got shapes {shapes}."
        )
    sizes, counts = [graph.shape[0] for graph in graphs], [graph.nnz for graph in graphs]
    indices = [np.asarray(graph.indices) for graph in graphs]
    kept = np.concatenate([in_range(i, g.shape) for i, g in zip(indices, graphs, strict=True)])
    num_nodes = _room("num_nodes", num_nodes, sum(sizes), "nodes")
    nnz = _room("nnz", nnz, int(kept.sum()), "edges")
    num_graphs = _room("num_graphs", num_graphs, len(graphs), "graphs")

    shifts = np.repeat(np.cumsum(sizes) - sizes, counts)[:, None]
    values = _joined([graph.values for graph in graphs], counts, "values")[kept]
    joined = (np.concatenate(indices) + shifts)[kept]
    ids = np.repeat(np.arange(len(graphs), dtype=np.int32), sizes)
    members = np.stack([ids, np.arange(len(ids))], 1)
    return GraphBatch(
        DynamicTensor(joined, values, (num_nodes, num_nodes), nnz=nnz),
        jax.tree.map(lambda x: _padded(x, num_nodes), _joined(nodes, sizes, "nodes")),
        jax.tree.map(lambda x: _padded(x[kept], nnz), _joined(edges, counts, "edges")),
        _padded(ids, num_nodes, num_graphs),
        DynamicTensor(members, np.ones(len(ids), bool), (num_graphs, num_nodes), nnz=num_nodes),
    )


def _room(name: str, given: Any, needed: int, things: str) -> int:
    if given is not None and static_integer(given, name) < needed:
        raise ValueError(
            f"{name} is {given}, but there are {needed} {things}. Raise it, or batch fewer graphs."
        )
    return needed if given is None else int(given)


def _joined(features: Sequence[PyTree] | None, lengths: list[int], name: str) -> PyTree:
    if features is None:
        return None
    if len(features) != len(lengths):
        raise ValueError(f"There are {len(lengths)} graphs, but {name} has {len(features)} items.")

    def join(*arrays: Any) -> np.ndarray:
        for k, (array, length) in enumerate(zip(arrays, lengths, strict=True)):
            if np.shape(array)[:1] != (length,):
                raise ValueError(
                    f"Graph {k} has {length} {name}, but {name}[{k}] has shape {np.shape(array)}."
                )
        return np.concatenate(arrays)

    return jax.tree.map(join, *features, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))


def _padded(array: np.ndarray, length: int, fill: int = 0) -> Array:
    padding = np.full((length - len(array), *array.shape[1:]), fill, array.dtype)
    return jax.device_put(np.concatenate([array, padding]))
