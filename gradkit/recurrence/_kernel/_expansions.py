"""Equations that have no statement of their own, written as JAX functions of those that have."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gradkit._core import Leaves
from gradkit._jaxpr import aval_of, kinds, name_of
from gradkit.recurrence._kernel import _complex, _indexing, _linear_algebra

_LONGEST_CUMULATIVE = 32
_LONGEST_SORT = 8


def expansion(eqn: JaxprEqn) -> Callable[..., Leaves] | None:
    """A function from the operands of `eqn` to its results, in simpler equations, or None."""
    avals = [aval_of(atom) for atom in (*eqn.invars, *eqn.outvars)]
    is_complex = any(jnp.issubdtype(aval.dtype, jnp.complexfloating) for aval in avals)
    rules = [_complex.RULES] if is_complex else [_REAL_RULES, _linear_algebra.RULES]
    for table in (_RULES, _indexing.RULES, *rules):
        for kind, rule in table.items():
            if eqn in kind:
                return lambda *args: _listed(rule(eqn, *args))
    return None


def _listed(result: Array | Sequence[Array]) -> Leaves:
    return list(result) if isinstance(result, (list, tuple)) else [result]


def _integer_pow(eqn: JaxprEqn, x: Array) -> Array:
    power, factors, square = abs(eqn.params["y"]), [], x
    while power:
        if power & 1:
            factors.append(square)
        if power := power >> 1:
            square = square * square
    result = reduce(lax.mul, factors) if factors else lax.full_like(x, 1)
    return lax.div(lax.full_like(x, 1), result) if eqn.params["y"] < 0 else result


def _cumulative(eqn: JaxprEqn, x: Array) -> Array:
    axis, direction = eqn.params["axis"], -1 if eqn.params["reverse"] else 1
    _indexing.require(x.shape[axis] <= _LONGEST_CUMULATIVE, eqn, "is too long")
    combine = {"cumsum": lax.add, "cumprod": lax.mul, "cummax": lax.max, "cummin": lax.min}
    totals: list[Array] = []
    for position in range(x.shape[axis])[::direction]:
        entry = lax.slice_in_dim(x, position, position + 1, axis=axis)
        totals.append(combine[name_of(eqn)](totals[-1], entry) if totals else entry)
    return lax.concatenate(totals[::direction], axis)


def _first_extreme(extreme: Callable[..., Array], eqn: JaxprEqn, x: Array) -> Array:
    """`argmax` or `argmin`: the first position of a NaN, or else of the extreme."""
    (axis,) = eqn.params["axes"]
    hits = (x == extreme(x, axis, keepdims=True)) | (x != x)
    positions = lax.broadcasted_iota(np.int32, x.shape, axis)
    first = lax.select(hits, positions, lax.full_like(positions, x.shape[axis])).min(axis)
    return first.astype(eqn.params["index_dtype"])


def _sort(eqn: JaxprEqn, *arrays: Array) -> Leaves:
    """A bubble sort, which is stable. NaN comes last."""
    axis = eqn.params["dimension"]
    short = arrays[0].shape[axis] <= _LONGEST_SORT and eqn.params["num_keys"] == 1
    _indexing.require(short, eqn, "is too long, or has several keys")
    rows = list(zip(*(jnp.unstack(x, axis=axis) for x in arrays), strict=True))
    for end in reversed(range(len(rows))):
        for i in range(end):
            (a, *_), (b, *_) = pair = rows[i : i + 2]
            swap = partial(lax.select, (b < a) | ((a != a) & (b == b)))
            rows[i : i + 2] = tuple(map(swap, *pair[::-1])), tuple(map(swap, *pair))
    return [jnp.stack(column, axis) for column in zip(*rows, strict=True)]


_RULES: dict[kinds.Kind, Callable[..., Array]] = {
    kinds.INTEGER_POW: _integer_pow,
    kinds.SQUARE: lambda eqn, x: x * x,
    kinds.ONE_MINUS_SQUARE: lambda eqn, x: (1 + x) * (1 - x),
    kinds.MULTIPLY_ADD: lambda eqn, x, y, z: x * y + z,
    kinds.POLYNOMIAL: lambda eqn, x, *terms: reduce(
        lambda total, term: total * x + term,
        terms[-2::-1],
        jnp.broadcast_to(terms[-1], aval_of(eqn.outvars[0]).shape),
    ),
    kinds.RUNNING_TOTALS: _cumulative,
    kinds.TILE: lambda eqn, x: reduce(
        lambda x, pair: lax.concatenate([x] * pair[1], pair[0]), enumerate(eqn.params["reps"]), x
    ),
}
_REAL_RULES: dict[kinds.Kind, Callable[..., Array | Leaves]] = {
    kinds.SORT: _sort,
    kinds.CLAMP: lambda eqn, low, x, high: lax.min(lax.max(x, low), high),
    kinds.ARGMAX: partial(_first_extreme, jnp.max),
    kinds.ARGMIN: partial(_first_extreme, jnp.min),
}
