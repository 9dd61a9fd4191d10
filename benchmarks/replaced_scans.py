"""Unmodified Flax RNNs, with and without `gk.replace_scans`."""

import statistics

import jax
from flax import linen, nnx
from measure import Compiled, check_equal, describe_machine, header, median_race, row

import gradkit as gk

# Steps, batch and width of the five workloads of scan.py.
SHAPES = [(20, 20, 200), (35, 20, 650), (128, 8, 512), (100, 32, 256), (512, 1, 128)]


def linen_rnn(cell, xs):
    model = linen.RNN(cell(xs.shape[-1]))
    params = model.init(jax.random.key(0), xs)
    return params, lambda params, xs: (model.apply(params, xs) ** 2).mean()


def nnx_rnn(cell, xs):
    model = nnx.RNN(cell(xs.shape[-1], xs.shape[-1], rngs=nnx.Rngs(0)))
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    return params, lambda params, xs: (nnx.merge(graph, params, rest, copy=True)(xs) ** 2).mean()


MODELS = {
    "`linen.RNN`, `OptimizedLSTMCell`": (linen_rnn, linen.OptimizedLSTMCell),
    "`linen.RNN`, `GRUCell`": (linen_rnn, linen.GRUCell),
    "`nnx.RNN`, `LSTMCell`": (nnx_rnn, nnx.LSTMCell),
    "`nnx.RNN`, `GRUCell`": (nnx_rnn, nnx.GRUCell),
}


def inputs(length, batch, width):
    return jax.random.normal(jax.random.key(1), (batch, length, width))


def gradient(loss, *args):
    return Compiled(jax.value_and_grad(loss), *args)


def speed_table():
    header("Model", *(" x ".join(map(str, shape)) for shape in SHAPES), "Geometric mean")
    for name, (make, cell) in MODELS.items():
        ratios = []
        for xs in (inputs(*shape) for shape in SHAPES):
            params, loss = make(cell, xs)
            ours, theirs = (gradient(fn, params, xs) for fn in (gk.replace_scans(loss), loss))
            check_equal(ours(), theirs())
            ratios.append(median_race({"ours": ours, "theirs": theirs}, 1)[1]["theirs"])
        row(name, *(f"{x:.2f}x" for x in (*ratios, statistics.geometric_mean(ratios))))


def memory_table(length=1000):
    xs = inputs(length, 16, 128)
    params, loss = nnx_rnn(nnx.LSTMCell, xs)
    options = {
        "no option": None,
        '`checkpoint="auto"`': "auto",
        "`gk.Snapshots(8)`": gk.Snapshots(8),
    }
    contenders = {"Unchanged": gradient(loss, params, xs)}
    for name, checkpoint in options.items():
        replaced = gk.replace_scans(loss, checkpoint=checkpoint)
        contenders[f"`replace_scans`, {name}"] = gradient(replaced, params, xs)
    ms, ratios = median_race(contenders, 3)
    header(f"`nnx.RNN`, T = {length}", f"Time, relative to {ms:.0f} ms", "MB")
    for name, compiled in contenders.items():
        check_equal(compiled(), contenders["Unchanged"]())
        row(name, f"{ratios[name]:.2f}", f"{compiled.megabytes:.1f}")


if __name__ == "__main__":
    describe_machine()
    speed_table()
    memory_table()
