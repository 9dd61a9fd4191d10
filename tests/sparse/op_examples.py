"""For each registered sparse op, a small and smooth call that goes through it.

An example gives `(fn, args)`. The arguments and the result are float arrays or `SparseTensor`s.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import gradkit as gk
from gradkit import sparse

SHAPE = (4, 5)
# Unsorted, with a repeat and an empty row.
INDICES = np.array([[2, 1], [0, 3], [3, 4], [0, 0], [2, 1], [2, 4]])
OTHER_INDICES = np.array([[0, 3], [1, 1], [2, 1], [3, 0]])


def array(*shape):
    """Between 0.5 and 1.5, so that it is safe to divide by."""
    return jnp.asarray(np.random.default_rng(shape).uniform(0.5, 1.5, shape), jnp.float32)


def example(fn, *kinds):
    """An argument is an array of a shape, or a tensor at some indices."""

    def argument(kind):
        if isinstance(kind, tuple):
            return array(*kind)
        return sparse.SparseTensor(kind, array(len(kind)), SHAPE)

    return lambda: (fn, tuple(map(argument, kinds)))


def by_indices(values):
    return values * sparse.get_indices(sparse.DynamicTensor(INDICES, values, SHAPE))[:, 1]


def by_shape(a):
    return a.values * gk.registry()["SparseTensorGetDenseShape"](a)[0]


def filled_dense(values, default):
    return sparse.sparse_to_dense(INDICES, values, SHAPE, default)


A, B, VALUES = INDICES, OTHER_INDICES, (len(INDICES),)
EXAMPLES: dict[str, Callable[[], tuple[Callable[..., Any], tuple[Any, ...]]]] = {
    "MakeSparseTensor": example(lambda v: sparse.make_sparse_tensor(INDICES, v, SHAPE), VALUES),
    "SparseTensorGetValues": example(sparse.get_values, A),
    "SparseTensorGetIndices": example(by_indices, VALUES),
    "SparseTensorGetDenseShape": example(by_shape, A),
    "SparseToDense": example(filled_dense, VALUES, ()),
    "sparse.matmul": example(lambda a, x: a @ x, A, (5, 3)),
    "sparse.sampled_matmul": example(sparse.sampled_matmul, A, (4, 3), (3, 5)),
    "sparse.matmul_sparse": example(lambda a, b: a @ b.T, A, B),
    "sparse.add": example(lambda a, b: a + b, A, B),
    "sparse.add_dense": example(lambda a, x: a + x, A, (5,)),
    "sparse.multiply": example(lambda a, x: a * x, A, (4, 1)),
    "sparse.multiply_sparse": example(lambda a, b: a * b, A, B),
    "sparse.divide": example(lambda a, x: a / x, A, SHAPE),
    "sparse.gather": example(sparse.gather, A, (5,)),
    "sparse.sum": example(lambda a: a.sum(1), A),
    "sparse.softmax": example(sparse.softmax, A),
    "sparse.transpose": example(lambda a: a.T, A),
    "sparse.slice": example(lambda a: a[1:, 1:4], A),
    "sparse.reorder": example(lambda a: a.reorder(), A),
    "sparse.coalesce": example(lambda a: a.coalesce(), A),
    "sparse.fill_empty_rows": example(sparse.fill_empty_rows, A, ()),
    "sparse.segment_reduce": example(
        partial(sparse.segment_reduce, indices=A[:, 1], segment_ids=A[:, 0], mode="sqrtn"), (5, 3)
    ),
}
