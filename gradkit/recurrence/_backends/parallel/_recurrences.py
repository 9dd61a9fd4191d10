"""Cut a stage's carry into recurrences, and find which entries of each one depend on each other.

A recurrence is a set of the carry's leaves that all depend on each other. To the later ones, its
states are inputs. Its lanes are the axes along which no entry reads another, such as the batch. The
entries of one lane are its block, which has a single entry if the recurrence is elementwise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from gradkit._core import Leaves, is_inexact
from gradkit._jaxpr import Atom, aval_of, kinds, variables
from gradkit.recurrence._backends.parallel._affine import nonlinearity
from gradkit.recurrence._result_axes import MixedError, result_axis, shape_of
from gradkit.recurrence._schedule import Cycles, StepGraph


@dataclass(frozen=True)
class Recurrence:
    """Leaves of the carry that depend on each other.

    Attributes:
        step: The graph of the step.
        places: The places of the leaves in the carry.
        eqns: The equations between those leaves and their next values.
    """

    step: StepGraph
    places: list[int]
    eqns: list[JaxprEqn]

    @property
    def state(self) -> list[Var]:
        """The leaves before a step."""
        return [self.step.carry[place] for place in self.places]

    @property
    def next_state(self) -> list[Atom]:
        """The leaves after a step."""
        return [self.step.next_carry[place] for place in self.places]

    @property
    def is_cyclic(self) -> bool:
        """False for a leaf that only delays some other value by one step."""
        return bool(self.eqns) or not set(self.state).isdisjoint(variables(self.next_state))

    @property
    def is_inexact(self) -> bool:
        """Whether some leaf is floating-point or complex."""
        return any(is_inexact(var.aval) for var in self.state)

    @cached_property
    def nonlinearity(self) -> str | None:
        """What the step does that is not affine in these leaves, or None."""
        return nonlinearity(self.eqns, self.state)

    @cached_property
    def lanes(self) -> list[list[int]]:
        """For each leaf, its axes that are lanes, in an order that all leaves share."""
        long = (axis for axis, size in enumerate(shape_of(self.state[0])) if size > 1)
        found = list(filter(None, map(self._follow, long)))
        return [[axes[var] for axes in found] for var in self.state]

    @cached_property
    def in_parts(self) -> bool:
        """Whether complex entries count as two real ones, as the step is not complex-linear."""
        values = [*self.state, *(var for eqn in self.eqns for var in eqn.outvars)]
        kinds_of = {getattr(aval_of(var).dtype, "kind", "") for var in values}
        conjugates = any(eqn in kinds.CONJ for eqn in self.eqns)
        return bool(len(kinds_of) > 1 or conjugates or self.nonlinearity)

    @property
    def width(self) -> int:
        """The number of entries in a block."""
        lanes = math.prod(shape_of(self.state[0])[axis] for axis in self.lanes[0])
        return sum(aval_of(var).size * self._parts(var) for var in self.state) // lanes

    def pack(self, leaves: Sequence[Array]) -> Array:
        """One step's leaves as an array (width, *lanes)."""
        blocks = []
        for var, leaf, lanes in zip(self.state, map(jnp.asarray, leaves), self.lanes, strict=True):
            leaf = jnp.moveaxis(leaf, lanes, range(-len(lanes), 0))
            leaf = leaf.reshape(-1, *leaf.shape[leaf.ndim - len(lanes) :])
            blocks += [leaf.real, leaf.imag] if self._parts(var) == 2 else [leaf]
        return jnp.concatenate(blocks)

    def unpack(self, packed: Array) -> Leaves:
        """The inverse of `pack`."""
        leaves, start = [], 0
        for var, lanes in zip(self.state, self.lanes, strict=True):
            own = [size for axis, size in enumerate(shape_of(var)) if axis not in lanes]
            end = start + self._parts(var) * math.prod(own)
            leaf, start = packed[start:end], end
            leaf = lax.complex(*jnp.split(leaf, 2)) if self._parts(var) == 2 else leaf
            leaf = leaf.reshape((*own, *packed.shape[1:]))
            leaves.append(jnp.moveaxis(leaf, range(-len(lanes), 0), lanes))
        return leaves

    def _parts(self, var: Var) -> int:
        return 2 if self.in_parts and jnp.iscomplexobj(np.zeros((), aval_of(var).dtype)) else 1

    def _follow(self, axis: int) -> dict[Var, int] | None:
        """The axis of each value that the first leaf's `axis` becomes, if it is one of lanes."""
        axes, size = {self.state[0]: axis}, shape_of(self.state[0])[axis]

        def agrees(var: Var, own: int | None) -> bool:
            whole = own is not None and shape_of(var)[own : own + 1] == (size,)
            return whole and own is not None and axes.setdefault(var, own) == own

        known = 0
        while known < len(axes):
            known = len(axes)
            for eqn in self.eqns:
                for i, atom in enumerate(eqn.invars):
                    if isinstance(atom, Var) and atom in axes:
                        own = _lane_axis(eqn, i, axes[atom])
                        if not all(agrees(var, own) for var in eqn.outvars):
                            return None
            for var, new in zip(self.state, self.next_state, strict=True):
                if isinstance(new, Var) and new in axes and not agrees(var, axes[new]):
                    return None
        return axes


def recurrences(step: StepGraph, carry: Sequence[int]) -> list[Recurrence]:
    """The recurrences at these places in the carry. Each comes after those that it reads."""
    cycles = Cycles(step, carry, [step.next_carry[place] for place in carry])
    found = []
    for group in TopologicalSorter(cycles.groups_before()).static_order():
        if places := sorted(node for node in cycles.members[group] if isinstance(node, int)):
            eqns = [eqn for eqn in cycles.eqns if cycles.group[eqn] == group]
            found.append(Recurrence(step, places, eqns))
    return found


def _lane_axis(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    """`result_axis`, for reshapes and scatters too, and with None for an axis that is summed."""
    if eqn in kinds.RESHAPE and eqn.params["dimensions"] is None:
        old, new = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
        starts = ((math.prod(new[:own]), size) for own, size in enumerate(new))
        wanted = math.prod(old[:axis]), old[axis]
        return next((own for own, start in enumerate(starts) if start == wanted), None)
    if eqn in kinds.SCATTERS and operand != 1:
        numbers = eqn.params["dimension_numbers"]
        indexed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        windows = [own for own in range(len(shape_of(eqn.invars[0]))) if own not in indexed]
        # Each entry of the first operand stays where it is, or is replaced.
        return (
            dict(zip(numbers.update_window_dims, windows, strict=True)).get(axis)
            if operand
            else axis
        )
    try:
        return result_axis(eqn, operand, axis)
    except MixedError:
        return None
