"""An op's function and rules, turned into functions of flat lists of arrays."""

import copy
import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradkit._core import (
    Aval,
    Leaves,
    PyTree,
    TreeDef,
    Value,
    as_arrays,
    constant_leaves,
    is_inexact,
    is_nnx_variable,
    leaves_inside,
    library_class,
    merge,
    select,
    split_constants,
)
from gradkit._jaxpr import varying, varying_axes
from gradkit.rules._attach import attach
from gradkit.rules._checks import check_same_result, filled, matched_leaves
from gradkit.rules._closures import holds_tracer, open_function, open_rules, open_saver
from gradkit.rules._definition import Definition, Selective
from gradkit.rules._implied import implied_jvp
from gradkit.rules._precision import at_precision, current_precision
from gradkit.rules._registry import is_reserved
from gradkit.rules._reverse_only import forward_refusal
from gradkit.rules._rules import FlatFunction, Rules
from gradkit.rules._saved import Saver, Saving, Unflatten


class FlatCall:
    """An op's function and rules over flat lists, with every result checked.

    It outlives the trace, in the program's equations, so it keeps no arrays.
    """

    def __init__(self, definition: Definition, attributes: dict[str, Any]):
        self._op, self._attributes = definition, attributes
        self._inputs: Any = None
        self._outputs: TreeDef = None
        self._output_types: list[Aval] | None = None
        self._precision = current_precision()
        self._opened_saver: Saver | None = None
        # If this is set, the rules get the saved values after the results.
        self._unflatten_saved: Unflatten | None = None

    def flat_inputs(self, inputs: dict[str, Any]) -> list[Value]:
        """The leaves of the positional arguments, which the rules will put together again."""
        advice = "Put a static setting after a * in the signature, and pass it by keyword."
        advice = "" if is_reserved(self._op.name) else advice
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

    def rules(self, unflatten_saved: Unflatten | None = None) -> Rules:
        """The rules as the user gave them."""
        op, own = self._op, self
        if unflatten_saved is not None:
            own = copy.copy(self)
            own._unflatten_saved = unflatten_saved
        return Rules(
            op.name,
            len(self._shared),
            own.jvp,
            own.bprop if op.bprop and not op.transposes_jvp else None,
            reverse_only=bool(op.bprop and not op.jvp),
            owner=op.owner,
            swap=self.swap,
            surrogate=op.surrogate,
            precision=self._precision,
            only_for=own._only_for if op.jvp and isinstance(op.bprop, Selective) else None,
        )

    def _only_for(self, perturbed: Sequence[bool]) -> Rules:
        """The same rules, with those that are `Selective` told which inputs are `perturbed`."""
        flags = tuple(merge(self._inputs.is_constant, [False] * len(self.constants), perturbed))

        def told(rule: Any) -> Any:
            return replace(rule, perturbed=flags) if isinstance(rule, Selective) else rule

        other = copy.copy(self)
        other._op = replace(self._op, bprop=told(self._op.bprop), jvp=told(self._op.jvp))
        return replace(other.rules(), only_for=None)

    def prepared(
        self, function: FlatFunction, inputs: Leaves, has_closure: bool, overridden: bool = False
    ) -> tuple[FlatFunction, Rules, list[Value], Saving | None]:
        """The function, rules and inputs as JAX is to get them, and what `def_forward` adds.

        Args:
            has_closure: Whether the functions close over traced values, which become inputs.
        """
        op, rules, inputs = self._op, self.rules(), list(inputs)
        saver, opened = self._opened_saver or self.save, None
        if has_closure:
            function, inputs, types = open_function(function, rules, inputs)
            saved: list[Aval] = []
            if op.saves:
                saver, inputs, saved, unflatten = open_saver(saver, rules, inputs)
                self._opened_saver, rules = saver, self.rules(unflatten)
            rules, inputs = open_rules(rules, inputs, types, bool(op.jvp), saved)
            opened = rules
        implied = bool(op.bprop and not op.jvp and not op.surrogate)
        reverse_only = rules.reverse_only and not implied
        rules = replace(rules, implied=implied, reverse_only=reverse_only, overridden=overridden)
        types = list(map(jax.typeof, inputs))

        def completed(rules: Rules) -> Rules:
            if implied:
                return replace(rules, jvp=implied_jvp(function, rules))
            return rules if op.jvp else replace(rules, jvp=forward_refusal(function, rules, types))

        if not op.saves:
            return function, completed(rules), inputs, None
        saving = Saving(function, rules, saver, lambda way: opened or self.rules(way), completed)
        return function, saving.rules, inputs, saving

    def swap(self, rule: Any, inputs: Leaves, outs: Leaves) -> list[Value]:
        """Gives the results of this call a surrogate backward rule, and no forward rule."""
        other, types = copy.copy(self), list(map(jax.typeof, outs))
        other._op = self._op.with_bprop(rule, surrogate=True)
        # What `def_forward` closes over is among the inputs, and its trace may have ended.
        reopen = other._op.saves and self._opened_saver is not None
        _, rules, inputs, _ = other.prepared(
            lambda *_: list(map(jnp.zeros_like, types)),
            inputs if reopen else inputs[: len(self._shared)],
            reopen or holds_tracer([rule, self._attributes, self.constants]),
            overridden=True,
        )
        return attach(rules, inputs, outs)

    def output(self, leaves: Leaves) -> Any:
        return self._outputs.unflatten(map(jnp.asarray, leaves))

    def _arguments(self, leaves: Leaves) -> Any:
        # JAX hands constants back as Python or NumPy scalars.
        return self._inputs.filled(map(jnp.asarray, leaves))

    def forward(self, *leaves: Any) -> list[Value]:
        return self.flat_outputs(self._apply(self._op.fn, leaves))

    def save(self, *leaves: Any) -> tuple[list[Value], list[Value], Unflatten]:
        """What `def_forward` returns: the results, the saved arrays, and the way back to a tree."""
        source = f"The forward of op {self._op.name!r}"
        self._check_signature(self._op.forward, source, self._names, self._attributes)
        result = self._apply(self._op.forward, leaves[: len(self._shared)])
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"{source} must return the pair (out, saved).")
        out = as_arrays(result[0], f"{source}: its out")
        if self._output_types is not None:
            check_same_result(out, self._outputs, self._output_types, source)
        outs, self._outputs = jax.tree.flatten(out)
        structure: TreeDef
        values, structure = jax.tree.flatten(result[1])
        flags = [isinstance(x, (jax.Array, np.ndarray)) for x in values]
        others = select(values, flags, False)

        def unflatten(arrays: Leaves) -> PyTree:
            return structure.unflatten(merge(flags, map(jnp.asarray, arrays), others))

        return outs, list(map(jnp.asarray, select(values, flags))), unflatten

    def _apply(self, fn: Any, leaves: Leaves) -> Any:
        arguments = self._arguments(leaves)
        variables = list(filter(is_nnx_variable, jax.tree.leaves(arguments, is_nnx_variable)))
        before = jax.tree.leaves(variables)
        out = at_precision(self._precision, fn)(*arguments, **self._attributes)
        if list(map(id, before)) != list(map(id, jax.tree.leaves(variables))):
            raise ValueError(
                f"Op {self._op.name!r} changed a variable of an NNX model, as dropout and batch "
                "norm do in training mode. An op gets a copy, so the change would be lost. Work "
                "on nnx.clone(model), and return the variables that it changes."
            )
        return out

    def flat_outputs(self, out: Value) -> list[Value]:
        outs, self._outputs = jax.tree.flatten(as_arrays(out, f"Op {self._op.name!r}: its result"))
        self._output_types = list(map(jax.typeof, outs))
        return outs

    def bprop(self, leaves: Leaves, outs: Leaves, douts: Leaves) -> list[Value]:
        return list(map(_per_device, self.cotangents(leaves, outs, douts), leaves, self._shared))

    def cotangents(self, leaves: Leaves, outs: Leaves, douts: Leaves) -> list[Value]:
        """What the bprop returns: one array or None for each leaf."""
        source, inputs = f"The bprop of op {self._op.name!r}", self._arguments(leaves)
        outs, saved = outs[: self._outputs.num_leaves], outs[self._outputs.num_leaves :]
        args = (*inputs, self.output(outs), self._outputs.unflatten(filled(douts, outs)))
        result = self._run(self._op.bprop, args, saved, source, [*self._names, "out", "dout"])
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
        outs, saved = outs[: self._outputs.num_leaves], outs[self._outputs.num_leaves :]
        source, out = f"The jvp of op {self._op.name!r}", self.output(outs)
        changes = tangents if self._op.transposes_jvp else filled(tangents, leaves)
        args = (self._arguments(leaves), self._inputs.without_constants(changes), out)
        result = self._run(self._op.jvp, args, saved, source, ["inputs", "tangents", "out"])
        return matched_leaves(result, out, source, "out")

    def _run(self, rule: Any, args: Leaves, saved: Leaves, source: str, names: list[str]) -> Any:
        keywords = self._attributes
        if self._unflatten_saved is not None and self._op.takes_saved(rule):
            keywords = keywords | {"saved": self._unflatten_saved(saved)}
        self._check_signature(rule, source, names, keywords)
        return at_precision(self._precision, rule)(*args, **keywords)

    def _check_signature(
        self, rule: Any, source: str, names: list[str], keywords: dict[str, Any]
    ) -> None:
        try:
            inspect.signature(rule).bind(*names, **keywords)
        except TypeError as error:
            expected = ", ".join([*names, "*", *keywords] if keywords else names)
            lacking = "'saved'" in str(error) and self._op.forward is None
            hint = " Only the rules of an op that has a def_forward get saved." if lacking else ""
            raise TypeError(f"{source} must accept ({expected}): {error}.{hint}") from None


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
