"""Run an equation on small concrete arrays in NumPy, where that gives what XLA would.

JAX compiles each primitive once for each shape that it runs on. A simulator has hundreds of them,
and most only move or compare a few numbers.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from gradkit._core import Aval, Leaves, Value
from gradkit._jaxpr._compat import kinds
from gradkit._jaxpr._compat.conventions import name_of
from gradkit._jaxpr._evaluate import bind

# Larger arrays are left on their device.
_MOST_ELEMENTS = 1 << 14


def _broadcast(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _reshape(x: np.ndarray, new_sizes: Any, dimensions: Any, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray | None:
    return np.where(which, cases[-1], cases[0]) if which.dtype == bool else None


def _pad(x: np.ndarray, value: np.ndarray, padding_config: Any) -> np.ndarray | None:
    if not x.ndim or any(low < 0 or high < 0 or inner for low, high, inner in padding_config):
        return None
    return np.pad(x, [widths[:2] for widths in padding_config], constant_values=value)


def _convert(x: np.ndarray, new_dtype: Any, **_: Any) -> np.ndarray | None:
    return x.astype(new_dtype) if x.dtype in (new_dtype, bool) else None


def _gather(x: np.ndarray, indices: np.ndarray, **params: Any) -> np.ndarray | None:
    """Takes whole rows, if all are in range."""
    numbers, rows = params["dimension_numbers"], indices.ndim - 1
    takes_rows = (
        (numbers.collapsed_slice_dims, numbers.start_index_map) == ((0,), (0,))
        and tuple(params["slice_sizes"]) == (1, *x.shape[1:])
        and numbers.offset_dims == tuple(range(rows, rows + x.ndim - 1))
        and ((indices >= 0) & (indices < len(x))).all()
    )
    return x[indices[..., 0]] if takes_rows else None


def _exact(function: Callable[..., Any]) -> Callable[..., np.ndarray | None]:
    """An operation that IEEE 754 defines. XLA differs only in taking subnormal numbers for 0."""

    def is_plain(x: np.ndarray) -> bool:
        if x.dtype not in (np.float32, np.float64):
            return x.dtype.kind in "biu"
        return not x[np.abs(x) < np.finfo(x.dtype).smallest_normal].any()

    def run(*args: np.ndarray, out_dtype: Any = None) -> np.ndarray | None:
        if out_dtype is not None or not all(map(is_plain, args)):
            return None
        with np.errstate(all="ignore"):
            out = np.asarray(function(*args))
        return out if is_plain(out) else None

    return run


# Each takes the operands and the parameters, and returns None for a case that it leaves to JAX.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": _exact(np.abs),
    "add": _exact(np.add),
    "add_any": _exact(np.add),
    "and": _exact(np.bitwise_and),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "convert_element_type": _convert,
    "eq": _exact(np.equal),
    "gather": _gather,
    "ge": _exact(np.greater_equal),
    "gt": _exact(np.greater),
    "is_finite": np.isfinite,
    "le": _exact(np.less_equal),
    "lt": _exact(np.less),
    "mul": _exact(np.multiply),
    "ne": _exact(np.not_equal),
    "neg": _exact(np.negative),
    "not": _exact(np.invert),
    "or": _exact(np.bitwise_or),
    "pad": _pad,
    "reduce_and": lambda x, axes, **_: x.all(tuple(axes)) if x.dtype == bool else None,
    "reshape": _reshape,
    "select_n": _select,
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "stop_gradient": lambda x: x,
    "sub": _exact(np.subtract),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


def fits_numpy(aval: Aval) -> bool:
    """Whether a NumPy array can stand for a value of this type, which has no explicit sharding."""
    plain = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.dtype, np.dtype)
    return plain and aval.sharding.mesh.empty


def bind_concrete(eqn: JaxprEqn, args: Leaves) -> list[Value]:
    """`bind` outside any transform. A result may be a NumPy array."""
    function = _FUNCTIONS.get(name_of(eqn))
    avals: list[Aval] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if function and all(fits_numpy(aval) and aval.size <= _MOST_ELEMENTS for aval in avals):
        pairs = zip(args, avals, strict=False)
        arrays = [np.asarray(x, getattr(x, "dtype", aval.dtype)) for x, aval in pairs]
        if (out := function(*arrays, **eqn.params)) is not None:
            return list(map(np.asarray, out if eqn.primitive.multiple_results else [out]))
    if eqn not in kinds.PURE:  # another library's primitive may call the methods of a JAX array
        args = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in args]
    return bind(eqn, args)
