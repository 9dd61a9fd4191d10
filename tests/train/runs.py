"""A small run that uses all that `gk.fit` keeps. As a script, it saves its result or is killed.

python runs.py OUT [--dir DIR] [--kill HOW] [--devices N] [--process ID --port PORT]
"""

import argparse
import os
import pickle
import resource
import signal
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradkit as gk

STEPS, EVERY = 20, 4
PATTERN = np.array([[0, 1], [1, 2], [2, 0], [2, 2]])


def loss(params, h, batch, key):
    """`batch` is time-major: (T, B, 3)."""

    def step(h, x):
        h = jnp.tanh(h @ params["w"] + x @ params["mix"])
        return h, h

    h, hs = gk.scan(step, h, gk.nn.dropout(key, batch, 0.2), truncate=2)
    return jnp.mean((hs - 0.3) ** 2), (h, {"peak": hs.max()})


def batches(steps=STEPS):
    for step in range(steps):
        yield (np.arange(120, dtype=np.float32) * (step + 1) % 23 / 8 - 1).reshape(5, 8, 3)


def params(pattern=PATTERN):
    mix = gk.sparse.make_sparse_tensor(pattern, jnp.linspace(0.5, 1.0, 4), (3, 4))
    return {"w": jnp.eye(4) / 2, "mix": mix}


def fit(batches, start=None, loss=loss, **options):
    defaults = {"carry": jnp.zeros((8, 4)), "key": jax.random.key(0), "has_aux": True}
    options = defaults | {"progress": False} | options
    return gk.fit(loss, start or params(), optax.adam(0.05), batches, **options)


def arrays(result):
    parts = result.params, result.opt_state, result.carry, result.losses, result.aux
    if jax.process_count() > 1:
        from jax.experimental.multihost_utils import process_allgather

        parts = (*process_allgather(parts[:3], tiled=True), *parts[3:])
    return [np.asarray(leaf) for leaf in jax.tree.leaves(parts)]


def assert_same(got, want):
    for a, b in zip(arrays(got), arrays(want), strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def wait_for_saves():
    """Waits until no checkpoint is being written."""
    for thread in threading.enumerate():
        if thread.name.startswith("gradkit-checkpoint"):
            thread.join()


def troubled(kill, directory):
    """The batches, with trouble from step 10 on, when the last checkpoint is that of step 8."""

    def when(happened):
        while not happened():
            time.sleep(0.0002)
        os.kill(os.getpid(), signal.SIGKILL)

    moments = {
        "writing": lambda: any(directory.glob("fit_12*/arrays*/*")),
        "renamed": lambda: (directory / "fit_12").exists(),
    }
    for step, batch in enumerate(batches()):
        if step == 10:
            wait_for_saves()
        if step == 10 and kill in moments:
            threading.Thread(target=when, args=[moments[kill]], daemon=True).start()
        elif step == 10 and kill == "disk":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        elif step == 10 and kill:
            os.kill(os.getpid(), getattr(signal, kill))
        elif step == 10 + EVERY and kill in moments:
            time.sleep(60)
        yield batch


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("--dir", type=Path)
    parser.add_argument("--kill")
    for name in ("--devices", "--process", "--port"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    jax.config.update("jax_platforms", "cpu")
    options = {"checkpoint_dir": args.dir, "checkpoint_every": EVERY} if args.dir else {}
    if args.devices:
        jax.config.update("jax_num_cpu_devices", args.devices)
    if args.port:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        address = f"127.0.0.1:{args.port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=args.process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    if args.devices:
        options |= {"mesh": jax.make_mesh((jax.device_count(),), ("data",)), "batch_axis": 1}
    result = fit(troubled(args.kill, args.dir), progress=True, **options)
    args.out.write_bytes(pickle.dumps(arrays(result)))


if __name__ == "__main__":
    main()
