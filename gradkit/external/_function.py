"""`external.function`."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from gradkit.external._calls import called, entries, trial_error
from gradkit.external._layout import Layout, moving_leaves
from gradkit.external._primitive import Host, together
from gradkit.external._threads import Locked, Place, owner_of
from gradkit.rules import Op
from gradkit.rules._call import Definition


def function(
    forward: Callable[..., Any],
    bprop: Callable[..., Any],
    *,
    jvp: Callable[..., Any] | None = None,
    out_like: Any = None,
    name: str | None = None,
    runtime: str | None = None,
) -> Op:
    """An op whose function and rules are NumPy code, run on the host.

    All three receive pytrees of C-contiguous NumPy arrays, which are theirs to keep or overwrite.
    What they return is copied at once, so they may reuse their own buffers. They must be pure,
    since JAX may repeat, drop or reorder calls, and they must not call JAX.

    Args:
        forward: `forward(*inputs, **attributes)` returns a pytree of arrays. Keyword arguments
            are static attributes. float64 is rounded to float32 unless `jax_enable_x64` is set.
        bprop: `bprop(*inputs, out, dout, **attributes)` returns a tuple with one entry per input.
            None means zero, at any depth.
        jvp: `jvp(inputs, tangents, out, **attributes)` returns the tangent of `out`. Only forward
            mode needs it.
        out_like: The result's shapes and dtypes: a pytree of arrays or `jax.ShapeDtypeStruct`s,
            or a function from the arguments to one. Without it they come from one trial call
            for each new set of shapes, on made-up numbers where the real ones are not known yet.
        name: For errors; by default that of `forward`. The op is not registered.
        runtime: Runs every call on the thread of this name, as for a `Scene`. Otherwise calls
            take turns, on any thread.

    Example:
        >>> import numpy as np
        >>> from gradkit import external
        >>> sine = external.function(np.sin, lambda x, out, dout: (dout * np.cos(x),))
        >>> print(jax.jit(jax.grad(sine))(0.0))
        1.0
    """
    given = {"forward": forward, "bprop": bprop} | ({} if jvp is None else {"jvp": jvp})
    for role, fn in given.items():
        if not callable(fn):
            raise TypeError(f"external.function: {role} must be a function, but is {fn!r}.")
    place = Locked() if runtime is None else owner_of(runtime)
    name = name or getattr(forward, "__name__", type(forward).__name__)
    return HostOp(HostFunction(name, place, forward, bprop, jvp, out_like).definition())


class HostOp(Op):
    """An op that runs on the host."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*together(args), **kwargs)


class HostFunction:
    """Host code, and the JAX functions that call it."""

    def __init__(
        self,
        name: str,
        place: Place,
        forward: Callable[..., Any],
        bprop: Callable[..., Any],
        jvp: Callable[..., Any] | None,
        out_like: Any,
    ) -> None:
        self._name, self._place, self._out_like = name, place, out_like
        self._forward, self._bprop, self._jvp = forward, bprop, jvp
        self._tried: dict[Hashable, Layout] = {}

    def definition(self) -> Definition:
        """The op's function and rules."""

        def fn(*inputs: Any, **attributes: Any) -> Any:
            return self._call_forward(inputs, attributes)

        def bprop(*args: Any, **attributes: Any) -> Any:
            return self._call_bprop(args[:-2], args[-2], args[-1], attributes)

        fn.__name__ = fn.__qualname__ = self._name
        # The defaults of anything else, such as NumPy's `axis=-1`, are not meant as inputs.
        if inspect.isfunction(self._forward) or inspect.ismethod(self._forward):
            vars(fn)["__signature__"] = inspect.signature(self._forward)
            fn.__doc__ = self._forward.__doc__
        return Definition(self._name, fn, bprop, self._call_jvp)

    def _source(self, role: str) -> str:
        return f"The {role} of external function {self._name!r}"

    def _call_forward(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        source, layouts = self._source("forward"), _layouts(inputs)
        out = self._out_layout(inputs, layouts, attributes).narrowed()

        def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
            rest = iter(arrays)
            args = [layout.take(rest) for layout in layouts]
            return out.read(called(source, self._forward, *args, **attributes), source)

        return out.build(Host(source, run, out.slots, self._place)(*jax.tree.leaves(inputs)))

    def _call_bprop(
        self, inputs: Sequence[Any], out: Any, dout: Any, attributes: dict[str, Any]
    ) -> tuple[Any, ...]:
        source, layouts, result = self._source("bprop"), _layouts(inputs), Layout.of(out, "out")
        names = [f"d_{layout.label}" for layout in layouts]

        def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
            rest = iter(arrays)
            args = [*(layout.take(rest) for layout in [*layouts, result])]
            grads = called(source, self._bprop, *args, result.take_gradient(rest), **attributes)
            pairs = zip(layouts, entries(grads, names, source), strict=True)
            return [x for layout, grad in pairs for x in layout.read_gradient(grad, source)]

        slots = [slot for layout in layouts for slot in layout.moving_slots]
        host = Host(source, run, slots, self._place)
        grads = iter(host(*jax.tree.leaves((inputs, out)), *moving_leaves(dout)))
        return tuple(layout.build_gradient(grads) for layout in layouts)

    def _call_jvp(
        self, inputs: Sequence[Any], tangents: Any, out: Any, /, **attributes: Any
    ) -> Any:
        if (jvp := self._jvp) is None:
            raise TypeError(
                f"Forward-mode differentiation needs a jvp, and external function {self._name!r} "
                "has none. Pass jvp=rule to external.function, where rule(inputs, tangents, out) "
                "returns the tangent of out; or use reverse mode."
            )
        source, layouts, result = self._source("jvp"), _layouts(inputs), Layout.of(out, "out")

        def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
            rest = iter(arrays)
            *point, out = (layout.take(rest) for layout in [*layouts, result])
            tangents = tuple(layout.take_gradient(rest) for layout in layouts)
            tangent = called(source, jvp, tuple(point), tangents, out, **attributes)
            return result.read_gradient(tangent, source, "tangent")

        host = Host(source, run, result.moving_slots, self._place)
        return result.build_gradient(
            host(*jax.tree.leaves((inputs, out)), *moving_leaves(tangents))
        )

    def _out_layout(
        self, inputs: Sequence[Any], layouts: list[Layout], attributes: dict[str, Any]
    ) -> Layout:
        if (like := self._out_like) is not None:
            like = like(*inputs, **attributes) if callable(like) else like
            return Layout.of(like, "out", self._source("out_like"))
        key = (*layouts, *((name, type(value), value) for name, value in attributes.items()))
        with suppress(KeyError, TypeError):  # TypeError: an attribute has no hash
            return self._tried[key]
        found = self._try(inputs, layouts, attributes)
        with suppress(TypeError):
            self._tried[key] = found
        return found

    def _try(
        self, inputs: Sequence[Any], layouts: list[Layout], attributes: dict[str, Any]
    ) -> Layout:
        source, pairs = self._source("forward"), zip(layouts, inputs, strict=True)
        args = [layout.build(layout.stand_ins(jax.tree.leaves(x))) for layout, x in pairs]

        def trial() -> Layout:
            with np.errstate(all="ignore"):
                out = called(source, self._forward, *args, **attributes)
            if out is None:
                raise TypeError(f"{source} returned None. It must return its results.")
            return Layout.of(out, "out", source)

        try:
            return self._place.run(trial)
        except RuntimeError as error:
            if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(inputs)):
                raise trial_error(error, "pass out_like") from error.__cause__
            raise


def _layouts(inputs: Sequence[Any]) -> list[Layout]:
    return [Layout.of(x, f"inputs[{i}]") for i, x in enumerate(inputs)]
