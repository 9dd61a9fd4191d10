"""`def_forward` and `saved`, against the same functions written in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from tests.helpers import REMAT3_ALONE, assert_close, score, temp_bytes
from tests.rules.test_transforms import PLACES, X


def plain(x, gain=1.0):
    return jnp.exp(gain * jnp.sin(x))


def saving(with_jvp=False, gain=1.0, calls=None):
    """`plain`, of which JAX can differentiate one saved value, and only the rules the other."""

    def note(name):
        if calls is not None:
            jax.debug.callback(lambda: calls.append(name))

    @gk.op
    def wave(x):
        note("function")
        return plain(lax.stop_gradient(x), gain)

    @wave.def_forward
    def _(x):
        note("forward")
        out = plain(lax.stop_gradient(x), gain)
        return out, {"slope": gain * jnp.cos(x), "twice": 2 * out, "label": "not an array"}

    @wave.def_bprop
    def bprop(x, out, dout, *, saved):
        assert saved["label"] == "not an array"
        return (dout * saved["slope"] * saved["twice"] / 2,)

    if with_jvp:
        wave.def_jvp(lambda xs, dxs, out, *, saved: bprop(*xs, out, *dxs, saved=saved)[0])
    return wave


def two_orders(fn):
    gradient = jax.grad(lambda x: score(fn(x)))
    return jax.jit(lambda x: (gradient(x), jax.jacfwd(gradient)(x), jax.jacrev(gradient)(x)))


def stored_bytes(fn, *args):
    pullback = jax.vjp(fn, *args)[1]
    return sum(x.nbytes for x in jax.tree.leaves(pullback))


LOOPS_AND_CALLS = ["checkpoint", "cond", "lax.scan", "gk.scan"]
BOTH_KINDS = pytest.mark.parametrize("with_jvp", [False, True])


@BOTH_KINDS
@pytest.mark.parametrize(
    "place", ["vmap", *(pytest.param(x, marks=pytest.mark.long) for x in LOOPS_AND_CALLS)]
)
def test_to_second_order(place, with_jvp):
    wave = saving(with_jvp)
    wave = gk.forward_mode(wave) if REMAT3_ALONE and place == "checkpoint" else wave
    assert_close(two_orders(PLACES[place](wave))(X), two_orders(PLACES[place](plain))(X))


@pytest.mark.long
@BOTH_KINDS
def test_to_third_order_without_jit(with_jvp):
    got, want = (jax.grad(jax.grad(jax.grad(f)))(0.3) for f in (saving(with_jvp), plain))
    assert_close(got, want)


def test_the_forward_runs_only_for_a_derivative_and_in_place_of_the_function():
    wave = saving(calls=(calls := []))
    wave(0.3)
    jax.effects_barrier()
    jax.grad(wave)(0.3)
    jax.effects_barrier()
    assert calls == ["function", "forward"]


def halved(x, out, dout, *, saved):
    return (dout * saved["slope"] * out / 2,)


def by_hand(x):
    """`plain`, with the rule `halved`."""
    fn = jax.custom_jvp(lambda x: plain(x))
    fn.defjvp(lambda xs, dxs: (fn(*xs), dxs[0] * jnp.cos(xs[0]) * fn(*xs) / 2))
    return fn(x)


@pytest.mark.parametrize(
    "how", ["with_bprop", pytest.param("override", marks=pytest.mark.long), "override under vmap"]
)
def test_another_rule_gets_the_saved_values(how):
    wave = saving()
    changed = {
        "with_bprop": wave.with_bprop(halved),
        "override": gk.override(wave, {wave: halved}),
        "override under vmap": gk.override(jax.vmap(wave), {wave: halved}),
    }[how]
    want = two_orders(by_hand)(X)
    assert_close(jax.jit(jax.jacrev(jax.grad(lambda x: score(changed(x)))))(X), want[1])
    if how == "override":
        assert_close(two_orders(gk.forward_mode(changed))(X), want)


def test_forward_mode():
    assert_close(
        *(jax.jit(jax.jacfwd(jax.jacfwd(f)))(X) for f in (gk.forward_mode(saving()), plain))
    )


@pytest.mark.long
@BOTH_KINDS
def test_closing_over_a_value_of_a_trace_that_has_ended(with_jvp):
    def loop(make):
        step = lambda x, gain: (make(gain)(x), None)  # noqa: E731
        return lambda x: lax.scan(step, x, jnp.array([0.5, 2.0]))[0]

    want = two_orders(loop(lambda gain: lambda x: plain(x, gain)))(X)
    ops = loop(lambda gain: saving(with_jvp, gain))
    assert_close(two_orders(ops)(X), want)

    @gk.op
    def apply(x, *, fn):
        return fn(x)

    apply.def_forward(lambda x, *, fn: jax.jvp(fn, (x,), (jnp.ones_like(x),)))
    apply.def_bprop(lambda x, out, dout, *, fn, saved: (0 * dout,))
    applied = loop(lambda gain: lambda x: apply(x, fn=lambda x: plain(x, gain)))
    changed = gk.override(applied, {apply: lambda x, out, dout, *, fn, saved: (saved * dout,)})
    assert_close(jax.grad(lambda x: score(changed(x)))(X), want[0])


@pytest.mark.long
def test_a_forward_may_call_its_op_and_save_a_pullback():
    def run(gain, x):
        wave = gk.op(lambda x: plain(lax.stop_gradient(x), gain), name="wave_of_pullback")
        wave.def_forward(lambda x: (wave(x), jax.vjp(lambda x: plain(x, gain), x)[1]))
        wave.def_bprop(lambda x, out, dout, *, saved: saved(dout))
        return wave(x)

    want = two_orders(lambda x: plain(x, 2.0))(X)
    assert_close(two_orders(lambda x: jax.jit(run)(2.0, x))(X), want)


def test_a_saved_value_that_is_also_a_result_whose_cotangent_the_rule_ignores():
    def forward(x):
        cosine = jnp.cos(x)
        return (jnp.sin(x), cosine), cosine

    sine = gk.op(lambda x: forward(x)[0], name="sine_and_slope")
    sine.def_forward(forward)
    sine.def_bprop(lambda x, out, dout, *, saved: (dout[0] * saved,))
    assert_close(two_orders(lambda x: sine(x)[0])(X), two_orders(jnp.sin)(X))


@BOTH_KINDS
def test_what_the_rules_do_not_read_is_not_stored(with_jvp):
    @gk.op
    def gate(x, key):
        return jnp.where(jax.random.bernoulli(key, shape=x.shape), x, 0)

    @gate.def_forward
    def _(x, key):
        mask = jax.random.bernoulli(key, shape=x.shape)
        return jnp.where(mask, x, 0), (mask, x * x)

    gate.def_bprop(
        lambda x, key, out, d, *, saved: (jnp.where(saved[0], d, jnp.zeros_like(x)), None)
    )
    if with_jvp:
        gate.def_jvp(lambda xs, dxs, out, *, saved: jnp.where(saved[0], dxs[0], 0))
    x, key = jnp.arange(1.0, 101).reshape(4, 25), jax.random.key(0)
    for place, size in ((lambda f: f, 100), (lambda f: jax.jit(jax.vmap(f)), 25)):
        fn = place(lambda x: gate(x, key))
        assert stored_bytes(fn, x) == size
        assert_close(jax.grad(lambda x, fn=fn: fn(x).sum())(x), fn(x) / x)


def test_a_rule_that_needs_concrete_values():
    absolute = gk.op(lambda x: abs(x), name="absolute")
    absolute.def_forward(lambda x: (x, None) if x > 0 else (-x, None))
    absolute.def_bprop(lambda x, out, dout, *, saved: (dout if x > 0 else -dout,))
    assert jax.value_and_grad(absolute)(-2.0) == (2, -1)


@pytest.mark.default_xla
@pytest.mark.parametrize("scan", [lax.scan, pytest.param(gk.scan, marks=pytest.mark.long)])
def test_relu_in_a_scan_stores_no_more_than_that_of_jax(scan):
    def memory(relu):
        def loss(x):
            return scan(lambda h, _: (relu(h - 0.1), None), x, length=100)[0].sum()

        return temp_bytes(jax.grad(loss), jnp.ones((32, 64)))

    assert memory(gk.nn.relu) <= memory(jax.nn.relu)
    assert stored_bytes(gk.nn.relu, X) == stored_bytes(lambda x: gk.analog.clamp(x), X) == X.size


def test_log_loss_in_a_scan_does_not_store_every_probability():
    def loss(probs):
        def step(probs, label):
            return jnp.roll(probs, 1), gk.nn.log_loss(probs, label)

        return lax.scan(step, probs, jnp.arange(100))[1].sum()

    assert temp_bytes(jax.grad(loss), jnp.ones(1000)) < 100 * 1000


@pytest.mark.parametrize("name", ["nn.relu", "analog.clamp"])
def test_rules_for_built_in_ops_need_not_take_saved(name):
    op = gk.registry()[name]

    def doubled(*args, **attributes):
        assert not attributes
        return jax.tree.map(lambda d: 2 * d, op.bprop(*args))

    def gradient(fn):
        return jax.grad(lambda x: fn(x, *[X * 0 - 1, X * 0 + 1] * (name != "nn.relu")).sum())(X)

    assert_close(gradient(op), jnp.array([1.0, 0]))
    for changed in (op.with_bprop(doubled), gk.override(op, {op: doubled})):
        assert_close(gradient(changed), 2 * gradient(op))
    assert_close(gradient(op.with_bprop(op.bprop)), gradient(op))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x, r"forward of op 'faulty' must return the pair \(out, saved\)"),
        (
            lambda x: (x[0], x),
            r"returned float32\[\] as out, but the function returns float32\[2\]",
        ),
        (lambda x, y: (x, y), r"forward of op 'faulty' must accept \(x\)"),
        (None, "Only the rules of an op that has a def_forward get saved"),
    ],
)
def test_a_faulty_forward(forward, message):
    faulty = gk.op(lambda x: x, name="faulty")
    faulty.def_bprop(lambda x, out, dout, *, saved: (dout,))
    if forward is not None:
        faulty.def_forward(forward)
    with pytest.raises(TypeError, match=message):
        jax.grad(jax.jit(lambda x: faulty(x).sum()))(X)


@pytest.mark.parametrize("has_jvp", [False, True])
def test_what_is_saved_from_the_result_of_a_callback(has_jvp):
    def tanh(x):
        return jax.pure_callback(np.tanh, x, x, vmap_method="expand_dims")

    def forward(x):
        out = tanh(x)
        return out, 1 - out**2

    op = gk.op(tanh)
    op.def_forward(forward)
    op.def_bprop(lambda x, out, dout, *, saved: (dout * saved,))
    if has_jvp:
        op.def_jvp(lambda inputs, tangents, out, *, saved: tangents[0] * saved)

    def second(f):
        return jax.hessian(f)(0.5), jax.grad(jax.grad(f))(0.5)

    assert_close(second(op), second(jnp.tanh))
