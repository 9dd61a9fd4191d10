"""`external.Scene`: a simulator as pure functions.

An engine that kept its own state or tape would give wrong gradients as soon as JAX repeated,
dropped or reordered a call. So the whole state passes through JAX as a `State`, and every call
puts the engine into the state that it is given.
"""

import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from gradkit._core import Line, PyTree, Slot, Value, as_arrays, owner_thread
from gradkit._jaxpr import leaves_alike_on_mesh
from gradkit.external._calls import checked_tuple, trial_call_error
from gradkit.external._driver import Driver
from gradkit.external._layout import Layout
from gradkit.external._precision import StateFormat
from gradkit.external._protocols import Engine, ReplayEngine
from gradkit.external._replay import empty_record, replay
from gradkit.external._state import State, parts_of
from gradkit.external._tags import Identity, callers_line, tagged
from gradkit.external._transition import Transition

AnyEngine = Engine | ReplayEngine


class Scene:
    """Wraps an outside simulator as pure functions that work under `jit`, `vmap` and `grad`.

    The state goes in and out of every call, so any number of rollouts can share a scene. JAX sees
    float64 as float32 unless `jax_enable_x64` is set, but the engine gets its state back unrounded.
    A scene is a context manager, which closes it on exit.

    Args:
        engine: An `Engine` or a `ReplayEngine`, or a class or function that makes one. That is
            then called on the engine's thread, as some simulators require.
        name: The scene's name in errors, by default that of the engine's class.
        runtime: The name of the thread that makes every call to the engine. Scenes with different
            runtimes run at the same time, so their engines must share nothing.

    Example:
        >>> import numpy as np
        >>> from gradkit import external
        >>> class Tank:
        ...     def init(self):
        ...         return np.float32(1)
        ...     def step(self, level, inflow):
        ...         return level / 2 + inflow, None
        ...     def step_vjp(self, level, inflow, d_level, d_obs):
        ...         return d_level / 2, d_level
        >>> scene = external.Scene(Tank())
        >>> def last_level(inflows):
        ...     return jax.lax.scan(scene.step, scene.reset(), inflows)[0].value
        >>> print(jax.grad(last_level)(jnp.ones(3)))
        [0.25 0.5  1.  ]
    """

    def __init__(
        self,
        engine: AnyEngine | Callable[[], AnyEngine],
        *,
        name: str | None = None,
        runtime: str = "default",
    ) -> None:
        self._driver = Driver(engine, owner_thread(runtime), name)
        frames = traceback.walk_stack(None)
        stack = (Line(f.f_code.co_filename, number, f.f_code.co_name) for f, number in frames)
        self._identity = Identity(self._driver.name, callers_line(stack))
        self._trial_layouts: dict[Layout, Layout] = {}

    def __repr__(self) -> str:
        return f"<{self._identity}>"

    def reset(self, value: PyTree = None, **changes: PyTree) -> State:
        """Returns a state to start from: the engine's first state, or one with the given value.

        Gradients flow back to the arrays that are given here.

        Args:
            value: A pytree with the structure and shapes of the engine's state. By default it is
                what the engine's `init` returned.
            **changes: New values for some entries of a state that is a dict or a named tuple.
        """
        driver, format = self._driver, StateFormat(self._driver.state)
        driver.check_open()
        value = driver.state.build(driver.first) if value is None else value
        given = _leaves_for(driver.state, _replaced(value, changes), "scene.reset")
        # Numbers that come from NumPy keep all their digits.
        pairs = list(zip(given, driver.state.slots, strict=True))
        concrete = [
            np.zeros(*s) if isinstance(x, jax.Array) else x.astype(s.dtype) for x, s in pairs
        ]
        arrays = list(map(jnp.asarray, format.read(driver.state.build(concrete), "scene.reset")))
        for i, x in enumerate(given):
            arrays[i] = _cast(x, arrays[i].dtype) if isinstance(x, jax.Array) else arrays[i]
        value, bits = driver.state.build(arrays[: len(given)]), arrays[len(given) :]
        hidden = empty_record(driver, value, bits) if driver.replays else bits
        return tagged(State(self._identity, value, hidden), self._identity)

    def step(self, state: State, inputs: PyTree = None) -> tuple[State, PyTree]:
        """Takes one step, and returns the next state and the engine's observation.

        It has the signature of a step of `lax.scan`. Unless the engine has `obs_like`, the first
        step with each set of input shapes is preceded by a trial step.

        Args:
            state: A state from this scene's `reset`, `step` or `rollout`.
            inputs: Any pytree of arrays, such as actions and physical parameters.
        """
        format, value, hidden = self._unpacked(state)
        inputs = as_arrays(inputs, "scene.step: inputs")
        if self._driver.replays:
            state, obs = self.rollout(state, jax.tree.map(lambda x: x[None], inputs), length=1)
            return state, jax.tree.map(lambda x: x[0], obs)
        layout = Layout.of(inputs, "inputs")
        obs = self._obs_layout(layout, jax.tree.leaves(inputs))
        step = Transition(self._driver, self._driver.run, format, layout, obs)
        run = step.packed if self._driver.packs_state() else step
        return self._results(*run(value, hidden, inputs))

    def rollout(
        self, state: State, inputs: PyTree = None, length: int | None = None
    ) -> tuple[State, PyTree]:
        """Steps through `inputs`, as `lax.scan(scene.step, state, inputs, length)` does.

        For a `ReplayEngine` this is one call, whereas the scan would replay once for each step.

        Args:
            state: A state from this scene's `reset`, `step` or `rollout`.
            inputs: A pytree of arrays (T, ...), or None.
            length: The number of steps T. It is needed only if `inputs` holds no array.

        Returns:
            The last state, and the observations, stacked to (T, ...).
        """
        format, _, hidden = self._unpacked(state)
        inputs = as_arrays(inputs, "scene.rollout: inputs")
        length = _count_steps(inputs, length)
        if not self._driver.replays or not length:
            state, inputs = leaves_alike_on_mesh((state, inputs))
            return jax.lax.scan(self.step, state, inputs, length)
        one = self._driver.inputs.narrowed()
        given = _leaves_for(one, inputs, f"Engine {self._driver.name}", skip=1)
        inputs = one.build([_cast(x, s.dtype) for x, s in zip(given, one.slots, strict=True)])
        obs = self._obs_layout(one, [None] * len(given))
        return self._results(*replay(self._driver, format, obs, hidden, inputs, length))

    def close(self) -> None:
        """Calls the engine's `close`, if it has one, and releases the engine.

        Any later use of the scene is an error.
        """
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unpacked(self, state: State) -> tuple[StateFormat, PyTree, PyTree]:
        """The format, the value and the hidden part of a state, once it has been checked."""
        value, hidden = parts_of(state, self._identity)
        self._driver.check_open()
        format = StateFormat(self._driver.state)
        found = Layout.of(jax.tree.map(jnp.asarray, value), "state")
        if found != format.in_jax:
            raise ValueError(
                f"The state of engine {self._driver.name} is {_described(format.in_jax)}, but this "
                f"one is {_described(found)}. Step a batch of states with jax.vmap, and use a "
                "state under the jax_enable_x64 setting that it was made with."
            )
        return format, value, hidden

    def _results(self, value: PyTree, hidden: PyTree, obs: PyTree) -> tuple[State, PyTree]:
        return tagged((State(self._identity, value, hidden), obs), self._identity)

    def _obs_layout(self, inputs: Layout, leaves: list[Value]) -> Layout:
        if self._driver.obs is not None:
            return self._driver.obs
        if inputs not in self._trial_layouts:
            trial = inputs.build(inputs.trial_values(leaves))
            try:
                self._trial_layouts[inputs] = self._driver.owner.run(
                    _trial_layout, self._driver, trial
                )
            except RuntimeError as error:
                if any(x is None or isinstance(x, jax.core.Tracer) for x in leaves):
                    raise trial_call_error(error, "give the engine obs_like") from error.__cause__
                raise
        return self._trial_layouts[inputs]


def _trial_layout(driver: Driver, inputs: PyTree) -> Layout:
    """The layout of one step's observation, from a step that is thrown away."""
    state = driver.state.build([x.copy() for x in driver.first])
    source = driver.source(driver.method)
    inputs = jax.tree.map(lambda x: x[None], inputs) if driver.replays else inputs
    with np.errstate(all="ignore"):
        _, obs = checked_tuple(driver.call(driver.method, state, inputs), ["state", "obs"], source)
    layout = Layout.of(obs, "obs", source)
    if not driver.replays:
        return layout
    return replace(layout, slots=tuple(Slot(shape[1:], dtype) for shape, dtype in layout.slots))


def _replaced(value: PyTree, changes: dict[str, PyTree]) -> PyTree:
    names = list(value) if isinstance(value, dict) else getattr(value, "_fields", [])
    if unknown := [name for name in changes if name not in names]:
        raise TypeError(
            f"scene.reset: the state has no entry {unknown[0]!r}. Its structure is "
            f"{jax.tree.structure(value)}."
        )
    if not changes:
        return value
    return value | changes if isinstance(value, dict) else value._replace(**changes)


def _leaves_for(layout: Layout, tree: PyTree, source: str, skip: int = 0) -> list[Value]:
    """The leaves of `tree`, checked against `layout` after their first `skip` axes."""
    try:
        leaves = layout.structure.flatten_up_to(tree)
    except (TypeError, ValueError):
        hint = " Pass state.value, not the State." if isinstance(tree, State) else ""
        raise TypeError(
            f"{source} expects {layout.label} with the structure {layout.structure}, but got "
            f"{jax.tree.structure(tree)}.{hint}"
        ) from None
    arrays = []
    for leaf, slot, name in zip(leaves, layout.slots, layout.names, strict=True):
        if isinstance(leaf, State):
            raise TypeError(f"{source} expects an array for {name}. Pass state.value.")
        from_jax = any(isinstance(x, jax.Array) for x in jax.tree.leaves(leaf))
        x = jnp.asarray(leaf) if from_jax else np.asarray(leaf)
        whole = x.dtype.kind in "iu" and slot.dtype.kind in "iu"
        if x.shape[skip:] != slot.shape or not (whole or _can_cast(x.dtype, slot.dtype)):
            found = Slot(x.shape[skip:], x.dtype)
            raise ValueError(f"{source} expects {slot} for {name}, but got {found}.")
        arrays.append(x)
    return arrays


def _can_cast(got: np.dtype, wanted: np.dtype) -> bool:
    """Whether a cast loses no fractions or imaginary parts."""
    kinds = [jnp.bool, jnp.integer, jnp.floating, jnp.complexfloating]
    ranks = [[i for i, kind in enumerate(kinds) if jnp.issubdtype(d, kind)] for d in (got, wanted)]
    return bool(ranks[0]) and ranks[0] <= ranks[1]


def _cast(x: Value, dtype: np.dtype) -> Value:
    """`x` in `dtype`, and not weakly typed, so that a carry keeps its type."""
    return jax.lax.convert_element_type(x, dtype)


def _count_steps(inputs: PyTree, length: int | None) -> int:
    lengths = {x.shape[0] if x.ndim else None for x in jax.tree.leaves(inputs)}
    lengths |= set() if length is None else {length}
    if len(lengths) != 1 or (count := lengths.pop()) is None:
        raise ValueError(
            "scene.rollout needs inputs that all have the steps as their first axis, or a length, "
            f"but got the shapes {jax.tree.map(jnp.shape, inputs)} and length={length}."
        )
    return count


def _described(layout: Layout) -> str:
    return str(layout.build(map(str, layout.slots))).replace("'", "")
