"""What can go wrong only for a whole process: hangs and aborts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import gradkit as gk

PRELUDE = """
import threading, time
import jax, jax.numpy as jnp, numpy as np
from jax import lax
from gradkit import external
from tests.external.engines import pending

class Adder:
    size, stuck, entered = (), False, threading.Event()
    def init(self):
        return np.zeros(self.size, "f")
    def step(self, x, u):
        self.entered.set()
        if self.stuck:
            time.sleep(1000)
        return x + u, None
    def step_vjp(self, x, u, d_x, d_obs):
        return d_x, d_x
"""


def run(program, before=""):
    done = subprocess.run(
        [sys.executable, "-c", before + PRELUDE + program],
        cwd=Path(gk.__file__).parent.parent,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot pin a process")
def test_large_arrays_on_one_core():
    program = """
Adder.size = (400, 400)
scene = external.Scene(Adder)
double = external.function(lambda x: 2 * x, lambda x, out, dout: (2 * dout,))
def loss(x):
    parts = jnp.stack([double(x @ x + i) for i in range(4)])
    return scene.rollout(scene.reset(), parts)[0].value.sum()
print(jax.jit(jax.grad(loss))(pending(jnp.eye(400))).mean().round())
"""
    pin = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})\n"
    assert run(program, pin) == "16.0\n"


def test_exit_with_one_program_stuck_in_an_engine_and_an_endless_one_queued():
    program = """
scene = external.Scene(Adder)
on_main = external.function(
    lambda x: np.float32(threading.current_thread() is threading.main_thread()), print
)
step = jax.jit(lambda u: scene.step(scene.reset(), u)[0].value)
loop = jax.jit(lambda u, count: lax.fori_loop(0, count, lambda _, x: on_main(x), u))
one = jnp.float32(1)
step(one).block_until_ready()
loop(pending(one), 1).block_until_ready()
Adder.stuck = True
Adder.entered.clear()
if loop(pending(one), 1):  # this JAX runs such programs on the caller's thread
    threading.Thread(target=scene.step, args=(scene.reset(), one), daemon=True).start()
else:
    step(pending(one))
    loop(pending(one), 2**30)
Adder.entered.wait()
print("done")
"""
    assert run(program) == "done\n"
