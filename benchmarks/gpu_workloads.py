"""The workloads for accelerators, each as `loss(scan, *args)` and its arguments."""

import jax
import jax.numpy as jnp
import language_model
import small_steps
from jax import lax
from jax.experimental.sparse import BCOO

from gradkit import sparse

SIZES = {
    "minGRU": (4096, 8, 256),
    "Spiking layer": (500, 64, 512),
    "LSTM language model": (256, 64, 1024, 10_000, 1),
    "Selective scan": (512, 8, 128, 16),
    "Lorenz system": (10_000, 64),
}
# Rows, entries, and columns of the dense operand.
SPARSE_SIZE = 100_000, 1_600_000, 64
LOOPS = {
    "minGRU": small_steps.min_gru,
    "Spiking layer": small_steps.integrate_and_fire,
    "LSTM language model": lambda *size: (language_model.loss, language_model.make(*size)),
    "Selective scan": small_steps.selective_scan,
    "Lorenz system": small_steps.lorenz,
}


def loop(name):
    """One of `LOOPS` at its size in `SIZES`."""
    return LOOPS[name](*SIZES[name])


def unrolled(*args, **options):
    return lax.scan(*args, unroll=8, **options)


def associative_min_gru(p, xs):
    """The loss of `small_steps.min_gru`, as one would write it by hand for a GPU."""
    z = jax.nn.sigmoid(xs @ p["z"])

    def join(early, late):
        return early[0] * late[0], late[0] * early[1] + late[1]

    return (lax.associative_scan(join, (1 - z, z * (xs @ p["h"])))[1] ** 2).mean()


def sparse_gradients(matrix, x):
    """The gradient of sum((A @ x) ** 2) in gradkit and in BCOO, and the arguments of both."""
    a = sparse.from_scipy(matrix)

    def gradient(build):
        return jax.grad(lambda values, x, at: ((build(values, at) @ x) ** 2).sum(), (0, 1))

    ours = gradient(lambda values, _: a.with_values(values))
    theirs = gradient(lambda *parts: BCOO(parts, shape=a.shape, indices_sorted=True))
    return ours, theirs, (a.values, x, jnp.asarray(a.indices))
