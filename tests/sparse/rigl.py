"""RigL on MNIST. Run as a script, it is killed in the middle of training."""

import dataclasses
import os
import signal
import sys
from collections import Counter
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradkit as gk
from gradkit import nn, sparse

STEPS, SIZES = 1000, (784, 300, 100, 10)


def logits(params, x):
    for layer in params[:-1]:
        x = nn.relu(nn.affine(layer, x))
    return nn.affine(params[-1], x)


def loss(params, batch):
    out = logits(params, batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(out, batch[1]).mean()


def train(path, density=0.1, folder=None, kill_at=None):
    """The parameters, their held-out accuracy, and how often each program was traced."""
    mnist, traces = np.load(path), Counter()
    x, y = mnist["images"].reshape(-1, 784).astype("f") / 255, mnist["labels"].astype("i")
    rows = np.random.default_rng(0).choice(np.flatnonzero(np.arange(5000) % 5), (STEPS + 1, 100))
    params = [nn.affine_init(jax.random.key(m), m, n) for m, n in pairwise(SIZES)]
    if density:
        # The last layer stays full. The others share the rest by their numbers of units (ERK).
        sizes, units = [m * n for m, n in pairwise(SIZES)], [m + n for m, n in pairwise(SIZES)]
        rest = density * sum(sizes) - sizes[-1]
        counts = [*(int(rest * own / sum(units[:-1])) for own in units[:-1]), sizes[-1]]
        for layer, count in zip(params, counts, strict=True):
            layer["w"] = sparse.prune(layer["w"], count)

    @jax.jit
    def rewired(params, state, batch, step):
        traces["rewire"] += 1
        grads = jax.grad(loss)([layer | {"w": layer["w"].todense()} for layer in params], batch)
        share = 0.15 * (1 + jnp.cos(jnp.pi * jnp.minimum(step / (0.75 * STEPS), 1)))
        new = []
        for layer, grad in zip(params[:-1], grads, strict=False):
            pruned = sparse.prune(layer["w"], ((1 - share) * layer["w"].nnz).astype(int))
            new.append(layer | {"w": sparse.grow(pruned, grad["w"])})
        new.append(params[-1])
        return new, sparse.remap_state(state, params, new)

    def callback(run):
        if run.step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        batch = x[rows[run.step]], y[rows[run.step]]
        new, state = rewired(run.params, run.opt_state, batch, run.step)
        return dataclasses.replace(run, params=new, opt_state=state)

    def counted_loss(params, batch):
        traces["step"] += 1
        return loss(params, batch)

    options = {"checkpoint_dir": folder, "checkpoint_every": 200} if folder else {}
    options |= {"callback": callback if density else None, "callback_every": 50}
    batches = ((x[own], y[own]) for own in rows[:STEPS])
    result = gk.fit(
        counted_loss,
        params,
        optax.adamw(5e-3, weight_decay=0.1),
        batches,
        progress=False,
        **options,
    )
    return result.params, (logits(result.params, x[::5]).argmax(1) == y[::5]).mean(), traces


if __name__ == "__main__":
    train(sys.argv[1], folder=sys.argv[2], kill_at=700)
