"""A row that has no finite loss leaves no trace in any derivative, once it is masked away."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradkit import nn
from tests.helpers import assert_close

INF, GOOD = np.inf, jnp.array([[0.2, 0.5, 0.3]])
NO_SOFTMAX = [[-INF, -INF, -INF], [0, INF, 0], [0, np.nan, 0]]


def labelled(loss):
    return lambda scores: loss(scores, jnp.ones(len(scores), int))


# name: (the function, its formula, rows at which it is not finite)
CASES = {
    "cross_entropy": (
        labelled(nn.cross_entropy),
        lambda x: -jax.nn.log_softmax(x)[:, 1],
        [*NO_SOFTMAX, [0, -INF, 0]],
    ),
    "softmax": (
        lambda x: nn.softmax(x.T, axis=0)[0],
        lambda x: jax.nn.softmax(x)[:, 0],
        NO_SOFTMAX,
    ),
    "log_loss": (labelled(nn.log_loss), lambda p: -jnp.log(p[:, 1]), [[1, 0, 0], [np.nan] * 3]),
    "log_loss of softmax": (
        lambda x: labelled(nn.log_loss)(nn.softmax(x)),
        lambda x: -jax.nn.log_softmax(x)[:, 1],
        [*NO_SOFTMAX, [0, -INF, 0]],
    ),
}


def derivatives(f, x):
    modes = jax.jacfwd, jax.jacrev
    return [mode(f)(x) for mode in modes] + [a(b(f))(x) for a in modes for b in modes]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.long
def test_dropped_rows_have_no_derivatives(name):
    fn, formula, bad = CASES[name]
    x = jnp.concatenate([GOOD, jnp.array(bad)])
    kept = jnp.arange(len(x)) == 0
    # The square makes the cotangent depend on x. The offset makes the tangents do so.
    moved = lambda x: x + jnp.sin(x[:1] - GOOD)  # noqa: E731
    got = jax.jit(lambda x: derivatives(lambda x: (jnp.where(kept, fn(moved(x)), 0) ** 2).sum(), x))
    want = jax.jit(lambda x: derivatives(lambda x: (formula(moved(x)[:1]) ** 2).sum(), x))
    assert_close(got(x), want(x))


@pytest.mark.parametrize("name", CASES)
def test_such_a_row_is_loud_when_it_is_used(name):
    fn, _, bad = CASES[name]
    x = jnp.array(bad[:1], float)
    assert not jnp.isfinite(fn(x)).any()
    assert not jnp.isfinite(jax.grad(lambda x: fn(x).sum())(x)).all()
    assert not jnp.isfinite(jax.jvp(fn, (x,), (GOOD,))[1]).any()


@pytest.mark.parametrize("name", CASES)
def test_a_cotangent_that_happens_to_be_zero_keeps_its_second_derivative(name):
    def hessian(f):
        return jax.jit(jax.hessian(lambda x: ((f(x) - jax.lax.stop_gradient(f(x))) ** 2).sum()))

    assert_close(*(hessian(f)(GOOD) for f in CASES[name][:2]))
