"""Sparse tensors whose gradients are sparse too.

A `SparseTensor` has a fixed pattern of positions and can be a trainable parameter. A
`DynamicTensor` has positions that may change from call to call of one compiled program. A
`RowTensor` holds some rows of an array, such as the gradient of an embedding table that
`value_and_row_grad` returns and a `lazy` optimiser applies.
"""

from gradkit.sparse import _old_paths, _operators  # noqa: F401  (imported for their effects)
from gradkit.sparse._graphs import (
    GraphBatch,
    add_self_loops,
    batch_graphs,
    normalize,
    sample_neighbors,
    subgraph,
)
from gradkit.sparse._io import from_bcoo, from_csr, from_dense, from_scipy, load, save
from gradkit.sparse._matmul import (
    aggregate,
    aggregate_edges,
    gather_edges,
    sampled_matmul,
    segment_reduce,
)
from gradkit.sparse._ops import (
    block_diag,
    diags,
    eye,
    fill_empty_rows,
    gather,
    get_dense_shape,
    get_indices,
    get_values,
    hstack,
    kron,
    make_sparse_tensor,
    softmax,
    sparse_to_dense,
    tril,
    triu,
    vstack,
)
from gradkit.sparse._pruning import grow, grow_random, prune, random, remap_state, values_only
from gradkit.sparse._row_grad import lazy, value_and_row_grad
from gradkit.sparse._row_grad import put_rows as _put_rows  # noqa: F401
from gradkit.sparse._row_grad import take_rows as _take_rows  # noqa: F401
from gradkit.sparse._rows import RowTensor
from gradkit.sparse._rows import is_rows as _is_rows  # noqa: F401
from gradkit.sparse._solve import solve
from gradkit.sparse._tensor import DynamicTensor, SparseTensor, Tensor

__all__ = [
    "DynamicTensor",
    "GraphBatch",
    "RowTensor",
    "SparseTensor",
    "Tensor",
    "add_self_loops",
    "aggregate",
    "aggregate_edges",
    "batch_graphs",
    "block_diag",
    "diags",
    "eye",
    "fill_empty_rows",
    "from_bcoo",
    "from_csr",
    "from_dense",
    "from_scipy",
    "gather",
    "gather_edges",
    "get_dense_shape",
    "get_indices",
    "get_values",
    "grow",
    "grow_random",
    "hstack",
    "kron",
    "lazy",
    "load",
    "make_sparse_tensor",
    "normalize",
    "prune",
    "random",
    "remap_state",
    "sample_neighbors",
    "sampled_matmul",
    "save",
    "segment_reduce",
    "softmax",
    "solve",
    "sparse_to_dense",
    "subgraph",
    "tril",
    "triu",
    "value_and_row_grad",
    "values_only",
    "vstack",
]
