"""A call to the host in a scan, beside `jax.pure_callback`: alone, and with its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from measure import Compiled, check_equal, describe_machine, header, median_race, row

from gradkit import external

STEPS, SIZE = 200, 4


def advance(x, u):
    return x / 2 + u


def advance_bprop(x, u, out, dout):
    return dout / 2, dout


class Engine:
    def __init__(self, dtype):
        self.dtype = dtype

    def init(self):
        return np.zeros(SIZE, self.dtype)

    def step(self, x, u):
        return advance(x, u), None

    def step_vjp(self, x, u, d_x, d_obs):
        return advance_bprop(x, u, None, d_x)


@jax.custom_vjp
def by_hand(x, u):
    return jax.pure_callback(lambda *args: advance(*map(np.asarray, args)), x, x, u)


def by_hand_backward(saved, dout):
    def on_host(*args):
        x, u, dout = map(np.asarray, args)
        return advance_bprop(x, u, None, dout)

    return jax.pure_callback(on_host, saved, *saved, dout)


by_hand.defvjp(lambda x, u: (by_hand(x, u), (x, u)), by_hand_backward)


def through(fn):
    return lambda us: lax.scan(lambda x, u: (fn(x, u), None), jnp.zeros(SIZE), us)[0].sum()


def through_scene(dtype):
    scene = external.Scene(Engine(dtype))
    return lambda us: lax.scan(scene.step, scene.reset(), us)[0].value.sum()


if __name__ == "__main__":
    describe_machine()
    losses = {
        "`jax.pure_callback`": through(by_hand),
        "`external.function`": through(external.function(advance, advance_bprop)),
        "`Scene.step`": through_scene(np.float32),
        "`Scene.step`, float64 state": through_scene(np.float64),
    }
    us, columns = jax.random.normal(jax.random.key(0), (STEPS, SIZE)), []
    for transform in (lambda loss: loss, jax.value_and_grad):
        compiled = {name: Compiled(transform(loss), us) for name, loss in losses.items()}
        for run in compiled.values():
            check_equal(run(), compiled["`jax.pure_callback`"]())
        ms, ratios = median_race(compiled, 3)
        columns.append({n: f"{1e3 * ms * r / STEPS:.0f} ({1 / r:.1f}x)" for n, r in ratios.items()})
    header("Call", "Microseconds a step (speed-up)", "With the gradient")
    for name in losses:
        row(name, *(column[name] for column in columns))
