"""What an op accepts, and what its rules are given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from gradkit._jaxpr import kinds
from tests.helpers import REMAT3_ALONE, assert_close


def test_the_rule_decides_the_gradient_and_sees_attributes():
    @gk.op(name="Binarize")
    def binarize(x, *, threshold=0.0):
        """Signs."""
        return jnp.where(x > threshold, 1.0, -1.0)

    @binarize.def_bprop(surrogate=True)
    def rule(x, out, dout, *, threshold):
        return (dout * (jnp.abs(x - threshold) <= 1),)

    x = jnp.array([-0.5, 1.5, 3.0])
    assert_close(binarize(x, threshold=2.0), jnp.array([-1.0, -1, 1]))
    assert_close(jax.grad(lambda x: binarize(x).sum())(x), jnp.array([1.0, 0, 0]))
    assert_close(jax.grad(lambda x: binarize(x=x, threshold=2.0).sum())(x), jnp.array([0.0, 1, 1]))
    assert (binarize.name, binarize.bprop, binarize.surrogate) == ("Binarize", rule, True)
    assert binarize.__doc__ == "Signs."
    assert jax.make_jaxpr(binarize)(x).eqns[-1] in kinds.CUSTOM_VJP
    for attribute in ("name", "bprop", "surrogate"):
        with pytest.raises(AttributeError):
            setattr(binarize, attribute, None)


@pytest.mark.parametrize("with_jvp", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["eager", "jit", "remat"]
)
@pytest.mark.long
def test_pytrees_integers_and_keys(wrap, with_jvp):
    def function(params, ids, key):
        noise = jax.random.normal(key, ids.shape)
        picked = params["table"][ids] * params["gains"][0] * noise
        return {"picked": picked, "best": picked.argmax(), "key": jax.random.fold_in(key, 1)}

    lookup = gk.op(function)

    @lookup.def_bprop
    def _(params, ids, key, out, dout):
        assert dout["best"].dtype == out["best"].dtype == jnp.int32
        d = dout["picked"] * jax.random.normal(key, ids.shape)
        table = jnp.zeros_like(params["table"]).at[ids].add(d * params["gains"][0])
        return (
            {"table": table, "gains": [d @ params["table"][ids], None]},
            jnp.zeros_like(ids),
            None,
        )

    def tangent(inputs, tangents, out):
        assert tangents[1].dtype == jnp.int32
        picked = jax.jvp(lambda p: function(p, *inputs[1:])["picked"], inputs[:1], tangents[:1])[1]
        return {"picked": picked, "best": None, "key": None}

    if with_jvp:
        lookup.def_jvp(tangent)

    def loss(fn):
        def run(params):
            out = wrap(fn)(params, np.array([2, 0, 2]), jax.random.key(0))
            return out["picked"][out["best"]] + (out["picked"] ** 2).sum()

        return run

    params = {"table": jnp.arange(4.0), "gains": [jnp.float32(2), jnp.ones(2)]}
    assert_close(jax.grad(loss(lookup))(params), jax.grad(loss(function))(params))
    if REMAT3_ALONE and wrap is jax.checkpoint:
        lookup = gk.forward_mode(lookup)
    assert_close(jax.hessian(loss(lookup))(params), jax.hessian(loss(function))(params))


def test_complex_numbers():
    @gk.op
    def times(z, x):
        return z * z * x

    times.def_bprop(lambda z, x, out, dout: (2 * z * x * dout, (z * z * dout).real))
    got, want = (
        jax.grad(lambda z, x, f=f: jnp.abs(f(z, x) + 1j), (0, 1))(1 + 2j, 3.0)
        for f in (times, lambda z, x: z * z * x)
    )
    assert_close(got, want)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_rules_get_arrays_for_python_numbers(wrap):
    @gk.op
    def product(x, y):
        return x * y

    @product.def_bprop
    def _(*args):
        assert all(isinstance(arg, jax.Array) for arg in args)
        return args[1] * args[3], args[0] * args[3]

    assert jax.grad(wrap(lambda x: product(x, 3.0)))(1.0) == 3


def test_any_number_of_inputs_and_attributes():
    @gk.op
    def total(*xs, **settings):
        return sum(xs) * settings["gain"]

    total.def_bprop(lambda *args, gain: (args[-1] * gain,) * (len(args) - 2))
    assert jax.grad(lambda x: total(x, x, 1.0, gain=4))(0.0) == 8


def test_with_bprop_makes_a_new_op():
    before = dict(gk.registry())
    variant = gk.nn.sigmoid.with_bprop(lambda x, out, dout: (dout,))
    assert (variant(0.0), jax.grad(variant)(0.0), jax.grad(gk.nn.sigmoid)(0.0)) == (0.5, 1, 0.25)
    assert variant.surrogate and not gk.nn.sigmoid.surrogate
    assert dict(gk.registry()) == before
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(variant, (0.0,), (1.0,))


@pytest.mark.parametrize("order", ["grad of jit", "jit of grad", "grad of scan", "vmap"])
def test_closing_over_traced_values(order):
    def run(x, gain):
        @gk.op
        def scale(x):
            return x * gain

        scale.def_bprop(lambda x, out, dout: (dout * gain * 10,), surrogate=True)
        return scale(x)

    def scanned(x, gain):
        return lax.scan(lambda x, gain: (run(x, gain), None), x, jnp.stack([gain]))[0]

    gradient = {
        "grad of jit": jax.grad(jax.jit(run)),
        "jit of grad": jax.jit(jax.grad(run)),
        "grad of scan": jax.grad(scanned),
        "vmap": lambda x, gain: jax.vmap(jax.grad(run), (None, 0))(x, jnp.stack([gain]))[0],
    }[order]
    assert gradient(1.0, 3.0) == 30
    with pytest.raises(TypeError, match="'scale' closes over a value that is being differentiated"):
        jax.grad(jax.jit(run), 1)(1.0, 3.0)
    with pytest.raises(TypeError, match="'scale' closes over a value that is being differentiated"):
        jax.grad(run, 1)(1.0, 3.0)


def test_compiles_to_the_same_work_as_a_custom_vjp():
    def rule(x, out, dout):
        return (dout * (jnp.abs(x) < 1),)

    by_hand = jax.custom_vjp(jnp.sign)
    by_hand.defvjp(lambda x: (jnp.sign(x), x), lambda x, dout: rule(x, None, dout))
    sign = gk.op(jnp.sign, name="sign").with_bprop(rule)

    def cost(f):
        def loss(w):
            return lax.scan(lambda h, _: (f(h @ w), None), jnp.ones((8, 16)), length=9)[0].sum()

        compiled = jax.jit(jax.grad(loss)).lower(jnp.ones((16, 16))).compile()
        return compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes

    assert cost(sign) == cost(by_hand)
