"""Each option of `gk.scan`, and random combinations of them, against plain Python loops."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradkit as gk
from gradkit.recurrence import _windows
from gradkit.recurrence._schedule import _segments
from tests.helpers import assert_close, normal, score
from tests.recurrence.loops import looped_scan

B = H = 3  # equal, so that a mask on the wrong axis shows in the values
D = 2
NONE = dict.fromkeys(["truncate", "checkpoint", "mask", "reset", "reset_to", "param_scales"])
NONE["reverse"] = False


@pytest.fixture(autouse=True)
def _short_segments(monkeypatch):
    """Lets these short sequences have several segments between snapshots."""
    monkeypatch.setattr(_segments, "_LONGEST", 2)


def step(params, carry, x):
    """Gives NaN on an input of zeros or NaN."""
    h, c = carry
    c = c / 2 + jnp.tanh(
        x / jnp.linalg.norm(x, axis=-1, keepdims=True) @ params["u"] + h @ params["w"]
    )
    h = jnp.tanh(c) * params["gain"]
    return (h, c), {"out": h @ params["u"].T, "loss": (c**2).sum(-1)}


def problem(rng, length, mask=None):
    params = {"u": normal(rng, D, H), "w": normal(rng, H, H), "gain": jnp.float32(0.9)}
    xs = normal(rng, length, B, D)
    if mask is not None:
        xs = jnp.where(mask.reshape(*mask.shape, *[1] * (3 - mask.ndim)), xs, jnp.nan)
    return params, (normal(rng, B, H), normal(rng, B, H)), xs


def scanned(step, params, init, xs, **options):
    return gk.scan(partial(step, params), init, xs, **options)


def with_gradients(scan, params, init, xs, reset_to, **options):
    def loss(params, init, xs, reset_to):
        out = scan(step, params, init, xs, reset_to=reset_to, **options)
        return score(out), out

    return jax.grad(loss, (0, 1, 2, 3), has_aux=True)(params, init, xs, reset_to)


def check(rng, length, **options):
    options = NONE | options
    args = (*problem(rng, length, options["mask"]), options.pop("reset_to"))
    got = jax.jit(partial(with_gradients, scanned, **options))(*args)
    assert_close(got, with_gradients(looped_scan, *args, **options), 2e-4)


def ragged(length, lengths):
    return np.arange(length)[:, None] < np.array(lengths)


EACH = {
    "truncate": (7, {"truncate": 3}),
    "truncate every step": (4, {"truncate": 1}),
    "truncate, one short window": (2, {"truncate": 5}),
    "truncate, reversed": (7, {"truncate": 3, "reverse": True}),
    "last": (7, {"truncate": gk.Last(3)}),
    "last, all steps": (3, {"truncate": gk.Last(3)}),
    "last, reversed": (7, {"truncate": gk.Last(2), "reverse": True}),
    "last, ragged": (7, {"truncate": gk.Last(3), "mask": ragged(7, [6, 3, 0])}),
    "sliding": (10, {"truncate": gk.Sliding(2, 5)}),
    "sliding, short last group": (8, {"truncate": gk.Sliding(3, 3), "reverse": True}),
    "sliding, one more step": (5, {"truncate": gk.Sliding(1, 4)}),
    "checkpoint": (7, {"checkpoint": 3}),
    "checkpoint auto": (9, {"checkpoint": "auto", "reverse": True}),
    "snapshots, ragged": (9, {"checkpoint": gk.Snapshots(2), "mask": ragged(9, [9, 0, 4])}),
    "snapshots, reset": (8, {"checkpoint": gk.Snapshots(1), "reset": np.eye(8, 3, -3, bool)}),
    "snapshots, truncate": (9, {"checkpoint": gk.Snapshots(2), "truncate": 5, "reverse": True}),
    "snapshots, last": (9, {"checkpoint": gk.Snapshots(2), "truncate": gk.Last(7)}),
    "snapshots, sliding": (9, {"checkpoint": gk.Snapshots(2), "truncate": gk.Sliding(2, 5)}),
    "mask": (5, {"mask": np.array([False, True, False, True, False])}),
    "mask, a row of length 0": (5, {"mask": ragged(5, [0, 5, 2])}),
    "mask, all-padding windows": (8, {"mask": ragged(8, [0, 3, 2]), "truncate": 2}),
    "mask, no real step": (3, {"mask": ragged(3, [0, 0, 0])}),
    "reset": (5, {"reset": np.array([True, False, False, True, False])}),
    "reset on padding": (4, {"reset": np.eye(4, 3, dtype=bool), "mask": ragged(4, [0, 1, 4])}),
    "scales": (6, {"param_scales": np.array([1, 0, 2, -1, 0.5, 3], "f")}),
}


@pytest.mark.parametrize("name", EACH)
@pytest.mark.long
def test_each_option(name, split_everything):
    length, options = EACH[name]
    check(np.random.default_rng(0), length, **options)


@pytest.mark.parametrize("seed", range(5 * int(os.environ.get("GRADKIT_SEEDS", 3))))
@pytest.mark.long
def test_combinations(seed, split_everything, monkeypatch):
    rng = np.random.default_rng(seed)
    length, k, more = int(rng.integers(1, 12)), int(rng.integers(1, 5)), int(rng.integers(3))
    if rng.integers(2):
        monkeypatch.setattr(_windows, "_LONG", 2)
        monkeypatch.setattr(_windows, "_LEAST_SEGMENT", 2)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def flags(share):
        return one_of(None, rng.random(length) < share, *[rng.random((length, B)) < share] * 2)

    reset = flags(0.2)
    check(
        rng,
        length,
        reverse=one_of(False, True),
        truncate=[k, gk.Last(k), gk.Sliding(k, k + more), None][seed % 4],
        checkpoint=one_of(None, None, "auto", 1, 2, 5, gk.Snapshots(k), gk.Snapshots(2)),
        mask=flags(0.7),
        reset=reset,
        reset_to=None if reset is None else one_of(None, (normal(rng, H), normal(rng, H))),
        param_scales=one_of(None, rng.normal(size=length).astype("f")),
    )


@pytest.mark.parametrize("truncate", [2, gk.Last(2), gk.Sliding(2, 3)], ids=str)
@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
def test_vmap_over_rows_equals_a_batch(truncate, order, split_everything):
    rng = np.random.default_rng(1)
    mask, reset = ragged(6, [0, 6, 4]), rng.random((6, B)) < 0.2
    params, init, xs = problem(rng, 6, mask)

    def loss(params, init, xs, mask, reset):
        (h, _), ys = scanned(step, params, init, xs, truncate=truncate, mask=mask, reset=reset)
        return jnp.sin(h).sum() + ys["loss"].sum()

    rows, args = (None, 0, 1, 1, 1), (params, init, xs, mask, reset)
    if order == "grad of vmap":
        got = jax.jit(jax.grad(lambda *args: jax.vmap(loss, rows)(*args).sum()))(*args)
    else:
        got = jax.tree.map(lambda g: g.sum(0), jax.jit(jax.vmap(jax.grad(loss), rows))(*args))
    assert_close(got, jax.jit(jax.grad(loss))(*args))


@pytest.mark.against_lax_scan
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gradient_of_xs_from_uneven_segments_under_vmap(dtype):
    def loss(scan, xs):
        return score(scan(lambda h, x: (jnp.sin(h) + x.astype("f"), h), 0.0, xs, reverse=True))

    def gradient(scan):
        return jax.jit(jax.grad(lambda xs: jax.vmap(partial(loss, scan), 1)(xs).sum()))(xs)

    xs = normal(np.random.default_rng(4), 11, 2).astype(dtype)
    assert_close(gradient(partial(gk.scan, checkpoint=3)), gradient(jax.lax.scan))


def test_vmap_over_scales():
    rng = np.random.default_rng(2)
    params, init, xs = problem(rng, 4)

    def gradient(scales):
        return jax.grad(lambda p: score(scanned(step, p, init, xs, param_scales=scales)))(params)

    by_step = jax.jit(jax.vmap(gradient))(jnp.eye(4))
    assert_close(jax.tree.map(lambda g: g.sum(0), by_step), gradient(None))
    assert_close(jax.tree.map(lambda g: g[1], by_step), gradient(jnp.eye(4)[1]))


@pytest.mark.parametrize("truncate", [2, gk.Last(2), gk.Sliding(1, 2)], ids=str)
def test_hessian_vector_products(truncate):
    rng = np.random.default_rng(3)
    options = NONE | {"truncate": truncate, "mask": ragged(4, [4, 0, 3]), "checkpoint": 2}
    options["param_scales"] = np.array([2, 1, 0.5, -1], "f")
    params, init, xs = problem(rng, 4, options["mask"])

    def product(scan):
        gradient = jax.grad(lambda params: score(scan(step, params, init, xs, **options)))
        return jax.jvp(gradient, (params,), (params,))

    assert_close(jax.jit(lambda: product(scanned))(), product(looped_scan), 1e-3)


@pytest.mark.parametrize("truncate", [None, 2, gk.Last(2), gk.Sliding(1, 2)], ids=str)
def test_no_steps(truncate):
    params, init, xs = problem(np.random.default_rng(0), 0)
    flags = np.zeros((0, B), bool)
    options = {"mask": flags, "reset": flags, "param_scales": np.zeros(0), "checkpoint": "auto"}
    grads, (carry, ys) = with_gradients(
        scanned, params, init, xs, None, truncate=truncate, **options
    )
    assert_close(carry, init, 0)
    assert (ys["out"].shape, ys["loss"].shape) == ((0, B, D), (0, B))
    assert_close(grads[:2], (jax.tree.map(jnp.zeros_like, params), jax.grad(score)(init)))


def test_truncation_stops_a_nan_gradient():
    def loss(x, truncate):
        return gk.scan(lambda h, x: (jnp.sqrt(h) + x, None), 1.0, x, truncate=truncate)[0]

    x = jnp.array([1.0, -jnp.sqrt(2.0), 1.0, 1.0])  # the carry that enters step 2 is 0
    for truncate in (2, gk.Last(2), gk.Sliding(2, 2)):
        assert_close(jax.grad(loss)(x, truncate), jnp.array([0, 0, 0.5, 1]))


def test_a_carry_of_zeros_on_padding_is_kept_from_the_step():
    mask, reset = (
        np.array([[True, False], [True, False]]),
        np.array([[False, False], [False, True]]),
    )

    def loss(w):
        run = partial(gk.scan, mask=mask, reset=reset)
        return run(lambda h, _: (h, jnp.log(w * h)), jnp.array([2.0, 0.0]), length=2)[1].sum()

    assert_close(jax.grad(loss)(0.5), jnp.float32(4))


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_scalars_and_keys_are_shared_by_all_rows(make_key):
    def noisy(carry, dt):
        h, count, key = carry
        return (h + dt, count + 1, jax.random.fold_in(key, 0)), count

    mask, reset = ragged(4, [3, 1]), np.array([[0, 0], [0, 0], [1, 0], [0, 0]], bool)
    dt, init = jnp.array([1, 2, 4, jnp.nan]), (jnp.zeros(2), 0, make_key(0))
    carry, counts = gk.scan(noisy, init, dt, mask=mask, reset=reset)
    key = gk.scan(noisy, init, dt[:3])[0][2]
    assert_close((carry, counts), ((jnp.array([4.0, 1]), 3, key), jnp.array([0, 1, 2, 0])))


@pytest.mark.against_lax_scan
def test_a_reset_of_all_rows_leaves_keys_running():
    def draw(carry, _):
        key, own = jax.random.split(carry[1])
        return (carry[0] + 1, key), jax.random.normal(own)

    init = (5, jax.random.key(1))
    (count, _), draws = gk.scan(draw, init, length=3, reset=np.array([False, True, True]))
    assert count == 1
    assert_close(draws, jax.lax.scan(draw, init, length=3)[1])


def test_effects_are_not_repeated_by_a_long_truncation():
    seen = []

    def noting(h, x):
        jax.debug.callback(seen.append, x)
        return jnp.sin(h) + x, None

    jax.grad(lambda h: gk.scan(noting, h, jnp.ones(300), truncate=5)[0])(0.0)
    jax.effects_barrier()
    assert len(seen) == 300
