"""Connect the methods of the tensor classes to the functions that implement them.

The ops import the classes, so the classes cannot import the ops. Each method is declared on its
class, with its signature and docstring, and calls a function in the class's `_operators` table.
Importing this module fills in the tables, which `gradkit.sparse` does before anyone can use them.
"""

from types import SimpleNamespace
from typing import Any

from jax import Array

from gradkit.sparse._io import to_bcoo, to_csr, to_scipy
from gradkit.sparse._matmul import dense_times_sparse, sparse_times_dense, sparse_times_sparse
from gradkit.sparse._ops import (
    absolute,
    astype,
    coalesce,
    diagonal,
    divide_by_dense,
    extreme,
    getitem,
    mean,
    plus_dense,
    plus_sparse,
    power,
    reorder,
    reshape,
    sum_over_axes,
    times_dense,
    times_sparse,
    todense,
    transpose,
)
from gradkit.sparse._row_grad import add_rows, coalesce_rows, rows_to_dense
from gradkit.sparse._rows import RowTensor
from gradkit.sparse._tensor import Tensor


def _add(tensor: Tensor, other: Any, symbol: str, reflected: bool = False) -> Tensor | Array:
    if isinstance(other, Tensor):
        return plus_sparse(tensor, other, symbol)
    if type(other) is int and other == 0:  # the built-in `sum` starts from 0
        return -tensor if reflected and symbol == "-" else tensor
    return plus_dense(tensor, other, symbol, reflected)


def _multiply(tensor: Tensor, other: Any) -> Tensor:
    return times_sparse(tensor, other) if isinstance(other, Tensor) else times_dense(tensor, other)


def _matmul(matrix: Tensor, other: Any) -> Tensor | Array:
    if isinstance(other, Tensor):
        return sparse_times_sparse(matrix, other)
    return sparse_times_dense(matrix, other)


Tensor._operators = SimpleNamespace(
    absolute=absolute,
    add=_add,
    astype=astype,
    coalesce=coalesce,
    diagonal=diagonal,
    divide=divide_by_dense,
    extreme=extreme,
    getitem=getitem,
    matmul=_matmul,
    mean=mean,
    multiply=_multiply,
    power=power,
    reorder=reorder,
    reshape=reshape,
    rmatmul=dense_times_sparse,
    sum=sum_over_axes,
    to_bcoo=to_bcoo,
    to_csr=to_csr,
    to_scipy=to_scipy,
    todense=todense,
    transpose=transpose,
)
RowTensor._operators = SimpleNamespace(add=add_rows, coalesce=coalesce_rows, todense=rows_to_dense)
