from functools import partial
from typing import NamedTuple

import jax
import pytest

from gradkit.recurrence._backends.cpu_kernel import _backend
from gradkit.recurrence._backends.parallel import _solve
from gradkit.recurrence._backends.xla import _block_products
from gradkit.recurrence._loop import _primitive
from gradkit.recurrence._schedule import Target, _cost


class Call(NamedTuple):
    key: str
    steps: int
    operands: list
    results: list


@pytest.fixture
def plans(monkeypatch):
    """The plan of each loop that gets split during the test."""
    seen, run_plan = [], _primitive.run_plan

    def spy(plan, args):
        seen.append(plan)
        return run_plan(plan, args)

    monkeypatch.setattr(_primitive, "run_plan", spy)
    return seen


@pytest.fixture
def split_everything(monkeypatch, plans):
    """Has even tiny cells split, in blocks of a few steps, so that tests can stay small."""
    eager = _cost.CostModel(least_weight=1, full_rows=16)
    monkeypatch.setattr(_cost, "CPU", eager)
    monkeypatch.setattr(_cost, "ACCELERATOR", eager)
    monkeypatch.setattr(_block_products, "LEAST_SIDE", 1)
    return plans


@pytest.fixture
def kernels(monkeypatch):
    """Each call of a generated kernel that gets lowered during the test."""
    seen, run, call_native = [], _backend._run, _backend.call_native
    sizes = []

    def spy(handler, args, avals, aliases, **attributes):
        seen.append(Call(attributes["key"], sizes[-1], list(map(jax.typeof, args)), avals))
        return call_native(handler, args, avals, aliases, **attributes)

    monkeypatch.setattr(_backend, "_run", lambda *args: sizes.append(args[-1].size) or run(*args))
    monkeypatch.setattr(_backend, "call_native", spy)
    return seen


@pytest.fixture
def planned_for(monkeypatch):
    """Gives a function that has loops planned for a platform, wherever they then run."""
    return lambda platform: monkeypatch.setattr(Target, "of", lambda _: Target(platform))


@pytest.fixture
def finished_from(monkeypatch):
    """Gives a function that lists the steps from which a parallel solve was finished in a loop."""
    seen, run_rest = [], _solve.run_rest

    def spy(step, start, states, rows, first):
        note = partial(_note_if_early, seen, len(states))
        first = jax.pure_callback(note, jax.ShapeDtypeStruct((), first.dtype), first)
        return run_rest(step, start, states, rows, first)

    monkeypatch.setattr(_solve, "run_rest", spy)
    return lambda: list(seen)


def _note_if_early(seen, size, first):
    seen.extend([int(first)] if int(first) < size else [])
    return first


@pytest.fixture(autouse=True)
def _skip_without_kernels(request):
    if request.node.get_closest_marker("needs_kernels") and jax.default_backend() != "cpu":
        pytest.skip("kernels are generated only for CPUs")
