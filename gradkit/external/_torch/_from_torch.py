"""`external.from_torch`: a PyTorch function or module as an op.

Each derivative of the op is one host call, and is an op again, whose rules are the derivatives of
the next order. So they compose as JAX's own do.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradkit._core import LockedExecutor, PyTree, Value, is_inexact, merge, select, tree_like
from gradkit.external._calls import call_labelled
from gradkit.external._differences import Flags
from gradkit.external._function import HostOp
from gradkit.external._host_function import Attributes, HostFunction
from gradkit.external._layout import Layout, inexact_leaves
from gradkit.external._linear import LinearBprop
from gradkit.external._second_order import USE_JVP
from gradkit.external._torch._chains import Link
from gradkit.external._torch._code import Point, TorchCode
from gradkit.external._torch._keywords import gathered, taking_gathered, with_concrete
from gradkit.external._torch._tensors import Module, pytorch, to_numpy
from gradkit.rules import _call_op, _Definition, _Selective

# A module's parameters are swapped during a call, and forward mode's levels are global.
_TORCH = LockedExecutor()


class TorchOp(HostOp):
    """An op that runs PyTorch code."""

    _module: Module = None

    def __call__(self, *args: PyTree, **kwargs: Any) -> PyTree:
        inputs, attributes = gathered(args, kwargs, only_traced=True)
        return super().__call__(*inputs, **attributes)

    @property
    def params(self) -> dict[str, jax.Array]:
        """Copies of the module's trainable parameters as they are now, by name."""
        if self._module is None:
            raise AttributeError(f"{self.name} is a function, not a module, so it has no params.")

        def copies() -> dict[str, np.ndarray]:
            named = self._module.named_parameters()
            return {name: to_numpy(p).copy() for name, p in named if p.requires_grad}

        return jax.tree.map(jnp.asarray, _TORCH.run(copies))


def from_torch(
    fn: Callable[..., Any],
    *,
    out_like: PyTree = None,
    name: str | None = None,
    linear: bool = False,
    batched: bool = False,
) -> TorchOp:
    """Makes a JAX op of a PyTorch function or module, differentiated by PyTorch to any order.

    The backward pass runs `fn` again, so `fn` must give the same result each time. If it does not,
    as with dropout in training mode, the backward pass raises an error.

    Args:
        fn: A function of pytrees of tensors, or a `torch.nn.Module`. Arrays among the keyword
            arguments reach it as tensors, and may be traced. If `fn` fails on those tensors,
            or could compute something else with a NumPy array than with its tensor, it is tried
            with the concrete arrays unchanged. Other keyword arguments are static.
            A module is left as it was: its parameters, their `grad`, its buffers and its other
            attributes. Only a lazy module changes, by being initialised.
        out_like: The shapes and dtypes of the result, as for `external.function`. Without it, they
            come from one trial call for each new set of input shapes.
        name: The op's name in errors, by default that of the function or of the module's class.
        linear: Declares that `fn` is linear, as for `external.function`.
        batched: Whether the function takes a whole batch, as for `external.function`. A module
            cannot, since its parameters have no axis for the batch.

    Returns:
        An op `f` on JAX arrays. For a function, it is called like the function. For a module, it is
        called as `f(params, *inputs)`, and `f.params` is a dict of the trainable parameters.
    """
    if not callable(fn):
        raise TypeError(f"from_torch takes a function or a module, but got {fn!r}.")
    module = fn if isinstance(fn, pytorch().nn.Module) else None
    if batched and module is not None:
        raise ValueError(
            "from_torch: batched=True gives every argument an axis for the batch, which a "
            "module's parameters cannot have. Call the op on the whole batch, without vmap."
        )
    code, name = TorchCode(fn), name or getattr(fn, "__name__", type(fn).__name__)
    out_like = taking_gathered(out_like) if callable(out_like) else out_like
    host = _TorchFunction(name, _TORCH, code, out_like, batched, linear)
    bprop, jvp = (_Selective(partial(rule, host, code)) for rule in (_bprop, _jvp))
    if linear:
        op = TorchOp(host.definition(LinearBprop(host, bprop), None))
    else:
        op = TorchOp(host.definition(bprop, jvp))
    op._module = module
    return op


class _TorchFunction(HostFunction):
    def forward(self, inputs: Sequence[PyTree], attributes: Attributes) -> PyTree:
        return super().forward(*self.arguments(inputs, attributes))

    def arguments(
        self, inputs: Sequence[PyTree], attributes: Attributes
    ) -> tuple[tuple[PyTree, ...], Attributes]:
        """A call as `TorchCode` takes it. Only as an input does an array get a batch's axis."""
        inputs, attributes = gathered(inputs, attributes, only_traced=not self._batched)
        return inputs, with_concrete(attributes)


def _bprop(
    host: _TorchFunction, code: TorchCode, flags: Flags, /, *args: PyTree, **attributes: object
) -> PyTree:
    *inputs, out, dout = args
    function, leaves, flags = _function(host, code, inputs, attributes, out, flags)
    grads = function.pullback(flags, leaves, out, None, inexact_leaves(dout))[0]
    # A batch's concrete keywords, which are the last of `leaves`, are no inputs of the op.
    return tree_like(tuple(inputs), grads[: len(jax.tree.leaves(inputs))])


def _jvp(
    host: _TorchFunction,
    code: TorchCode,
    flags: Flags,
    inputs: Sequence[PyTree],
    tangents: PyTree,
    out: PyTree,
    /,
    **attributes: object,
) -> PyTree:
    function, leaves, flags = _function(host, code, inputs, attributes, out, flags)
    given = Layout.of(tuple(inputs), "inputs").flatten_derivative(tuple(tangents), "JAX")
    moves = [*given, *[None] * (len(leaves) - len(given))]
    return function.out.build_gradient(function.pushforward(flags, (leaves, out), (moves,), None))


def _function(
    host: _TorchFunction,
    code: TorchCode,
    inputs: Sequence[PyTree],
    attributes: Attributes,
    out: PyTree,
    flags: Flags,
) -> tuple["_Derivative", list[Value], Flags]:
    """The function as the derivative of order 0, its arguments, and `flags` for those."""
    inputs, attributes = host.arguments(inputs, attributes)
    leaves, result = jax.tree.leaves(inputs), Layout.of(out, "out")
    layout, results = Layout.of(inputs, "inputs"), Layout.of(inexact_leaves(out), "out")
    flags = flags and [*flags, *[False] * (len(leaves) - len(flags))]
    return _Derivative(host, code, layout, attributes, result, results), leaves, flags


@dataclass(frozen=True)
class _Derivative:
    """The derivative that `chain` describes, as a function of `(args, out)`, and its rules.

    `args` lists the leaves of the inputs, and then the cotangents or tangents of each link. `out`
    is the function's result, and serves only to check that running it again gives the same.

    Attributes:
        results: The layout of this derivative's results, which are a list.
    """

    host: HostFunction
    code: TorchCode
    inputs: Layout
    attributes: Attributes
    out: Layout
    results: Layout
    chain: tuple[Link, ...] = ()

    def pullback(
        self, flags: Flags, args: list[Value], out: PyTree, _: PyTree, douts: list[Value]
    ) -> tuple[list[Value], None]:
        """The bprop, for the arguments that are flagged."""
        perturbed = _perturbed(flags, args)
        results = Layout.of(select(args, perturbed), "gradients")
        grads = self._next(Link(True, perturbed), results, [*args, *douts], out)
        return merge(perturbed, grads, [None] * len(args)), None

    def pushforward(self, flags: Flags, point: PyTree, tangents: PyTree, _: PyTree) -> list[Value]:
        """The jvp, for the arguments that are flagged."""
        args, out = point
        perturbed = _perturbed(flags, args)
        moves = select(tangents[0], perturbed)
        return self._next(Link(False, perturbed), self.results, [*args, *moves], out)

    def _next(self, link: Link, results: Layout, args: list[Value], out: PyTree) -> list[Value]:
        if not any(link.perturbed):
            return [jnp.zeros(*slot) for slot in results.slots]
        new = replace(self, chain=(*self.chain, link), results=results)
        rules = _Selective(new.pullback), _Selective(new.pushforward)
        arguments = {"args": args, "out": jax.lax.stop_gradient(out)}
        definition = _Definition(self.host.name, new._on_host, *rules, transpose_remedy=USE_JVP)
        return _call_op(definition, arguments, {})

    def _on_host(self, args: list[Value], out: PyTree) -> list[Value]:
        role = "bprop" if self.chain[0].reverse else "jvp"
        source, count = self.host.source(role), len(self.inputs.slots)
        perturbed = [any(link.perturbed[i] for link in self.chain) for i in range(count)]

        def run(
            rest: Iterator[np.ndarray], inputs: Layout, out: Layout, results: Layout
        ) -> list[np.ndarray]:
            result, point = out.take(rest), Point(inputs.take(rest), self.attributes, perturbed)
            found = call_labelled(source, self.code.derivative, self.chain, point, result, [*rest])
            return results.read_gradient(found, source)

        layouts, leaves = [self.inputs, self.out, self.results], jax.tree.leaves((out, args))
        return self.host.on_host(role, run, layouts, self.results.slots, leaves)


def _perturbed(flags: Flags, args: list[Value]) -> tuple[bool, ...]:
    return tuple(is_inexact(x) and (flags is None or flags[i]) for i, x in enumerate(args))
