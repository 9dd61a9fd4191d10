"""Functions and engines that take a whole batch, against those that take one example."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gradkit import external
from tests.external.engines import DT, Pendulum, Replayed, float64, push
from tests.helpers import assert_close, normal, score

RNG = np.random.default_rng(0)
W, X = normal(RNG, 2, 3, 3), normal(RNG, 4, 3)


@pytest.mark.parametrize("rule", ["bprop", "differences"])
def test_nested_vmaps_make_one_call(rule):
    seen = []

    def forward(w, x):
        assert w.flags.c_contiguous and w.flags.writeable
        seen.append(len(x))
        return np.tanh(np.einsum("bij,bj->bi", w, x))

    def bprop(w, x, out, dout):
        seen.append(-len(x))
        d = dout * (1 - out**2)
        return np.einsum("bi,bj->bij", d, x), np.einsum("bi,bij->bj", d, w)

    def results(f):
        def loss(w, x):
            return score(jax.vmap(jax.vmap(f, (None, 1)), (0, None))(w, x.T))

        with float64():
            return jax.jit(jax.grad(loss, (0, 1)))(W.astype(float), X.astype(float))

    host = external.function(forward, bprop if rule == "bprop" else rule, batched=True)
    assert_close(results(host), results(lambda w, x: jnp.tanh(w @ x)), 1e-6)
    assert seen == [1, 8, -8] if rule == "bprop" else set(seen[1:]) == {8} and len(seen) < 8 * 24
    assert_close(host(W[0], X[0]), jnp.tanh(W[0] @ X[0]))
    assert jax.vmap(host, (None, 0))(W[0], X[:0]).shape == (0, 3)


def test_results_without_the_batch_are_refused():
    for like, message in [(None, "declared to be batched"), (0.0, r"shape \(\) for out")]:
        with pytest.raises(ValueError, match=message):
            external.function(lambda x: x.sum(), print, batched=True, out_like=like)(X)


class Many(Pendulum):
    """The pendulums, for a whole batch."""

    batched, obs_like = True, np.zeros(2)

    def __init__(self):
        super().__init__()
        self.sizes = []

    def step(self, state, inputs):
        self.sizes.append(len(state["q"]))
        v = state["v"] + DT * (inputs["torque"] / inputs["mass"][:, None] - np.sin(state["q"]))
        q = state["q"] + DT * v
        return {"q": q, "v": v, "count": state["count"] + 1}, np.cos(q) * (1 + state["count"] % 2)[
            :, None
        ]

    def step_vjp(self, state, inputs, d_state, d_obs):
        q, mass = self.step(state, inputs)[0]["q"], inputs["mass"][:, None]
        d_q = d_state["q"] - d_obs * np.sin(q) * (1 + state["count"] % 2)[:, None]
        d_v = d_state["v"] + DT * d_q
        d_mass = -(DT * d_v * inputs["torque"] / mass**2).sum(1)
        d_before = {"q": d_q - DT * d_v * np.cos(state["q"]), "v": d_v, "count": None}
        return d_before, {"torque": DT * d_v / mass, "mass": d_mass}


class ManyReplayed(Replayed):
    batched, rollout_vjp = True, "differences"

    def __init__(self):
        super().__init__()
        self.inner = Many()
        self.sizes = self.inner.sizes

    def rollout(self, state, inputs):
        state, obs = super().rollout(state, {name: x.swapaxes(0, 1) for name, x in inputs.items()})
        return state, obs.swapaxes(0, 1)


def test_an_engine_gets_each_step_of_a_batch_at_once():
    def results(engine):
        scene = external.Scene(engine)

        def loss(q, torques):
            state, obs = lax.scan(scene.step, scene.reset(q=q), push(torques))
            return score(obs), jax.tree.leaves(state)

        return jax.jit(jax.vmap(jax.grad(loss, (0, 1), has_aux=True), (0, None)))(
            X[:, :2], W[0, :, :2]
        )

    (got, last), (want, exact) = results(engine := Many()), results(Pendulum())
    assert_close(got, want)
    assert engine.sizes == [4] * 6
    # The hidden bits of the float64 state are those of each example alone.
    assert_close(*(np.asarray(x[-1], np.uint16).view(np.float64) for x in (last, exact)), 1e-6)


@pytest.mark.long
def test_examples_of_a_replay_may_be_reset_at_different_times():
    def gradient(engine):
        scene = external.Scene(engine)

        def loss(torques, restart):
            state, first = scene.step(scene.reset(), push(torques[0]))
            state = jax.tree.map(lambda a, b: jnp.where(restart, a, b), scene.reset(), state)
            return score((first, scene.rollout(state, push(torques[1:]))[1]))

        return jax.jit(jax.vmap(jax.grad(loss)))(W[..., :2], jnp.array([True, False]))

    assert_close(gradient(ManyReplayed()), gradient(Replayed()))


def test_check_engine_finds_examples_that_affect_each_other():
    class Leaky(Many):
        def step(self, state, inputs):
            return super().step(state, inputs | {"mass": inputs["mass"][:1]})

    inputs = {"torque": np.ones(2), "mass": 1.5}
    external.check_engine(Many, inputs)
    external.check_engine(ManyReplayed, inputs)
    with pytest.raises(AssertionError, match=r"A batch: state\['q'\]"):
        external.check_engine(Leaky, inputs)
