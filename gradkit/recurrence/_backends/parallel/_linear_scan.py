"""Solve h[t] = a[t] h[t - 1] + b[t] from a zero state, in a logarithmic number of steps.

The steps are cut into chunks of a few. Each chunk is reduced to one step of the same form, those
steps are solved in the same way, and each chunk then runs from its first state. A state is never
computed from a later step, so a NaN cannot travel back in time.

A product of many coefficients may overflow where no state does, as when they exceed 1 and the state
is zero. An elementwise product therefore keeps its exponent apart, as an integer.
"""

from functools import reduce
from operator import add
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

# Up to this width a product of blocks is written out, so that XLA fuses it.
_WRITTEN_OUT = 3


class Coefficients(Protocol):
    """A pytree with the `a` of some steps. A state has the shape (steps, width, *lanes)."""

    @property
    def chunk(self) -> int:
        """The number of steps to reduce to one."""

    def times(self, state: Array) -> Array:
        """Each step's coefficient times its state."""

    def joined(self) -> "Coefficients":
        """From leaves of shape (steps, chunk, ...), the product over each chunk."""


class Diagonal(NamedTuple):
    """Elementwise coefficients, each of which is `factor * 8 ** exponent`.

    Attributes:
        factor: An array like the state.
        exponent: Integers like the state, or None for zeros.
        third: 2 ** exponent, or the nearest normal number. Three such factors can take any finite
            number to any other.
        linked: False where a step drops its state, even a NaN, as a reset does. None means True.
    """

    factor: Array
    exponent: Array | None = None
    third: Array | None = None
    linked: Array | None = None

    @property
    def chunk(self) -> int:
        return 8

    def times(self, state: Array) -> Array:
        state = self.factor * state
        if self.third is not None:
            state = reduce(_scaled, [self.third] * 3, state)
        return (
            state if self.linked is None else lax.select(self.linked, state, jnp.zeros_like(state))
        )

    def joined(self) -> Self:
        linked = None if self.linked is None else self.linked.all(1)
        if not jnp.issubdtype(self.factor.dtype, jnp.inexact):
            return type(self)(self.factor.prod(1, dtype=self.factor.dtype), linked=linked)
        factors, shifts = _normalised(self.factor)
        factor, shift = _normalised(factors.prod(1))
        shifts = shifts if self.exponent is None else shifts + self.exponent
        exponent = shift + shifts.sum(1, dtype=shift.dtype)
        return type(self)(factor, exponent, _power_of_two(exponent, factor), linked)


def _normalised(x: Array) -> tuple[Array, Array]:
    """`x` exactly, as a factor of about 1/2 to 4 and the exponent of a power of 8."""
    size = jnp.maximum(jnp.abs(x.real), jnp.abs(x.imag))
    info = jnp.finfo(size.dtype)
    biased = lax.bitcast_convert_type(size, f"int{info.bits}") >> info.nmant
    exponent = jnp.clip((biased - info.maxexp + 2) // 3, info.minexp // 3 + 1, -info.minexp // 3)
    return _scaled(x, _power_of_two(-3 * exponent, size)), exponent


def _power_of_two(exponent: Array, like: Array) -> Array:
    """2 ** exponent, or the nearest normal number, in the precision of `like`."""
    info = jnp.finfo(like.dtype)
    biased = jnp.clip(exponent, info.minexp, info.maxexp - 1) + (info.maxexp - 1)
    return lax.bitcast_convert_type(biased << info.nmant, info.dtype)


def _scaled(x: Array, real: Array) -> Array:
    return lax.complex(x.real * real, x.imag * real) if jnp.iscomplexobj(x) else x * real


class Blocks(NamedTuple):
    """A matrix for each lane, as an array (steps, width, width, *lanes)."""

    matrices: Array

    @property
    def chunk(self) -> int:
        return 4

    def times(self, state: Array) -> Array:
        return _matmul(self.matrices, state[:, :, None])[:, :, 0]

    def joined(self) -> Self:
        steps = (self.matrices[:, i] for i in range(self.chunk))
        return type(self)(reduce(lambda earlier, later: _matmul(later, earlier), steps))


def _matmul(a: Array, b: Array) -> Array:
    if a.shape[2] > _WRITTEN_OUT:
        return jnp.einsum("tij...,tjk...->tik...", a, b, precision="highest")
    return reduce(add, (a[:, :, j, None] * b[:, None, j] for j in range(a.shape[2])))


def linear_scan(a: Coefficients, b: Array) -> Array:
    """The state after each step. `b` has the shape of the result, (steps, width, *lanes)."""
    length, chunk = len(b), min(a.chunk, len(b))
    count = -(-length // chunk)

    def in_chunks(x: Array) -> Array:
        # The padding comes after the last step, so its values do not matter.
        x = jnp.pad(x, [(0, count * chunk - length), *[(0, 0)] * (x.ndim - 1)])
        return x.reshape(count, chunk, *x.shape[1:])

    a, b = jax.tree.map(in_chunks, (a, b))
    steps = [jax.tree.map(lambda x, i=i: x[:, i], (a, b)) for i in range(chunk)]

    def run_from(first: Array) -> list[Array]:
        states = [first]
        for factor, term in steps[1:]:
            states.append(factor.times(states[-1]) + term)
        return states

    states = run_from(b[:, 0])
    if count > 1:
        ends = linear_scan(a.joined(), states[-1])
        starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
        states = run_from(steps[0][0].times(starts) + b[:, 0])
    return jnp.stack(states, 1).reshape(count * chunk, *b.shape[2:])[:length]
