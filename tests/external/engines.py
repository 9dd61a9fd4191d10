"""A pendulum three ways: in JAX, as an `Engine`, and as a `ReplayEngine`."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

DT = 0.1
# What JAX raises for a failure inside a compiled program, on its first call and on later ones.
FAILURE = (RuntimeError, ValueError)


def float64():
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def twin_step(state, inputs):
    v = state["v"] + DT * (inputs["torque"] / inputs["mass"] - jnp.sin(state["q"]))
    q = state["q"] + DT * v
    return {"q": q, "v": v, "count": state["count"] + 1}, jnp.cos(q) * (1 + state["count"] % 2)


class Twin:
    """What a scene should do, in JAX alone."""

    def reset(self, **entries):
        return jax.tree.map(jnp.asarray, Pendulum().init()) | entries

    step = staticmethod(twin_step)

    def rollout(self, state, inputs):
        return lax.scan(twin_step, state, inputs)


def value_of(state):
    return getattr(state, "value", state)


class Pendulum:
    """Two pendulums. Like a real engine it works in buffers of its own, and hands them out."""

    def __init__(self, dtype=np.float64):
        self.q, self.v = np.zeros(2, dtype), np.zeros(2, dtype)
        self.threads = {threading.get_ident()}
        self.calls = 0

    def init(self):
        return {"q": np.array([0.3, -1.1], self.q.dtype), "v": np.zeros_like(self.v), "count": 0}

    def step(self, state, inputs):
        self.threads.add(threading.get_ident())
        self.calls += 1
        self.v[:] = state["v"] + DT * (inputs["torque"] / inputs["mass"] - np.sin(state["q"]))
        self.q[:] = state["q"] + DT * self.v
        obs = np.cos(self.q) * int(1 + state["count"] % 2)
        return {"q": self.q, "v": self.v, "count": state["count"] + 1}, obs

    def step_vjp(self, state, inputs, d_state, d_obs):
        Pendulum.step(self, state, inputs)
        d_q = d_state["q"] - d_obs * np.sin(self.q) * int(1 + state["count"] % 2)
        d_v = d_state["v"] + DT * d_q
        d_torque = DT * d_v / inputs["mass"]
        d_mass = -(d_torque * inputs["torque"]).sum() / inputs["mass"]
        self.q[:], self.v[:] = d_q - DT * d_v * np.cos(state["q"]), d_v
        return {"q": self.q, "v": self.v, "count": None}, {"torque": d_torque, "mass": d_mass}


class Replayed:
    """The pendulums, able to differentiate only a whole rollout."""

    max_steps = 8

    def __init__(self):
        self.inputs_like = {"torque": np.zeros(2), "mass": 1.0}
        self.inner = Pendulum()
        self.init = self.inner.init
        self.calls = 0

    def _states(self, state, inputs):
        rows = [{k: x[t] for k, x in inputs.items()} for t in range(len(inputs["mass"]))]
        states, observations = [state], []
        for row in rows:
            state, obs = jax.tree.map(np.copy, self.inner.step(states[-1], row))
            states.append(state)
            observations.append(obs)
        return rows, states, np.stack(observations)

    def rollout(self, state, inputs):
        self.calls += 1
        _, states, obs = self._states(state, inputs)
        return states[-1], obs

    def rollout_vjp(self, state, inputs, d_state, d_obs):
        rows, states, _ = self._states(state, inputs)
        grads = []
        for t in reversed(range(len(rows))):
            d_state, grad = self.inner.step_vjp(states[t], rows[t], d_state, d_obs[t])
            d_state = jax.tree.map(np.copy, d_state)
            grads.insert(0, grad)
        return d_state, jax.tree.map(lambda *x: np.stack(x), *grads)


def push(torque, mass=1.5):
    return {"torque": torque, "mass": jnp.broadcast_to(mass, jnp.shape(torque)[:-1])}


@jax.jit
def pending(x):
    """`x`, late enough that XLA runs whatever reads it on a thread of its own."""
    work = lax.fori_loop(0, 20, lambda _, m: jnp.tanh(m @ m), jnp.full((200, 200), x.sum()))
    return x + 0 * work[0, 0]
