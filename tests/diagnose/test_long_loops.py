"""`find_nan` follows a loop, skips through it or compiles it with labels, and must not differ."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from gradkit.diagnose._nan import _follow, _progress
from tests.diagnose import faulty

WAYS = {
    "skipped": {"_WITHOUT_LABELS": -1, "_WITH_LABELS": np.inf},
    "labelled": {"_WITHOUT_LABELS": np.inf, "_WITH_LABELS": -1, "_TO_SPREAD": 0},
}
WITH_LOOPS = """log_in_reversed_scan sqrt_in_reversed_scan nested_loops_under_jit_and_checkpoint
growth_in_a_while_loop while_loop_under_vmap cond_in_a_fori_loop exploding_gradient""".split()


@pytest.fixture
def counts(monkeypatch):
    """How many iterations were followed, and how many loops were run with labels."""
    counts = {"_iteration": 0, "_labelled_loop": 0}

    def counted(name, method):
        def call(*args, **kwargs):
            counts[name] += 1
            return method(*args, **kwargs)

        return call

    for name in counts:
        monkeypatch.setattr(
            _follow._EagerWalk, name, counted(name, getattr(_follow._EagerWalk, name))
        )
    return counts


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", WITH_LOOPS)
@pytest.mark.long
def test_each_way_to_run_a_loop_blames_the_same(name, way, monkeypatch, counts):
    make, _ = faulty.PROGRAMS[name]
    followed = gk.find_nan(*make(0.0))
    for constant, value in WAYS[way].items():
        monkeypatch.setattr(_follow, constant, value)
    found = gk.find_nan(*make(0.0))
    assert bool(counts["_labelled_loop"]) == (way == "labelled")
    for field in ("line", "phase", "operation", "steps", "index", "reaches"):
        assert getattr(found, field) == getattr(followed, field)


@pytest.mark.parametrize(("make", "at"), [(faulty.log_in_a_loop, 3), (faulty.sqrt_in_a_loop, 700)])
def test_only_the_iterations_around_a_fault_are_followed(make, at, counts):
    found = gk.find_nan(*make(0.0, lax.scan, length=1000, at=at))
    assert (found.steps, found.index) == ((at,), (1,))
    assert counts["_iteration"] < 20 and not counts["_labelled_loop"]


def test_keys_and_prints_in_a_loop_that_is_skipped(capsys):
    def loss(w, xs):
        def step(key, x):
            jax.debug.print("{}", x)
            key, own = jax.random.split(key)
            return key, (own, jnp.log(w * x))

        return lax.scan(step, jax.random.key(0), xs)[1][1].sum()

    assert gk.find_nan(loss, 1.0, faulty.ones_but(100, 60, 0)).steps == (60,)
    assert not capsys.readouterr().out


def test_a_fault_that_replaces_another_in_the_same_element_is_not_skipped():
    def loss(w, xs, resets):
        def step(h, inputs):
            return jnp.where(inputs[1], 0, h) + jnp.log(w * inputs[0]), None

        return lax.scan(step, 0.0, (xs, resets))[0]

    xs = jnp.ones(200).at[np.array([20, 150])].set(-1)
    assert gk.find_nan(loss, 1.0, xs, np.arange(200) == 150).steps == (150,)


def test_a_later_fault_in_another_row_is_not_skipped(counts):
    def loss(w, xs):
        return lax.scan(lambda h, x: (h + jnp.log(w * x), None), jnp.zeros(2), xs)[0][1]

    xs = jnp.ones((200, 2)).at[20, 0].set(-1)
    found = gk.find_nan(loss, 1.0, xs.at[150, 1].set(-1))
    assert (found.steps, found.index) == ((150,), (1,))
    found = gk.find_nan(loss, 1.0, xs.at[150, 1].set(np.nan))
    assert (found.argument, found.index) == ("xs", (150, 1)) and not counts["_labelled_loop"]


def test_a_solver_that_iterates_on_nans_is_skipped(counts):
    def root(a):
        def body(state):
            return state[0] + 1, jnp.where(state[1] > 0, state[1], jnp.sqrt(a) + state[1])

        return lax.while_loop(lambda state: (state[0] < 500) & ~(state[1] > 0), body, (0, 0.0))[1]

    assert gk.find_nan(root, -1.0).steps == (0,)
    assert counts["_iteration"] < 100 and not counts["_labelled_loop"]


def test_a_long_search_says_what_it_is_doing(monkeypatch, capsys):
    def slow(x):
        shown, end = "", time.monotonic() + 60
        while "tracing the loss" not in shown and time.monotonic() < end:
            shown += capsys.readouterr().err
        assert "find_nan: tracing the loss" in shown
        return jnp.log(x)

    gk.find_nan(jnp.log, 0.0)
    assert not capsys.readouterr().err
    monkeypatch.setattr(_progress, "_QUIET", 0)
    gk.find_nan(jax.jit(jnp.sqrt), 0.0, progress=False)
    assert not capsys.readouterr().err
    assert gk.find_nan(slow, 0.0).operation == "log"
