"""Find the arrays that a step closes over and that hold one entry for each row of the batch.

An attention mask of shape (B, S) is one; a weight whose side happens to be B is not. An axis holds
rows if its entry b reaches row b of the step's results and no other, so that a padded row's entry
can be replaced without changing any real row. The axis is followed through the step's equations,
and is given up at any that may mix its entries. It need only be followed until it is combined with
the rows of the carry or the input, since a mask requires that those stay apart.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from gradkit._core import Aval, Value
from gradkit._jaxpr import (
    Analysis,
    Opaque,
    While,
    constants_as_inputs,
    kinds,
)
from gradkit.recurrence._result_axes import MixedError, result_axis, shape_of, without_axes
from gradkit.recurrence._traced import TracedStep


class _Place(NamedTuple):
    """Where the rows lie in an array: along `axis`, which a reshape may have merged with others.

    Attributes:
        outer: How many times the axis runs through all rows.
        data: True for the closed-over array's rows, and False for those of the carry or the input.
    """

    axis: int
    outer: int = 1
    data: bool = True


Places = list[_Place | None]


def row_axes(step: TracedStep, rows: Sequence[int]) -> list[int | None]:
    """For each array that `step` closes over, the axis that holds rows, or None.

    `rows` is the shape of one step's mask: (B,), or () if there are no rows.
    """
    jaxpr = step.program.jaxpr
    if not rows or rows[0] == 1:
        return [None] * len(jaxpr.constvars)
    (batch,) = rows
    inputs = [_Place(0, data=False) if shape_of(v)[:1] == (batch,) else None for v in jaxpr.invars]

    program = constants_as_inputs(step.program)

    def holds_rows(index: int, axis: int) -> bool:
        consts = [_Place(axis) if i == index else None for i in range(len(jaxpr.constvars))]
        follower = _Follower(batch)
        try:
            outs = follower.run(program, [*consts, *inputs])
        except MixedError:
            return False
        reached = [(p, var) for p, var in zip(outs, jaxpr.outvars, strict=True) if p and p.data]
        aligned = all(p == _Place(0) and shape_of(var)[0] == batch for p, var in reached)
        return aligned and (follower.combined or bool(reached))

    return [
        next((a for a, n in enumerate(shape_of(var)) if n == batch and holds_rows(index, a)), None)
        for index, var in enumerate(jaxpr.constvars)
    ]


def _agreed(places: Sequence[_Place | None]) -> _Place | None:
    """The data's one place, if any is the data's. Else the rows' place, if all agree on it."""
    data: set[_Place | None] = {place for place in places if place and place.data}
    if len(data) > 1:
        raise MixedError
    found = data or set(places)
    return found.pop() if len(found) == 1 else None


class _Follower(Analysis[_Place | None]):
    """Follows one axis with `batch` rows from a program's inputs to its outputs.

    Attributes:
        combined: Whether the data has met the rows of the carry or the input.
    """

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self.combined = False

    def constant(self, value: Value, aval: Aval) -> None:
        return None

    def join(self, facts: Sequence[_Place | None]) -> _Place | None:
        return _agreed(facts)

    def row(self, stack: _Place | None) -> _Place | None:
        if stack is None or not (stack.data or stack.axis):
            return None
        return stack._replace(axis=without_axes(stack.axis, [0]))

    def stacked(self, row: _Place | None) -> _Place | None:
        return row and row._replace(axis=row.axis + 1)

    def equation(self, args: Places) -> Sequence[_Place | None]:
        return super().equation(args) if any(args) else [None] * len(self.eqn.outvars)

    def while_loop(self, loop: While, args: Places) -> Places:
        # Any row may decide how long the loop runs for all of them.
        return self.opaque(Opaque([loop.test, loop.body]), args)

    def opaque(self, opaque: Opaque, args: Places) -> Places:
        if any(place.data for place in args if place):
            raise MixedError
        return [None] * len(self.eqn.outvars)

    def primitive(self, args: Places) -> Places:
        eqn = self.eqn
        moved = []
        for operand, place in enumerate(args):
            try:
                moved += [self._moved(eqn, operand, place)] if place else []
            except MixedError:
                if place and place.data:
                    raise
        place = _agreed(moved)
        combines = eqn in kinds.ELEMENTWISE | kinds.DOT
        if combines and place and place.data and place._replace(data=False) in moved:
            place, self.combined = place._replace(data=False), True
        return [place] * len(eqn.outvars)

    def _moved(self, eqn: JaxprEqn, operand: int, place: _Place) -> _Place:
        """Where the rows of one operand lie in the results."""
        before, after = shape_of(eqn.invars[operand]), shape_of(eqn.outvars[0])
        if eqn in kinds.RESHAPE and eqn.params["dimensions"] is None:
            reshaped = self._reshaped(math.prod(before[: place.axis]) * place.outer, after)
            return reshaped._replace(data=place.data)
        axis = result_axis(eqn, operand, place.axis)
        if axis is None or axis >= len(after) or after[axis] != before[place.axis]:
            raise MixedError
        return place._replace(axis=axis)

    def _reshaped(self, outer: int, shape: Sequence[int]) -> _Place:
        """The place of rows that the flattened array runs through `outer` times."""
        for axis, size in enumerate(shape):
            if size == 0:
                break
            if size % (outer * self._batch) == 0:
                return _Place(axis, outer)
            if outer % size != 0:
                break
            outer //= size
        raise MixedError
