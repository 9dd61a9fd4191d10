"""`gk.plain_jax` keeps values and derivatives, and leaves none of gradkit's primitives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradkit as gk
from gradkit import external, nn, sparse, surrogate
from gradkit._jaxpr import is_own, nested
from gradkit.sparse._matmul import _spgemm
from tests.helpers import assert_close, score

N = 6
X = np.linspace(-1, 1.5, N, dtype="f")  # one of them is at relu's kink
INDICES = np.array([[3, 2], [0, 1], [1, 0], [0, 0], [5, 4], [3, 5], [0, 1]])


def matrix(x, make=sparse.SparseTensor):
    return make(INDICES, jnp.cos(x[INDICES[:, 0]]), (N, N))


def cube(x):
    op = gk.op(lambda x: x**3, name="cube")
    op.def_bprop(lambda x, out, dout: (3 * x**2 * dout,))
    return op(x)


@jax.custom_jvp
def foreign(x):
    return 2 * nn.sigmoid(2 * x)


foreign.defjvp(lambda primals, tangents: (foreign(*primals), tangents[0] / jnp.cosh(*primals) ** 2))


def step(h, x):
    return nn.sigmoid(h * x) + surrogate.spike(h) ** 2, None


FUNCTIONS = {
    "ops": lambda x: nn.relu(x) + jax.vmap(cube)(x) * jax.checkpoint(nn.sigmoid)(jnp.roll(x, 1)),
    "surrogate in a scan": lambda x: gk.scan(step, x, jnp.stack([x, x]))[0],
    "products": lambda x: matrix(x) @ x + x @ matrix(x, sparse.DynamicTensor),
    "maximum": lambda x: sparse.aggregate(matrix(x), x),
    "sparse @ sparse": lambda x: (matrix(x) @ matrix(x).T).sum(1),
}


def own_primitives(fn):
    return [path[-1].primitive for path in nested(jax.make_jaxpr(fn)(X).eqns) if is_own(path[-1])]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_two_derivatives(name, monkeypatch):
    monkeypatch.setattr(_spgemm, "_SHORT_LIST", 0)
    monkeypatch.setattr(_spgemm, "_MULTIPLICATIONS_PER_ENTRY", 0)

    def derived(fn):
        return lambda x: jax.jvp(jax.value_and_grad(lambda x: score(fn(x))), (x,), (x + 2,))

    fn, plain = gk.forward_mode(FUNCTIONS[name]), gk.plain_jax(FUNCTIONS[name])
    assert own_primitives(fn) and not own_primitives(derived(plain))
    assert not own_primitives(gk.plain_jax(derived(fn)))
    assert_close(jax.jit(derived(plain))(X), jax.jit(derived(fn))(X))


@pytest.mark.long
def test_inside_while_loops_solves_and_other_rules():
    def fn(x):
        grown = gk.while_loop(lambda y: nn.relu(y).sum() < 20, lambda y: 2 * y, x)
        return sparse.solve(matrix(x) + 9 * sparse.eye(N), grown, method="bicgstab")

    plain = gk.plain_jax(fn)
    assert not own_primitives(plain)
    assert_close(*(jax.jit(lambda x, f=f: jax.jvp(f, (x,), (x,)))(X) for f in (plain, fn)))
    if not jax.config.values.get("jax_custom_jvp3"):
        assert own_primitives(foreign) and not own_primitives(gk.plain_jax(foreign))


def test_what_has_no_plain_form_is_an_error():
    with pytest.raises(NotImplementedError, match=r"sparse.solve, which is called at .*plain_jax"):
        gk.plain_jax(lambda x: sparse.solve(sparse.eye(N), x))(X)
    with pytest.raises(NotImplementedError, match="has no form in JAX's own primitives"):
        gk.plain_jax(external.function(np.sin, lambda x, out, dout: (dout * np.cos(x),)))(X)
    with pytest.raises(TypeError, match="not linear in dout"):
        gk.plain_jax(lambda x: surrogate.clip_gradient(x, 1.0))(X)


@pytest.mark.rank_promotion
@pytest.mark.parametrize("name", FUNCTIONS)
def test_asdex_finds_sparse_jacobians_and_hessians(name):
    asdex = pytest.importorskip("asdex")
    fn = FUNCTIONS[name]
    jacobian = asdex.jacobian(gk.plain_jax(fn), X)(X)
    assert jacobian.nse < N * N / 2
    assert_close(jacobian.todense(), jax.jit(jax.jacrev(fn))(X))
    if name in ("ops", "products"):
        hessian = asdex.hessian(gk.plain_jax(lambda x: score(fn(x))), X)(X)
        assert hessian.nse < N * N
        assert_close(hessian.todense(), jax.jit(jax.hessian(lambda x: score(fn(x))))(X))
