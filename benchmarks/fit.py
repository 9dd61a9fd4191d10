"""A step of `gk.fit`, with checkpoints on, beside a hand-written jitted loop that saves nothing.

Both loops read the same NumPy batches. The hand-written one donates its state, and never waits for
the device. Each is timed from its first step after compiling to the end of its last, so the time of
`fit` includes every save but the one at its end. Each keeps its best time of several rounds.
"""

import itertools
import tempfile
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from measure import check_equal, describe_machine, header, row

import gradkit as gk
from gradkit import nn

OPTIMIZER = optax.adam(1e-3)
RNG = np.random.default_rng(0)
SAVE_EVERY, STEPS, ROUNDS = 1000, 1100, 5


def mlp(width, rows):
    sizes = [128, width, width, 10]
    keys = jax.random.split(jax.random.key(0), 3)
    params = [
        nn.affine_init(key, *pair)
        for key, pair in zip(keys, itertools.pairwise(sizes), strict=True)
    ]

    def loss(params, batch):
        x, labels = batch
        for layer in params[:-1]:
            x = jax.nn.relu(x @ layer["w"] + layer["b"])
        return nn.cross_entropy(x @ params[-1]["w"] + params[-1]["b"], labels).mean()

    return loss, params, examples(rows)


def lstm(length, rows, width):
    def loss(params, xs):
        _, hs = gk.scan(partial(nn.lstm, params), (jnp.zeros((rows, width)),) * 2, xs)
        return jnp.mean((hs - xs) ** 2)

    batches = list(RNG.standard_normal((8, length, rows, width), np.float32))
    return loss, nn.lstm_init(jax.random.key(0), width, width), batches


def nnx_network(width, rows):
    rngs, layers = nnx.Rngs(0), []
    for size in (128, width, width):
        layers += [
            nnx.Linear(size, width, use_bias=False, rngs=rngs),
            nnx.BatchNorm(width, rngs=rngs),
        ]
        layers += [jax.nn.relu, nnx.Dropout(0.1, rngs=rngs)]

    def loss(model, batch):
        return nn.cross_entropy(model(batch[0]), batch[1]).mean()

    return loss, nnx.Sequential(*layers, nnx.Linear(width, 10, rngs=rngs)), examples(rows)


def examples(rows):
    return [(x, x[:, :10].argmax(1).astype("i")) for x in RNG.standard_normal((8, rows, 128), "f")]


def by_hand(loss, model):
    """The usual loop. An NNX model is split once, which is the quickest way that Flax documents."""
    if isinstance(model, nnx.Module):
        graphdef, start, rest = nnx.split(model, nnx.Param, ...)

        def with_rest(params, rest, batch):
            model = nnx.merge(graphdef, params, rest, copy=True)
            return loss(model, batch), nnx.state(model, nnx.Not(nnx.Param))
    else:
        start, rest, with_rest = model, None, lambda params, _, batch: (loss(params, batch), None)

    @partial(jax.jit, donate_argnums=0)
    def step(state, batch):
        params, rest, opt_state = state
        (value, rest), grads = jax.value_and_grad(with_rest, has_aux=True)(params, rest, batch)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), rest, opt_state), value

    def run(batches):
        state, losses = jax.tree.map(jnp.copy, (start, rest, OPTIMIZER.init(start))), []
        state, first = jax.block_until_ready(step(state, batches[0]))
        started = time.perf_counter()
        for batch in itertools.islice(itertools.cycle(batches), 1, STEPS):
            state, value = step(state, batch)
            losses.append(value)
        jax.block_until_ready(state)
        return time.perf_counter() - started, np.array([first, *losses[:9]])

    return run


def with_fit(loss, model, batches, nonfinite):
    times = []

    def timed():
        yield batches[0]
        times.append(time.perf_counter())
        yield from itertools.islice(itertools.cycle(batches), 1, STEPS)

    with tempfile.TemporaryDirectory() as folder:
        options = {
            "checkpoint_dir": folder,
            "checkpoint_every": SAVE_EVERY,
            "nonfinite": nonfinite,
            "callback": lambda _: times.append(time.perf_counter()),
            "callback_every": STEPS,
        }
        result = gk.fit(loss, model, OPTIMIZER, timed(), progress=False, **options)
    return times[1] - times[0], result.losses[:10]


WORKLOADS = {
    "LSTM, 32 steps, batch 32, width 128": partial(lstm, 32, 32, 128),
    "MLP, width 512, batch 256": partial(mlp, 512, 256),
    "NNX with batch norm and dropout, width 256, batch 128": partial(nnx_network, 256, 128),
    "MLP, width 512, batch 32": partial(mlp, 512, 32),
    "MLP, width 32, batch 32": partial(mlp, 32, 32),
}


def main():
    describe_machine()
    header("Model", "By hand, ms per step", "`fit`", 'With `nonfinite="skip"`')
    for name, make in WORKLOADS.items():
        loss, model, batches = make()
        hand, rounds = by_hand(loss, model), []
        for _ in range(ROUNDS):
            seconds, want = hand(batches)
            ours = [with_fit(loss, model, batches, mode) for mode in ("raise", "skip")]
            check_equal(ours[0][1], want)
            rounds.append([seconds, *(own for own, _ in ours)])
        best, *others = np.min(rounds, axis=0)
        row(name, f"{1e3 * best / (STEPS - 1):.3g}", *(f"{own / best:.2f}x" for own in others))


if __name__ == "__main__":
    main()
