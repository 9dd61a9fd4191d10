"""Splitting reorders sums and nothing else: on XLA's own settings, at sizes that really split."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from tests.helpers import default_jit, normal
from tests.recurrence.narrow_steps import PRODUCTS, TERMS, B, H, random_problem

pytestmark = pytest.mark.default_xla
SEEDS = int(os.environ.get("GRADKIT_SEEDS", 3))
RNG = np.random.default_rng(0)
W, XS = normal(RNG, H, H, scale=0.05), normal(RNG, 96, B, H)


def assert_same(got, want, tolerance=1e-4):
    """Equal relative to each leaf's largest entry, however small, and non-finite alike."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.dtype == b.dtype
        a, b = np.asarray(a, float), np.asarray(b, float)
        largest = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * largest)


def both(fn, *args):
    return [default_jit(partial(fn, scan))(*args) for scan in (gk.scan, lax.scan)]


def merged_products(plans):
    return [eqn for plan in plans for total in plan.accumulators for eqn in total.merged]


def sum_of(term, scan, xs):
    def step(carry, inputs):
        (h, total), (x, a) = carry, inputs
        return (jnp.tanh(x @ W + h @ W), total + term(a)), None

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, xs[0]))
    return scan(step, (xs[0], zero), (xs, jnp.round(8 * xs) / 8))[0]


@pytest.mark.against_lax_scan
@pytest.mark.parametrize("name", TERMS)
@pytest.mark.long
def test_a_running_sum_stays_outside_its_term(name, plans):
    got, want = both(partial(sum_of, TERMS[name]), XS)
    assert plans
    assert np.asarray(want[1], float).any()
    assert_same(got, want)


@pytest.mark.against_lax_scan
def test_terms_that_cancel_meet_before_they_are_summed(plans):
    def run(scan, xs):
        def step(carry, x):
            h, total = carry
            return (jnp.tanh(x @ W + h @ W), total + (x + 2.0**14) + (2.0**-6 - x - 2.0**14)), None

        return scan(step, (xs[0], 0 * xs[0]), jnp.round(64 * xs) / 64)[0]

    assert_same(*both(run, XS))
    assert plans


def gradient_with(product, scan, w):
    def loss(w):
        return scan(lambda h, x: (jnp.tanh(h @ W + x), product(x, w)), XS[0], XS)[1].sum()

    return jax.grad(loss)(w)


@pytest.mark.against_lax_scan
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_weight_gradient_keeps_its_casts_and_scales(name, plans):
    got, want = both(partial(gradient_with, PRODUCTS[name]), W)
    assert np.asarray(want).any() and np.isfinite(want).all()
    assert_same(got, want)


@pytest.mark.parametrize("shape", [(H, H), (H, 2, H // 2)], ids=["as stored", "reshaped"])
@pytest.mark.parametrize("size", [256, 2.0**116])
def test_products_that_cancel_are_not_summed_apart(size, shape, plans):
    zs = size * (1 + jnp.round(jnp.tile(XS, (4, 1, 1)) * 64) / 2**12)

    def loss(w):
        def step(_, z):
            matrix = w.reshape(H, H)
            return None, (z + size * 2.0**-19) @ matrix - z @ matrix

        return gk.scan(step, None, zs)[1].sum()

    got = default_jit(jax.grad(loss))(W.reshape(shape))
    assert len(merged_products(plans)) == 2
    assert_same(got, jnp.full(shape, size * 2.0**-19 * len(zs) * B))


@pytest.mark.against_lax_scan
@pytest.mark.parametrize("seed", range(2 * SEEDS))
@pytest.mark.long
def test_random_steps(seed, plans):
    run, args = random_problem(seed)
    assert_same(*both(run, *args), 2e-4)
    assert plans


@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float16"])
def test_narrow_weights_still_get_one_product_for_their_gradient(stored, plans):
    computed = "bfloat16" if stored == "float32" else stored
    xs = jnp.round(8 * XS).astype(computed) / 8

    def loss(w):
        return gk.scan(lambda _, x: (None, x @ w.astype(computed)), None, xs)[1].astype(float).sum()

    got = default_jit(jax.grad(loss))(W.astype(stored))
    assert merged_products(plans)
    assert_same(got, jnp.outer(xs.astype(float).sum((0, 1)), jnp.ones(H)).astype(stored), 0)


@pytest.mark.parametrize(
    ("dtype", "size", "cotangent", "scale"),
    [
        ("float16", 1e2, 1e2, 1e-8),
        ("float16", 1e-2, 1e-3, 1e6),
        ("float32", 1e-15, 1e25, 1e-30),
        ("float32", 1e15, 1e-25, 1e30),
    ],
)
def test_extreme_param_scales(dtype, size, cotangent, scale, plans):
    xs, scales = (size * XS).astype(dtype), scale * np.linspace(0, 2, len(XS), dtype="f")

    def loss(w):
        ys = gk.scan(lambda _, x: (None, x @ w), None, xs, param_scales=scales)[1]
        return (ys * cotangent).astype(float).sum()

    column = np.einsum("t,tbi->i", scales.astype(float), np.asarray(xs, float)) * cotangent
    got = default_jit(jax.grad(loss))(W.astype(dtype))
    assert merged_products(plans)
    assert_same(got, np.outer(column, np.ones(H)).astype(dtype), 2e-3)


@pytest.mark.against_lax_scan
@pytest.mark.parametrize(("dtype", "size"), [("float16", 2000), ("bfloat16", 100)])
def test_the_parts_of_a_cut_product_are_not_rounded_apart(dtype, size, plans):
    w = jnp.concatenate([jnp.ones((H, H)), -jnp.ones((H, H))]).astype(dtype)
    xs = (size + (XS > 0)).astype(dtype)

    def run(scan, w):
        def step(h, x):
            y = jnp.concatenate([x, h], -1) @ w
            return size + (y > H // 2).astype(dtype) * (x > size), y

        return scan(step, xs[0], xs)

    assert_same(*both(run, w), 0)
    (inside,) = (e for s in plans[0].stages for e in s.eqns if e.primitive.name == "dot_general")
    assert inside.invars[1].aval.shape == (H, H)


def uniform():
    return lax.rng_uniform(0.0, 1.0, ())


DRAWS = {
    "rng_uniform": uniform,
    "in a jit": jax.jit(uniform),
    "in a cond": lambda: lax.cond(W[0, 0] < 9, uniform, lambda: 0.0),
    "in a loop": lambda: lax.fori_loop(0, 2, lambda _, total: total + uniform(), 0.0),
    "through a product": lambda: (lax.rng_uniform(0.0, 1.0, (B, H)) @ W)[0, 0],
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_stateful_work_runs_at_each_step(draw, plans):
    def run(xs):
        return gk.scan(lambda h, x: (jnp.tanh(x @ W + h @ W), draw()), xs[0], xs)

    assert len(np.unique(jax.jit(run)(XS)[1])) > 0.9 * len(XS)
    assert plans


def test_work_that_is_not_known_to_be_pure_is_left_in_the_loop(plans):
    def step(h, x):
        gain = jax.pure_callback(lambda: np.float32(1), jax.ShapeDtypeStruct((), "f"))
        return jnp.tanh(x @ W + gain * h @ W), None

    jax.jit(lambda xs: gk.scan(step, xs[0], xs)).lower(XS)
    assert "pure_callback" in {eqn.primitive.name for eqn in plans[0].stages[0].eqns}


def noisy_gradient(length, **options):
    def step(gain, h, _):
        noise = uniform()
        return h, (noise * gain * h, noise)

    def loss(gain):
        values, noise = gk.scan(partial(step, gain), 1.0, length=length, **options)[1]
        return values.sum(), noise

    return jax.jit(jax.grad(loss, has_aux=True))(2.0)


@pytest.mark.parametrize("options", [{}, {"truncate": 5}, {"checkpoint": 7}], ids=str)
def test_the_gradient_belongs_to_the_numbers_that_were_drawn(options, recwarn):
    gradient, noise = noisy_gradient(300, **options)
    assert len(np.unique(noise)) > 290
    assert_same(gradient, noise.sum())
    assert any("rng_uniform" in str(w.message) for w in recwarn) == ("checkpoint" in options)


def test_sliding_windows_refuse_a_step_that_cannot_be_repeated():
    with pytest.raises(ValueError, match="rng_uniform"):
        noisy_gradient(20, truncate=gk.Sliding(2, 4))
