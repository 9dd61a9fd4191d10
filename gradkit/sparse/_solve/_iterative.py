"""JAX's Krylov methods, with the checks that they lack.

They stop on a residual that they update as they go, which drifts away from the true one, and they
do not say whether they converged. Here the true residual is computed after each pass, and a further
pass solves for what is left.

On a singular matrix they converge if b lies in its range, to one of many solutions. So one more
system is solved first, for a random b. About 1 / sqrt(n) of that lies outside the range of a
singular matrix, and no solution can have a smaller residual.

A small residual r can still hide a large error, if the matrix is ill-conditioned. The length of
that probe's solution estimates the norm of the inverse, and so bounds the error by a multiple of
|r|. Where this bound is too large, a further pass measures the error by solving for it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse import linalg

from gradkit._core import Leaves, Value
from gradkit._jaxpr import alike_on_mesh, evaluate, trace
from gradkit.sparse._guard import guard
from gradkit.sparse._matmul import Entries, entries_of, spmm
from gradkit.sparse._ops import without_padding
from gradkit.sparse._tensor import Tensor

KRYLOV_METHODS = {"cg": linalg.cg, "bicgstab": linalg.bicgstab, "gmres": linalg.gmres}
_PASSES = 4
# The default tolerance gives way to rounding errors in the residual, but only up to this.
_LOOSEST = 1e-3

Linear = Callable[[Array], Array]


@dataclass(frozen=True)
class Settings:
    """The options of `solve` that an iterative method reads."""

    method: str
    rtol: float | None
    maxiter: int
    restart: int
    throw: bool


def iterative_solver(
    matrix: Tensor, preconditioner: Any, settings: Settings, probe_iterations: int
) -> Callable[[Array, bool], Array]:
    """A function of b (n, k) and of whether to transpose.

    Args:
        probe_iterations: The fewest to allow the test for a singular matrix, or 0 for no test.
    """
    # The methods square their numbers, which must neither overflow nor underflow.
    values = without_padding(matrix, matrix.values)
    size = _largest(values)
    matrix, n = matrix.with_values(values / size), matrix.shape[0]
    inverses = _preconditioners(matrix, preconditioner, size, settings.method)
    unusable = ~jnp.isfinite(values).all()

    def checked(b: Array, settings: Settings, system: str, given: Array, gain: Value) -> Leaves:
        transposed = system == "adjoint"
        entries = entries_of(matrix).transposed if transposed else entries_of(matrix)
        run = partial(_solve_column, entries, matrix.values, inverses[transposed], settings, gain)
        end = jax.vmap(run, 1)(b)
        failed = ~end.has_converged & given
        if settings.throw:
            numbers = end.residual, end.tolerance, end.error
            failed = guard(_Complaint(settings, system), failed, *numbers)
        return end.x.T, failed | ~given

    gain: Value = 0.0
    if probe_iterations:
        maxiter = max(settings.maxiter, probe_iterations)
        loose = replace(settings, rtol=_probe_tolerance(n), maxiter=maxiter)
        x, failed = checked(_probe(n, values), loose, "probe", ~unusable[None], gain)
        unusable, gain = failed[0], jnp.linalg.norm(x)

    def solver(b: Array, transposed: bool) -> Array:
        given, sizes = jnp.isfinite(b).all(0) & ~unusable, _largest(b)[None]
        x, failed = checked(b / sizes, settings, "adjoint" if transposed else "own", given, gain)
        return jnp.where(failed[None], jnp.nan, x * (sizes / size))

    return solver


def _probe_tolerance(n: int) -> float:
    """A relative residual that leaves out no direction of a random vector (n,)."""
    return 0.03 / math.sqrt(n)


def _probe(n: int, values: Array) -> Array:
    """A fixed column of random numbers."""
    column = jax.random.normal(jax.random.key(0, impl="threefry2x32"), (n, 1), jnp.float32)
    return alike_on_mesh(column.astype(values.dtype), values)[0]


def _largest(x: Array) -> Array:
    """The largest magnitude along the first axis, or 1 in place of 0."""
    largest = jnp.abs(x).max(0, initial=0)
    return jnp.where(largest == 0, 1, largest)


def _preconditioners(matrix: Tensor, given: Any, size: Array, method: str) -> list[Linear | None]:
    """The approximate inverses of the scaled matrix and of its transpose."""
    if given is None:
        return [None, None]
    if not callable(given):
        diagonal = matrix.diagonal()
        return [lambda r: r / jnp.where(diagonal == 0, 1, diagonal)] * 2
    like = jax.typeof(alike_on_mesh(jnp.zeros(matrix.shape[0], matrix.dtype), size)[0])
    program = trace(lambda r: jax.tree.leaves(given(r)), [like])
    if (shapes := [aval.shape for aval in program.out_avals]) != [like.shape]:
        raise ValueError(
            f"solve: preconditioner must take a vector {like.shape} to another, but gave {shapes}."
        )
    consts = lax.stop_gradient(program.consts)  # the solution does not depend on them

    def inverse(r: Array) -> Array:
        return (evaluate(program, [r], consts=consts)[0] * size).astype(r.dtype)

    def transposed(r: Array) -> Array:
        if method == "cg":
            return inverse(r.conj()).conj()
        try:
            return jax.linear_transpose(inverse, r)(r)[0]
        except (AssertionError, NotImplementedError, TypeError, ValueError):
            return inverse(r)  # a worse preconditioner can slow a solve, but not make it wrong

    return [inverse, transposed]


class _Progress(NamedTuple):
    """A solution `x` (n,) after some passes, and its residual `rest` (n,).

    Attributes:
        residual, tolerance: The norm of `rest` relative to that of b, and the limit for it.
        error: An estimate of the relative error of `x`. Its limit is the root of `tolerance`.
    """

    passes: Value
    x: Array
    rest: Array
    residual: Array
    tolerance: Array
    error: Array

    @property
    def has_converged(self) -> Array:
        return (self.residual <= self.tolerance) & (self.error <= jnp.sqrt(self.tolerance))


def _solve_column(
    entries: Entries, values: Array, inverse: Any, settings: Settings, gain: Value, b: Array
) -> _Progress:
    """Solves for b (n,). `gain` is about the norm of the inverse, or 0 if that is unknown."""

    def times(values: Array, x: Array) -> Array:
        return spmm(entries, values[None], x[None, :, None])[0, :, 0]

    norm, thorough = jnp.linalg.norm, _probe_tolerance(len(b))
    eps, length = float(jnp.finfo(b.dtype).eps), jnp.maximum(norm(b), 1)
    rtol = (1e-6 if eps > 1e-10 else 1e-12) if settings.rtol is None else settings.rtol
    method: Any = KRYLOV_METHODS[settings.method]
    options: dict[str, Any] = {"M": inverse, "maxiter": settings.maxiter}
    if settings.method == "gmres":
        restart = min(settings.restart, settings.maxiter)
        options |= {"restart": restart, "maxiter": -(-settings.maxiter // restart)}
        options["solve_method"] = "incremental"

    def one_pass(old: _Progress) -> _Progress:
        # Aiming below the tolerance leaves room for the drift of the method's own residual.
        tol = jnp.minimum(rtol / old.residual / 2, jnp.where(old.passes > 0, thorough, 1))
        scale = old.residual * length
        change = scale * method(partial(times, values), old.rest / scale, tol=tol, **options)[0]
        x = old.x + change
        rest, tolerance = b - times(values, x), jnp.full_like(tol, rtol)
        if settings.rtol is None:
            rounding = eps * norm(times(jnp.abs(values), jnp.abs(x))) / length
            tolerance = jnp.fmax(jnp.minimum(rounding, _LOOSEST), rtol)
        # The change is the error of the old solution, provided that this pass has found it.
        is_found = norm(old.rest - times(values, change)) <= 3 * thorough * scale
        error = jnp.minimum(gain * norm(rest), jnp.where(is_found, norm(change), jnp.inf))
        return _Progress(old.passes + 1, x, rest, norm(rest) / length, tolerance, error / norm(x))

    def goes_on(state: _Progress) -> Array:
        return (state.passes < _PASSES) & ~state.has_converged & jnp.isfinite(state.residual)

    residual = norm(b) / length
    zero = jnp.zeros_like(residual)
    return lax.while_loop(goes_on, one_pass, _Progress(0, 0 * b, b, residual, zero, zero))


@dataclass(frozen=True)
class _Complaint:
    settings: Settings
    system: str

    def __call__(self, residual: float, tolerance: float, error: float) -> Exception:
        method, maxiter = self.settings.method, self.settings.maxiter
        subject = {
            "own": "the system",
            "adjoint": "the adjoint system",
            "probe": "a random right-hand side, which tests for a singular matrix",
        }[self.system]
        needs = ", and cg needs a symmetric positive definite one" if method == "cg" else ""
        skip = " If any one solution will do, pass rcond=0." if self.system == "probe" else ""
        fault = f"above {tolerance:.1e}"
        if residual <= tolerance:
            fault = f"but the relative error may be {error:.1e}, above {tolerance**0.5:.1e}"
        return np.linalg.LinAlgError(
            f"sparse.solve: {method} did not converge on {subject}. The relative residual is "
            f"{residual:.1e}, {fault}, with maxiter={maxiter}. The matrix may be "
            f'singular or ill-conditioned{needs}. Try method="direct", a better preconditioner, '
            f"a larger maxiter, or float64.{skip}"
        )
