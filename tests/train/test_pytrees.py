"""Parameters with leaves that are not trained, in `fit`, `tbptt` and ops."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradkit as gk
from tests.helpers import assert_close, normal

fit = partial(gk.fit, progress=False)
RNG = np.random.default_rng(0)
FLOATS, XS = {"w": normal(RNG, 3, 3), "gain": 0.5}, normal(RNG, 4, 5, 3)
REST = {"act": jnp.tanh, "mode": "deep", "depth": 2, "order": jnp.array([2, 0, 1])}
ADAMW = optax.adamw(0.1, weight_decay=0.5)


def apply(model, x):
    for _ in range(model["depth"] if model["mode"] == "deep" else 1):
        x = model["gain"] * model["act"](x @ model["w"])[..., model["order"]]
    return x


def loss(model, x):
    return ((apply(model, x) - 1) ** 2).mean()


def floats(model):
    return {name: model[name] for name in FLOATS}


def test_functions_strings_and_integers_are_constants():
    result = fit(loss, FLOATS | REST, ADAMW, XS)
    want = fit(lambda p, x: loss(p | REST, x), FLOATS, ADAMW, XS)
    assert_close(floats(result.params), want.params, 0)
    assert all(result.params[name] is REST[name] for name in ("act", "mode", "depth"))
    assert result.params["order"].tolist() == [2, 0, 1] and result.params["gain"] != 0.5


@pytest.mark.parametrize(
    "mask",
    [
        {"a": {"w": True, "gain": False}, "b": False},
        lambda p: {"a": {"w": np.True_, "gain": False}, "b": False},
    ],
    ids=["tree", "function"],
)
def test_frozen_leaves_get_no_decay_and_no_statistics(mask):
    def both(p, x):
        return loss(p["a"] | REST, x) + loss(p["b"] | REST, x)

    result = fit(both, {"a": FLOATS, "b": FLOATS}, ADAMW, XS, trainable=mask)
    want = fit(lambda w, x: loss(FLOATS | REST | {"w": w}, x), FLOATS["w"], ADAMW, XS)
    assert_close(result.params, {"a": {"w": want.params, "gain": 0.5}, "b": FLOATS})
    assert len(jax.tree.leaves(result.opt_state)) == 3


@dataclass
class Unregistered:
    w: jax.Array


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": False}, "freezes every parameter"),
        ({"trainable": {"w": True}}, r"no entry for params\['gain'\]"),
        ({"trainable": {"w": True, "gain": True, "b": False}}, r"entry at \['b'\]"),
        ({"trainable": {"w": FLOATS["w"] > 0, "gain": True}}, "one True or False"),
        ({"trainable": "w"}, "one True or False"),
        ({"params": FLOATS | {"layer": Unregistered(XS)}}, "holds arrays but is no pytree"),
        ({"loss_fn": lambda p, x: (1.0, {"w": p["w"]}), "returns_grads": True}, "no gradient for"),
    ],
)
def test_bad_models_and_masks(options, message):
    given = {"loss_fn": loss, "params": FLOATS | REST, "optimizer": ADAMW, "batches": XS}
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**given | options)


def test_an_integer_array_trains_if_the_loss_returns_its_gradient():
    def votes(p, x):
        return x, {"bits": jnp.ones(2, int), "fixed": None}

    params = {"bits": jnp.array([5, 7]), "fixed": jnp.array([1])}
    result = fit(votes, params, optax.scale(-1), [1.0, 1.0], returns_grads=True)
    assert (result.params["bits"].tolist(), result.params["fixed"].tolist()) == ([3, 5], [1])


def test_the_values_of_a_dynamic_tensor_train_and_its_indices_stay():
    tensor = gk.sparse.DynamicTensor([[100, 3]], [1.0], (200, 200), nnz=2)
    result = fit(lambda A, x: A.sum() * x, tensor, ADAMW, [1.0] * 3)
    assert result.params.indices.tolist() == [[100, 3], [200, 200]]
    assert result.params.values[0] < 0.7


def step(model, h, x):
    h = apply(model, h + x)
    return h, (h**2).mean()


def test_tbptt():
    whole, h = gk.tbptt(step, 2), jnp.zeros((5, 3))
    plain = gk.tbptt(lambda p, h, x: step(p | REST, h, x), 2)
    (out, grads), want = whole(FLOATS | REST, h, XS), plain(FLOATS, h, XS)
    assert_close((out, floats(grads)), want)
    assert all(grads[name] is None for name in REST)
    assert whole(FLOATS | REST | {"depth": 1}, h, XS)[0][0] != out[0]
    assert_close(plain.lower(FLOATS, h, XS).compile()(FLOATS, h, XS), want)
    with pytest.raises(TypeError, match="no floating-point array"):
        whole(REST, h, XS)

    run = partial(fit, optimizer=ADAMW, batches=[XS] * 2, carry=h, returns_grads=True)
    assert_close(floats(run(whole, FLOATS | REST).params), run(plain, FLOATS).params)


@pytest.mark.parametrize("with_jvp", [False, True])
def test_an_op_and_its_rules_get_the_constants(with_jvp):
    layer = gk.op(apply)

    @layer.def_bprop
    def _(model, x, out, dout):
        grads, dx = jax.vjp(lambda p, x: apply(model | p, x), floats(model), x)[1](dout)
        return dict.fromkeys(model) | grads, dx

    def jvp(inputs, tangents, out):
        assert tangents[0]["act"] is None
        point, direction = ((floats(model), x) for model, x in (inputs, tangents))
        return jax.jvp(lambda p, x: apply(inputs[0] | p, x), point, direction)[1]

    if with_jvp:
        layer.def_jvp(jvp)

    def hessian(fn):
        return jax.jit(jax.hessian(lambda p: fn(p | REST, XS[0]).sum()))(FLOATS)

    assert_close(hessian(layer), hessian(apply))
    zero = gk.override(layer, {layer: lambda model, x, out, dout: (None, 0 * x)})
    assert not jax.grad(lambda x: zero(FLOATS | REST, x).sum())(XS[0]).any()


def test_a_function_among_an_ops_inputs_cannot_hide_a_gradient():
    call = gk.op(lambda fn, x: fn(x), name="call")
    call.def_bprop(lambda fn, x, out, dout: (None, jax.vjp(fn, x)[1](dout)[0]))
    assert jax.jit(lambda a: jax.grad(lambda x: call(lambda y: a * y, x))(1.0))(3.0) == 3
    with pytest.raises(Exception, match="closes over a value that is being differentiated"):
        jax.grad(lambda a: call(lambda y: a * y, 2.0))(3.0)
