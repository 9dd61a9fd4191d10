"""The direct solver: a host call that looks up a matrix's factors, or makes them.

Factors have no size that is known when tracing, so they cannot be arrays of the program. They stay
on the host, under a digest of the matrix. Every call is then a pure function of the matrix and b,
which any transform may repeat, reorder or drop, and the backward pass finds what the forward pass
has made.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from itertools import islice

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradkit._core import DType, LockedExecutor, Slot, Value
from gradkit._jaxpr import HostCall
from gradkit.sparse._ops import coordinates
from gradkit.sparse._solve._factors import Factors
from gradkit.sparse._tensor import Tensor, in_range

# Below this distance from a singular matrix, double precision leaves about three digits or fewer.
_DOUBLE_RCOND = 1e-13
_RTOL = 1e-4


class FactorCache:
    """The factors of recent matrices, within a budget of bytes. The last are kept at any size."""

    def __init__(self, budget: int = 2**30, most: int = 4096, recent: int = 4) -> None:
        self._budget, self._most, self._recent = budget, most, recent
        self._held: OrderedDict[Hashable, Factors] = OrderedDict()
        self._spent: set[Hashable] = set()
        self._nbytes = 0

    def get(self, key: Hashable, make: Callable[[], Factors], for_adjoint: bool) -> Factors:
        if key not in self._held:
            # Factors that a backward pass has used are seldom needed again, so a training loop
            # holds no more than those of one step.
            for old in self._spent - set(islice(reversed(self._held), self._recent)):
                self._drop(old)
            self._held[key] = make()
            self._nbytes += self._held[key].nbytes
        self._held.move_to_end(key)
        (self._spent.add if for_adjoint else self._spent.discard)(key)
        while len(self._held) > (1 if self._nbytes > self._budget else self._most):
            self._drop(next(iter(self._held)))
        return self._held[key]

    def _drop(self, key: Hashable) -> None:
        self._nbytes -= self._held.pop(key).nbytes
        self._spent.discard(key)


_cache, _lock = FactorCache(), LockedExecutor()


def direct_solver(
    matrix: Tensor, stored: DType, rtol: float | None, rcond: float | None, throw: bool
) -> Callable[[Array, bool], Array]:
    """A function of b (n, k) and of whether to transpose. `stored` is the values' own dtype."""
    size, pattern = matrix.shape[0], matrix._pattern
    operands = [matrix.values] if pattern is not None else [matrix.values, coordinates(matrix)]
    tolerance = _RTOL if rtol is None else rtol

    def on_host(transposed: bool, b: np.ndarray, values: np.ndarray, *traced: np.ndarray) -> Value:
        if pattern is None:
            valid = in_range(traced[0], (size, size))
            indices, values = traced[0][valid], values[valid]
        else:
            indices = pattern.indices
        if not np.isfinite(values).all():
            return np.full_like(b, np.nan)
        double = np.promote_types(b.dtype, np.float64)
        positions = (size, _digest(indices)) if pattern is None else pattern._key
        key = positions, values.dtype, _digest(values)
        factors = _cache.get(key, lambda: Factors(indices, values.astype(double), size), transposed)
        x, residuals = factors.solve(b.astype(double), transposed)
        finite = np.isfinite(b).all(0)
        distance = factors.distance
        limit = _default_rcond(values, stored, distance) if rcond is None else rcond
        failed = ~(residuals <= tolerance) | (distance < limit)
        if throw and (failed & finite).any():
            raise _failure(transposed, residuals[finite].max(), tolerance, distance, limit)
        return np.where(failed | ~finite, np.nan, x).astype(b.dtype, order="C")

    def solver(b: Array, transposed: bool) -> Array:
        def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
            with np.errstate(all="ignore"):
                return [on_host(transposed, *arrays)]

        return HostCall("sparse.solve", run, [Slot(b.shape, b.dtype)], _lock)(b, *operands)[0]

    return solver


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(array.ravel().view(np.uint8).data).digest()


def _default_rcond(values: np.ndarray, stored: DType, distance: float) -> float:
    """How much rounding may have changed the values, or 0 if that cannot matter at `distance`."""
    if not jnp.issubdtype(stored, jnp.inexact):
        return _DOUBLE_RCOND
    info = jnp.finfo(stored)
    if distance >= max(float(info.eps), _DOUBLE_RCOND):
        return 0.0
    # Numbers that all fit in half of the digits, as small integers do, have not been rounded.
    digits = np.ldexp(np.frexp([values.real, values.imag])[0], (info.nmant + 1) // 2)
    return max(float(info.eps) if (digits % 1).any() else 0.0, _DOUBLE_RCOND)


def _failure(
    transposed: bool, residual: float, rtol: float, distance: float, rcond: float
) -> Exception:
    system = "adjoint system" if transposed else "system"
    if not distance:
        cause = "The matrix is singular: its factorisation has a zero pivot"
    elif distance < rcond:
        cause = (
            f"The matrix is singular to working precision: a relative change of {distance:.1e} in "
            f"its entries can make it so, and rcond is {rcond:.1e}. If the entries are more exact "
            "than that, pass a smaller rcond, or compute them in a wider dtype"
        )
    else:
        cause = f"That is above rtol, {rtol:.1e}, since the matrix is nearly singular"
    return np.linalg.LinAlgError(
        f"sparse.solve failed on the {system}, with a relative residual of {residual:.1e}. {cause}."
    )
