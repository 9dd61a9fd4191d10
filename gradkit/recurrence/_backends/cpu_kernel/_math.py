"""Transcendental functions on vectors of float32 or float64, each within a few ulp.

Each reduces its argument to a short interval and sums a Taylor series there. Arguments that would
need a costly reduction, such as the sine of 1e30, go to the C library in a branch that is seldom
taken. Denormal numbers count as zero, as they do in all of XLA's code for a CPU.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from gradkit.recurrence._backends.cpu_kernel._llvm import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Vector,
    select,
)

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910")


def _pieces(number: Fraction, *bits: int) -> list[float]:
    """Floats that add up to `number`. Small integers times the first few, of `bits`, are exact."""
    pieces = []
    for count in bits:
        unit = Fraction(2) ** (math.frexp(number)[1] - count)
        pieces.append(float(number // unit * unit))
        number -= Fraction(pieces[-1])
    return [*pieces, float(number)]


_LN2_PIECES = {FLOAT32: _pieces(_LN2, 15), FLOAT64: _pieces(_LN2, 40)}
_HALF_PI_PIECES = {FLOAT32: _pieces(_HALF_PI, 33), FLOAT64: _pieces(_HALF_PI, 33, 33)}
# Up to here, the number of quarter turns has at most 20 bits.
_LARGEST_ANGLE = 1e6


def _by_type(x: Vector, single: int, double: int) -> int:
    return single if x.dtype == FLOAT32 else double


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The polynomial with these coefficients, lowest first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fma(x, coefficient)
    return total


def _bits(x: Vector) -> Vector:
    return x.view(INT32 if x.dtype == FLOAT32 else INT64)


def _clipped(x: Vector, low: float, high: float) -> Vector:
    """`x` within these bounds. NaN stays NaN."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def _nearest(x: Vector, factor: float) -> tuple[Vector, Vector]:
    """The integer nearest to `x * factor`, as a float and as an integer."""
    magic = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)  # adding it leaves no bits for a fraction
    shifted = x.fma(factor, magic)
    return shifted - magic, _bits(shifted) - _bits(magic)


def _less_multiple(x: Vector, multiple: Vector, pieces: Sequence[float]) -> Vector:
    for piece in pieces:
        x = multiple.fma(-piece, x)
    return x


def _power_of_two(exponent: Vector, dtype: np.dtype) -> Vector:
    info = np.finfo(dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).view(dtype)


def _short_expm1(r: Vector) -> Vector:
    """exp(r) - 1, for |r| <= log(2) / 2."""
    series = _polynomial(r, [1 / math.factorial(n) for n in range(2, _by_type(r, 8, 14))])
    return (r * r).fma(series, r)


def _reduced_expm1(x: Vector) -> tuple[Vector, Vector]:
    """(q, k) with exp(x) = (1 + q) 2^k."""
    multiple, k = _nearest(x, 1 / float(_LN2))
    return _short_expm1(_less_multiple(x, multiple, _LN2_PIECES[x.dtype])), k


def _scaled(q: Vector, k: Vector) -> Vector:
    """(1 + q) 2^k. The power is applied in halves, so that it overflows only if the result does."""
    half = k >> 1
    first = _power_of_two(half, q.dtype)
    return q.fma(first, first) * _power_of_two(k - half, q.dtype)


def exp(x: Vector) -> Vector:
    """e^x."""
    return _scaled(*_reduced_expm1(_clipped(x, _by_type(x, -104, -746), _by_type(x, 89, 710))))


def exp2(x: Vector) -> Vector:
    """2^x."""
    x = _clipped(x, _by_type(x, -150, -1076), _by_type(x, 129, 1025))
    multiple, k = _nearest(x, 1)
    return _scaled(_short_expm1((x - multiple) * float(_LN2)), k)


def expm1(x: Vector) -> Vector:
    """exp(x) - 1."""
    q, k = _reduced_expm1(_clipped(x, -40, _by_type(x, 89, 710)))
    half = _power_of_two(k - 1, x.dtype)
    return select(abs(x) < 2.0**-60, x, q.fma(half, half - 0.5) * 2)


def logistic(x: Vector) -> Vector:
    """1 / (1 + exp(-x))."""
    return 1 / (exp(-x) + 1)


def tanh(x: Vector) -> Vector:
    """e / (e + 2), with e = expm1(2 |x|)."""
    size = abs(x)
    q, k = _reduced_expm1(select(size > 20, 20, size) * 2)
    scale = _power_of_two(k, x.dtype)
    grown = q.fma(scale, scale - 1)
    return (grown / (grown + 2)).call("copysign", x)


def sinh(x: Vector) -> Vector:
    """(e + e / (e + 1)) / 2, with e = expm1(|x|)."""
    size = abs(x)
    grown = expm1(size)
    usual = ((grown + grown / (grown + 1)) * 0.5).call("copysign", x)
    return x.function.rarely(size > _by_type(x, 88, 709), lambda: x.call_libm("sinh"), usual)


def cosh(x: Vector) -> Vector:
    """(exp(x) + exp(-x)) / 2."""
    size = abs(x)
    grown = exp(size)
    usual = grown.fma(0.5, 0.5 / grown)
    return x.function.rarely(size > _by_type(x, 88, 709), lambda: x.call_libm("cosh"), usual)


def _finite_log(x: Vector) -> Vector:
    """With x = (1 + f) 2^k and s = f / (2 + f), this is 2 atanh(s) + k log 2."""
    mantissa = np.finfo(x.dtype).nmant
    k = (_bits(x) - _bits(x.like(math.sqrt(0.5)))) >> mantissa
    f = (_bits(x) - (k << mantissa)).view(x.dtype) - 1
    s = f / (f + 2)
    square = s * s
    series = _polynomial(square, [2 / n for n in range(3, _by_type(x, 11, 23), 2)])
    multiple = (k if x.dtype == FLOAT32 else k.cast("trunc", INT32)).cast("sitofp", x.dtype)
    high, low = _LN2_PIECES[x.dtype]
    return multiple.fma(high, s.fma(square.fma(series, -f), multiple * low) + f)


def _with_log_limits(x: Vector, usual: Vector) -> Vector:
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), usual, special)


def log(x: Vector) -> Vector:
    """The natural logarithm."""
    return _with_log_limits(x, _finite_log(x))


def log1p(x: Vector) -> Vector:
    """The logarithm of 1 + x, corrected to first order for what that sum lost."""
    total = x + 1
    usual = _finite_log(total) + (x - (total - 1)) / total
    return _with_log_limits(total, select(total.eq(1), x, usual))


def atanh(x: Vector) -> Vector:
    """log1p(2 x / (1 - x)) / 2."""
    size = abs(x)
    return (log1p(size * 2 / (1 - size)) * 0.5).call("copysign", x)


def asinh(x: Vector) -> Vector:
    """log1p(x + x^2 / (1 + sqrt(1 + x^2)))."""
    size, square = abs(x), x * x
    usual = log1p(size + square / (sqrt(square + 1) + 1)).call("copysign", x)
    return x.function.rarely(size > 1e18, lambda: x.call_libm("asinh"), usual)


def sqrt(x: Vector) -> Vector:
    """The square root."""
    return x.call("sqrt", weight=10)


def rsqrt(x: Vector) -> Vector:
    """1 / sqrt(x)."""
    return 1 / sqrt(x)


def _widened(x: Vector) -> Vector:
    return x if x.dtype == FLOAT64 else x.cast("fpext", FLOAT64)


def _narrowed(wide: Vector, like: Vector) -> Vector:
    return wide if like.dtype == FLOAT64 else wide.cast("fptrunc", FLOAT32)


def _quarter_turns(x: Vector) -> tuple[Vector, Vector, Vector]:
    """(sin r, cos r, k), where x = r + k pi / 2 and |r| <= pi / 4."""
    wide = _widened(x)
    multiple, k = _nearest(wide, 1 / float(_HALF_PI))
    r = _narrowed(_less_multiple(wide, multiple, _HALF_PI_PIECES[x.dtype]), x)
    square, last = r * r, _by_type(x, 11, 19)
    terms = [(-1) ** (n // 2) / math.factorial(n) for n in range(last)]
    sine = select(r.eq(0), r, (r * square).fma(_polynomial(square, terms[3::2]), r))
    return sine, _polynomial(square, terms[::2]), k if wide is x else k.cast("trunc", INT32)


def _wave(x: Vector, name: str, turns: int) -> Vector:
    sine, cosine, k = _quarter_turns(x)
    k = k + turns
    value = select((k & 1).eq(0), sine, cosine)
    usual = select((k & 2).eq(0), value, -value)
    return x.function.rarely(abs(x) > _LARGEST_ANGLE, lambda: x.call_libm(name), usual)


def sin(x: Vector) -> Vector:
    """The sine."""
    return _wave(x, "sin", 0)


def cos(x: Vector) -> Vector:
    """The cosine."""
    return _wave(x, "cos", 1)


def tan(x: Vector) -> Vector:
    """The tangent."""
    sine, cosine, k = _quarter_turns(x)
    even = (k & 1).eq(0)
    usual = select(even, sine, -cosine) / select(even, cosine, sine)
    return x.function.rarely(abs(x) > _LARGEST_ANGLE, lambda: x.call_libm("tan"), usual)


def atan(x: Vector) -> Vector:
    """The angle is taken from the nearest of 0, pi / 4 and pi / 2."""
    size = abs(x)
    steep, middle = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    above = select(steep, -1, select(middle, size - 1, size))
    t = above / select(steep, size, select(middle, size + 1, 1))
    start = select(steep, math.pi / 2, select(middle, math.pi / 4, x.like(0)))
    square = t * t
    terms = [(-1) ** (n // 2) / n for n in range(3, _by_type(x, 19, 41), 2)]
    return (start + (t * square).fma(_polynomial(square, terms), t)).call("copysign", x)


def atan2(y: Vector, x: Vector) -> Vector:
    """The angle of the point (x, y)."""
    ratio = y / x
    angle = atan(ratio)
    usual = select(x < 0, angle + x.like(math.pi).call("copysign", y), angle)
    return x.function.rarely(
        ratio.ne(ratio) | x.eq(0), lambda: y.call_libm(atan2.__name__, x), usual
    )


def pow(x: Vector, y: Vector) -> Vector:
    """For float32 this is exp(y log x) in float64. For float64 it is the C library's."""
    if x.dtype == FLOAT64:
        return x.call_libm("pow", y)
    size = abs(x)
    usual = _narrowed(exp(_widened(y) * _finite_log(_widened(size))), x)
    ordinary = (x > 0) & (x < math.inf) & (abs(y) < math.inf)
    return x.function.rarely(~ordinary, lambda: x.call_libm("pow", y), usual)


_ERF_RANGE = 4  # beyond it, erf rounds to 1 in float32


@functools.cache
def _erf_coefficients() -> list[float]:
    """erf(x) / x as a polynomial in u = 2 (x / range)^2 - 1, through Chebyshev's points."""

    def ratio(u: np.ndarray) -> np.ndarray:
        return np.array([math.erf(x) / x for x in _ERF_RANGE * np.sqrt((u + 1) / 2)])

    fitted = np.polynomial.Chebyshev.interpolate(ratio, 19)
    return fitted.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()


def erf(x: Vector) -> Vector:
    """For float32 this is a polynomial in float64. For float64 it is the C library's."""
    if x.dtype == FLOAT64:
        return x.call_libm("erf")
    wide = _widened(_clipped(x, -_ERF_RANGE, _ERF_RANGE))
    u = (wide * wide).fma(2 / _ERF_RANGE**2, -1)
    return _narrowed(wide * _polynomial(u, _erf_coefficients()), x)
