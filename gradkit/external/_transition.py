"""One call of an engine, as a function that JAX can differentiate."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradkit.external._calls import entries
from gradkit.external._driver import Driver
from gradkit.external._layout import Layout, Slot, moving_leaves
from gradkit.external._precision import StateFormat
from gradkit.external._primitive import Host, together
from gradkit.rules._call import Definition, call


@dataclass(frozen=True)
class Transition:
    """From (value, bits, inputs) to the next (value, bits, obs).

    Attributes:
        engine: Calls a method by name, on the owner thread.
        obs: The observation's layout, in the engine's dtypes.
    """

    driver: Driver
    engine: Callable[..., Any]
    format: StateFormat
    inputs: Layout
    obs: Layout

    def __call__(self, value: Any, bits: Any, inputs: Any) -> Any:
        name = f"{self.driver.name}.{self.driver.method}"
        parts = together((value, bits, inputs))
        arguments = dict(zip(["value", "bits", "inputs"], parts, strict=True))
        return call(Definition(name, self._forward, self._bprop, self._jvp), arguments, {})

    def _on_host(
        self,
        suffix: str,
        names: Sequence[str],
        further: Sequence[Layout],
        read: Callable[..., list[np.ndarray]],
        slots: Sequence[Slot],
    ) -> Host:
        """Calls a method on the state, the inputs and `further` derivatives, and reads its pair."""
        method = self.driver.method + suffix
        source = self.driver.source(method)

        def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
            rest = iter(arrays)
            args = [self.format.take(rest), self.inputs.take(rest)]
            for layout in further:
                args.append(layout.take_gradient(rest))
            first, second = entries(self.engine(method, *args), names, source)
            return read(first, second, source)

        return Host(source, run, slots, self.driver.owner)

    def _forward(self, *arguments: Any) -> Any:
        state, shown = self.format, self.obs.narrowed()

        def read(value: Any, obs: Any, source: str) -> list[np.ndarray]:
            return state.read(value, source) + shown.read(obs, source)

        host = self._on_host("", ["state", "obs"], [], read, [*state.slots, *shown.slots])
        rest = iter(host(*jax.tree.leaves(arguments)))
        value = state.shown.build(_next(rest, state.shown.slots))
        return value, _next(rest, state.bits), shown.build(rest)

    def _bprop(self, value: Any, bits: Any, inputs: Any, out: Any, dout: Any) -> Any:
        given, wanted = [self.format.own, self.obs], [self.format.shown, self.inputs]
        args = [*jax.tree.leaves((value, bits, inputs)), *moving_leaves(dout[::2])]
        return self._derivative("_vjp", ["d_state", "d_inputs"], "gradient", given, wanted, args)

    def _jvp(self, arguments: Any, tangents: Any, out: Any) -> Any:
        if not self.driver.has_jvp:
            remedy = (
                "A ReplayEngine has no such method: use"
                if self.driver.replays
                else "Give it step_jvp(state, inputs, t_state, t_inputs), which returns the "
                "tangents (t_state, t_obs); or use"
            )
            raise TypeError(
                f"Forward-mode differentiation needs a jvp, and engine {self.driver.name} has no "
                f"step_jvp. {remedy} reverse mode."
            )
        given, wanted = [self.format.own, self.inputs], [self.format.shown, self.obs.narrowed()]
        args = [*jax.tree.leaves(arguments), *moving_leaves(tangents[::2])]
        return self._derivative("_jvp", ["t_state", "t_obs"], "tangent", given, wanted, args)

    def _derivative(
        self,
        suffix: str,
        names: Sequence[str],
        kind: str,
        given: Sequence[Layout],
        wanted: Sequence[Layout],
        args: Sequence[Any],
    ) -> tuple[Any, None, Any]:
        """Either derivative: one for the state's value, none for the bits, and one more."""
        state, other = wanted

        def read(a: Any, b: Any, source: str) -> list[np.ndarray]:
            return state.read_gradient(a, source, kind) + other.read_gradient(b, source, kind)

        host = self._on_host(suffix, names, given, read, state.moving_slots + other.moving_slots)
        rest = iter(host(*args))
        return state.build_gradient(rest), None, other.build_gradient(rest)


def _next(arrays: Iterator[Any], slots: Sequence[Slot]) -> list[Any]:
    return [next(arrays) for _ in slots]
