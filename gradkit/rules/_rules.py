"""The rules of one call of an op, over flat lists of arrays."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from gradkit._core import Leaves, Value
from gradkit._jaxpr import Dims, MappedAxis, sharded_like_batch

FlatFunction = Callable[..., list[Value]]
# (inputs, outputs, tangents or cotangents) -> the opposite side's. None stands for zero.
FlatRule = Callable[[Leaves, Leaves, Leaves], list[Value]]


@dataclass(frozen=True, eq=False)
class Rules:
    """One call's rules over flat lists of arrays. Without `bprop`, JAX transposes `jvp`.

    Attributes:
        reverse_only: Whether `jvp` only refuses.
        owner: Stands for the op that was called. For another function, the call's equation.
        swap: `swap(rule, inputs, outs)` gives `outs` a user's backward rule in place of these.
        implied: Whether `jvp` is worked out from an exact `bprop`, or from the function.
        precision: The default matmul precision at the call.
        overridden: Whether `bprop` is one that `gk.override` put in.
        only_for: Gives the rules for a derivative in only the inputs that are flagged, if those
            differ from these.
        linear: Whether the op is declared linear. Transposing the call then runs its bprop.
        before_transpose: Is told which inputs are linear, and which results have a cotangent,
            before JAX transposes the function's own equations. It may raise.
        derivative: `derivative(inputs, tangents)` gives the results and their tangents, for an op
            with `def_forward`. Its `jvp` and `bprop` agree, but compute the saved values again.
        reads: For each input and then each result, whether `jvp` or `bprop` needs its value. The
            others are not stored, and the rules get zeros for them.
        axes: The named axes of the function's collectives. A `vmap` over one must map the rules,
            even if it maps no operand.
    """

    name: str
    num_inputs: int
    jvp: FlatRule
    bprop: FlatRule | None
    reverse_only: bool = False
    owner: Hashable = None
    swap: Any = None
    surrogate: bool = False
    implied: bool = False
    precision: str | None = None
    overridden: bool = False
    only_for: Callable[[Sequence[bool]], "Rules"] | None = None
    linear: bool = False
    before_transpose: Callable[[Sequence[bool], Sequence[bool]], None] | None = None
    derivative: Callable[[Leaves, Leaves], tuple[list[Value], list[Value]]] | None = None
    reads: Sequence[bool] | None = None
    axes: frozenset[Hashable] = frozenset()

    def __repr__(self) -> str:
        return self.name

    def __call__(self) -> None:
        """Does nothing. JAX's caches then hold the rules, and what they refer to, weakly."""

    def mapped(self, wrap: Callable[[FlatRule], FlatRule]) -> "Rules":
        """The same rules, with `wrap(rule)` in the place of each."""
        own = self.only_for
        only_for = None if own is None else lambda perturbed: own(perturbed).mapped(wrap)
        bprop = self.bprop and wrap(self.bprop)
        return replace(self, jvp=wrap(self.jvp), bprop=bprop, only_for=only_for, derivative=None)


def batched(rules: Rules, axis: MappedAxis, input_dims: Dims, tangent_dims: Dims) -> Rules:
    """The rules of a vmapped call whose outputs have the batch first."""

    vmap = partial(
        jax.vmap, axis_name=axis.name, axis_size=axis.size, spmd_axis_name=axis.spmd_name
    )

    def mapped(rule: FlatRule, dims: Any, *args: Leaves) -> list[Value]:
        inputs, outs, changes = map(list, args)
        outs = [sharded_like_batch(out, axis) for out in outs]
        changes = [sharded_like_batch(d, axis) for d in changes] if dims == 0 else changes
        return vmap(rule, (input_dims, 0, dims))(inputs, outs, changes)

    def bprop(*args: Leaves) -> list[Value]:
        assert rules.bprop is not None
        return [
            d if d is None else d.sum(0) if dim is None else jnp.moveaxis(d, 0, dim)
            for d, dim in zip(mapped(rules.bprop, 0, *args), tangent_dims, strict=True)
        ]

    def jvp(*args: Leaves) -> list[Value]:
        return mapped(rules.jvp, tangent_dims, *args)

    def swap(rule: Any, *args: Leaves) -> list[Value]:
        outs = [sharded_like_batch(out, axis) for out in args[1]]
        return vmap(partial(rules.swap, rule), (input_dims, 0))(list(args[0]), outs)

    def only_for(perturbed: Sequence[bool]) -> Rules:
        own, found = rules.only_for, []
        assert own is not None
        vmap(lambda: found.append(own(perturbed)))()  # it may trace a rule that names the axis
        return batched(found[0], axis, input_dims, tangent_dims)

    def derivative(inputs: Leaves, tangents: Leaves) -> Any:
        assert rules.derivative is not None
        return vmap(rules.derivative, (input_dims, tangent_dims))(list(inputs), list(tangents))

    return replace(
        rules,
        jvp=jvp,
        bprop=rules.bprop and bprop,
        swap=swap,
        only_for=rules.only_for and only_for,
        derivative=rules.derivative and derivative,
        axes=rules.axes - {axis.name},
    )
