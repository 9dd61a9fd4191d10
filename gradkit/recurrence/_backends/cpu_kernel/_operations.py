"""The instructions for each operation of a statement, with XLA's results in every corner case.

None of them can trap, or is undefined for some operands.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from gradkit.recurrence._backends.cpu_kernel import _math
from gradkit.recurrence._backends.cpu_kernel._llvm import (
    BOOL,
    Function,
    Vector,
    scalar_type,
    select,
)


def apply(op: str, args: Sequence[Vector], dtype: np.dtype) -> Vector:
    """The result, of type `dtype`, of an operation on `args`."""
    if op == "convert":
        return convert(args[0], dtype)
    return args[0].view(dtype) if op == "bitcast" else OPERATIONS[op](*args)


@functools.cache
def measure(
    op: str, dtypes: tuple[np.dtype, ...], dtype: np.dtype, width: int
) -> tuple[float, int]:
    """The time that an operation takes, as in `Function.weight`, and its number of instructions."""
    function = Function()
    apply(op, [Vector(function, "%x", own, width) for own in dtypes], dtype)
    return function.weight, len(function)


def identity(combine: str, dtype: np.dtype) -> float:
    """The value with which a reduction begins."""
    if combine in ("max", "min") and dtype.kind in "iu":
        return getattr(np.iinfo(dtype), "min" if combine == "max" else "max")
    if dtype == BOOL:
        return combine in ("and", "min", "mul")
    return {"mul": 1, "and": -1, "max": -math.inf, "min": math.inf}.get(combine, 0)


def convert(x: Vector, dtype: np.dtype) -> Vector:
    """`lax.convert_element_type`. A float that no integer can hold saturates, and NaN becomes 0."""
    old, sign = x.dtype, "s" if "i" in (x.dtype.kind, dtype.kind) else "u"
    if dtype == BOOL:
        return x.ne(0)
    if old.kind == "f" and dtype.kind != "f":
        result = Vector(x.function, "", dtype, x.width)
        name = f"@llvm.fpto{sign}i.sat.{result.suffix}.{x.suffix}"
        x.function.declarations[name] = f"declare {result.type} {name}({x.type})"
        return x.derive(f"call {result.type} {name}({x.typed})", dtype, 4 * x.width)
    if old.kind != "f" and dtype.kind == "f":
        return x.cast(f"{sign}itofp", dtype)
    if scalar_type(old) == scalar_type(dtype):
        return x.view(dtype)
    wider = old == BOOL or dtype.itemsize > old.itemsize
    if old.kind == "f":
        return x.cast("fpext" if wider else "fptrunc", dtype)
    return x.cast(("sext" if old.kind == "i" else "zext") if wider else "trunc", dtype)


def _extreme(beats: Callable[[Vector, Vector], Vector], x: Vector, y: Vector) -> Vector:
    best = select(beats(x, y), x, y)
    return select(x.ne(x), x, best) if x.dtype.kind == "f" else best


def _safe_divisor(x: Vector, y: Vector) -> Vector:
    """`y`, or 1 where the processor would trap."""
    traps = y.eq(0)
    if x.dtype.kind == "i":
        traps |= x.eq(np.iinfo(x.dtype).min) & y.eq(-1)
    return select(traps, 1, y)


def _divide(x: Vector, y: Vector) -> Vector:
    return x / y if x.dtype.kind == "f" else select(y.eq(0), -1, x / _safe_divisor(x, y))


def _remainder(x: Vector, y: Vector) -> Vector:
    if x.dtype.kind == "f":
        return x.call_libm("fmod", y)
    return select(y.eq(0), x, x % _safe_divisor(x, y))


def _sign(x: Vector) -> Vector:
    return select(x > 0, 1, x if x.dtype.kind == "u" else select(x < 0, -1, x))


def _as(kind: str, x: Vector) -> Vector:
    return x.view(np.dtype(f"{kind}{x.dtype.itemsize}"))


def _shift_within(x: Vector, count: Vector) -> tuple[Vector, Vector]:
    """Whether `count` is less than the number of bits, and the nearest count that is."""
    most, count = 8 * x.dtype.itemsize - 1, _as("u", count)
    fits = count <= most
    return fits, select(fits, count, most)


def shift_left(x: Vector, count: Vector) -> Vector:
    """`lax.shift_left`."""
    fits, count = _shift_within(x, count)
    return select(fits, x << count, 0)


def shift_right_logical(x: Vector, count: Vector) -> Vector:
    """`lax.shift_right_logical`."""
    fits, count = _shift_within(x, count)
    return select(fits, _as("u", x) >> count, 0).view(x.dtype)


def shift_right_arithmetic(x: Vector, count: Vector) -> Vector:
    """`lax.shift_right_arithmetic`."""
    return (_as("i", x) >> _shift_within(x, count)[1]).view(x.dtype)


def is_finite(x: Vector) -> Vector:
    """`lax.is_finite`."""
    return abs(x) < math.inf


_VECTORISED = (
    "asinh atan atan2 atanh cos cosh erf exp exp2 expm1 log log1p logistic pow rsqrt sin sinh sqrt"
    " tan tanh"
)
_LANE_BY_LANE = "acos acosh asin cbrt erfc log2"
OPERATIONS: dict[str, Callable[..., Vector]] = {
    "copy": lambda x: x,
    "select": select,
    "add": lambda x, y: x | y if x.dtype == BOOL else x + y,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": _remainder,
    "neg": operator.neg,
    "abs": abs,
    "sign": _sign,
    "max": partial(_extreme, operator.gt),
    "min": partial(_extreme, operator.lt),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "eq": lambda x, y: x.eq(y),
    "ne": lambda x, y: x.ne(y),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    **{f.__name__: f for f in (shift_left, shift_right_logical, shift_right_arithmetic, is_finite)},
    **{name: operator.methodcaller("call", name) for name in ("ceil", "floor", "rint", "round")},
    **{name: getattr(_math, name) for name in _VECTORISED.split()},
    **{n: operator.methodcaller("call_libm", n) for n in _LANE_BY_LANE.split()},
}
