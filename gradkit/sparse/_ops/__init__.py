"""The ops on sparse tensors other than matrix products, and the helpers that all ops share.

Most ops come in two parts. A plain function checks the arguments and works out the positions of the
result: once, with NumPy, for a `SparseTensor`, and as part of the program for a `DynamicTensor`. It
then calls a registered op, which computes only the values and holds the derivative rules.
"""

from gradkit.sparse._ops._broadcast import divide_by_dense, gather, plus_dense, times_dense
from gradkit.sparse._ops._construct import (
    get_dense_shape,
    get_indices,
    get_values,
    make_sparse_tensor,
    sparse_to_dense,
    todense,
)
from gradkit.sparse._ops._coordinates import (
    cast,
    coordinates,
    dense_operand,
    is_valid,
    operand,
    tensor_at,
    without_padding,
)
from gradkit.sparse._ops._elementwise import plus_sparse, promoted, times_sparse
from gradkit.sparse._ops._entries import assembled, find_entries, numpy_for, positions
from gradkit.sparse._ops._gather_scatter import (
    lowest,
    masked,
    matching_pairs,
    padding,
    row_major_order_on_host,
    segment_sum,
    summing_dtype,
    take,
    unfoldable,
    unique_on_host,
    unique_rows,
    wide,
)
from gradkit.sparse._ops._linear import bilinear_op, linear_op
from gradkit.sparse._ops._lookup import getitem
from gradkit.sparse._ops._methods import absolute, astype, diagonal, extreme, mean, power, reshape
from gradkit.sparse._ops._rearrange import coalesce, fill_empty_rows, permuted, reorder, transpose
from gradkit.sparse._ops._reductions import softmax, sum_over_axes
from gradkit.sparse._ops._slicing import picked
from gradkit.sparse._ops._structure import block_diag, diags, eye, hstack, kron, tril, triu, vstack

__all__ = [
    "absolute",
    "assembled",
    "astype",
    "bilinear_op",
    "block_diag",
    "cast",
    "coalesce",
    "coordinates",
    "dense_operand",
    "diagonal",
    "diags",
    "divide_by_dense",
    "extreme",
    "eye",
    "fill_empty_rows",
    "find_entries",
    "gather",
    "get_dense_shape",
    "get_indices",
    "get_values",
    "getitem",
    "hstack",
    "is_valid",
    "kron",
    "linear_op",
    "lowest",
    "make_sparse_tensor",
    "masked",
    "matching_pairs",
    "mean",
    "numpy_for",
    "operand",
    "padding",
    "permuted",
    "picked",
    "plus_dense",
    "plus_sparse",
    "positions",
    "power",
    "promoted",
    "reorder",
    "reshape",
    "row_major_order_on_host",
    "segment_sum",
    "softmax",
    "sparse_to_dense",
    "sum_over_axes",
    "summing_dtype",
    "take",
    "tensor_at",
    "times_dense",
    "times_sparse",
    "todense",
    "transpose",
    "tril",
    "triu",
    "unfoldable",
    "unique_on_host",
    "unique_rows",
    "vstack",
    "wide",
    "without_padding",
]
