"""The `Terms` of one equation's result: what makes scattered rows, and what keeps them."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gradkit._core import Leaves, Value, unsharded
from gradkit._jaxpr import aval_of, kinds
from gradkit.sparse._checks import narrowed
from gradkit.sparse._matmul import FEATURES, Entries, spmm, unpack
from gradkit.sparse._ops import unique_rows, wide
from gradkit.sparse._pattern import pattern_of
from gradkit.sparse._row_grad._terms import DENSE, ZERO, Part, Terms

# With as many elements out as in, these leave each where it is in row-major order.
SAME_LAYOUT = (
    kinds.BROADCAST
    | kinds.COPY
    | kinds.PVARY
    | kinds.REDUCE_SUM
    | kinds.RESHAPE
    | kinds.RESHARDS
    | kinds.SQUEEZE
)


def terms_of_result(eqn: JaxprEqn, args: Leaves, terms: list[Terms]) -> Terms:
    """The terms of the first result of an equation that has no program inside to follow."""
    params, out = eqn.params, aval_of(eqn.outvars[0])
    if eqn in kinds.ADDS and all(jnp.shape(arg) == out.shape for arg in args):
        return terms[0] + terms[1]
    if eqn in SAME_LAYOUT and jnp.size(args[0]) == out.size:
        axes = list(params.get("broadcast_dimensions") or params.get("dimensions") or ())
        return terms[0] if eqn in kinds.SQUEEZE or axes == sorted(axes) else DENSE
    if eqn in kinds.CAST:
        return terms[0].scaled(lambda values: lax.convert_element_type(values, out.dtype))
    if eqn in kinds.NEG | kinds.REAL:
        return terms[0].scaled(lax.neg if eqn in kinds.NEG else lax.real)
    if eqn in kinds.MUL | kinds.DIV and not jnp.ndim(args[1]):
        scale = lax.mul if eqn in kinds.MUL else lax.div
        return terms[0].scaled(lambda values: scale(values, _whole(args[1])))
    if eqn in kinds.MUL and not jnp.ndim(args[0]):
        return terms[1].scaled(lambda values: lax.mul(_whole(args[0]), values))
    if eqn in kinds.SELECT and not jnp.ndim(args[0]):
        which = jnp.asarray(_whole(args[0]), jnp.int32)
        return sum((case.only_if(which == k) for k, case in enumerate(terms[1:])), ZERO)
    if eqn in kinds.PSUM and params.get("axis_index_groups") is None:
        return terms[0].mapped(lambda part: _from_all_devices(part, params["axes"]))
    source = next((source for kind, source in _SOURCES.items() if eqn in kind), None)
    if source and (part := source(eqn, list(map(_whole, args)), terms)):
        new = Terms((part,), looked_up=eqn not in kinds.PAD)
        return new + terms[0] if eqn in kinds.SCATTER_ADD else new
    return DENSE


def _whole(x: Value) -> Value:
    """`x` on every device, typed for the mesh in force here. An equation may have its own."""
    mesh, own = jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh
    if not mesh.explicit_axes or own.empty or own == mesh:
        return unsharded(x)
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P()))


def _from_all_devices(part: Part, axes: Sequence[str]) -> Part:
    """A sum over a `shard_map`'s axes joins the parts. Unlike `all_gather`, it stays invariant."""
    for axis in axes:
        own = lax.axis_index(axis) == jnp.arange(lax.axis_size(axis))[:, None]
        placed = jnp.where(own, part.ids, 0), jnp.where(own[..., None], part.values, 0)
        part = Part(part.rows, *lax.psum(placed, axis)).unstacked()
    return part


def _scattered(eqn: JaxprEqn, args: Leaves, _: list[Terms]) -> Part | None:
    """The gradient of a gather that takes all or some of one row for each id."""
    table, indices, updates = args
    dims, mode, shape = eqn.params["dimension_numbers"], eqn.params["mode"], jnp.shape(table)
    if 0 not in dims.scatter_dims_to_operand_dims:
        return None
    if 0 not in dims.inserted_window_dims and updates.shape[dims.update_window_dims[0]] != 1:
        return None
    axis = dims.scatter_dims_to_operand_dims.index(0)
    ids = narrowed(indices[..., axis]).ravel()
    if mode == lax.GatherScatterMode.CLIP:
        ids = jnp.clip(ids, 0, shape[0] - 1)
    plain = dims.update_window_dims == tuple(range(indices.ndim - 1, updates.ndim))
    if not (plain and indices.shape[-1] == 1 and updates.size == len(ids) * math.prod(shape[1:])):
        # The same scatter, into a table of only the rows that it reaches.
        ids, slots = unique_rows(ids, shape[0])
        rows = jnp.zeros((len(ids), *shape[1:]), updates.dtype)
        indices = narrowed(indices).at[..., axis].set(slots.reshape(indices.shape[:-1]))
        mode = mode if mode == lax.GatherScatterMode.CLIP else lax.GatherScatterMode.FILL_OR_DROP
        if rows.size:
            rows = lax.scatter_add(wide(rows), indices, wide(updates), dims, mode=mode)
        updates = rows.astype(updates.dtype)
    return Part(shape[0], ids, updates.reshape(len(ids), math.prod(shape[1:])))


def _placed(eqn: JaxprEqn, args: Leaves, terms: list[Terms]) -> Part | None:
    """The gradient of a slice with a traced start, such as `table[i]`."""
    shape, block, (start, *others) = jnp.shape(args[0]), args[1], args[2:] or [None]
    if terms[0] != ZERO or not shape:
        return None
    rows = jnp.zeros((len(block), *shape[1:]), block.dtype)
    rows = lax.dynamic_update_slice(rows, block, (jnp.zeros_like(start), *others))
    first = jnp.clip(narrowed(jnp.asarray(start)), 0, shape[0] - len(block))
    ids = first + jnp.arange(len(block), dtype=jnp.int32)
    return Part(shape[0], ids, rows.reshape(len(block), math.prod(shape[1:])))


def _padded(eqn: JaxprEqn, args: Leaves, terms: list[Terms]) -> Part | None:
    """The gradient of a fixed slice, such as `table[0]`."""
    out = aval_of(eqn.outvars[0])
    if terms[1] != ZERO or not out.shape:
        return None
    (low, high, gap), *others = eqn.params["padding_config"]
    if low < 0 or high < 0 or not (low or high or gap):
        return None
    rows = lax.pad(args[0], args[1], [(0, 0, 0), *others])
    ids = low + (gap + 1) * jnp.arange(len(rows), dtype=jnp.int32)
    return Part(out.shape[0], ids, rows.reshape(len(rows), math.prod(out.shape[1:])))


def _multiplied(eqn: JaxprEqn, args: Leaves, _: list[Terms]) -> Part | None:
    """The gradient of `A @ table`: the same product, less the rows that have no entry."""
    entries, (values, *_, x) = unpack(args, eqn.params)
    rows, columns = entries.shape
    if any(len(arg) != 1 for arg in args):
        return None
    if entries.pattern is not None:
        row, column = entries.pattern.indices.T
        ids, slots = np.unique(row, return_inverse=True)
        indices = np.stack([slots.astype(np.int32), column], 1)
        short = Entries.of(pattern_of(indices, (len(ids), columns)))
        return Part(rows, jnp.asarray(ids), spmm(short, values, x)[0])
    row, column = entries.row[0], entries.column[0]
    kept, places = unique_rows(jnp.where((column >= 0) & (column < columns), row, rows), rows)
    short = entries._replace(row=places[None], shape=(len(kept), columns))
    return Part(rows, kept, spmm(short, values, x)[0])


def _won(eqn: JaxprEqn, args: Leaves, _: list[Terms]) -> Part | None:
    """The gradient of a maximum over a table's rows: the same, less the rows that are not read."""
    rows = eqn.params["columns"]
    if eqn.params["missing"] != FEATURES or any(len(arg) != 1 for arg in args):
        return None
    kept, places = unique_rows(args[0][0], rows)
    short = eqn.primitive.bind(places[None], *args[1:], missing=FEATURES, columns=len(kept))
    return Part(rows, kept, short[0])


_SOURCES = {
    kinds.SCATTER_ADD: _scattered,
    kinds.DYNAMIC_UPDATE_SLICE: _placed,
    kinds.PAD: _padded,
    kinds.WINNING_TERMS: _won,
    kinds.SPMM | kinds.SPMM_PULLBACK: _multiplied,
}
