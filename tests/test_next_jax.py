"""The flags that replace `checkpoint`, `custom_vjp` and `custom_jvp` change no result.

Each case is compared with a formula or with plain JAX. CI also runs a part of all other tests with
each flag set from the start. For `jax_scan3`, see tests/recurrence/test_scan3.py.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from gradkit import external, nn, sparse
from gradkit.recurrence._schedule import _accelerators
from tests.helpers import assert_close, normal

FLAGS = ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"]
RNG = np.random.default_rng(0)
W, XS, X = normal(RNG, 64, 64, scale=0.1), normal(RNG, 12, 2, 64), jnp.array([0.3, 1.8, -2.6])


@pytest.fixture(autouse=True, params=[*FLAGS, "all"])
def flags(request):
    if not set(FLAGS) <= set(jax.config.values):
        pytest.skip("needs a newer jax")
    before = {flag: jax.config.values[flag] for flag in FLAGS}
    for flag in FLAGS:
        jax.config.update(flag, request.param in (flag, "all"))
    yield
    for flag, value in before.items():
        jax.config.update(flag, value)


def with_jvp():
    """sin, with a slope of 3."""
    fn = jax.custom_jvp(lambda x: jnp.sin(x))
    fn.defjvp(lambda primals, tangents: (fn(*primals), 3 * tangents[0]))
    return fn


def with_vjp():
    """sin, with a slope of 3."""
    fn = jax.custom_vjp(lambda x: jnp.sin(x))
    fn.defvjp(lambda x: (fn(x), None), lambda _, dout: (3 * dout,))
    return fn


def with_bprop():
    """sin, with a slope of 3."""
    fn = gk.op(lambda x: jnp.sin(x), name="sine")
    fn.def_bprop(lambda x, out, dout: (3 * dout,), surrogate=True)
    return fn


PLACES = {
    "plain": lambda f: f,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: jax.jit(jax.vmap(jax.checkpoint(f))),
    "scan": lambda f: lambda x: gk.scan(jax.checkpoint(lambda c, row: (c, f(row))), 0, x)[1],
}
RULED = pytest.mark.parametrize("make", [with_jvp, with_vjp, with_bprop])
PLACED = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)


def slopes(fn):
    return jax.grad(lambda x: fn(x).sum())(X)


def test_the_flags_take_effect():
    for flag, fn in zip(FLAGS, [jax.checkpoint(jnp.sin), with_vjp(), with_jvp()], strict=True):
        eqn = jax.make_jaxpr(lambda x, fn=fn: fn(x))(X).eqns[0]
        assert (eqn.primitive.name == "call_hi_primitive") == jax.config.values[flag]


@RULED
@PLACED
def test_override(make, place):
    fn = make()
    replaced = gk.override(place(fn), {fn: lambda x, out, dout: (x * dout,)})
    assert_close(slopes(place(fn)), jnp.full(3, 3.0))
    assert_close((replaced(X), slopes(replaced)), (jnp.sin(X), X))


@PLACED
def test_override_reaches_every_call_of_a_primitive(place):
    def twice(x):
        return jnp.round(x) + place(lambda x: jnp.round(x))(x)

    straight = gk.override(twice, {jnp.round: lambda x, out, dout: (dout,)})
    assert_close(slopes(straight), jnp.full(3, 2.0))


@RULED
@PLACED
def test_forward_mode(make, place):
    assert_close(jax.jacfwd(gk.forward_mode(place(make())))(X), 3 * jnp.eye(3))


@RULED
@PLACED
def test_grad_flow(make, place):
    fn = make()
    flow = gk.grad_flow(lambda x: place(lambda x: fn(gk.tap(x, "inner")))(gk.tap(x, "x")).sum())(X)
    assert_close(dict(flow), {"inner": jnp.full(3, 3.0), "x": jnp.full(3, 3.0)})


@RULED
@PLACED
def test_find_nan(make, place):
    fn = make()

    def root(x):
        return fn(jnp.sqrt(x - x))

    report = gk.find_nan(lambda x: place(root)(x).sum(), X)
    assert "backward" in str(report)
    assert "jnp.sqrt(x - x)" in str(report)


@RULED
def test_check_grad(make):
    assert gk.check_grad(jax.checkpoint(make()), X).status == "fail"
    assert gk.check_grad(jax.checkpoint(nn.sigmoid), X).status == "pass"


@pytest.mark.against_lax_scan
@RULED
@pytest.mark.parametrize("options", [{}, {"checkpoint": 4}], ids=["plain", "checkpoint"])
def test_a_split_scan(make, options, monkeypatch):
    monkeypatch.setattr(_accelerators, "_CLEARLY_LESS", np.inf)  # these loops are too short to gain
    fn = make()

    def loss(scan, w):
        def step(h, x):
            h = jax.checkpoint(lambda z: jax.nn.relu(fn(z)))(x @ w + h @ w)
            return h, h

        return (scan(step, XS[0], XS)[1] ** 2).sum()

    ours = jax.value_and_grad(partial(loss, partial(gk.scan, **options)))
    assert "in blocks of" in gk.recurrence.explain(ours, W, platform="gpu")
    assert_close(jax.jit(ours)(W), jax.value_and_grad(partial(loss, lax.scan))(W))


@pytest.mark.default_xla
@pytest.mark.parametrize("where", ["option", "step"])
def test_a_checkpoint_in_a_scan_saves_memory(where):
    def layers(h):
        for _ in range(8):
            h = jnp.sin(h * h)
        return h

    def temporaries(saving):
        update = jax.checkpoint(layers) if saving and where == "step" else layers
        options = {"checkpoint": 20} if saving and where == "option" else {}

        def loss(h):
            return gk.scan(lambda h, _: (update(h), None), h, length=400, **options)[0].sum()

        return jax.jit(jax.grad(loss)).lower(W).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(True) < 0.2 * temporaries(False)


def test_a_hessian_through_a_checkpoint_is_refused_only_where_jax_refuses_it():
    def hessian(fn):
        return jax.hessian(lambda x: jax.checkpoint(fn)(x) ** 2)(0.5)

    exact = gk.op(lambda x: jnp.sin(x), name="sine")
    exact.def_bprop(lambda x, out, dout: (dout * jnp.cos(x),))
    plain = jax.custom_vjp(lambda x: jnp.sin(x))
    plain.defvjp(lambda x: (jnp.sin(x), x), lambda x, dout: (dout * jnp.cos(x),))
    assert_close(hessian(gk.forward_mode(exact)), hessian(jnp.sin))
    for fn in (plain, exact):
        if jax.config.jax_remat3 and not jax.config.jax_custom_vjp3:
            with pytest.raises(TypeError, match="custom_vjp"):
                hessian(fn)
        else:
            assert_close(hessian(fn), hessian(jnp.sin))


@PLACED
def test_row_gradients(place):
    ids = jnp.array([7, 3, 7])

    def loss(table):
        return place(lambda i: jax.nn.relu(table[i]) ** 2)(ids).sum()

    rows = sparse.value_and_row_grad(loss)(W)[1]
    assert isinstance(rows, sparse.RowTensor)
    assert_close(rows.todense(), jax.grad(loss)(W))


def test_row_gradients_of_a_gradient_penalty():
    def loss(table):
        inner = jax.checkpoint(lambda x: jnp.sin(table[jnp.array([7, 3, 7])] * x).sum())
        return jax.grad(inner)(2.0) ** 2

    rows = sparse.value_and_row_grad(loss)(W)[1]
    assert isinstance(rows, sparse.RowTensor)
    assert_close(rows.todense(), jax.grad(loss)(W))


def test_a_sparse_product():
    indices = np.array([[0, 1], [2, 0], [2, 2]])

    def loss(to_matrix, values):
        return jnp.sum(jax.checkpoint(lambda v: to_matrix(v) @ W[:3])(values) ** 2)

    ours = partial(loss, lambda v: sparse.SparseTensor(indices, v, (3, 3)))
    dense = partial(loss, lambda v: jnp.zeros((3, 3)).at[*indices.T].set(v))
    assert_close(jax.grad(ours)(X), jax.grad(dense)(X))


@PLACED
def test_a_host_function(place):
    sine = external.function(lambda x: np.sin(x), lambda x, out, dout: (dout * np.cos(x),))
    assert_close(slopes(place(sine)), jnp.cos(X))
