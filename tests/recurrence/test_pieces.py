"""Cuts of a stacked value give the same numbers when each piece is read for itself."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import gradkit as gk
from gradkit.recurrence._backends.xla._pieces import Pieces
from tests.helpers import assert_close

B, H = 4, 3

CUTS = {
    "split": lambda z: jnp.split(z, 2, -1),
    "slices": lambda z: (z[:, :H], z[:, H:]),
    "overlapping": lambda z: (z[:, 1 : H + 1], z[:, 2 : H + 2]),
    "both axes": lambda z: (z[1:2, :H], z[:, H:]),
    "with strides": lambda z: (lax.slice(z, (0, 0), z.shape, (1, 2)), z[:, H:]),
    "with an empty piece": lambda z: jnp.split(z, [0, H], -1)[1:],
}


@pytest.mark.against_lax_scan
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS.keys())
@pytest.mark.long
def test_cuts_equal_lax_scan(cut, reverse, split_everything, monkeypatch):
    seen, original = [], Pieces.cut
    monkeypatch.setattr(Pieces, "cut", lambda self, eqn: seen.append(eqn) or original(self, eqn))
    w, u, bias, xs = (
        jax.random.normal(jax.random.key(i), shape)
        for i, shape in enumerate([(H, 2 * H), (H, 2 * H), (1, 2 * H), (11, B, H)])
    )

    def run(scan, w, xs):
        def step(h, x):
            a, b = cut(-(x @ w + h @ u) * h[:, :1] / 2 - bias + x[:, :1])
            h = jnp.tanh(a) * jax.nn.sigmoid(b)
            return h, h

        return (scan(step, xs[0], xs, reverse=reverse)[1] ** 2).sum()

    for transform in (run, jax.grad(run, (1, 2))):
        compiled = jax.jit(transform, static_argnums=0)
        assert_close(compiled(gk.scan, w, xs), compiled(lax.scan, w, xs))
    assert seen
