"""Prepare graphs for a network: normalise them, batch them, and sample from them.

A graph is a sparse matrix, whose entry at (i, j) is an edge from node j to node i.
"""

from gradkit.sparse._graphs._adjacency import add_self_loops, normalize
from gradkit.sparse._graphs._batch import GraphBatch, batch_graphs
from gradkit.sparse._graphs._sampling import sample_neighbors, subgraph

__all__ = [
    "GraphBatch",
    "add_self_loops",
    "batch_graphs",
    "normalize",
    "sample_neighbors",
    "subgraph",
]
