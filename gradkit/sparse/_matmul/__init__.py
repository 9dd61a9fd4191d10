"""Matrix products with a sparse operand: SpMM, SDDMM, SpGEMM and segment sums."""

from gradkit.sparse._matmul._aggregate import aggregate, aggregate_edges, gather_edges
from gradkit.sparse._matmul._extrema import FEATURES
from gradkit.sparse._matmul._primitives import Entries, spmm, unpack
from gradkit.sparse._matmul._products import (
    dense_times_sparse,
    entries_of,
    sampled_matmul,
    sparse_times_dense,
)
from gradkit.sparse._matmul._segments import segment_reduce
from gradkit.sparse._matmul._spgemm import sparse_times_sparse

__all__ = [
    "FEATURES",
    "Entries",
    "aggregate",
    "aggregate_edges",
    "dense_times_sparse",
    "entries_of",
    "gather_edges",
    "sampled_matmul",
    "segment_reduce",
    "sparse_times_dense",
    "sparse_times_sparse",
    "spmm",
    "unpack",
]
