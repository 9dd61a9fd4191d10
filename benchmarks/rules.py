"""An op beside the same rule on a hand-written `jax.custom_vjp`."""

import jax
import jax.numpy as jnp
from jax import lax
from measure import Compiled, check_equal, describe_machine, header, median_race, row

import gradkit as gk


def sign(x):
    return jnp.where(x > 0, 1.0, -1.0)


def rule(x, out, dout):
    return (dout * (jnp.abs(x) <= 1),)


def contenders():
    by_hand = jax.custom_vjp(sign)
    by_hand.defvjp(lambda x: (sign(x), x), lambda x, dout: rule(x, None, dout))
    with_bprop = gk.op(sign).with_bprop(rule)
    with_both = with_bprop.with_bprop(rule)
    with_both.def_jvp(lambda inputs, tangents, out: rule(inputs[0], out, tangents[0])[0])
    return {"`jax.custom_vjp`": by_hand, "op with a bprop": with_bprop, "op with both": with_both}


def gradient(activation):
    def loss(weights, x):
        return lax.scan(lambda x, w: (activation(x @ w), None), x, weights)[0].sum()

    weights = jax.random.normal(jax.random.key(0), (8, 256, 256)) / 16
    return Compiled(jax.grad(loss), weights, jax.random.normal(jax.random.key(1), (256, 256)))


if __name__ == "__main__":
    describe_machine()
    compiled = {name: gradient(activation) for name, activation in contenders().items()}
    for run in compiled.values():
        check_equal(run(), compiled["`jax.custom_vjp`"]())
    ms, ratios = median_race(compiled, 3)
    header("Rule on", f"Time, relative to {ms:.1f} ms", "MB")
    for name, run in compiled.items():
        row(name, f"{ratios[name]:.2f}", f"{run.megabytes:.2f}")
