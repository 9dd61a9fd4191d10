"""`grad_flow` and `find_nan` in while loops, under `gk.Snapshots`, and on loops with no tap."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import gradkit as gk
from tests.helpers import assert_close

TWO = partial(gk.while_loop, checkpoint=gk.Snapshots(2))


def halvings(loop, x):
    return loop(lambda x: x > 1, lambda x: gk.tap(x / 2, "half"), x)


def test_a_tap_in_a_while_loop_has_one_row_for_each_iteration():
    want = {"half": jnp.array([0.125, 0.25, 0.5, 1])}
    for loss in (partial(halvings, TWO), gk.reverse_mode(partial(halvings, lax.while_loop))):
        assert_close(dict(gk.grad_flow(loss)(12.0)), want)
    assert gk.grad_flow(partial(halvings, TWO))(0.5)["half"].shape == (0,)
    last = partial(halvings, partial(gk.while_loop, truncate=gk.Last(2)))
    assert_close(dict(gk.grad_flow(last)(12.0)), {"half": jnp.array([0, 0, 0.5, 1])})


def test_rows_that_finish_early_end_in_zeros():
    flow = gk.grad_flow(lambda x: jax.vmap(partial(halvings, TWO))(x).sum())(jnp.array([3.0, 7, 0]))
    assert_close(dict(flow), {"half": jnp.array([[0.5, 0.25, 0], [1, 0.5, 0], [0, 1, 0]])})


def test_a_while_loop_cannot_be_counted_under_jit():
    with pytest.raises(NotImplementedError, match="not known under jit"):
        jax.jit(gk.grad_flow(partial(halvings, TWO)))(12.0)
    with pytest.raises(NotImplementedError, match=r"gk\.reverse_mode"):
        gk.grad_flow(partial(halvings, lax.while_loop))(12.0)


def decay(scan, xs):
    return scan(lambda s, x: ((s[0] + 1, s[1] * 0.9 + x), None), (0, 0.0), xs)[0][1]


SCANS = {
    "lax.scan": lax.scan,
    "gk.scan": gk.scan,
    "segments": partial(gk.scan, checkpoint=16),
    "snapshots": partial(gk.scan, checkpoint=gk.Snapshots(2)),
}


@pytest.mark.parametrize("name", SCANS)
def test_a_loss_with_no_tap_shows_each_carry(name):
    flow = jax.jit(gk.grad_flow(partial(decay, SCANS[name])))(jnp.ones(70))
    key = f"carry at test_loops.py:{decay.__code__.co_firstlineno + 1}"
    assert_close(dict(flow), {key: 0.9 ** jnp.arange(70.0, 0, -1)})


def test_carries_can_be_asked_for_beside_taps_or_left_out():
    both = dict(gk.grad_flow(partial(halvings, TWO), carries=True)(12.0))
    half = both.pop("half")
    assert_close(both, {f"carry at test_loops.py:{halvings.__code__.co_firstlineno + 1}": half / 2})
    assert not dict(gk.grad_flow(partial(decay, lax.scan), carries=False)(jnp.ones(3)))


def test_the_copy_that_sliding_windows_keep_is_not_shown():
    sliding = partial(decay, partial(gk.scan, truncate=gk.Sliding(2, 3)))
    (carries,) = gk.grad_flow(sliding)(jnp.ones(6)).values()
    assert_close(carries, jnp.array([0, 0, 0, 0.729, 0.81, 0.9]))


def test_showing_the_carries_leaves_a_truncated_gradient_as_it_is():
    def root(a):
        step = lambda s: ((s[0] + s[1] / s[0]) / 2, s[1])  # noqa: E731
        return gk.while_loop(lambda s: s[0] ** 2 - s[1] > 0.1, step, (a, a), truncate=gk.Last(2))[0]

    assert_close(gk.grad_flow(root)(1e4).grads, jnp.float32(0.005), 1e-3)


def countdown(loop, x, root):
    def body(state):
        i, h = state
        return i + 1, jnp.sin(h) + root(x - i)

    return loop(lambda state: state[0] < 9, body, (0, x))[1]


def in_a_scan(cond_fun, body_fun, carry):
    options = {"length": 9, "checkpoint": gk.Snapshots(2), "split": False}
    return gk.scan(lambda carry, _: (body_fun(carry), None), carry, **options)[0]


LOOPS = {
    "while_loop": TWO,
    "last": partial(gk.while_loop, truncate=gk.Last(5)),
    "reverse_mode": gk.reverse_mode(lax.while_loop),
    "snapshots": in_a_scan,
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.long
def test_find_nan_names_the_iteration(name):
    forward = gk.find_nan(partial(countdown, LOOPS[name], root=jnp.sqrt), 5.0)
    backward = gk.find_nan(partial(countdown, LOOPS[name], root=lambda x: jnp.sqrt(x * x)), 5.0)
    assert (forward.phase, forward.operation, forward.steps) == ("forward", "sqrt", (6,))
    assert (backward.phase, backward.operation, backward.steps) == ("backward", "sqrt", (5,))
    assert forward.line == countdown.__code__.co_firstlineno + 3
