"""The ops that `jax.custom_vjp` carries refuse forward mode, and say what to do."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import gradkit as gk
from gradkit import sparse
from tests.helpers import REMAT3_ALONE, REMAT3_AND_CUSTOM_VJP3, assert_close

INDICES, V = [[0, 0], [1, 1]], jnp.array([2.0, 3.0])
CALLS = {
    "MakeSparseTensor": lambda v: sparse.make_sparse_tensor(INDICES, v, (2, 2)) @ jnp.ones(2),
    "SparseTensorGetValues": lambda v: sparse.get_values(sparse.DynamicTensor(INDICES, v, (2, 2))),
    "SparseToDense": lambda v: sparse.sparse_to_dense(INDICES, v, (2, 2)).sum(1),
}
FORWARD = {
    "jvp": lambda f: jax.jvp(f, (V,), (V,)),
    "jacfwd": lambda f: jax.jacfwd(f)(V),
    "jit of jvp": lambda f: jax.jit(lambda v: jax.jvp(f, (v,), (v,)))(V),
    "jacfwd of jit": lambda f: jax.jacfwd(jax.jit(f))(V),
    "twice": lambda f: jax.jit(jax.jacfwd(jax.jacfwd(f)))(V),
    "scan": lambda f: jax.jvp(
        lambda v: lax.scan(lambda c, _: (f(c), 0), v, length=2)[0], (V,), (V,)
    ),
    "linearize": lambda f: jax.linearize(f, V)[1](V),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("run", FORWARD.values(), ids=FORWARD.keys())
def test_the_error_names_a_remedy_that_works(name, run):
    def f(v):
        return CALLS[name](v) ** 2

    message = "custom_vjp" if REMAT3_AND_CUSTOM_VJP3 else f"{name}.*gk.forward_mode"
    with pytest.raises(TypeError, match=message):
        run(f)
    assert_close(run(gk.forward_mode(f)), run(lambda v: v**2))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.long
def test_hessian_needs_no_remedy(name):
    def f(v):
        return (CALLS[name](v) ** 3).sum()

    inner = f if REMAT3_ALONE else jax.checkpoint(f)
    for hessian in (jax.hessian(f), jax.jit(jax.hessian(jax.jit(inner)))):
        assert_close(hessian(V), jnp.diag(6 * V))


def test_forward_mode_in_one_argument_over_reverse_mode_in_another():
    def f(values, default):
        return sparse.sparse_to_dense(INDICES, values, (2, 2), default).sum() ** 2

    for g in (f, jax.jit(f)):
        assert_close(jax.jacfwd(jax.grad(g), 1)(V, 1.0), jnp.full(2, 4.0))
