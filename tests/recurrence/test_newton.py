"""`method="newton"` against `lax.scan`. GRADKIT_SEEDS=200 tries more random steps."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from gradkit import nn
from gradkit.recurrence._backends.parallel import _solve
from tests.helpers import assert_close, normal, x64
from tests.recurrence import kernel_steps, random_steps
from tests.recurrence.test_parallel import FLAGS, XS, W, backends, gradient
from tests.recurrence.test_random_steps import MODES, SEEDS

pytestmark = pytest.mark.rank_promotion
RNG = np.random.default_rng(0)
newton = partial(gk.scan, method="newton")


@pytest.mark.against_lax_scan
@pytest.mark.parametrize(
    ("steps", "mode", "seed"),
    [
        (steps, mode, 100 * number + seed)
        for steps in (kernel_steps, random_steps)
        for number, (mode, share) in enumerate({"values": 3, "grad": 3, "hvp": 10}.items())
        for seed in range(SEEDS // share)
    ],
    ids=lambda value: str(getattr(value, "__name__", value)).split(".")[-1],
)
def test_random_steps(steps, mode, seed, plans):
    run, args = steps.random_problem(seed, reverse_only=mode != "hvp")
    got, want = (jax.jit(partial(MODES[mode], partial(run, s)))(args) for s in (newton, lax.scan))
    assert_close(got, want, 2e-3 if mode == "hvp" else 2e-4)
    assert "newton" in backends(plans)[0]


# A block of more than 32 entries gets only the diagonal of its Jacobian.
@pytest.mark.default_xla
@pytest.mark.parametrize(("cell", "width"), [("gru", 4), ("gru", 48), ("lstm", 24)])
@pytest.mark.long
def test_cells_converge_in_far_fewer_iterations_than_steps(cell, width, plans, finished_from):
    params = getattr(nn, f"{cell}_init")(jax.random.key(0), width, width)
    xs = normal(RNG, 4 * _solve.MOST_ITERATIONS, 2, width)
    args = params, (xs[0], xs[1]) if cell == "lstm" else xs[0], xs

    def loss(scan, params, h, xs):
        ys = scan(partial(getattr(nn, cell), params), h, xs)[1]
        return (ys * xs).sum(), ys

    ours, theirs = (jax.grad(partial(loss, s), (0, 1, 2), True) for s in (newton, lax.scan))
    assert_close(jax.jit(ours)(*args), jax.jit(theirs)(*args), 1e-5)
    assert backends(plans) == [{"newton"}] * 2 and not finished_from()


def test_a_slow_drift_is_not_taken_for_rest(finished_from):
    def step(h, _):
        return h + 5e-7 * h * h, None

    with x64():
        want = lax.scan(step, 1.0, length=4000)[0]
    assert abs(newton(step, 1.0, length=4000)[0] - float(want)) < 2e-4 < float(want) - 1.001
    assert not finished_from()


def test_a_chaotic_map_is_finished_by_the_loop(finished_from):
    def step(x, _):
        return 3.9 * x * (1 - x), x

    xs = np.asarray(newton(step, jnp.array([0.3, 0.6]), length=1000)[1])
    assert finished_from()
    np.testing.assert_allclose(xs[1:], 3.9 * xs[:-1] * (1 - xs[:-1]), rtol=0, atol=4e-6)
    np.testing.assert_allclose(xs[:9], lax.scan(step, xs[0], length=9)[1], rtol=1e-4)


def test_an_iteration_that_is_cut_short_is_finished_by_the_loop(monkeypatch, finished_from):
    def step(w, h, x):
        return jnp.sin(2 * h) * w + x, h

    monkeypatch.setattr(_solve, "MOST_ITERATIONS", 1)
    args, options = (W / 4, XS[0], XS), {"mask": FLAGS, "reverse": True, "truncate": 7}
    got = gradient(newton, step, **options)(*args)
    assert_close(got, gradient(gk.scan, step, split=False, **options)(*args))
    assert finished_from()


def forward_algorithm(alpha, x):
    """As in CTC: the states start out impossible, and the last is padding that stays so."""
    shifted = jnp.concatenate([alpha[-1:], alpha[:-1]])
    return (jnp.logaddexp(alpha, shifted) + x).at[-1].set(-1e30)


SIZES = {
    "an infinite start": (jnp.maximum, np.full(6, -np.inf, "f")),
    "a huge start": (jnp.logaddexp, np.full(6, -1e9, "f")),
    "huge neighbours": (forward_algorithm, np.float32([0, *[-1e30] * 5])),
    "a steep decay": (lambda h, x: jnp.sin(h) * jnp.exp(x / 9 - 1.2), np.ones(6, "f")),
}


@pytest.mark.parametrize("name", SIZES)
def test_large_states_do_not_hide_the_errors_of_small_ones(name):
    (advance, init), xs = SIZES[name], normal(RNG, 60, 6)
    got, want = (s(lambda h, x: (advance(h, x),) * 2, init, xs)[1] for s in (newton, lax.scan))
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=0 if "decay" in name else 1e-5)


def test_only_a_nan_that_the_loop_meets_is_in_the_result():
    def step(h, x):
        return jnp.sqrt(h - x) + 1, h

    # The first guess is out of the domain in one lane, and the loop itself in the other.
    xs = np.tile(np.float32([[0], [0.8]]), (15, 2))
    xs[20, 1] = 9
    got, want = (scan(step, jnp.full(2, 0.5), xs)[1] for scan in (newton, lax.scan))
    np.testing.assert_allclose(got, want, rtol=1e-5)
    assert np.isnan(want).sum() == 9


@pytest.mark.parametrize(
    ("why", "step", "init"),
    [
        ("has a side effect", lambda h: jax.debug.callback(lambda h: None, h) or jnp.sin(h), 1.0),
        ("no floating-point numbers", lambda n: n * n % 7, 3),
        ("depend on each other", lambda c: (c[0] / c[1], c[1] + (c[0] > 0)), (1.0, 1)),
        ("rounds its carry to float16", jnp.sin, np.float16(1)),
    ],
)
def test_refusals(why, step, init):
    with pytest.raises(ValueError, match=f'method="newton" cannot run .* since .*{why}'):
        newton(lambda carry, _: (step(carry), None), init, length=9)
