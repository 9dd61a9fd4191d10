"""The product of two sparse matrices (SpGEMM), whose pattern is worked out once on the host."""

from typing import Any

import numpy as np
from jax import Array

from gradkit._core import PyTree
from gradkit.sparse._matmul._filled import FilledProduct
from gradkit.sparse._matmul._listed import LEFT, RESULT, RIGHT, ListedProduct, listed_product
from gradkit.sparse._ops import (
    bilinear_op,
    operand,
    promoted,
    tensor_at,
    wide,
)
from gradkit.sparse._pattern import Pattern
from gradkit.sparse._tensor import Tensor

# A list of the multiplications may be this many times as long as the operands and the result.
_MULTIPLICATIONS_PER_ENTRY = 4
_SHORT_LIST = 2**16


def sparse_times_sparse(left: Tensor, right: Tensor) -> Any:
    """Implements `left @ right`."""
    left, right = promoted(operand(left, "A @ B", 2), operand(right, "A @ B", 2))
    if left.shape[1] != right.shape[0]:
        raise ValueError(
            f"A @ B: A has shape {left.shape}, so B must have {left.shape[1]} rows, but has shape "
            f"{right.shape}."
        )
    pattern = _plan(left, right).pattern
    return tensor_at(pattern, _matmul(left, right), pattern.shape)


@bilinear_op("sparse.matmul_sparse")
def _matmul(left: Tensor, right: Tensor) -> Array:
    """The product of two sparse matrices."""
    values = _plan(left, right).gradient(RESULT, wide(left.values), wide(right.values))
    return values.astype(left.dtype)


@_matmul.def_bprop
def _matmul_bprop(left: Tensor, right: Tensor, out: Array, dout: Array) -> PyTree:
    plan = _plan(left, right)
    return tuple(
        own.with_values(plan.gradient(role, wide(other.values), wide(dout)).astype(own.dtype))
        for role, own, other in ((LEFT, left, right), (RIGHT, right, left))
    )


def _plan(left: Tensor, right: Tensor) -> ListedProduct | FilledProduct:
    if left._pattern is None or right._pattern is None:
        raise TypeError(
            "A @ B needs both patterns to be known when tracing, since they decide how many "
            f"entries the result has, but got {left!r} and {right!r}. Use SparseTensors, or apply "
            "the matrices one at a time: A @ (B @ x)."
        )
    return left._pattern.derived_with(right._pattern, _pair_up)


def _pair_up(first: Pattern, second: Pattern) -> ListedProduct | FilledProduct:
    """The way to multiply matrices with these patterns, in memory that follows their entries."""
    inner, outer = first.indices[:, 1], np.sort(second.indices[:, 0])
    count = (np.searchsorted(outer, inner, "right") - np.searchsorted(outer, inner)).sum()
    if count > max(_SHORT_LIST, _MULTIPLICATIONS_PER_ENTRY * (len(inner) + len(outer))):
        filled = FilledProduct(first, second)
        if count > _MULTIPLICATIONS_PER_ENTRY * sum(map(len, filled.indices)):
            return filled
    return listed_product(first, second)
