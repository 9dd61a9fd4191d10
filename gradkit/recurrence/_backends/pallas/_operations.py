"""The operations of a statement, in the primitives that both Mosaic GPU and Mosaic TPU have.

A vector is float32 or int32. A boolean is an int32 that is 0 or 1, since neither platform can load,
store or carry a vector of single bits.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from jax import Array, lax

from gradkit.recurrence._kernel import UnsupportedError

BOOL, FLOAT, INT = np.dtype(bool), np.dtype(np.float32), np.dtype(np.int32)

Operation = Callable[..., Array]


def vector_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of the vectors that hold a tensor's entries."""
    if dtype not in (BOOL, FLOAT, INT):
        raise UnsupportedError(f"it has values of type {dtype}")
    return INT if dtype == BOOL else dtype


def operation(op: str, operands: Sequence[np.dtype], result: np.dtype) -> Operation:
    """The function for an operation on vectors. It raises `UnsupportedError` if there is none."""
    if op == "convert":
        return _conversion(operands[0], result)
    own = {BOOL: _ON_FLAGS, FLOAT: _ON_FLOATS, INT: _ON_INTEGERS}[operands[-1]]
    if (found := (_ON_ANY | own).get(op)) is None:
        use = ", which a complex division needs" if op == "bitcast" else ""
        raise UnsupportedError(f"Pallas has no {op} of {operands[-1]}{use}")
    return found


def _conversion(old: np.dtype, new: np.dtype) -> Operation:
    if new == BOOL:
        return lambda x: _flag(lax.ne, x, _full(x, 0))
    if old == FLOAT:  # Mosaic leaves it open what becomes of a number that is out of range
        raise UnsupportedError("Pallas has no safe cast from float32 to int32")
    return partial(lax.convert_element_type, new_dtype=new)


def _full(like: Array, value: float, dtype: np.dtype | None = None) -> Array:
    return lax.full(like.shape, value, dtype or like.dtype)


def _flag(compare: Operation, x: Array, y: Array) -> Array:
    return lax.select(compare(x, y), _full(x, 1, INT), _full(x, 0, INT))


def _sign(x: Array) -> Array:
    return lax.select(x > 0, _full(x, 1), lax.select(x < 0, _full(x, -1), x))


def _rint(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _floor(x: Array) -> Array:
    return lax.select(_rint(x) > x, _rint(x) - 1, _rint(x))


def _ceil(x: Array) -> Array:
    return -_floor(-x)


def _is_finite(x: Array) -> Array:
    return _flag(lax.lt, lax.abs(x), _full(x, np.inf))


def _log1p(x: Array) -> Array:
    """Near zero, by the series of 2 atanh(x / (2 + x)), since 1 + x would lose digits."""
    ratio = x / (x + 2)
    square = ratio * ratio
    series = 2 * ratio * (1 + square * (1 / 3 + square * (1 / 5 + square / 7)))
    return lax.select(lax.abs(x) < 0.25, series, lax.log(x + 1))


def _expm1(x: Array) -> Array:
    """Near zero, by way of tanh(x / 2), in which nothing cancels."""
    return lax.select(lax.abs(x) < 0.5, lax.tanh(x / 2) * (lax.exp(x) + 1), lax.exp(x) - 1)


_ON_ANY: dict[str, Operation] = {
    "copy": lambda x: x,
    "select": lambda flag, x, y: lax.select(flag != 0, x, y),
    "max": lax.max,
    "min": lax.min,
    "mul": lax.mul,
    **{name: partial(_flag, getattr(lax, name)) for name in "eq ge gt le lt ne".split()},
}
_BITWISE: dict[str, Operation] = {
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
}
_SIGNED = {"sign": _sign, **{name: getattr(lax, name) for name in "abs add neg sub".split()}}
_ON_FLAGS: dict[str, Operation] = _BITWISE | {"add": lax.bitwise_or, "not": lambda x: x ^ 1}
_ON_INTEGERS: dict[str, Operation] = _BITWISE | _SIGNED | {"not": lambda x: x ^ -1}
_ON_FLOATS: dict[str, Operation] = _SIGNED | {
    **{fn.__name__[1:]: fn for fn in (_ceil, _expm1, _floor, _is_finite, _log1p, _rint)},
    **{name: getattr(lax, name) for name in "cos div exp exp2 log".split()},
    **{name: getattr(lax, name) for name in "logistic rsqrt sin sqrt tanh".split()},
}
