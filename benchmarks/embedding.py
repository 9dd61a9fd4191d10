"""One Adam step on an embedding table: row gradients and `sparse.lazy` against dense optax.

A step is the loss, its gradient and the update. Both sides donate their buffers.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from measure import check_equal, describe_machine, header, median_race, row

from gradkit import sparse

# Rows, width and ids per step. The target, 25x, is for the second.
WORKLOADS = [(20_000, 32, 256), (200_000, 32, 256), (2_000_000, 32, 256), (200_000, 128, 4096)]


def loss(table, ids, targets):
    return ((table[ids] - targets) ** 2).mean()


class Trainer:
    """Takes a compiled step at each call."""

    def __init__(self, value_and_grad, optimizer, table, *batch):
        def step(state, *batch):
            table, opt_state = state
            _, grads = value_and_grad(loss)(table, *batch)
            updates, opt_state = optimizer.update(grads, opt_state, table)
            return optax.apply_updates(table, updates), opt_state

        self.state, self._batch = (jnp.array(table), optimizer.init(table)), batch
        self._step = jax.jit(step, donate_argnums=0).lower(self.state, *batch).compile()
        self.megabytes = self._step.memory_analysis().temp_size_in_bytes / 1e6

    def __call__(self):
        self.state = jax.block_until_ready(self._step(self.state, *self._batch))
        return self.state[0]


def main():
    describe_machine()
    header("Rows, width, ids", "Lazy, ms", "Speed against dense", "Temporaries, MB", "Dense, MB")
    rng = np.random.default_rng(0)
    for rows, width, count in WORKLOADS:
        table, targets = (rng.standard_normal((n, width), np.float32) for n in (rows, count))
        args = table, jnp.asarray(rng.integers(rows, size=count)), jnp.asarray(targets)
        lazy = Trainer(sparse.value_and_row_grad, sparse.lazy(optax.adam(0.1)), *args)
        dense = Trainer(jax.value_and_grad, optax.adam(0.1), *args)
        for _ in range(3):  # on one batch, the two optimisers are the same
            check_equal(np.array(lazy()), np.array(dense()))
        milliseconds, ratios = median_race({"lazy": lazy, "dense": dense}, runs=3)
        sizes = (f"{trainer.megabytes:.2f}" for trainer in (lazy, dense))
        row(
            f"{rows:,}, {width}, {count:,}",
            f"{milliseconds:.3f}",
            f"{ratios['dense']:.0f}x",
            *sizes,
        )


if __name__ == "__main__":
    main()
