"""Arithmetic on complex numbers, in terms of their real and imaginary parts."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gradkit._jaxpr import aval_of, kinds


def _parts(x: Array, eqn: JaxprEqn) -> tuple[Array, Array]:
    """The parts of an operand, in the precision of the equation's result."""
    dtype = jnp.finfo(aval_of(eqn.outvars[0]).dtype).dtype
    return jnp.real(x).astype(dtype), jnp.imag(x).astype(dtype)


def _cast(eqn: JaxprEqn, x: Array) -> Array:
    dtype = aval_of(eqn.outvars[0]).dtype
    if dtype.kind == "b":
        return (x.real != 0) | (x.imag != 0)
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    return lax.complex(*_parts(x, eqn)) if is_complex else x.real.astype(dtype)


def _bilinear(times: Callable[..., Array], eqn: JaxprEqn, x: Array, y: Array) -> Array:
    (a, b), (c, d) = _parts(x, eqn), _parts(y, eqn)
    return lax.complex(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _product(eqn: JaxprEqn, x: Array, y: Array) -> Array:
    numbers, precision = eqn.params["dimension_numbers"], eqn.params["precision"]
    return _bilinear(lambda a, b: lax.dot_general(a, b, numbers, precision), eqn, x, y)


def _divide(eqn: JaxprEqn, x: Array, y: Array) -> Array:
    """Smith's method, which does not overflow needlessly, with C's rules for zero and infinity."""
    a, b, c, d = jnp.broadcast_arrays(*_parts(x, eqn), *_parts(y, eqn))
    swap = abs(c) < abs(d)
    small, large = jnp.where(swap, c, d), jnp.where(swap, d, c)
    ratio = small / large
    scale = small * ratio + large
    real = jnp.where(swap, a * ratio + b, b * ratio + a) / scale
    imag = jnp.where(swap, b * ratio - a, b - a * ratio) / scale

    def direction(part: Array) -> Array:
        return jnp.copysign(jnp.isinf(part).astype(part.dtype), part)

    e, f, g, h = map(direction, (a, b, c, d))
    huge, lost = jnp.copysign(jnp.full_like(c, jnp.inf), c), jnp.isnan(real) & jnp.isnan(imag)
    by_zero = (c == 0) & (d == 0) & ~(jnp.isnan(a) & jnp.isnan(b))
    of_infinity = (jnp.isinf(a) | jnp.isinf(b)) & jnp.isfinite(c) & jnp.isfinite(d)
    by_infinity = (jnp.isinf(c) | jnp.isinf(d)) & jnp.isfinite(a) & jnp.isfinite(b)
    for case, (new_real, new_imag) in [
        (by_infinity, (0 * (a * g + b * h), 0 * (b * g - a * h))),
        (of_infinity, (jnp.inf * (e * c + f * d), jnp.inf * (f * c - e * d))),
        (by_zero, (huge * a, huge * b)),
    ]:
        real, imag = jnp.where(lost & case, new_real, real), jnp.where(lost & case, new_imag, imag)
    return lax.complex(real, imag)


def _modulus(eqn: JaxprEqn, x: Array) -> Array:
    large, small = (pick(abs(x.real), abs(x.imag)) for pick in (lax.max, lax.min))
    size = large * jnp.sqrt(1 + (small / large) ** 2)
    infinite = jnp.isinf(x.real) | jnp.isinf(x.imag)  # which wins over a NaN, as in C's hypot
    return jnp.where(infinite, jnp.inf, jnp.where(large == 0, 0, size))


def _exp(eqn: JaxprEqn, x: Array) -> Array:
    size, root = jnp.exp(x.real), jnp.exp(x.real / 2)
    real, imag = (
        jnp.where(size == jnp.inf, root * wave(x.imag) * root, size * wave(x.imag))
        for wave in (jnp.cos, jnp.sin)
    )
    # As in C, an infinite real part decides the size, whatever the angle is.
    lost = jnp.isinf(x.real) & ~jnp.isfinite(x.imag)
    flat = (x.imag == 0) | (lost & (size == 0))
    return lax.complex(jnp.where(lost, size, real), jnp.where(flat, 0, imag))


RULES: dict[kinds.Kind, Callable[..., Array]] = {
    kinds.CAST: _cast,
    kinds.CONJ: lambda eqn, x: lax.complex(jnp.real(x), -jnp.imag(x)),
    kinds.MUL: lambda eqn, x, y: _bilinear(lax.mul, eqn, x, y),
    kinds.DOT: _product,
    kinds.DIV: _divide,
    kinds.ABS: _modulus,
    kinds.EXP: _exp,
    kinds.EQUAL: lambda eqn, x, y: (x.real == y.real) & (x.imag == y.imag),
    kinds.UNEQUAL: lambda eqn, x, y: (x.real != y.real) | (x.imag != y.imag),
}
