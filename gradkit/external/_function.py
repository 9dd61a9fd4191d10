"""`external.function`: an op whose function and rules run on the host."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeGuard

import jax

from gradkit._core import LockedExecutor, PyTree, owner_thread
from gradkit._jaxpr import is_tracing, leaves_alike_on_mesh
from gradkit.external._differences import is_differences
from gradkit.external._host_function import HostFunction, MissingJvp
from gradkit.external._linear import LinearBprop
from gradkit.external._second_order import (
    USE_JVP,
    hessian_symmetric_jvp,
    reversible_transposed_bprop,
    transposed_bprop,
)
from gradkit.rules import Op, _Selective

Rule = Callable[..., PyTree] | Literal["differences"]


def function(
    forward: Callable[..., PyTree],
    bprop: Rule,
    *,
    jvp: Rule | None = None,
    linear: bool = False,
    batched: bool = False,
    out_like: PyTree = None,
    name: str | None = None,
    runtime: str | None = None,
) -> Op:
    """Makes a differentiable JAX op of a NumPy function and its hand-written rules.

    The op works under `jit`, `vmap` and `grad`. `forward`, `bprop` and `jvp` run on the host. They
    receive pytrees of C-contiguous NumPy arrays, which they may keep or overwrite. What they return
    is copied at once, so they may reuse their own buffers. They must be pure, since JAX may repeat,
    drop or reorder calls, and they must not call JAX.

    For second derivatives, `bprop` must itself be differentiable: an op, such as another
    `external.function`, or a function from `jax.jit`. Such a rule is called on JAX arrays, and its
    transpose serves as `jvp`.

    Args:
        forward: `forward(*inputs, **attributes)` returns a pytree of arrays. Keyword arguments
            are static attributes. float64 is rounded to float32 unless `jax_enable_x64` is set.
        bprop: `bprop(*inputs, out, dout, **attributes)` returns a tuple with the gradient of each
            input, given the result `out` and its cotangent `dout`. None stands for zeros, for a
            whole input or for any part of one. With "differences" in place of a rule, both modes
            take central differences. A gradient then costs two calls of `forward` for each number
            that it is taken by, and a tangent two calls in all.
        jvp: `jvp(inputs, tangents, out, **attributes)` returns the tangent of `out`. Only forward
            mode needs it. It may be "differences" too.
        linear: Declares that `forward` is linear, so that it is its own jvp and `bprop` is its
            transpose. The op can then be the operator of a linear solver, or act on tangents. It
            may be linear in all its inputs together, or in one while the others are coefficients,
            such as a matrix. A few calls on made-up numbers find out which.
        batched: Whether `forward` and the rules take a whole batch, so that `vmap` calls each once.
            Every array that they get or return then has one more axis in front, of length 1 outside
            `vmap`. The examples must not affect each other. `out_like` describes one example.
        out_like: The shapes and dtypes of the result, as a pytree of arrays or of
            `jax.ShapeDtypeStruct`s, or as a function from the arguments to such a pytree. Without
            it, `forward` gets one trial call for each new set of input shapes, with made-up
            numbers in place of inputs that are being traced.
        name: The op's name in errors, by default that of `forward`. The op is not added to the
            registry.
        runtime: The name of a thread that makes every call, as for a `Scene`. By default the calls
            run one at a time, on any thread.

    Returns:
        An op, which is called like `forward` but on JAX arrays.

    Example:
        >>> import numpy as np
        >>> from gradkit import external
        >>> sine = external.function(np.sin, lambda x, out, dout: (dout * np.cos(x),))
        >>> print(jax.jit(jax.grad(sine))(0.0))
        1.0
    """
    if not callable(forward):
        raise TypeError(f"external.function: forward must be a function, but is {forward!r}.")
    for role, rule in ({"bprop": bprop} | ({} if jvp is None else {"jvp": jvp})).items():
        if not (callable(rule) or is_differences(rule)):
            raise TypeError(
                f'external.function: {role} must be a function or "differences", but is {rule!r}.'
            )
    executor = LockedExecutor() if runtime is None else owner_thread(runtime)
    name = name or getattr(forward, "__name__", type(forward).__name__)
    jvp = bprop if jvp is None and is_differences(bprop) and not linear else jvp
    host = HostFunction(name, executor, forward, out_like, batched, linear)
    backward = _in_both_modes(bprop) if _runs_in_jax(bprop) else host.bprop(bprop)
    backward = LinearBprop(host, backward) if linear else backward
    tangent: Callable[..., PyTree] | None
    if jvp is not None:
        tangent = jvp if _runs_in_jax(jvp) else host.jvp(jvp)
    elif linear:
        tangent = None
    elif type(bprop) is HostOp and isinstance(bprop.bprop, _Selective):  # whose rule is in NumPy
        tangent = partial(reversible_transposed_bprop, bprop)
    elif _runs_in_jax(bprop):
        tangent = partial(transposed_bprop, bprop)
    else:
        tangent = MissingJvp(name)
    return HostOp(host.definition(backward, tangent))


class HostOp(Op):
    """An op that runs on the host."""

    def __call__(self, *args: PyTree, **kwargs: Any) -> PyTree:
        if isinstance(self.bprop, LinearBprop) and is_tracing():
            with suppress(TypeError):  # `Op` has a better error for arguments that do not fit
                bound = self._signature.bind(*args, **kwargs)
                bound.apply_defaults()
                self.bprop.linear_groups(bound.args, bound.kwargs)
        return super().__call__(*leaves_alike_on_mesh(args), **kwargs)

    def _redefine(self, **changes: Any) -> None:
        # A rule from `def_bprop` is JAX code, whose transpose is the missing jvp.
        lacks_jvp = isinstance(self._definition.jvp, MissingJvp)
        super()._redefine(**({"jvp": None} | changes if lacks_jvp else changes))


def _runs_in_jax(rule: object) -> TypeGuard[Callable[..., PyTree]]:
    return isinstance(rule, (Op, jax.stages.Wrapped))


def _in_both_modes(rule: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A bprop that forward mode can pass, as it must in `jax.hessian`."""
    if not isinstance(rule, HostOp) or rule.linear:
        return rule
    definition = replace(rule._definition, transpose_remedy=USE_JVP)
    if isinstance(definition.jvp, MissingJvp):
        definition = replace(definition, jvp=partial(hessian_symmetric_jvp, rule))
    return type(rule)(definition)
