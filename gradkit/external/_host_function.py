"""A NumPy function and its rules, each as one host call.

JAX needs the shapes of the results when it traces, so without `out_like` the function is called
once beforehand for each new set of input shapes.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np

from gradkit._core import Executor, PyTree, Slot, Value
from gradkit._jaxpr import ArrayFunction
from gradkit.external._batches import host_call, on_one_example
from gradkit.external._calls import call_labelled, checked_tuple, trial_call_error
from gradkit.external._differences import Differences, Flags
from gradkit.external._layout import Layout, inexact_leaves
from gradkit.rules import _Definition, _Selective

Attributes = dict[str, object]
T = TypeVar("T")

_SECOND_ORDER = (
    "For second derivatives, such as jax.hessian, the bprop must be differentiable itself: give "
    "external.function no jvp, and as its bprop either jax.jit(rule) for a rule written in JAX, or "
    'external.function(rule, rule_bprop) for one in NumPy. rule_bprop may be "differences".'
)
_NOT_LINEAR = (
    "With linear=True it has forward mode and second derivatives only in inputs in which it is "
    f"linear, all together. For the others, leave that keyword out. {_SECOND_ORDER}"
)


@dataclass(frozen=True)
class MissingJvp:
    """Stands in for the jvp of the external function `name`, and says how to give it one."""

    name: str

    def __call__(self, /, *_: object, **attributes: object) -> NoReturn:
        raise TypeError(
            f"Forward-mode differentiation needs a jvp, and external function {self.name!r} has "
            "none. Pass jvp=rule to external.function, where rule(inputs, tangents, out) returns "
            f'the tangent of out, or jvp="differences"; or use reverse mode. {_SECOND_ORDER}'
        )


class HostFunction:
    """A function in NumPy, and the JAX functions that call it and its rules on the host."""

    def __init__(
        self,
        name: str,
        executor: Executor,
        forward: Callable[..., PyTree],
        out_like: PyTree,
        batched: bool,
        linear: bool,
    ) -> None:
        self.name, self._executor, self._forward = name, executor, forward
        self._out_like, self._batched, self.linear = out_like, batched, bool(linear)
        self._remembered: dict[Hashable, Any] = {}

    def definition(
        self, bprop: Callable[..., PyTree], jvp: Callable[..., PyTree] | None
    ) -> _Definition:
        """The definition of an op of this function, given rules that take JAX arrays."""

        def fn(*inputs: PyTree, **attributes: object) -> PyTree:
            return self.forward(inputs, attributes)

        fn.__name__ = fn.__qualname__ = self.name
        # The defaults of anything else, such as NumPy's `axis=-1`, are not meant as inputs.
        if inspect.isfunction(self._forward) or inspect.ismethod(self._forward):
            vars(fn)["__signature__"] = inspect.signature(self._forward)
            fn.__doc__ = self._forward.__doc__
        return _Definition(self.name, fn, bprop, jvp, linear=self.linear)

    def bprop(self, rule: Callable[..., PyTree] | str) -> Callable[..., PyTree]:
        """The op's bprop, from a NumPy rule or "differences"."""
        return _Selective(partial(self._call_bprop, rule))

    def jvp(self, rule: Callable[..., PyTree] | str) -> Callable[..., PyTree]:
        """The op's jvp, from a NumPy rule or "differences"."""
        return partial(self._call_jvp, rule)

    def source(self, role: str) -> str:
        """The phrase that names the function or one of its rules in an error."""
        return f"The {role} of external function {self.name!r}"

    def on_host(
        self,
        role: str,
        run: Callable[..., list[np.ndarray]],
        layouts: Sequence[Layout],
        results: Sequence[Slot],
        args: Sequence[Value],
    ) -> list[Value]:
        """Calls `run(arrays, *layouts)` on the host, where `arrays` iterates over `args`.

        For a function that takes batches, the layouts that `run` gets are those of the batch.
        """

        def run_for(size: int | None) -> ArrayFunction:
            stacked = [layout.stacked(size) for layout in layouts]
            return lambda arrays: run(iter(arrays), *stacked)

        host = host_call(self.source(role), run_for, results, self._executor, self._batched)
        return replace(host, remedy=_NOT_LINEAR if self.linear else _SECOND_ORDER)(*args)

    def remembered(
        self, find: Callable[..., T], inputs: Sequence[PyTree], attributes: Attributes
    ) -> T:
        """`find(self, inputs, attributes)`, which is run once for these shapes and attributes."""
        layouts = (layout.narrowed() for layout in _layouts(inputs))
        key = (find, *layouts, *((name, type(x), x) for name, x in attributes.items()))
        with suppress(KeyError, TypeError):  # TypeError: an attribute has no hash
            return self._remembered[key]
        found = find(self, inputs, attributes)
        with suppress(TypeError):
            self._remembered[key] = found
        return found

    def forward(self, inputs: Sequence[PyTree], attributes: Attributes) -> PyTree:
        """The function's result, for JAX arrays."""
        source, layouts = self.source("forward"), _layouts(inputs)
        out = self._out_layout(inputs, attributes).narrowed()

        def run(rest: Iterator[np.ndarray], out: Layout, *layouts: Layout) -> list[np.ndarray]:
            args = [layout.take(rest) for layout in layouts]
            return out.read(call_labelled(source, self._forward, *args, **attributes), source)

        leaves = jax.tree.leaves(inputs)
        return out.build(self.on_host("forward", run, [out, *layouts], out.slots, leaves))

    def _differences(self, inputs: PyTree, out: PyTree, attributes: Attributes) -> Differences:
        fn = partial(call_labelled, self.source("forward"), self._forward, **attributes)
        return Differences(fn, tuple(inputs), out, self._batched)

    def _call_bprop(
        self,
        rule: Callable[..., PyTree] | str,
        wanted: Flags,
        /,
        *args: PyTree,
        **attributes: object,
    ) -> tuple[PyTree, ...]:
        *inputs, out, dout = args
        source, layouts = self.source("bprop"), _layouts(inputs)
        names = [f"d_{layout.label}" for layout in layouts]

        def run(rest: Iterator[np.ndarray], result: Layout, *layouts: Layout) -> list[np.ndarray]:
            inputs = [layout.take(rest) for layout in layouts]
            out, dout = result.take(rest), result.take_gradient(rest)
            if isinstance(rule, str):
                grads = self._differences(inputs, out, attributes).vjp(dout, wanted)
            else:
                grads = call_labelled(source, rule, *inputs, out, dout, **attributes)
            pairs = zip(layouts, checked_tuple(grads, names, source), strict=True)
            return [x for layout, grad in pairs for x in layout.read_gradient(grad, source)]

        slots = [slot for layout in layouts for slot in layout.inexact_slots]
        leaves = [*jax.tree.leaves((inputs, out)), *inexact_leaves(dout)]
        grads = iter(self.on_host("bprop", run, [Layout.of(out, "out"), *layouts], slots, leaves))
        return tuple(layout.build_gradient(grads) for layout in layouts)

    def _call_jvp(
        self,
        rule: Callable[..., PyTree] | str,
        inputs: Sequence[PyTree],
        tangents: PyTree,
        out: PyTree,
        /,
        **attributes: object,
    ) -> PyTree:
        source, result = self.source("jvp"), Layout.of(out, "out")

        def run(rest: Iterator[np.ndarray], result: Layout, *layouts: Layout) -> list[np.ndarray]:
            *point, out = (layout.take(rest) for layout in [*layouts, result])
            tangents = tuple(layout.take_gradient(rest) for layout in layouts)
            if isinstance(rule, str):
                tangent = self._differences(point, out, attributes).jvp(tangents)
            else:
                tangent = call_labelled(source, rule, tuple(point), tangents, out, **attributes)
            return result.read_gradient(tangent, source, "tangent")

        layouts = [result, *_layouts(inputs)]
        leaves = [*jax.tree.leaves((inputs, out)), *inexact_leaves(tangents)]
        return result.build_gradient(
            self.on_host("jvp", run, layouts, result.inexact_slots, leaves)
        )

    def _out_layout(self, inputs: Sequence[PyTree], attributes: Attributes) -> Layout:
        if (like := self._out_like) is None:
            return self.remembered(HostFunction._trial_layout, inputs, attributes)
        like = like(*inputs, **attributes) if callable(like) else like
        return Layout.of(like, "out", self.source("out_like"))

    def _trial_layout(self, inputs: Sequence[PyTree], attributes: Attributes) -> Layout:
        source, pairs = self.source("forward"), zip(_layouts(inputs), inputs, strict=True)
        args = [layout.build(layout.trial_values(jax.tree.leaves(x))) for layout, x in pairs]
        fn = partial(call_labelled, source, self._forward, **attributes)

        def trial() -> Layout:
            with np.errstate(all="ignore"):
                out = on_one_example(source, fn, *args) if self._batched else fn(*args)
            if out is None:
                raise TypeError(f"{source} returned None. It must return its results.")
            return Layout.of(out, "out", source)

        try:
            return self._executor.run(trial)
        except RuntimeError as error:
            if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(inputs)):
                raise trial_call_error(error, "pass out_like") from error.__cause__
            raise


def _layouts(inputs: Sequence[PyTree]) -> list[Layout]:
    return [Layout.of(x, f"inputs[{i}]") for i, x in enumerate(inputs)]
