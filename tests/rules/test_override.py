"""`gk.override` against the same program written with `jax.custom_vjp` by hand."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from gradkit import nn, sparse
from tests.helpers import assert_close, normal, score

X = normal(np.random.default_rng(0), 4, 3, scale=2)


def rule(x, out, dout, **_):
    return (dout * (2 + jnp.cos(x) + out),)


def by_hand(fn, rule=rule):
    f = jax.custom_vjp(lambda x: fn(x))
    f.defvjp(lambda x: (f(x), (x, f(x))), lambda saved, dout: rule(*saved, dout))
    return f


def custom_vjp(slope):
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x), None), lambda _, dout: (slope * dout,))
    return f


def custom_jvp(slope):
    f = jax.custom_jvp(jnp.sin)
    f.defjvp(lambda xs, dxs: (jnp.sin(*xs), slope * dxs[0]))
    return f


TARGETS = {
    "op with both rules": nn.sigmoid,
    "op with a bprop": nn.relu.with_bprop(lambda x, out, dout: (dout,)),
    "relu": jax.nn.relu,
    "custom_vjp": custom_vjp(3.0),
    "round": jnp.round,
    "floor": jnp.floor,
}


def looped(scan, f, x, **options):
    return scan(lambda h, x: (f(h + x) / 2, h), x[0], x, **options)


PLACES = {
    "plain": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(lambda x: f(x) * x)(x),
    "vmap": lambda f, x: jax.vmap(jax.vmap(f), 1)(x),
    "scan": partial(looped, lax.scan, reverse=True),
    "gk.scan": partial(looped, gk.scan, truncate=2, checkpoint=2, mask=np.arange(4) != 1),
    "vmap of scan": lambda f, x: jax.vmap(partial(looped, gk.scan, f), 1)(x),
    "cond": lambda f, x: lax.cond(x.sum() != 0, f, jnp.cos, x),
    "checkpoint": lambda f, x: jax.checkpoint(lambda x: f(f(x)))(x),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES.keys())
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS.keys())
def test_reaches_each_target_in_each_place(target, place):
    swapped = gk.override(lambda x: score(place(target, x)), {target: rule})
    assert_close(
        jax.jit(jax.value_and_grad(swapped))(X),
        jax.jit(jax.value_and_grad(lambda x: score(place(by_hand(target), x))))(X),
    )


def test_the_function_and_its_caches_are_unaffected():
    inner = jax.jit(lambda x: jnp.sign(x) * x)
    slopes = [
        jax.grad(gk.override(inner, {jnp.sign: lambda x, out, dout, k=k: (k * dout,)}))(2.0)
        for k in (1.0, 5.0)
    ]
    assert (*slopes, jax.grad(inner)(2.0)) == (3, 11, 1)


def times(k):
    return lambda x, out, dout, **_: (k * dout,)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS.keys())
def test_overrides_nest_and_the_outermost_holds(target):
    inner = gk.override(lambda x: target(x) + jnp.ceil(x), {target: times(2), jnp.ceil: times(10)})
    assert jax.grad(gk.override(inner, {target: times(3)}))(0.5) == 13
    assert jax.grad(gk.override(inner, {jnp.ceil: times(20)}))(0.5) == 22


@pytest.mark.parametrize("target", [jnp.round, jnp.floor, jnp.sign, jnp.tanh])
def test_jaxs_own_uses_do_not_match(target):
    def own(x):
        nearest = jnp.quantile(x, 0.3, method="nearest")
        return (x // 0.7 + jnp.median(x) + nearest + jax.nn.gelu(x) + x % 0.3 + jnp.trunc(x)).sum()

    swapped = gk.override(lambda x: own(x) + target(x).sum(), {target: times(1)})
    assert_close(jax.grad(swapped)(X), jax.grad(own)(X) + 1)
    with pytest.raises(ValueError, match=r"does not occur.*median"):
        gk.override(own, {target: times(1)})(X)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS.keys())
def test_reaches_through_forward_mode(target):
    def f(x):
        return (jax.vmap(gk.forward_mode(target))(x) + target(x)).sum()

    assert_close(jax.grad(gk.override(f, {target: times(7)}))(X), jnp.full_like(X, 14))


def test_other_spellings_match():
    def f(x):
        return (
            x.round() + jnp.round(x, 1) + jnp.around(x) + lax.floor(x) + lax.map(jnp.floor, x)
        ).sum()

    swapped = gk.override(f, {jnp.round: times(1), jnp.floor: times(10)})
    assert_close(jax.grad(swapped)(X), jnp.full_like(X, 23))


@pytest.mark.parametrize("place", [lambda f: f, jax.jit, jax.vmap, lambda f: partial(lax.map, f)])
@pytest.mark.parametrize(
    "make", [custom_vjp, custom_jvp, lambda k: nn.sigmoid.with_bprop(times(k))]
)
def test_a_namesake_does_not_match(make, place):
    ours, other = make(1.0), make(10.0)
    swapped = gk.override(lambda x: place(lambda x: ours(x) + other(x))(x).sum(), {ours: times(2)})
    assert_close(jax.grad(swapped)(X), jnp.full_like(X, 12))


def test_an_ops_rule_sees_pytrees_attributes_and_single_examples():
    @gk.op
    def scale(params, x, *, power):
        return {"y": params["w"] * x**power}

    def bprop(params, x, out, dout, *, power):
        assert x.shape == (3,)
        return {"w": dout["y"].sum() * power}, None

    def loss(w, label):
        return jax.vmap(lambda x: scale({"w": w}, x, power=2))(X)["y"].sum(), label

    assert gk.override(loss, {"scale": bprop})(1.0, label="text")[1] == "text"
    assert jax.grad(lambda w: gk.override(loss, {"scale": bprop})(w, "text")[0])(1.0) == 24


def test_sparse_ops():
    a = sparse.make_sparse_tensor([[0, 1], [1, 1]], [1.0, 2.0], (2, 2))

    def doubled(indices, values, default, out, dout, *, dense_shape):
        return None, 2 * dout[tuple(indices.T)], None

    def f(a):
        return (
            a.todense() + sparse.sparse_to_dense(a.indices, a.values, a.shape) + a @ X[:2, :2]
        ).sum()

    rules = {"SparseToDense": doubled, "sparse.matmul": lambda *_: (None, None)}
    assert jax.grad(gk.override(f, rules))(a).values.tolist() == [4, 4]


@pytest.mark.parametrize("target", [nn.sigmoid, jnp.floor])
@pytest.mark.parametrize("place", ["vmap of scan", "cond", "checkpoint"])
def test_a_rule_may_close_over_a_traced_value(target, place):
    def swapped(k, x):
        return gk.override(lambda x: score(PLACES[place](target, x)), {target: times(k)})(x)

    want = jax.grad(lambda x: score(PLACES[place](by_hand(target, times(3.0)), x)))(X)
    assert_close(jax.jit(jax.grad(swapped, 1))(3.0, X), want)
    assert_close(jax.grad(jax.jit(swapped), 1)(3.0, X), want)


def test_gk_scan_is_still_split():
    swapped = gk.override(partial(looped, gk.scan, jnp.floor), {jnp.floor: rule})
    assert "gradkit_scan" in str(jax.make_jaxpr(swapped)(X))


@pytest.mark.parametrize("scan", [lax.scan, gk.scan])
def test_second_derivatives(scan):
    def f(x):
        return scan(lambda total, x: (total + jnp.round(x) ** 2, None), 0.0, x)[0]

    swapped = gk.override(f, {jnp.round: times(1)})
    assert_close(jax.jacrev(jax.grad(swapped))(X[0]), 2 * jnp.eye(3))
    assert_close(jax.hessian(gk.forward_mode(swapped))(X[0]), 2 * jnp.eye(3))
    with pytest.raises(TypeError, match="'round' has a surrogate bprop"):
        jax.hessian(swapped)(X[0])


def test_flax_and_equinox_models():
    linen, eqx = pytest.importorskip("flax.linen"), pytest.importorskip("equinox")

    def flax_gradient(activation, transform):
        model = linen.Sequential([linen.Dense(5), activation, linen.RNN(linen.SimpleCell(2))])
        params = model.init(jax.random.key(0), X)
        return jax.grad(transform(lambda params: score(model.apply(params, X))))(params)

    def equinox_gradient(activation, transform):
        model = eqx.nn.MLP(3, 2, 5, 2, activation, key=jax.random.key(0))
        loss = eqx.filter_jit(lambda model: score(jax.vmap(model)(X)))
        return jax.tree.leaves(eqx.filter_grad(transform(loss))(model))

    for gradient in (flax_gradient, equinox_gradient):
        assert_close(
            gradient(jax.nn.relu, lambda f: gk.override(f, {jax.nn.relu: rule})),
            gradient(by_hand(jax.nn.relu), lambda f: f),
        )


@pytest.mark.parametrize(
    ("fn", "rules", "message"),
    [
        (lambda x: nn.sigmoid(jax.nn.relu(x)), {jnp.round: rule}, "occur: nn.sigmoid, relu"),
        (nn.sigmoid, {jax.nn.sigmoid: rule}, "sigmoid does not occur"),
        (by_hand(jnp.floor), {jnp.floor: rule}, "floor does not occur"),
        (jnp.sin, {"relu": rule}, "No op is registered as 'relu'.*nn.relu"),
        (jnp.sin, {(lambda x: x * x + 1): rule}, "leaves no mark"),
        (jnp.sin, {jnp.sum: rule}, "leaves no mark"),
        (jnp.sin, {jnp.sin: 3}, "must be a function"),
        (nn.relu, {nn.relu: rule, "nn.relu": rule}, "two rules"),
        (jnp.sin, {jnp.sin: lambda x, out, dout: (dout[0],)}, r"'sin' returned shape \(3,\)"),
        (jnp.sin, {jnp.sin: lambda dout: (dout,)}, r"must accept \(x, out, dout\)"),
    ],
)
def test_errors(fn, rules, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.grad(lambda x: gk.override(fn, rules)(x).sum())(X)


def test_a_target_out_of_reach_is_an_error():
    mesh, whole = jax.sharding.Mesh(jax.devices()[:1], "d"), jax.sharding.PartitionSpec()
    mapped = jax.shard_map(jnp.floor, mesh=mesh, in_specs=whole, out_specs=whole)
    with pytest.raises(NotImplementedError, match="cannot reach inside shard_map"):
        gk.override(lambda x: jnp.floor(x) + mapped(x), {jnp.floor: rule})(X)
