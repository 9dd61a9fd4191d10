"""A faulty op or rule is refused by name."""

import jax
import jax.numpy as jnp
import pytest

import gradkit as gk

ARGS = ({"w": jnp.ones(3)}, jnp.ones(3))


@pytest.fixture(params=["bprop", "both"])
def scale(request):
    @gk.op(name="Scale")
    def scale(params, x):
        return params["w"] * x

    if request.param == "both":
        scale.def_jvp(lambda inputs, tangents, out: out)
    return scale


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda p, x, out, d: d, r"one entry for each of its 2 .*\(params, x\), but returned no"),
        (lambda p, x, out, d: (p,), "but returned 1 entries"),
        (lambda p, x, out, d: None, "but returned None"),
        (lambda p, x, out, d: (d, d), "structure .* for argument params"),
        (lambda p, x, out, d: ({"v": d}, d), "structure .* for argument params"),
        (lambda p, x, out, d: (p, (d, d)), "structure .* for argument x"),
        (
            lambda p, x, out, d: ({"w": d.sum()}, d),
            r"shape \(\) for argument params\['w'\].*\(3,\)",
        ),
        (lambda p, x, out, d: (p, d.astype("bfloat16")), "dtype bfloat16 for argument x.*float32"),
        (lambda p, x, out, d: (p, d * 1j), "dtype complex64 for argument x"),
        (lambda p, x, out, d: (p, "zero"), "for argument x"),
        (lambda p, x, d: (p, d), r"must accept \(params, x, out, dout\)"),
    ],
)
def test_a_faulty_bprop(scale, rule, message):
    scale.def_bprop(rule)
    with pytest.raises((TypeError, ValueError), match=f"bprop of op 'Scale'.*{message}"):
        jax.jit(jax.grad(lambda *args: scale(*args).sum(), (0, 1)))(*ARGS)


def test_a_faulty_jvp(scale):
    scale.def_jvp(lambda inputs, tangents, out: out[:2])
    with pytest.raises(ValueError, match=r"jvp of op 'Scale' returned shape \(2,\) for out"):
        jax.jvp(scale, ARGS, ARGS)


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))])
def test_an_op_without_a_rule(transform):
    @gk.op
    def bare(x):
        return x * 2

    assert transform(lambda x: x * bare(3.0))(1.0) == 6
    with pytest.raises(NotImplementedError, match=r"'bare' .* has no backward rule"):
        transform(bare)(1.0)


def test_arguments_of_the_wrong_kind():
    @gk.op
    def shift(x, mode=None, *, by=1):
        return x + by

    with pytest.raises(TypeError, match=r"Argument mode of op 'shift'.*pass it by keyword"):
        shift(1.0, "wrap")
    with pytest.raises(TypeError, match="by is a static attribute, but got a traced value"):
        jax.jit(lambda by: shift(1.0, by=by))(2)
    with pytest.raises(TypeError, match="Op 'shift': missing a required argument"):
        shift()
    with pytest.raises(TypeError, match=r"gk.op\(name=...\)"):
        gk.op("Shift")
