"""`method=`: what it chooses, what it refuses, and how far it reaches."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from gradkit.recurrence import explain
from tests.helpers import assert_close, default_jit, normal, score, temp_bytes

pytestmark = [pytest.mark.needs_kernels, pytest.mark.rank_promotion]
RNG = np.random.default_rng(0)
T, B, H = 24, 5, 7
W, XS = normal(RNG, H), normal(RNG, T, B, H)
FLAGS = RNG.random((T, B)) < 0.7


def step(w, h, x):
    h = jnp.sin(h) * w + x
    return h, (h**2).sum(-1)


def loss(w, xs, scan=gk.scan, **options):
    return score(scan(partial(step, w), xs[0], xs, **options)) + 100


def gradient(**options):
    return jax.jit(jax.value_and_grad(partial(loss, **options), (0, 1)))


def test_auto_takes_a_kernel_for_both_passes_of_a_long_loop_and_none_for_a_short_one(kernels):
    gradient().lower(W, XS[:3])
    gradient(method="sequential").lower(W, XS.repeat(40, 0))
    assert not kernels
    gradient().lower(W, XS.repeat(40, 0))
    assert len(kernels) == 2


def test_auto_leaves_a_large_array_with_no_lanes_to_xla_and_its_threads():
    def diffuse(u):
        return gk.scan(lambda u, _: (jnp.roll(u, 1, 0) + jnp.roll(u, 1, 1), None), u, length=99)

    assert "kernel runs it" in explain(diffuse, jnp.ones((16, 16)))
    assert "kernel would run it" in explain(diffuse, jnp.ones((1024, 1024)))


OPTIONS = [
    {"truncate": 5},
    {"truncate": gk.Last(9)},
    {"truncate": gk.Sliding(4, 8)},
    {"checkpoint": 7},
    {"checkpoint": gk.Snapshots(2)},
    {"mask": FLAGS, "reverse": True},
    {"reset": ~FLAGS, "reset_to": 0.5},
    {"param_scales": np.linspace(0, 2, T, dtype="f")},
    {"split": False, "unroll": 4},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: str(options)[:40])
@pytest.mark.long
def test_every_option_runs_in_kernels(options, kernels):
    xs = jnp.where(options.get("mask", FLAGS | True)[..., None], XS, jnp.nan).at[0].set(XS[0])
    want = gradient(method="sequential", **options)(W, xs)
    assert not kernels
    assert_close(gradient(method="kernel", **options)(W, xs), want)
    assert len({call.key for call in kernels}) >= 2


def test_tbptt(kernels):
    want = gk.tbptt(step, 10, method="sequential")(W, XS[0], XS, FLAGS)
    assert not kernels
    assert_close(gk.tbptt(step, 10, method="kernel")(W, XS[0], XS, FLAGS), want)
    assert len(kernels) == 4  # both passes, of a window and of the steps that are left


def test_replace_scans_gives_it_to_the_innermost_loops(kernels):
    def nested(w, xs):
        return lax.map(lambda xs: loss(w, xs.repeat(2, 0), lax.scan), jnp.stack([xs, -xs])).sum()

    got = jax.jit(jax.grad(gk.replace_scans(nested, method="kernel")))(W, XS)
    assert len(kernels) == 2
    assert_close(got, jax.grad(nested)(W, XS))
    jax.jit(gk.replace_scans(nested, method="sequential")).lower(W, XS.repeat(40, 0))
    assert len(kernels) == 2
    with pytest.raises(ValueError, match=r"found no lax\.scan for method"):
        gk.replace_scans(jnp.sin, method="kernel")(W)


def test_without_jit_and_on_python_scalars(kernels):
    got = gk.scan(lambda c, x: (c / 2 + x, c), 1.0, jnp.arange(4.0), method="kernel")
    assert_close(got, lax.scan(lambda c, x: (c / 2 + x, c), 1.0, jnp.arange(4.0)))
    assert kernels


def test_a_surrogate_rule_runs_in_the_backward_kernel(kernels):
    def rate(scan, w, xs):
        def neuron(v, x):
            spikes = gk.surrogate.spike(v / 2 + x * w - 0.3)
            return (v / 2 + x * w) * (1 - spikes), spikes

        return scan(neuron, xs[0], xs)[1].mean()

    args = jnp.round(8 * W) / 8, jnp.round(8 * XS) / 8
    scans = partial(gk.scan, method="kernel"), lax.scan
    got, want = (jax.jit(jax.grad(partial(rate, scan), (0, 1)))(*args) for scan in scans)
    assert_close(got, want)
    assert len(kernels) == 2 and np.asarray(want[0]).all()


def test_random_numbers_are_drawn_outside_the_kernel(kernels):
    def noisy(scan, w):
        def advance(carry, _):
            key, own = jax.random.split(carry[1])
            return (step(w, carry[0], jax.random.normal(own, (B, H)))[0], key), None

        return scan(advance, (XS[0], jax.random.key(0)), length=T)[0][0]

    scans = partial(gk.scan, method="kernel"), lax.scan
    assert_close(*(jax.jit(partial(noisy, scan))(W / 2) for scan in scans))
    assert len(kernels) == 1


@pytest.mark.parametrize("rows", [3, 20])
def test_a_softmax_after_the_last_product_gets_a_kernel(rows, plans):
    w, head = normal(RNG, H, H), normal(RNG, H, 3000)
    xs, labels = normal(RNG, 9, rows, H), RNG.integers(3000, size=(9, rows, 1))

    def entropy(scan, head):
        def read(h, pair):
            h = jnp.tanh(h @ w + pair[0])
            return h, jnp.take_along_axis(jax.nn.log_softmax(h @ head), pair[1], -1)

        return scan(read, xs[0], (xs, labels))[1].mean()

    scans = partial(gk.scan, method="kernel"), lax.scan
    assert_close(*(jax.jit(jax.value_and_grad(partial(entropy, scan)))(head) for scan in scans))
    assert any(c.backend.name == "kernel" and not c.task.stage.carry for c in plans[0].choices)


REFUSED = {
    "no rule for lgamma": lambda h: lax.lgamma(h),
    "values of type bfloat16": lambda h: jnp.sin(h.astype("bfloat16")).astype(h.dtype),
    "an inner loop": lambda h: lax.while_loop(lambda h: h.max() > 1, lambda h: h / 2, h),
    "has a side effect": lambda h: jax.debug.callback(lambda h: None, h) or h,
    "its cumsum is too long": lambda h: jnp.cumsum(h.ravel()).reshape(h.shape),
    "too long to compile": lambda h: lax.fori_loop(
        0, 30, lambda _, h: lax.fori_loop(0, 30, lambda _, h: jnp.sin(h * h + h) / h, h), h
    ),
}


@pytest.mark.parametrize("why", REFUSED)
@pytest.mark.long
def test_a_step_that_no_kernel_can_hold_is_refused_or_left_to_xla(why, kernels):
    def run(xs, **options):
        return gk.scan(lambda h, x: (REFUSED[why](h + x), None), xs[0], xs, **options)[0]

    with pytest.raises(ValueError, match=f'method="kernel" cannot run .* since .*{why}'):
        run(XS, method="kernel")
    assert re.search(f"kernel is declined, since .*{why}", explain(run, XS))
    jax.jit(run).lower(XS)
    assert not kernels


@pytest.mark.parametrize("method", ["Kernel", "", None, True, ["auto"]])
def test_an_unknown_method_is_refused(method):
    calls = [partial(loss, W, XS), partial(gk.tbptt, step, 4), partial(gk.replace_scans, loss)]
    for call in calls:
        with pytest.raises(ValueError, match='method must be "auto", "sequential", "kernel", '):
            call(method=method)


def test_a_simulation_stores_little_more_than_its_carry():
    def final(w, h):
        def relax(h, _):
            return h + w * (jnp.exp(-h) * h * h - jnp.exp(h / 3) * h + h**3 / (2 + h * h)), None

        return gk.scan(relax, h, length=1000)[0].sum()

    assert temp_bytes(jax.grad(final, (0, 1)), W, XS) < 1.2 * 1000 * XS.nbytes


GUARDS = {
    "square": lambda t: t * t < 1,
    "cast": lambda t: (1 - jnp.abs(t)).astype(bool),
    "finite": lambda t: jnp.isfinite(jnp.arctanh(t)),
}


@pytest.mark.default_xla
@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
def test_a_guard_holds_when_the_two_passes_round_differently(guard, plans):
    """XLA's tanh reaches 1 at 8, and a kernel's at 9. XLA runs the backward pass here."""
    indices = np.arange(10 * H).reshape(10, H) % H

    def total(w):
        def guarded(h, x):
            t = jnp.tanh(8 * (h * w - x))
            return (h[indices].mean(0) / 3 + jnp.arctanh(jnp.where(guard(t), t, 0)) / 999,) * 2

        return gk.scan(guarded, 0 * W, XS.reshape(-1, H), method="kernel")[1].sum()

    got = default_jit(jax.grad(total))(1.0)
    assert [plan.choices[0].backend.name for plan in plans] == ["kernel"]
    assert np.isfinite(got).all() and np.asarray(got).any()
