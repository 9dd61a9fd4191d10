"""Steps with little or no matrix arithmetic. Each gives `loss(scan, params, xs)` and its arrays."""

import jax
import jax.numpy as jnp
from jax import lax

import gradkit as gk


def normal(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape)


def lorenz(length=10_000, batch=64):
    """The midpoint rule with noise. The steps are short, so that chaos keeps gradients finite."""

    def loss(scan, params, noise):
        sigma, rho, beta = params

        def field(state):
            x, y, z = state[:, 0], state[:, 1], state[:, 2]
            return jnp.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z], -1)

        def step(state, kick, dt=1e-4):
            state = state + dt * field(state + dt / 2 * field(state)) + 1e-3 * kick
            return state, state

        return (scan(step, 1 + noise[0], noise)[1] ** 2).mean()

    return loss, (jnp.array([10.0, 28.0, 8 / 3]), normal(0, length, batch, 3))


def selective_scan(length=512, batch=8, width=128, modes=16):
    def loss(scan, p, xs):
        def step(h, x):
            dt, b, c = jax.nn.softplus(x @ p["dt"]), x @ p["b"], x @ p["c"]
            h = jnp.exp(-dt[..., None] * p["a"]) * h + (dt * x)[..., None] * b[:, None]
            return h, (h * c[:, None]).sum(-1)

        return (scan(step, jnp.zeros((batch, width, modes)), xs)[1] ** 2).mean()

    sizes = {"dt": width, "b": modes, "c": modes}
    p = {name: normal(i, width, n) / width**0.5 for i, (name, n) in enumerate(sizes.items())}
    return loss, (p | {"a": jnp.exp(normal(3, width, modes))}, normal(4, length, batch, width))


def integrate_and_fire(length=500, batch=32, width=128):
    def loss(scan, w, xs):
        def step(v, x):
            v = v / 2 + x @ w
            spikes = gk.surrogate.spike(v - 1)
            return v * (1 - lax.stop_gradient(spikes)), spikes

        return scan(step, jnp.zeros((batch, width)), xs)[1].mean()

    # Sums of such numbers are exact in any order, so all contenders see the same spikes.
    w, xs = jnp.round(normal(0, width, width) * 8) / 64, jnp.round(normal(1, length, batch, width))
    return loss, (w, xs)


def min_gru(length=2048, batch=8, width=128):
    def loss(scan, p, xs):
        def step(h, x):
            z = jax.nn.sigmoid(x @ p["z"])
            h = (1 - z) * h + z * (x @ p["h"])
            return h, h

        return (scan(step, jnp.zeros((batch, width)), xs)[1] ** 2).mean()

    p = {name: normal(i, width, width) / width**0.5 for i, name in enumerate("zh")}
    return loss, (p, normal(2, length, batch, width))


def kalman_filter(length=2000, batch=32, states=4, observed=2):
    """The log likelihood of `batch` series, each with a covariance of its own."""

    def loss(scan, p, ys):
        def update(mean, covariance, y):
            mean = p["f"] @ mean
            covariance = p["f"] @ covariance @ p["f"].T + jnp.diag(jnp.exp(p["q"]))
            spread = p["h"] @ covariance @ p["h"].T + jnp.diag(jnp.exp(p["r"]))
            gain, error = jnp.linalg.solve(spread, p["h"] @ covariance).T, y - p["h"] @ mean
            surprise = error @ jnp.linalg.solve(spread, error) + jnp.linalg.slogdet(spread)[1]
            return (mean + gain @ error, covariance - gain @ p["h"] @ covariance), surprise

        init = jnp.zeros((batch, states)), jnp.tile(jnp.eye(states), (batch, 1, 1))
        return scan(lambda carry, y: jax.vmap(update)(*carry, y), init, ys)[1].mean()

    p = {"f": 0.8 * jnp.eye(states) + 0.05 * normal(0, states, states)}
    p |= {"h": normal(1, observed, states), "q": -jnp.ones(states), "r": jnp.zeros(observed)}
    return loss, (p, normal(2, length, batch, observed))


def hodgkin_huxley(length=4000, neurons=256, dt=0.01):
    def loss(scan, conductances, currents):
        sodium, potassium, leak = conductances

        def relaxed(gate, opening, closing):
            return gate + dt * (opening * (1 - gate) - closing * gate)

        def rate(u):
            """u / (1 - exp(-u)), without the 0 / 0 at u = 0."""
            near = jnp.abs(u) < 1e-2
            return jnp.where(near, 1 + u / 2, -u / jnp.expm1(-jnp.where(near, 1, u)))

        def step(state, current):
            v, m, h, n = state
            m = relaxed(m, rate((v + 40) / 10), 4 * jnp.exp(-(v + 65) / 18))
            h = relaxed(h, 0.07 * jnp.exp(-(v + 65) / 20), jax.nn.sigmoid((v + 35) / 10))
            n = relaxed(n, 0.1 * rate((v + 55) / 10), 0.125 * jnp.exp(-(v + 65) / 80))
            ions = sodium * m**3 * h * (v - 50) + potassium * n**4 * (v + 77) + leak * (v + 54.4)
            v = v + dt * (current - ions)
            return (v, m, h, n), v

        init = tuple(jnp.full(neurons, x) for x in (-65.0, 0.05, 0.6, 0.32))
        return (scan(step, init, currents)[1] ** 2).mean()

    return loss, (jnp.array([120.0, 36.0, 0.3]), 10 + normal(0, length, neurons))
