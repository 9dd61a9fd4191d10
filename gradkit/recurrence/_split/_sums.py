"""Running sums in a loop's carry, and how to add a whole block of steps to one at once.

A weight's gradient is such a sum, of one outer product per step. Summing commutes with
linear equations, so the sum moves back through them until it meets the product, which then
contracts over time as well.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from gradkit._jaxpr import Atom, bind, variables
from gradkit.recurrence._split import _kernels
from gradkit.recurrence._split._cost import Platform
from gradkit.recurrence._split._step import Step, aval_of

_ADDS = frozenset({"add", "add_any"})
# Linear in all operands together.
_LINEAR = _ADDS | frozenset(
    "broadcast_in_dim concatenate conj convert_element_type copy imag neg pad real reduce_sum"
    " reshape rev slice split squeeze stack sub transpose".split()
)
# Equations whose sum over steps is one larger equation of the same kind.
_MERGED = frozenset({"dot_general", "scatter-add", "dynamic_update_slice"})
_MAX_DEPTH = 50


@dataclass(frozen=True)
class Sum:
    """A carry that each step only adds `terms` to, and that nothing else reads.

    Attributes:
        index: Its place in the carry.
        through: Linear equations that run once per block, on sums.
        merged: Products and scatters that run once per block, on stacked operands.
        reads: The per-step values that it needs stacked.
        scale: A per-step scalar that multiplies all terms, if there is one.
    """

    index: int
    terms: list[Atom]
    through: set[JaxprEqn]
    merged: set[JaxprEqn]
    reads: list[Var]
    scale: Var | None


def find_sums(step: Step) -> list[Sum]:
    """The floating-point running sums in the carry."""
    terms = {
        index: added
        for index, start in enumerate(step.carry)
        if jnp.issubdtype(aval_of(start).dtype, jnp.inexact)
        and (added := _added_terms(step, start, step.next_carry[index]))
    }
    # Going back through an equation that must run for each step anyway would gain nothing.
    merged = [eqn for index in terms for eqn in _follow(step, index, terms[index], set()).merged]
    others = [atom for index, atom in enumerate(step.next_carry) if index not in terms]
    operands = [atom for eqn in merged for atom in eqn.invars]
    each_step = set(step.needed([*others, *step.ys, *operands], also=step.effects))
    return [_follow(step, index, terms[index], each_step) for index in terms]


def _added_terms(step: Step, var: Var, end: Atom) -> list[Atom]:
    """The terms of `end = var + a + b ...`, if no partial sum has another use."""
    terms: list[Atom] = []
    while var is not end:
        readers = step.readers[var]
        if len(readers) != 1 or readers[0].primitive.name not in _ADDS or _uses(step, var):
            return []
        others = [atom for atom in readers[0].invars if atom is not var]
        if not others:
            return []
        terms += others
        var = readers[0].outvars[0]
    return [] if step.readers[var] or _uses(step, var) > 1 else terms


def _uses(step: Step, var: Var) -> int:
    return sum(atom is var for atom in step.outputs)


def _follow(step: Step, index: int, terms: list[Atom], each_step: set[JaxprEqn]) -> Sum:
    through: set[JaxprEqn] = set()
    merged: set[JaxprEqn] = set()
    terms, scale = _without_scale(step, terms)
    frontier = terms
    seen = list(terms)
    for _ in range(_MAX_DEPTH):
        eqns = [step.producer(atom) for atom in frontier if step.varies(atom)]
        frontier = []
        for eqn in eqns:
            if eqn is None or eqn in through or eqn in each_step:
                continue
            if _is_linear(step, eqn):
                through.add(eqn)
                frontier += step.varying_inputs(eqn)
            elif _merges(step, eqn):
                merged.add(eqn)
        seen += frontier
    reads: list[Var] = [] if scale is None else [scale]
    for var in filter(step.varies, variables(seen)):
        eqn = step.producer(var)
        if eqn is not None and eqn in merged:
            reads += step.varying_inputs(eqn)
        elif eqn not in through:
            reads.append(var)
    return Sum(index, terms, through, merged, variables(reads), scale)


def _without_scale(step: Step, terms: list[Atom]) -> tuple[list[Atom], Var | None]:
    """Takes a lone term `array * scalar` apart, so that the scalar can go to a small operand."""
    eqn = step.producer(terms[0]) if len(terms) == 1 else None
    if eqn is not None and eqn.primitive.name == "convert_element_type":
        widens = eqn.params["new_dtype"] == _wide(aval_of(eqn.invars[0]).dtype)
        eqn = step.producer(eqn.invars[0]) if widens else None
    if eqn is not None and eqn.primitive.name == "mul" and all(map(step.varies, eqn.invars)):
        scalar, array = sorted(eqn.invars, key=lambda atom: aval_of(atom).ndim)
        real = jnp.issubdtype(aval_of(scalar).dtype, jnp.floating)
        if real and aval_of(array).ndim and not aval_of(scalar).ndim:
            return [array], variables([scalar])[0]
    return terms, None


def _is_linear(step: Step, eqn: JaxprEqn) -> bool:
    """Whether `eqn` is linear in its varying operands."""
    name, varies = eqn.primitive.name, [step.varies(atom) for atom in eqn.invars]
    values = [*step.varying_inputs(eqn), *eqn.outvars]
    if not all(jnp.issubdtype(aval_of(var).dtype, jnp.inexact) for var in values):
        return False
    if name in ("mul", "dot_general"):
        return sum(varies) == 1
    return name in _LINEAR or name == "select_n" or (name == "div" and not varies[1])


def _merges(step: Step, eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name == "dot_general":
        return all(map(step.varies, eqn.invars))
    return name in _MERGED and step.is_blank(eqn.invars[0])


def widen(value: Any) -> jax.Array:
    """Casts floats narrower than float32 to it."""
    value = jnp.asarray(value)
    return value.astype(_wide(value.dtype))


def _wide(dtype: Any) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


class BlockSum:
    """Adds the terms of `size` steps to a sum, in at least float32."""

    def __init__(
        self, step: Step, total: Sum, size: int, value: Callable[[Atom], Any], model: Platform
    ) -> None:
        """`value` gives an atom's value, stacked over the steps if it varies."""
        self._step, self._sum, self._size, self._value = step, total, size, value
        self._model = model
        self._totals: dict[Var, Any] = {}

    def add_to(self, start: Any) -> Any:
        """The sum after the block, given the sum before it."""
        for term in self._sum.terms:
            start = self._add(start, term)
        return start

    def _add(self, start: Any, atom: Atom) -> Any:
        """Scatters and products go straight into `start`, which spares an array of its size."""
        eqn = self._step.producer(atom)
        if eqn is not None and aval_of(atom).shape == start.shape:
            name = eqn.primitive.name
            if eqn in self._sum.through and name in _ADDS:
                return self._add(self._add(start, eqn.invars[0]), eqn.invars[1])
            if eqn in self._sum.merged:
                merge = self._product if name == "dot_general" else self._scatter
                return merge(eqn, start)
            if (
                eqn in self._sum.through
                and name == "transpose"
                and (product := self._swapped_product(eqn))
            ):
                return self._product(product, start, swap=True)
        return start + self._total(atom)

    def _total(self, atom: Any) -> Any:
        if not self._step.varies(atom):
            value = widen(self._value(atom))
            return value * self._scaled(jnp.ones(self._size, value.dtype)).sum()
        if atom not in self._totals:
            eqn = self._step.producer(atom)
            if eqn is not None and eqn in self._sum.through:
                self._totals.update(zip(eqn.outvars, self._linear(eqn), strict=True))
            elif eqn is None or eqn not in self._sum.merged:
                self._totals[atom] = self._scaled(widen(self._value(atom))).sum(0)
            elif eqn.primitive.name == "dot_general":
                self._totals[atom] = self._product(eqn)
            else:
                self._totals[atom] = self._scatter(eqn, widen(self._value(eqn.invars[0])))
        return self._totals[atom]

    def _linear(self, eqn: JaxprEqn) -> list[Any]:
        name, operands = eqn.primitive.name, eqn.invars
        dtype = _wide(aval_of(eqn.outvars[0]).dtype)
        if name == "transpose" and (product := self._swapped_product(eqn)) is not None:
            return [self._product(product, swap=True)]
        if name in ("mul", "div", "dot_general"):
            args = [
                self._total(atom) if self._step.varies(atom) else widen(self._value(atom))
                for atom in operands
            ]
        elif name == "select_n":
            args = [self._value(operands[0]), *map(self._total, operands[1:])]
        else:
            args = [self._total(atom) for atom in operands]
        result_dtypes = {"new_dtype", "out_dtype", "preferred_element_type"} & eqn.params.keys()
        params = eqn.params | {key: jnp.dtype(dtype) for key in result_dtypes if eqn.params[key]}
        return bind(eqn.replace(params=params), args)

    def _swapped_product(self, transpose: JaxprEqn) -> JaxprEqn | None:
        """The product that `transpose` only swaps the two sides of, as JAX's gradients do."""
        eqn = self._step.producer(transpose.invars[0])
        if eqn is None or eqn not in self._sum.merged or eqn.primitive.name != "dot_general":
            return None
        (contracted, _), (batch, _) = eqn.params["dimension_numbers"]
        first, middle = len(batch), aval_of(eqn.invars[0]).ndim - len(contracted)
        swapped = (
            *range(first),
            *range(middle, aval_of(eqn.outvars[0]).ndim),
            *range(first, middle),
        )
        return eqn if tuple(transpose.params["permutation"]) == swapped else None

    def _product(self, eqn: JaxprEqn, start: Any = None, swap: bool = False) -> Any:
        contracted, batch = eqn.params["dimension_numbers"]
        sides = (1, 0) if swap else (0, 1)
        dimensions: Any = (
            tuple((0, *_shifted(contracted[side])) for side in sides),
            tuple(_shifted(batch[side]) for side in sides),
        )
        precision = eqn.params["precision"]
        left, right = (self._value(eqn.invars[side]) for side in sides)
        if left.size <= right.size:
            left = self._scaled(left)
        else:
            right = self._scaled(right)
        operands = list(map(_kernels.Operand, (left, right), dimensions[0]))
        if _kernels.accepts(eqn) and _kernels.suits(self._model, *operands):
            return _kernels.block_product(operands[0], operands[1], start)
        product = lax.dot_general(
            left,
            right,
            dimensions,
            precision=precision[::-1] if swap and isinstance(precision, tuple) else precision,
            preferred_element_type=_wide(aval_of(eqn.outvars[0]).dtype),
        )
        return product if start is None else start + product

    def _scatter(self, eqn: JaxprEqn, start: Any) -> Any:
        if eqn.primitive.name == "dynamic_update_slice":
            _, update, *corner = eqn.invars
            axes = tuple(range(len(corner)))
            indices = jnp.stack([self._stack(atom) for atom in corner], axis=-1)
            dimensions = lax.ScatterDimensionNumbers(_shifted(axes), (), axes)
            mode = lax.GatherScatterMode.CLIP
        else:
            _, index, update = eqn.invars
            indices, old, mode = (
                self._stack(index),
                eqn.params["dimension_numbers"],
                eqn.params["mode"],
            )
            dimensions = old._replace(
                update_window_dims=_shifted(old.update_window_dims),
                scatter_indices_batching_dims=_shifted(old.scatter_indices_batching_dims),
            )
        updates = self._scaled(widen(self._stack(update)))
        return lax.scatter_add(start, indices, updates, dimensions, mode=mode)

    def _scaled(self, stack: Any) -> Any:
        """Each step's row of `stack`, times that step's scale."""
        if self._sum.scale is None:
            return stack
        scales = self._value(self._sum.scale).astype(stack.dtype)
        return stack * lax.broadcast_in_dim(scales, stack.shape, (0,))

    def _stack(self, atom: Atom) -> Any:
        value = self._value(atom)
        return value if self._step.varies(atom) else lax.broadcast(value, (self._size,))


def _shifted(axes: Any) -> tuple[int, ...]:
    """The same axes once time is put in front."""
    return tuple(axis + 1 for axis in axes)
