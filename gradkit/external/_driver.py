"""The life of an engine on its owner thread, from construction to destruction."""

import operator
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from gradkit._core import Executor, LockedExecutor, OwnerThread, PyTree, owner_threads
from gradkit.external._batches import on_one_example
from gradkit.external._calls import call_labelled, checked_tuple
from gradkit.external._differences import Differences, Flags, is_differences
from gradkit.external._layout import Layout


def is_factory(engine: Any) -> bool:
    """Whether `engine` is a class or function that makes an engine, rather than being one."""
    return isinstance(engine, type) or (callable(engine) and not hasattr(engine, "init"))


def require_owner_thread(engine: str) -> None:
    """Raises unless the caller is on an owner thread. `engine` names the class being made."""
    if not any(owner.is_current() for owner in owner_threads()):
        raise RuntimeError(
            f"A {engine} must be made on the thread that will run it. Write a function that "
            "initialises the simulator and returns the engine, and pass it as Scene(function)."
        )


class Driver:
    """Builds an engine if need be, learns what it offers, calls it and closes it.

    Attributes:
        replays: Whether it is a `ReplayEngine`.
        method: The name of the method that steps it, "step" or "rollout".
        batched: Whether that method and its derivatives take a whole batch.
        has_threads: Whether it can run the examples of a batch at once, through `for_each`.
        executor: Where its steps run.
        state, first: The layout and the leaves of its first state, in its own dtypes.
        obs: The layout of one step's observation, if it declares one.
        inputs, max_steps: For a `ReplayEngine`, the layout of `inputs_like`, and `max_steps`.
    """

    def __init__(self, engine: Any, owner: OwnerThread, name: str | None = None) -> None:
        self.owner = owner
        self._held: list[Any] = []
        owner.run(self._open, engine, name)
        # An engine's destructor belongs on its thread too.
        weakref.finalize(self, owner.post, self._held.clear).atexit = False

    def _open(self, engine: Any, name: str | None) -> None:
        if is_factory(engine):
            label = name or getattr(engine, "__name__", type(engine).__name__)
            engine = call_labelled(f"The engine factory {label!r}", engine)
        self._held.append(engine)
        self.name = name or type(engine).__name__
        self.replays = hasattr(engine, "rollout_vjp") and not hasattr(engine, "step_vjp")
        self.method = "rollout" if self.replays else "step"
        self.batched = getattr(engine, "batched", False) is True
        # Asked of the class, since a wrapper that forwards attributes need not be safe on threads.
        self.has_threads = hasattr(type(engine), "_for_each")
        # Waking the owner thread can take as long as a step, so an engine may do without it.
        is_free = self.has_threads and getattr(engine, "_runs_on_any_thread", False)
        self.executor: Executor = LockedExecutor() if is_free else self.owner
        adjoint = getattr(engine, f"{self.method}_vjp", None)
        self._by_differences = is_differences(adjoint)
        self._has_own_jvp = not self.replays and hasattr(engine, "step_jvp")
        self.has_jvp = self._has_own_jvp or (self._by_differences and not self.replays)
        declared = ["max_steps", "inputs_like"] if self.replays else []
        needed = ["init", self.method, f"{self.method}_vjp", *declared]
        if missing := [part for part in needed if not hasattr(engine, part)]:
            raise TypeError(
                f"{self.name} is not an engine: it lacks {', '.join(missing)}. An Engine has init, "
                "step and step_vjp. A ReplayEngine has init, rollout, rollout_vjp, max_steps and "
                'inputs_like. Without an adjoint, set step_vjp = "differences" in its class.'
            )
        if not (callable(adjoint) or self._by_differences):
            raise TypeError(
                f'{self.source(f"{self.method}_vjp")} must be a method or "differences", but is '
                f"{adjoint!r}."
            )
        first = self._call("init")
        self.state = Layout.of(first, "state", self.source("init"))
        self.first: list[np.ndarray] = self.state.read(first, self.source("init"))
        like = getattr(engine, "obs_like", NotImplemented)
        self.obs = (
            None if like is NotImplemented else Layout.of(like, "obs", self.source("obs_like"))
        )
        if self.replays:
            self.inputs = Layout.of(engine.inputs_like, "inputs", self.source("inputs_like"))
            if not self.inputs.slots:
                raise ValueError(f"{self.source('inputs_like')} needs an array, to count steps by.")
            self.max_steps = self._checked_steps(engine.max_steps)

    def _checked_steps(self, count: Any) -> int:
        if not hasattr(count, "__index__") or count < 1:
            raise ValueError(f"{self.source('max_steps')} must be a positive integer: {count!r}.")
        return operator.index(count)

    def source(self, method: str) -> str:
        """The phrase that names one of the engine's methods in an error."""
        return f"Engine {self.name}.{method}"

    def check_open(self) -> None:
        """Raises if the engine has been closed."""
        if not self._held:
            raise RuntimeError(f"The scene of engine {self.name} is closed.")

    def call(self, method: str, *args: PyTree) -> PyTree:
        """Calls `step`, `rollout` or a derivative on one example, from the owner thread."""
        if self.batched:
            return on_one_example(self.source(method), partial(self.run, method), *args)
        return self.run(method, *args)

    def run(self, method: str, *args: PyTree, wanted: Flags = None) -> PyTree:
        """As `call`, but on a whole batch if the engine is `batched`.

        Args:
            wanted: For each leaf of the state and the inputs, whether its gradient is read.
        """
        is_own = method == self.method or (method == "step_jvp" and self._has_own_jvp)
        if is_own or not self._by_differences:
            return self._call(method, *args)

        def step(*point: PyTree) -> PyTree:
            results = self._call(self.method, *point)
            return tuple(checked_tuple(results, ["state", "obs"], self.source(self.method)))

        point, vectors = args[:2], args[2:]
        if method.endswith("_vjp"):
            return Differences(step, point, vectors, self.batched).vjp(vectors, wanted)
        like = jax.tree.map(np.array, step(*jax.tree.map(np.copy, point)))
        return Differences(step, point, like, self.batched).jvp(vectors)

    def packs_state(self) -> bool:
        """Whether `run_packed` can stand for `run`."""
        self.check_open()
        is_plain = self.has_threads and not (self.batched or self.has_jvp)
        return is_plain and bool(self._held[0]._packs_state(self.state))

    def run_packed(self, method: str, *args: PyTree, wanted: Flags = None) -> PyTree:
        """As `run`, with the leaves of a state or of its gradient end to end in one vector."""
        self.check_open()
        return call_labelled(self.source(method), self._held[0]._run_packed, method, args, wanted)

    def for_each(self, method: str, fn: Callable[[int], None], count: int) -> None:
        """Has an engine that `has_threads` run `fn(i)`, which calls `method`, for each example."""
        self.check_open()
        self._held[0]._for_each(method, fn, count)

    def _call(self, method: str, *args: Any) -> Any:
        self.check_open()
        return call_labelled(self.source(method), getattr(self._held[0], method), *args)

    def close(self) -> None:
        """Waits for the call in progress, then closes the engine and releases it."""
        self.executor.run(self._close)

    def _close(self) -> None:
        try:
            if self._held and hasattr(self._held[0], "close"):
                self._call("close")
        finally:
            self._held.clear()
