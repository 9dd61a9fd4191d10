"""Say which axis of an equation's results an axis of one of its operands becomes."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from gradkit._jaxpr import Atom, is_threefry_key, kinds

_SLICES = kinds.DYNAMIC_SLICE | kinds.DYNAMIC_UPDATE_SLICE | kinds.PAD | kinds.SLICE


class MixedError(Exception):
    """One row's entry may reach another row."""


def shape_of(atom: Atom) -> tuple[int, ...]:
    """The shape of a variable or literal. A token has none."""
    return getattr(atom.aval, "shape", ())


def without_axes(axis: int, removed: Sequence[int]) -> int:
    """The number of `axis` once the `removed` axes are gone."""
    if axis in removed:
        raise MixedError
    return axis - sum(other < axis for other in removed)


def result_axis(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    """The axis of the results whose entry i reads only entry i of an operand's `axis`."""
    params = eqn.params
    if eqn in kinds.RANDOM:  # other generators draw all rows from the first row's key
        threefry = any(is_threefry_key(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
        return axis if threefry else None
    if eqn in kinds.ELEMENTWISE | kinds.TAP | kinds.BARRIER:
        return axis if len(eqn.outvars) == 1 else None
    if eqn in _SLICES:
        shifted = eqn in kinds.PAD and any(params["padding_config"][axis])
        return None if shifted else axis  # any other cut would change the axis's length
    if eqn in kinds.BROADCAST:
        return params["broadcast_dimensions"][axis]
    if eqn in kinds.TRANSPOSE:
        return params["permutation"].index(axis)
    if eqn in kinds.SQUEEZE:
        return without_axes(axis, params["dimensions"])
    if eqn in kinds.UNSTACK:
        return without_axes(axis, [params["axis"]])
    if eqn in kinds.STACK:
        return axis + (axis >= params["axis"])
    if eqn in kinds.REDUCTIONS:
        return without_axes(axis, params["axes"])
    if eqn in kinds.CUMULATIVE | kinds.SPLIT | kinds.TOP_K:
        return None if axis == params.get("axis", len(shape_of(eqn.invars[0])) - 1) else axis
    if eqn in kinds.CONCATENATE | kinds.SORT:
        return None if axis == params["dimension"] else axis
    if eqn in kinds.REVERSE:
        return None if axis in params["dimensions"] else axis
    if eqn in kinds.CONV:
        numbers = params["dimension_numbers"]
        plain = (operand, axis, params["batch_group_count"]) == (0, numbers.lhs_spec[0], 1)
        return numbers.out_spec[0] if plain else None
    if eqn in kinds.DOT:
        summed, shared = params["dimension_numbers"]
        if axis in shared[operand]:
            return list(shared[operand]).index(axis)
        first = len(shape_of(eqn.invars[0])) - len(summed[0]) if operand else len(shared[0])
        return first + without_axes(axis, [*summed[operand], *shared[operand]])
    return _gathered_axis(eqn, operand, axis) if eqn in kinds.GATHER else None


def _gathered_axis(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    numbers = eqn.params["dimension_numbers"]
    indexed = [a for a in range(len(shape_of(eqn.outvars[0]))) if a not in numbers.offset_dims]
    if operand:
        return indexed[axis] if axis < len(indexed) else None
    if axis in numbers.operand_batching_dims:
        position = numbers.operand_batching_dims.index(axis)
        return indexed[numbers.start_indices_batching_dims[position]]
    if axis in numbers.start_index_map and eqn.params["slice_sizes"][axis] == 1:
        return None
    dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    return numbers.offset_dims[without_axes(axis, dropped)]
