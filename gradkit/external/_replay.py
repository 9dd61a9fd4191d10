"""Step a `ReplayEngine`: the state remembers where it started, and every input since.

A gradient reaches earlier inputs through that record, so cutting the carry truncates it just as
it would for an engine whose state has an adjoint.
"""

from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradkit._core import PyTree, Value
from gradkit.external._calls import checked_tuple
from gradkit.external._differences import Flags
from gradkit.external._driver import Driver
from gradkit.external._layout import Layout
from gradkit.external._precision import StateFormat
from gradkit.external._transition import Transition


class Record(NamedTuple):
    """Everything that is needed to replay a rollout. It is the hidden part of a `State`.

    Attributes:
        start, bits: The value of the state at the reset, and its exact bits.
        inputs: The inputs since then. Leaves are (max_steps, ...), and are zero after `count` rows.
        count: The number of steps taken so far, as an int32 scalar.
    """

    start: PyTree
    bits: PyTree
    inputs: PyTree
    count: Value


def empty_record(driver: Driver, start: PyTree, bits: PyTree) -> Record:
    """The record just after a reset."""
    layout = driver.inputs.narrowed().stacked(driver.max_steps)
    blank = layout.build([jnp.zeros(*slot) for slot in layout.slots])
    return Record(start, bits, blank, jnp.zeros((), jnp.int32))


def replay(
    driver: Driver, format: StateFormat, obs: Layout, record: Record, inputs: PyTree, length: int
) -> tuple[PyTree, Record, PyTree]:
    """Takes `length` more steps. Returns the last value, the record, and their observations."""
    if length > driver.max_steps:
        raise _too_long(driver, length)

    def append(old: Value, new: Value) -> Value:
        return lax.dynamic_update_slice_in_dim(old, new, record.count, 0)

    record = record._replace(
        inputs=jax.tree.map(append, record.inputs, inputs), count=record.count + length
    )
    so_far = (record.inputs, record.count)
    engine = _Tail(driver, driver.inputs.narrowed(), obs.narrowed(), length)
    run = Transition(driver, engine, format, Layout.of(so_far, "inputs"), obs.stacked(length))
    value, _, observations = run(record.start, record.bits, so_far)
    return value, record, observations


@dataclass(frozen=True)
class _Tail:
    """The engine, as a function of a whole record that returns only the last `length` steps.

    Attributes:
        inputs, obs: Layouts of one step, in JAX's dtypes.
    """

    driver: Driver
    inputs: Layout
    obs: Layout
    length: int

    def __call__(self, method: str, *args: PyTree, wanted: Flags = None) -> PyTree:
        counts = np.unique(args[1][1])
        if len(counts) == 1:
            return self._replay(method, int(counts[0]), wanted, *args)
        # The examples of this batch were reset at different times, so each needs its own rollout.
        rows = (jax.tree.map(itemgetter(slice(i, i + 1)), args) for i in range(len(args[1][1])))
        results = [self._copied(self(method, *row, wanted=wanted), method) for row in rows]
        return jax.tree.map(lambda *xs: np.concatenate(xs), *results)

    def _copied(self, result: PyTree, method: str) -> PyTree:
        """The result for a batch of one, with a state that is whole and is not the engine's."""
        layout, source = self.driver.state.stacked(1), self.driver.source(method)
        if method == self.driver.method:
            return jax.tree.map(np.array, result)
        leaves = zip(layout.flatten_derivative(result[0], source), layout.slots, strict=True)
        return layout.build(
            [np.zeros(*s) if d is None else np.array(d) for d, s in leaves]
        ), result[1]

    def _replay(
        self,
        method: str,
        count: int,
        wanted: Flags,
        state: PyTree,
        so_far: PyTree,
        *cotangents: PyTree,
    ) -> PyTree:
        if count > self.driver.max_steps:
            raise _too_long(self.driver, count)
        size = len(so_far[1]) if self.driver.batched else None
        source, axis = self.driver.source(method), int(self.driver.batched)
        inputs = jax.tree.map(partial(_steps, axis, 0, count), so_far[0])
        if not cotangents:
            results = self.driver.run(method, state, inputs)
            state, obs = checked_tuple(results, ["state", "obs"], source)
            stacks = self.obs.stacked(count).stacked(size).read(obs, source)
            return state, self.obs.build(
                [_steps(axis, count - self.length, count, x) for x in stacks]
            )
        d_obs = jax.tree.map(partial(_padded, axis, count - self.length, 0), cotangents[1])
        grads = self.driver.run(method, state, inputs, cotangents[0], d_obs, wanted=wanted)
        d_state, d_inputs = checked_tuple(grads, ["d_state", "d_inputs"], source)
        stacks = self.inputs.stacked(count).stacked(size).read_gradient(d_inputs, source)
        filled = [_padded(axis, 0, self.driver.max_steps - count, x) for x in stacks]
        return d_state, (self.inputs.build_gradient(filled), None)


def _steps(axis: int, start: int, stop: int, x: np.ndarray) -> np.ndarray:
    return x.take(range(start, stop), axis)


def _padded(axis: int, before: int, after: int, x: np.ndarray) -> np.ndarray:
    return np.pad(x, [(before, after) if i == axis else (0, 0) for i in range(x.ndim)])


def _too_long(driver: Driver, count: int) -> ValueError:
    return ValueError(
        f"Engine {driver.name} can take max_steps = {driver.max_steps} steps after a reset, but "
        f"was asked for {count}. Raise max_steps, or reset the scene."
    )
