"""An op's function and rules, turned into functions of flat lists of arrays."""

import copy
import inspect
import math
import uuid
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from gradkit._core import (
    Leaves,
    PyTree,
    TreeDef,
    Value,
    as_arrays,
    constant_leaves,
    is_inexact,
    leaves_inside,
    library_class,
    select,
    split_constants,
)
from gradkit._jaxpr import varying, varying_axes
from gradkit.rules._attach import FlatRule, Rules, attach
from gradkit.rules._checks import filled, matched_leaves
from gradkit.rules._closures import holds_tracer, with_closures_opened
from gradkit.rules._precision import at_precision, current_precision


@dataclass(frozen=True)
class Definition:
    """An op's function and rules at one moment."""

    name: str
    fn: Callable[..., Any]
    bprop: Callable[..., Any] | None = None
    jvp: Callable[..., Any] | None = None
    surrogate: bool = False
    check: Callable[..., None] | None = None
    transposes_jvp: bool = False
    # Equal for all of one op's rules, and for its copies, pickled ones too.
    owner: Hashable = field(default_factory=uuid.uuid4)
    linear: bool = False

    def with_bprop(self, rule: Callable[..., Any], surrogate: bool) -> "Definition":
        """The same function with this backward rule, and without the rules that would disagree."""
        plain = replace(self, jvp=None, transposes_jvp=False, linear=self.linear and not surrogate)
        return replace(plain, bprop=rule, surrogate=surrogate)


class FlatCall:
    """An op's function and rules over flat lists, with every result checked.

    It outlives the trace, in the program's equations, so it keeps no arrays.
    """

    def __init__(self, definition: Definition, attributes: dict[str, Any]):
        self._op, self._attributes = definition, attributes
        self._inputs: Any = None
        self._outputs: TreeDef = None
        self._precision = current_precision()

    def flat_inputs(self, inputs: dict[str, Any]) -> list[Value]:
        """The leaves of the positional arguments, which the rules will put together again."""
        advice = "Put a static setting after a * in the signature, and pass it by keyword."
        leaves, flags = [], []
        for name, value in inputs.items():
            own = _constant_leaves(value)
            arrays, skeleton = split_constants(value, own)
            label = f"Argument {name} of op {self._op.name!r}: {name}"
            arrays = skeleton.without_constants(arrays) if any(own) else value
            leaves += jax.tree.leaves(as_arrays(arrays, label, advice))
            flags += own
        self._names = list(inputs)
        _, self._inputs = split_constants(tuple(inputs.values()), flags)
        # Under shard_map the rules see one device's share, and JAX sums that of a shared input.
        axes = varying_axes(leaves)
        self._shared = [axes - varying_axes(x) if axes else axes for x in leaves]
        return [varying(x, axes) if is_inexact(x) else x for x in leaves]

    @property
    def constants(self) -> tuple[Any, ...]:
        """The leaves of the positional arguments that are not arrays."""
        return self._inputs.constants

    def rules(self, count: int) -> Rules:
        op = self._op
        jvp = self.jvp if op.jvp else _refusal(op)
        bprop = self.bprop if op.bprop and not op.transposes_jvp else None
        reverse_only = bool(op.bprop and not op.jvp)
        return Rules(
            op.name,
            count,
            jvp,
            bprop,
            reverse_only,
            op.owner,
            self.swap,
            op.surrogate,
            precision=self._precision,
        )

    def swap(self, rule: Any, inputs: Leaves, outs: Leaves) -> list[Value]:
        """Gives the results of this call a surrogate backward rule, and no forward rule."""
        other, leaves = copy.copy(self), list(inputs[: self._inputs.is_constant.count(False)])
        other._op = self._op.with_bprop(rule, surrogate=True)
        rules, shapes = other.rules(len(leaves)), list(map(jax.typeof, outs))
        if holds_tracer([rule, self._attributes, self.constants]):
            _, rules, leaves = with_closures_opened(
                lambda *_: list(map(jnp.zeros_like, shapes)), rules, leaves, False
            )
        return attach(replace(rules, overridden=True), leaves, outs)

    def output(self, leaves: Leaves) -> Any:
        return self._outputs.unflatten(map(jnp.asarray, leaves))

    def _arguments(self, leaves: Leaves) -> Any:
        # JAX hands constants back as Python or NumPy scalars.
        return self._inputs.filled(map(jnp.asarray, leaves))

    def forward(self, *leaves: Any) -> list[Value]:
        fn = at_precision(self._precision, self._op.fn)
        arguments, variable = self._arguments(leaves), library_class("flax.nnx", "Variable")
        nodes = jax.tree.leaves(arguments, lambda x: isinstance(x, variable)) if variable else []
        variables = [node for node in nodes if isinstance(node, variable)]
        before = jax.tree.leaves(variables)
        out = fn(*arguments, **self._attributes)
        if list(map(id, before)) != list(map(id, jax.tree.leaves(variables))):
            raise ValueError(
                f"Op {self._op.name!r} changed a variable of an NNX model, as dropout and batch "
                "norm do in training mode. An op gets a copy, so the change would be lost. Work "
                "on nnx.clone(model), and return the variables that it changes."
            )
        return self.flat_outputs(out)

    def flat_outputs(self, out: Value) -> list[Value]:
        outs, self._outputs = jax.tree.flatten(as_arrays(out, f"Op {self._op.name!r}: its result"))
        return outs

    def bprop(self, leaves: Leaves, outs: Leaves, douts: Leaves) -> list[Value]:
        return list(map(_per_device, self.cotangents(leaves, outs, douts), leaves, self._shared))

    def cotangents(self, leaves: Leaves, outs: Leaves, douts: Leaves) -> list[Value]:
        """What the bprop returns: one array or None for each leaf."""
        source, inputs = f"The bprop of op {self._op.name!r}", self._arguments(leaves)
        args = (*inputs, self.output(outs), self._outputs.unflatten(filled(douts, outs)))
        result = self._run(self._op.bprop, args, source, [*self._names, "out", "dout"])
        if not isinstance(result, (tuple, list)) or len(result) != len(inputs):
            many = isinstance(result, (tuple, list))
            got = f"{len(result)} entries" if many else "None" if result is None else "no tuple"
            raise TypeError(
                f"{source} must return a tuple with one entry for each of its {len(inputs)} "
                f"positional arguments ({', '.join(self._names)}), but returned {got}. Use None "
                "for an argument without a gradient, and (grad,) for a single one."
            )
        return [
            leaf
            for name, entry, like in zip(self._names, result, inputs, strict=True)
            for leaf in matched_leaves(entry, like, source, f"argument {name}")
        ]

    def jvp(self, leaves: Leaves, outs: Leaves, tangents: Leaves) -> list[Value]:
        source, out = f"The jvp of op {self._op.name!r}", self.output(outs)
        changes = tangents if self._op.transposes_jvp else filled(tangents, leaves)
        args = (self._arguments(leaves), self._inputs.without_constants(changes), out)
        result = self._run(self._op.jvp, args, source, ["inputs", "tangents", "out"])
        return matched_leaves(result, out, source, "out")

    def _run(self, rule: Any, args: Leaves, source: str, names: list[str]) -> Any:
        try:
            inspect.signature(rule).bind(*args, **self._attributes)
        except TypeError as error:
            expected = ", ".join([*names, "*", *self._attributes] if self._attributes else names)
            raise TypeError(f"{source} must accept ({expected}): {error}.") from None
        return at_precision(self._precision, rule)(*args, **self._attributes)


def _constant_leaves(argument: PyTree) -> list[bool]:
    """Which leaves of a positional argument reach the op's function and rules as they are."""
    leaves, flags = jax.tree.leaves(argument), constant_leaves(argument)
    # Numbers become arrays, unless other leaves show that the argument is a model.
    is_model = any(not isinstance(leaf, int) for leaf in select(leaves, flags)) or (
        any(flags) and any(leaves_inside(argument, library_class("equinox", "Module")))
    )
    # A string or other object on its own is more likely a misplaced attribute.
    is_stray = len(leaves) == 1 and leaves[0] is argument and not callable(argument)
    return flags if is_model and not is_stray else [False] * len(flags)


def _per_device(cotangent: Value, value: Value, shared: frozenset[Any]) -> Any:
    """Gives a cotangent the type of its input. A rule may have summed over devices itself."""
    if cotangent is None or not (missing := varying_axes(value) - varying_axes(cotangent)):
        return cotangent
    return varying(cotangent / math.prod(map(jax.lax.axis_size, missing & shared)), missing)


def _refusal(definition: Definition) -> FlatRule:
    """The jvp of an op that has none."""

    def refuse(*_: Any) -> list[Value]:
        if definition.bprop is None:
            raise NotImplementedError(
                f"Op {definition.name!r} is being differentiated, but has no backward rule. Give "
                "it one with def_bprop, or call it on stop_gradient of its arguments."
            )
        raise TypeError(
            f"Op {definition.name!r} has a surrogate bprop and no forward rule, which forward-mode "
            "differentiation needs. Give it one with def_jvp, or use gk.forward_mode."
        )

    return refuse
