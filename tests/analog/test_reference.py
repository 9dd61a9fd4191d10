"""Against values and gradients recorded from AnalogVNN."""

import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradkit as gk
from gradkit import analog, surrogate
from tests.helpers import assert_close

RECORD = json.loads((Path(__file__).parent.parent / "reference/analogvnn.json").read_text())
MODES = pytest.mark.parametrize("mode", [lambda f: f, jax.jit], ids=["eager", "jit"])


def swapped(fn, slope):
    return gk.override(fn, {fn: lambda x, out, dout: (slope(x, dout),)})


def others(p):
    w, b, feedback = (jnp.float32(p.get(name, 0)) for name in ("W", "b", "B"))
    return {
        "clamp": analog.clamp,
        "clamp01": partial(analog.clamp, low=0),
        "backward_identity_cube": surrogate.straight_through(lambda x: x**3),
        "backward_function_clip": swapped(jnp.tanh, lambda x, d: jnp.clip(2 * d, -0.5, 0.5)),
        "backward_function_uses_input": swapped(jnp.sign, lambda x, d: d * (1 - jnp.tanh(x) ** 2)),
        "backward_function_feedback": lambda x: surrogate.feedback_matmul(x, w, feedback),
        "backward_using_forward_tanh": surrogate.using_forward(jnp.tanh),
        "backward_using_forward_affine": surrogate.using_forward(lambda x: x @ w + b[None]),
        "backward_using_forward_quantize": surrogate.using_forward(
            partial(analog.reduce_precision, **p)
        ),
        "relu": swapped(jax.nn.relu, lambda x, d: d * (x >= 0)),
        "leakyrelu": jax.nn.leaky_relu,
        "elu": lambda x: jnp.where(x >= 0, x, 1.0507 * jnp.expm1(x)),
        "tanh": jnp.tanh,
        "sigmoid": gk.nn.sigmoid,
        "silu": jax.nn.silu,
        "gaussian": lambda x: jnp.exp(-(x**2)),
        "binarystep": lambda x: jnp.float32(x >= 0),
    }


CASES = [case for case in RECORD["cases"] if "upstream_bug" not in case]


@MODES
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_layers(case, mode):
    p = case["params"]
    x, dout, want = (jnp.float32(case[name]) for name in ("input", "upstream_grad", "output"))

    def run(f):
        return mode(lambda x: (f(x), jax.vjp(f, x)[1](dout)[0]))(x)

    if case["layer"] == "ReducePrecision":
        layer = partial(analog.reduce_precision, **p)
        np.testing.assert_array_equal(run(layer)[0], want)
    elif "Norm" in case["layer"]:
        layer = partial(analog.normalize, **p)
        if exact := case.get("input_grad_plain_autograd"):
            assert_close(run(partial(layer, gradient="exact")), (want, jnp.float32(exact)), 1e-5)
    else:
        layer = others(p)[case["name"]]
    assert_close(run(layer), (want, jnp.float32(case["input_grad"])), 1e-6)


@MODES
def test_pseudo_parameters(mode):
    record = RECORD["pseudo_parameter"]
    used = analog.pseudo_parameters(lambda w: analog.reduce_precision(analog.clamp(w), 4))

    def loss(params, x, target):
        weight, bias = used(params)
        out = jnp.tanh(analog.reduce_precision(analog.clamp(x), 8) @ weight.T + bias[None])
        return ((out - target) ** 2).mean()

    params = jnp.float32(record["weight"]), jnp.float32(record["bias"])
    for *batch, step in zip(record["x"], record["target"], record["steps"], strict=True):
        value, (grads, dx) = mode(jax.value_and_grad(loss, (0, 1)))(
            params, *map(jnp.float32, batch)
        )
        params = jax.tree.map(lambda p, g: p - record["lr"] * g, params, grads)
        names = "loss", "input_grad", "weight_after", "bias_after"
        assert_close([value, dx, *params], [jnp.float32(step[name]) for name in names], 1e-5)


@pytest.mark.parametrize("kind", ["gaussian", "laplace", "uniform", "poisson"])
@pytest.mark.long
def test_each_of_three_follows_from_the_other_two(kind):
    for row in RECORD["noise"][kind.replace("laplace", "laplacian")]["rows"]:
        width = row.get("std") or row.get("scale") or row["high"] - row["low"]
        level = analog.NoiseLevel(
            width, row.get("leakage", row.get("max_leakage")), row["precision"]
        )
        # The record's small leakages have only absolute accuracy.
        for unknown in level._fields if level.leakage > 1e-3 else ["leakage"]:
            given = {name: v for name, v in level._asdict().items() if name != unknown}
            assert analog.solve_noise(kind, **given) == pytest.approx(level, 1e-3, 1e-6)
            if kind != "poisson":
                traced = jax.jit(partial(analog.solve_noise, kind))(**given)
                assert list(map(float, traced)) == pytest.approx(level, 1e-3, 1e-6)
