"""`gk.scan` beside `lax.scan` on other cells and sizes, with and without gradients."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from measure import Compiled, check_equal, describe_machine, header, median_race, row

import gradkit as gk
from gradkit import nn


@gk.op
def spike(v):
    return (v > 0).astype(v.dtype)


@spike.def_bprop(surrogate=True)
def spike_bprop(v, out, dout):
    return (dout / (1 + 10 * jnp.abs(v)) ** 2,)


def on_a_grid(x):
    """Sums of such numbers are exact in any order, so all contenders see the same spikes."""
    return jnp.round(x * 64) / 64


def spiking(p, carry, x):
    v, spikes = carry
    v = v / 2 * (1 - lax.stop_gradient(spikes)) + x @ p["w_ih"] + spikes @ p["w_hh"]
    spikes = spike(v - 0.5)
    return (v, spikes), spikes


def layer_norm(p, h, x):
    h = jnp.tanh(jax.nn.standardize(x @ p["w_ih"] + h @ p["w_hh"]) + p["b_ih"])
    return h, h


def joined_lstm(p, carry, x):
    i, f, g, o = jnp.split(jnp.concatenate([x, carry[0]], -1) @ p["w"] + p["b"], 4, -1)
    c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h


# name: (cell, initialiser, whether the carry is a pair)
CELLS = {
    "tanh": (nn.rnn, nn.rnn_init, False),
    "GRU": (nn.gru, nn.gru_init, False),
    "LSTM": (nn.lstm, nn.lstm_init, True),
    "LSTM, one weight": (joined_lstm, lambda key, n, _: nn.affine_init(key, 2 * n, 4 * n), True),
    "layer norm": (layer_norm, nn.rnn_init, False),
    "spiking": (spiking, nn.rnn_init, True),
}
# T, batch, hidden
SIZES = [(1000, 4, 8), (1000, 16, 32), (200, 16, 128), (64, 32, 512), (50, 256, 128)]


def make(name, length, batch, hidden):
    """Returns `loss(scan, params, xs)` and its last two arguments."""
    cell, init, paired = CELLS[name]
    zeros = jnp.zeros((batch, hidden))

    def loss(scan, params, xs):
        _, ys = scan(partial(cell, params), (zeros, zeros) if paired else zeros, xs)
        return (ys * xs).mean() + (ys**2).mean()

    xs = jax.random.normal(jax.random.key(0), (length, batch, hidden))
    return loss, jax.tree.map(on_a_grid, (init(jax.random.key(1), hidden, hidden), xs))


def speedup(transform, loss, args, runs):
    ours, theirs = (Compiled(transform(partial(loss, s)), *args) for s in (gk.scan, lax.scan))
    check_equal(ours(), theirs())
    assert ours.megabytes <= 1.5 * theirs.megabytes + 16, (ours.megabytes, theirs.megabytes)
    return median_race({"ours": ours, "theirs": theirs}, runs)[1]["theirs"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of")
    runs = parser.parse_args().runs
    describe_machine()
    header("T, batch, hidden:", *(str(size)[1:-1] for size in SIZES))
    for name in CELLS:
        cells = []
        for size in SIZES:
            ratios = [
                speedup(t, *make(name, *size), runs) for t in (jax.value_and_grad, lambda f: f)
            ]
            cells.append("{:.2f}x ({:.2f}x)".format(*ratios))
        row(name, *cells)


if __name__ == "__main__":
    main()
