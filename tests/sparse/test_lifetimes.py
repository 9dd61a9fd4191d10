"""Nothing keeps a pattern once its tensors are dropped."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradkit import sparse
from gradkit.sparse._pattern import _in_use


def products(a, x):
    return (x.T @ a @ (a @ x)).sum() + sparse.sampled_matmul(a, x, x.T).sum()


def others(a, x):
    b = sparse.make_sparse_tensor(a.indices, sparse.get_values(a), a.shape)
    return sparse.softmax(a @ b + b.T)[1:].todense().sum()


USES = {
    "grad": lambda a, x: jax.grad(products, (0, 1))(a, x),
    "jit": lambda a, x: jax.jit(jax.grad(lambda x: products(a, x) + others(a * x[0, 0], x)))(x),
    "rows": lambda a, x: sparse.value_and_row_grad(lambda x: (a @ x).sum())(x),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.long
def test_patterns_are_freed(name):
    gc.collect()
    before = set(_in_use.keys())
    a = sparse.from_dense(np.eye(7, k=1 + list(USES).index(name), dtype=np.float32))
    indices = weakref.ref(a.indices)
    USES[name](a, jnp.ones((7, 2)))
    del a
    gc.collect()
    assert indices() is None and set(_in_use.keys()) <= before


def test_a_pullback_keeps_the_pattern_that_it_needs():
    pullback = jax.vjp(lambda x: sparse.from_dense([[0, 2.0], [3.0, 0]]) @ x, jnp.ones(2))[1]
    gc.collect()
    assert pullback(jnp.array([1.0, 10.0]))[0].tolist() == [30, 2]
