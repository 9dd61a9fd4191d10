"""Find the axes of a loop's operands that `vmap` maps, in a body that is already under `vmap`.

JAX does not record them. But in such a body, an axis that is ever lined up with the rows of the
carry is itself an axis of rows. So axes are followed through the equations, and those that meet in
one axis of a result are put in one class. An axis that meets the rows only inside a primitive that
is not known here is missed.
"""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress

from jax.extend.core import ClosedJaxpr, JaxprEqn

from gradkit._core import Aval, Value
from gradkit._jaxpr import Analysis, Opaque, Solve, kinds
from gradkit.recurrence._result_axes import MixedError, result_axis, shape_of

# For some axes of an array, an axis of an input that each comes from.
Labels = dict[int, Hashable]


def mapped_axes(
    program: ClosedJaxpr, rows: Sequence[int], inputs: range, outputs: range
) -> list[dict[int, int]]:
    """For each input, its axis for each `vmap` that maps it. The outermost `vmap` is number 0.

    Args:
        rows: The size of each `vmap`.
        inputs, outputs: The inputs and outputs whose shapes are known to begin with `rows`.
    """
    args: list[Labels] = [
        {axis: (index, axis) for axis, size in enumerate(shape_of(var)) if size in rows}
        for index, var in enumerate(program.jaxpr.invars)
    ]
    classes = _Classes()
    outs = classes.run(program, args)
    for labels in (*(args[i] for i in inputs), *(outs[i] for i in outputs)):
        for level in labels.keys() & range(len(rows)):
            classes.unite(labels[level], level)
    levels = {classes.find(level): level for level, size in enumerate(rows) if size > 1}
    found = ({axis: classes.find(label) for axis, label in each.items()} for each in args)
    return [{levels[root]: axis for axis, root in each.items() if root in levels} for each in found]


class _Classes(Analysis[Labels]):
    def __init__(self) -> None:
        self._parent: dict[Hashable, Hashable] = {}

    def find(self, label: Hashable) -> Hashable:
        while label in self._parent:
            label = self._parent[label]
        return label

    def unite(self, a: Hashable, b: Hashable) -> None:
        if (a := self.find(a)) != (b := self.find(b)):
            self._parent[a] = b

    def constant(self, value: Value, aval: Aval) -> Labels:
        return {}

    def join(self, facts: Sequence[Labels]) -> Labels:
        joined: Labels = {}
        for axis, label in (item for labels in facts for item in labels.items()):
            self.unite(label, joined.setdefault(axis, label))
        return joined

    def row(self, stack: Labels) -> Labels:
        return {axis - 1: label for axis, label in stack.items() if axis}

    def stacked(self, row: Labels) -> Labels:
        return {axis + 1: label for axis, label in row.items()}

    def equation(self, args: list[Labels]) -> Sequence[Labels]:
        return super().equation(args) if any(args) else [{}] * len(self.eqn.outvars)

    def solve(self, solve: Solve, args: list[Labels]) -> Sequence[Labels]:
        return self.run(solve.solver, solve.solver_inputs(args))

    def opaque(self, opaque: Opaque, args: list[Labels]) -> Sequence[Labels]:
        return [{}] * len(self.eqn.outvars)

    def primitive(self, args: list[Labels]) -> Sequence[Labels]:
        eqn, moved = self.eqn, list[Labels]()
        if not eqn.outvars:
            return []
        after = shape_of(eqn.outvars[0])
        for operand, labels in enumerate(args):
            for axis, label in labels.items():
                new, size = _target(eqn, operand, axis), shape_of(eqn.invars[operand])[axis]
                moved += [{new: label}] if new is not None and after[new:][:1] == (size,) else []
        return [self.join(moved)] * len(eqn.outvars)


def _target(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    """The axis of the results that an axis of an operand becomes."""
    before, after = shape_of(eqn.invars[operand]), shape_of(eqn.outvars[0])
    if eqn in kinds.RESHAPE and eqn.params["dimensions"] is None:
        start = math.prod(before[:axis]), before[axis]
        return next((i for i, n in enumerate(after) if (math.prod(after[:i]), n) == start), None)
    if eqn in kinds.MATRIX_FUNCTIONS:
        return axis if axis < len(before) - 2 else None
    if eqn in kinds.SCATTERS:
        return _scattered(eqn, operand, axis) if operand else axis
    with suppress(MixedError):
        return result_axis(eqn, operand, axis)
    return None


def _scattered(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    numbers = eqn.params["dimension_numbers"]
    if operand == 2:
        if axis in numbers.update_window_dims:
            dropped = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
            windows = [i for i in range(len(shape_of(eqn.outvars[0]))) if i not in dropped]
            return windows[numbers.update_window_dims.index(axis)]
        axis -= sum(other < axis for other in numbers.update_window_dims)
    pairs = zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    return dict(pairs).get(axis)
