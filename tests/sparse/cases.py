"""Random sparse matrices, and dense arithmetic to compare with."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np

from gradkit import sparse

KINDS = {"static": sparse.SparseTensor, "dynamic": sparse.DynamicTensor}


def random_indices(rng, shape, nnz):
    """Unsorted, with repeats and empty rows."""
    return (rng.random((nnz, len(shape))) ** 2 * shape).astype(int)


def one_hot(indices, shape):
    """(nnz, *shape): where each entry lies. It is all zeros for an index out of range."""
    hot = np.zeros((len(indices), *shape), np.float32)
    for entry, index in enumerate(np.asarray(indices).tolist()):
        if all(0 <= i < n for i, n in zip(index, shape, strict=True)):
            hot[(entry, *index)] = 1
    return hot


def dense(indices, values, shape):
    return jnp.tensordot(values, one_hot(indices, shape).astype(values.dtype), 1)


def densified(tree):
    """`tree` with each of its tensors made dense."""

    def is_sparse(node):
        return hasattr(node, "todense")

    return jax.tree.map(lambda x: x.todense() if is_sparse(x) else x, tree, is_leaf=is_sparse)


def padded(indices, values, shape):
    """A `DynamicTensor` with padding and a negative index, whose NaN values must reach nothing."""
    bad = np.array([shape, (-1,) * len(shape)], np.int32)
    fill = np.nan if jnp.issubdtype(values.dtype, jnp.inexact) else 1
    leaves = jnp.concatenate([indices, bad]), jnp.pad(values, (0, 2), constant_values=fill)
    return sparse.DynamicTensor.tree_unflatten(tuple(shape), leaves)


HOSTILE_KINDS = {"static": sparse.SparseTensor, "dynamic": padded}


@contextmanager
def compilations():
    """A list that gets an item for each program that XLA compiles."""
    events, active = [], [True]

    def listen(event, *_, **__):
        if active and event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    active.clear()
