"""One call of an engine, as a function that JAX can differentiate."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from gradkit._core import PyTree, Slot, Value
from gradkit._jaxpr import ArrayFunction, HostCall, leaves_alike_on_mesh
from gradkit.external._batches import host_call, row_by_row
from gradkit.external._calls import checked_tuple
from gradkit.external._differences import Flags
from gradkit.external._driver import Driver
from gradkit.external._layout import Layout, inexact_leaves
from gradkit.external._precision import StateFormat
from gradkit.rules import _call_op, _Definition, _Selective

Reader = Callable[[PyTree, PyTree, str], list[np.ndarray]]

_NO_TRANSPOSE = (
    "An engine has no transpose. jax.vjp gives the transpose of its derivative, which is the same "
    "if the engine is linear."
)


@dataclass(frozen=True)
class Transition:
    """A step from `(value, bits, inputs)` to the next `(value, bits, obs)`, with its rules.

    `value` is the engine's state in JAX's dtypes, and `bits` is what `StateFormat` adds to it.

    Attributes:
        engine: Calls a method of the engine as `Driver.run` does.
        inputs: The layout of the inputs.
        obs: The layout of the observation, in the engine's dtypes.
    """

    driver: Driver
    engine: Callable[..., Any]
    format: StateFormat
    inputs: Layout
    obs: Layout

    def packed(self, value: PyTree, bits: PyTree, inputs: PyTree) -> PyTree:
        """The same step with the state as one vector, since a host call pays for each array."""
        vector, unravel = ravel_pytree(leaves_alike_on_mesh(value))
        format = StateFormat(Layout.of(np.zeros(vector.size), "state"))
        step = replace(self, engine=self.driver.run_packed, format=format)
        vector, bits, obs = step(vector, bits, inputs)
        return unravel(vector), bits, obs

    def __call__(self, value: PyTree, bits: PyTree, inputs: PyTree) -> PyTree:
        name = f"{self.driver.name}.{self.driver.method}"
        parts = leaves_alike_on_mesh((value, bits, inputs))
        arguments = dict(zip(["value", "bits", "inputs"], parts, strict=True))
        rules = _Selective(self._bprop), self._jvp
        definition = _Definition(name, self._forward, *rules, transpose_remedy=_NO_TRANSPOSE)
        return _call_op(definition, arguments, {})

    def _on_host(
        self,
        suffix: str,
        names: Sequence[str],
        derivatives: Sequence[Layout],
        reader: Callable[[int | None], Reader],
        slots: Sequence[Slot],
        wanted: Flags = None,
    ) -> HostCall:
        """The host call of the engine's `step` or `rollout`, or of that name with a `suffix`.

        Args:
            names: What errors call the two results of the method.
            derivatives: The layouts of the tangents or cotangents that follow the state and inputs.
            reader: Makes the function that turns the two results into arrays that fit `slots`, for
                a batch of the given size, or for one example.
            wanted: For each leaf of the state and the inputs, whether its gradient is read.
        """
        driver, method = self.driver, self.driver.method + suffix
        source = driver.source(method)

        def run_for(size: int | None) -> ArrayFunction:
            format, inputs, read = (
                self.format.stacked(size),
                self.inputs.stacked(size),
                reader(size),
            )
            layouts = [layout.stacked(size) for layout in derivatives]

            def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
                rest = iter(arrays)
                args = [format.take(rest), inputs.take(rest)]
                for layout in layouts:
                    args.append(layout.take_gradient(rest))
                first, second = checked_tuple(
                    self.engine(method, *args, wanted=wanted), names, source
                )
                return read(first, second, source)

            return run

        host = host_call(source, run_for, slots, driver.executor, driver.batched)
        return row_by_row(host, partial(driver.for_each, method)) if driver.has_threads else host

    def _forward(self, *arguments: PyTree) -> PyTree:
        state, observed = self.format, self.obs.narrowed()

        def reader(size: int | None) -> Reader:
            first, second = state.stacked(size), observed.stacked(size)
            return lambda value, obs, source: first.read(value, source) + second.read(obs, source)

        host = self._on_host("", ["state", "obs"], [], reader, [*state.slots, *observed.slots])
        rest = iter(host(*jax.tree.leaves(arguments)))
        value = state.in_jax.build(_next(rest, state.in_jax.slots))
        return value, _next(rest, state.bits), observed.build(rest)

    def _bprop(
        self, flags: Flags, value: PyTree, bits: PyTree, inputs: PyTree, out: PyTree, dout: PyTree
    ) -> PyTree:
        given, results = [self.format.in_engine, self.obs], [self.format.in_jax, self.inputs]
        args = [*jax.tree.leaves((value, bits, inputs)), *inexact_leaves(dout[::2])]
        count, names = len(self.format.in_jax.slots), ["d_state", "d_inputs"]
        wanted = flags and [*flags[:count], *flags[count + len(bits) :]]
        return self._derivative("_vjp", names, "gradient", given, results, args, wanted)

    def _jvp(self, arguments: PyTree, tangents: PyTree, out: PyTree) -> PyTree:
        if not self.driver.has_jvp:
            remedy = (
                "A ReplayEngine has no such method: use"
                if self.driver.replays
                else "Give it step_jvp(state, inputs, t_state, t_inputs), which returns the "
                "tangents (t_state, t_obs); or use"
            )
            raise TypeError(
                f"Forward-mode differentiation needs a jvp, and engine {self.driver.name} has no "
                f"step_jvp. {remedy} reverse mode. An engine has only first derivatives: for "
                "a second, take finite differences of the gradient."
            )
        given, results = (
            [self.format.in_engine, self.inputs],
            [self.format.in_jax, self.obs.narrowed()],
        )
        args = [*jax.tree.leaves(arguments), *inexact_leaves(tangents[::2])]
        return self._derivative("_jvp", ["t_state", "t_obs"], "tangent", given, results, args)

    def _derivative(
        self,
        suffix: str,
        names: Sequence[str],
        kind: str,
        given: Sequence[Layout],
        results: Sequence[Layout],
        args: Sequence[Value],
        wanted: Flags = None,
    ) -> tuple[PyTree, None, PyTree]:
        """Calls the engine's vjp or jvp, and returns a derivative for each part of a triple.

        The parts are the state's value, its bits (which have None), and the inputs for a vjp or
        the observation for a jvp.
        """
        state, other = results

        def reader(size: int | None) -> Reader:
            first, second = state.stacked(size).read_gradient, other.stacked(size).read_gradient
            return lambda a, b, source: first(a, source, kind) + second(b, source, kind)

        slots = state.inexact_slots + other.inexact_slots
        rest = iter(self._on_host(suffix, names, given, reader, slots, wanted)(*args))
        return state.build_gradient(rest), None, other.build_gradient(rest)


def _next(arrays: Iterator[Value], slots: Sequence[Slot]) -> list[Value]:
    return [next(arrays) for _ in slots]
