"""Whatever an error recommends works, and what would be refused is not recommended."""

import re
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradkit as gk
from gradkit import surrogate
from tests.helpers import assert_close


def message_of(fn, *args):
    with pytest.raises((TypeError, ValueError, NotImplementedError)) as error:
        jax.jit(fn).lower(*args)
    return str(error.value)


def tripled(x, out, dout):
    return (3 * dout,)


def clipped(x, out, dout):
    return (jnp.clip(3 * dout, -100, 100),)


def own(rule):
    return gk.op(lambda x: x, name="own").with_bprop(rule)


def foreign():
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (fn(x), None), lambda _, dout: clipped(None, None, dout))
    return gk.forward_mode(fn)


# Each is the identity with a slope of 3. With it are the remedies that apply to it.
WITHOUT_JVP = {
    "clip_gradient": (
        lambda: lambda x: surrogate.clip_gradient(surrogate.scale_gradient(x, 3), 99),
        "jacrev",
    ),
    "linear rule": (lambda: own(tripled), "forward_mode"),
    "nonlinear rule": (lambda: own(clipped), "jacrev def_jvp"),
    "linear override": (lambda: gk.override(jnp.round, {jnp.round: tripled}), "forward_mode"),
    "nonlinear override": (lambda: gk.override(jnp.round, {jnp.round: clipped}), "jacrev"),
    "custom_vjp": (foreign, "jacrev def_jvp"),
}


@pytest.mark.parametrize("case", WITHOUT_JVP)
def test_a_hessian_without_a_forward_rule(case):
    make, remedies = WITHOUT_JVP[case]
    fn = make()

    def f(x):
        return fn(x) ** 2

    advice = message_of(jax.hessian(f), 1.0).removeprefix("forward_mode: ")
    assert re.findall("forward_mode|jacrev|def_jvp", advice) == remedies.split()
    if "forward_mode" in remedies:
        assert jax.hessian(gk.forward_mode(f))(1.0) == 18
        return
    (line,) = re.findall(r"jax\.grad\(lambda x: .*\)\)", advice)
    assert eval(line, {"jax": jax, "jnp": jnp, "f": f, "v": 2.0})(1.0) == 36
    if isinstance(fn, gk.Op):
        fn.def_jvp(lambda inputs, tangents, out: 3 * tangents[0])
        assert jax.hessian(f)(1.0) == 18


def test_forward_mode_on_an_exact_op():
    def doubled(x):
        return jax.pure_callback(lambda x: np.asarray(2 * x), x, x)

    traced, opaque = gk.op(lambda x: 2 * x, name="traced"), gk.op(doubled, name="opaque")
    for op in (traced, opaque):
        op.def_bprop(lambda x, out, dout: (doubled(dout),))
    one = jnp.ones(())
    with pytest.raises(TypeError, match=r"gk\.forward_mode"):
        jax.jvp(traced, (one,), (one,))
    assert jax.jvp(gk.forward_mode(traced), (one,), (one,)) == (2, 2)
    with pytest.raises(TypeError, match=r"jacfwd\)\. Use reverse mode.*def_jvp"):
        jax.jvp(opaque, (one,), (one,))
    opaque.def_jvp(lambda inputs, tangents, out: doubled(tangents[0]))
    assert jax.jvp(opaque, (one,), (one,)) == (2, 2)


def test_forward_mode_on_an_op_that_another_rule_calls():
    inner = own(tripled)

    def outer(called):
        op = gk.op(lambda x: x**3, name="outer")
        op.def_bprop(lambda x, out, dout: (called(x) * dout,), surrogate=True)
        op.def_jvp(lambda inputs, tangents, out: called(inputs[0]) * tangents[0])
        return op

    advice = message_of(jax.hessian(gk.forward_mode(outer(inner))), 1.0)
    assert "apply it to the function that the rule calls" in advice
    assert jax.hessian(outer(gk.forward_mode(inner)))(1.0) == 3


def test_the_lines_for_a_function_that_closes_over_parameters():
    @gk.op
    def apply(fn, x):
        return fn(x)

    def loss(w, lines=""):
        names = {"jax": jax, "fn": lambda x: jnp.sin(w * x), "args": (2.0,)}
        exec(lines, names)
        return apply(names["fn"], 2.0)

    @apply.def_bprop
    def _(fn, x, out, dout):
        exec(lines[2], names := {"jax": jax, "fn": fn, "args": (x,), "d": dout})
        return names["d_fn"], None

    lines = [
        textwrap.dedent(x) for x in re.findall(r"(?m)^    .*", message_of(jax.grad(loss), 0.5))
    ]
    fixed = jax.jit(lambda w: loss(w, "\n".join(lines[:2])))
    assert_close(jax.hessian(fixed)(0.5), jax.hessian(lambda w: jnp.sin(2 * w))(0.5))


def test_a_function_as_a_pytree_may_still_close_over_integers():
    apply = gk.op(lambda fn, x: fn(x), name="apply_pytree")
    apply.def_bprop(lambda fn, x, out, dout: jax.vjp(lambda fn, x: fn(x), fn, x)[1](dout))

    @jax.jit
    def loss(w, n):
        return apply(jax.tree_util.Partial(lambda w, x: w * x * n, w), 2.0)

    assert jax.grad(loss)(1.0, 3) == 6


def test_no_advice_to_edit_a_built_in_op():
    def closing(w):
        return surrogate.straight_through(lambda x: x * w)(w)

    def stopped(w):
        constant = jax.lax.stop_gradient(w)
        return surrogate.straight_through(lambda x: x * constant)(w)

    assert message_of(jax.grad(closing), 2.0).endswith("Apply jax.lax.stop_gradient to the value.")
    assert jax.grad(stopped)(2.0) == jax.grad(jax.jit(stopped))(2.0) == 1
    assert "positional" not in message_of(lambda i: gk.nn.softmax(jnp.ones(2), axis=i), 0)
    assert "signature" not in message_of(lambda: gk.nn.relu("x"))
    for fn in (own(tripled), lambda x: surrogate.clip_gradient(x, 1)):
        assert "linear=True" not in message_of(jax.linear_transpose(fn, 1.0), 1.0)


def test_the_copy_of_a_built_in_op_takes_every_rule():
    for method in ("def_forward", "def_bprop", "def_jvp"):
        with pytest.raises(ValueError, match="Use its with_bprop"):
            getattr(gk.nn.relu, method)(tripled)
    variant = gk.nn.relu.with_bprop(lambda x, out, dout, *, saved: (saved * dout,))
    variant.def_forward(lambda x: (jnp.maximum(x, 0), 3 * x))
    variant.def_jvp(lambda inputs, tangents, out, *, saved: saved * tangents[0])
    assert jax.grad(variant)(2.0) == jax.jacfwd(variant)(2.0) == 6


def test_forward_mode_and_override_leave_an_op_that_jax_can_transpose():
    double = gk.op(lambda x: 2 * x, name="double")
    double.def_bprop(lambda x, out, dout: (2 * dout,))
    for fn in (gk.forward_mode(double), gk.override(double, {double: double.bprop})):
        assert jax.linear_transpose(fn, 1.0)(1.0) == (2,)
