"""JAX's Krylov methods, with the checks that they lack.

They stop on a residual that they update as they go, which drifts away from the true one, and they
do not say whether they converged. Here the true residual is computed after each pass, and a further
pass solves for what is left.

On a singular matrix they converge if b lies in its range, to one of many solutions. So the system
is first solved for a few random b. About 1 / sqrt(n) of each lies outside the range of a singular
matrix, and no solution can have a smaller residual.

A small residual r can still hide a large error, if the matrix is ill-conditioned. The length of
these probes' solutions estimates the norm of the inverse, and so bounds the error by a multiple of
|r|. Where this bound is too large, further passes measure the error by solving for it.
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
_PASSES, _PROBES = 4, 3
# The default tolerance gives way to rounding errors in the residual, but only up to this.
_LOOSEST = 1e-3

Linear = Callable[[Array], Array]


@dataclass(frozen=True)
class Settings:
    """The options of `solve`. With `allows_rounding`, `rtol` may rise to the rounding errors."""

    method: str
    rtol: float
    allows_rounding: bool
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
    entries = [own.alike(values) for own in (entries_of(matrix), entries_of(matrix).transposed)]
    unusable = ~jnp.isfinite(values).all()

    def checked(b: Array, settings: Settings, system: str, given: Array) -> Leaves:
        transposed = system == "adjoint"
        own = entries[transposed], matrix.values, inverses[transposed]
        run = partial(_solve_column, *own, settings, probed)
        end = jax.vmap(run, 1)(b)
        failed = ~end.has_converged(settings.rtol) & given
        if settings.throw:
            numbers = end.residual, end.tolerance, end.error
            failed = guard(_Complaint(settings, system), failed, *numbers)
        return end.x.T, failed | ~given

    probed = 0 * _noise((n, 1), values)
    if probe_iterations:
        maxiter = max(settings.maxiter, probe_iterations)
        loose = replace(settings, rtol=_probe_tolerance(n), allows_rounding=False, maxiter=maxiter)
        probed, failed = checked(_noise((n, _PROBES), values), loose, "probe", ~unusable[None])
        unusable = failed.any()

    def solver(b: Array, transposed: bool) -> Array:
        given, sizes = jnp.isfinite(b).all(0) & ~unusable, _largest(b)[None]
        x, failed = checked(b / sizes, settings, "adjoint" if transposed else "own", given)
        return jnp.where(failed[None], jnp.nan, x * (sizes / size))

    return solver


def _probe_tolerance(n: int) -> float:
    """A relative residual that leaves out no direction of a random vector (n,)."""
    return 0.03 / math.sqrt(n)


def _noise(shape: tuple[int, ...], like: Array) -> Array:
    """Random numbers from 0.5 to 1.5 with random signs, which are the same at every call."""
    numbers = jax.random.uniform(jax.random.key(0, impl="threefry2x32"), shape, jnp.float32, -1, 1)
    numbers += jnp.sign(numbers) / 2
    return alike_on_mesh(numbers.astype(like.dtype), like)[0]


def _largest(x: Array) -> Array:
    """The largest magnitude along the first axis, rounded down to a power of two."""
    largest = jnp.abs(x).max(0, initial=0)
    # Subtracting 1 from the exponent instead fails inside shard_map on jax 0.12.
    return jnp.ldexp(jnp.full_like(largest, 0.5), jnp.frexp(largest)[1])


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
        rounding: (n,), the size of the rounding errors in `rest`.
        residual, tolerance: The norm of `rest` relative to that of b, and the limit for it.
        error: An estimate of the relative error of `x`. Its limit is the root of `rtol`.
    """

    passes: Value
    x: Array
    rest: Array
    rounding: Array
    residual: Array
    tolerance: Array
    error: Array

    def has_converged(self, rtol: float) -> Array:
        return (self.residual <= self.tolerance) & (self.error <= math.sqrt(rtol))


def _solve_column(
    entries: Entries, values: Array, inverse: Any, settings: Settings, probed: Array, b: Array
) -> _Progress:
    """Solves for b (n,). `probed` (n, k) has the solutions for random columns, or zeros."""

    def times(values: Array, x: Array) -> Array:
        return spmm(entries, values[None], x[None, :, None])[0, :, 0]

    norm, thorough = jnp.linalg.norm, _probe_tolerance(len(b))
    eps, length = float(jnp.finfo(b.dtype).eps), jnp.maximum(norm(b), 1)
    rtol = settings.rtol
    method: Any = KRYLOV_METHODS[settings.method]
    options: dict[str, Any] = {"M": inverse, "maxiter": settings.maxiter}
    if settings.method == "gmres":
        restart = min(settings.restart, settings.maxiter)
        options |= {"restart": restart, "maxiter": -(-settings.maxiter // restart)}
        options["solve_method"] = "incremental"

    lengths = norm(probed, axis=0)
    gain, noise = lengths.max(), _noise(b.shape, b)
    # By chance the noise could miss the direction that the inverse stretches most.
    weakest = probed[:, lengths.argmax()] / jnp.where(gain > 0, gain, 1)
    noise += jnp.where(jnp.vdot(weakest, noise).real < 0, -weakest, weakest)

    def one_pass(old: _Progress) -> _Progress:
        # Aiming below the tolerance leaves room for the drift of the method's own residual.
        tol = jnp.minimum(rtol / old.residual / 2, jnp.where(old.passes > 0, thorough, 1))
        # A residual is known only up to its rounding errors. Solving for random ones of that size
        # too, and then for their negatives, shows how much of the solution they leave open.
        share = jnp.where(gain > 0, 0.5 - old.passes % 2, 0)
        target = old.rest + share * old.rounding * noise
        scale = norm(target)
        # Under shard_map, JAX's solvers fail on a default atol that does not vary as the rest does.
        limits = {"tol": tol, "atol": jnp.zeros_like(tol)}
        change = scale * method(partial(times, values), target / scale, **limits, **options)[0]
        x = old.x + change
        rest, tolerance = b - times(values, x), jnp.full_like(tol, rtol)
        rounding = eps * times(jnp.abs(values), jnp.abs(x))
        if settings.allows_rounding:
            tolerance = jnp.fmax(jnp.minimum(norm(rounding) / length, _LOOSEST), rtol)
        bound = gain * (norm(rest) + norm(rounding))
        # The change is the error of the old solution, up to what this pass has left unsolved.
        measured = norm(change) + gain * norm(target - times(values, change))
        # The bound is typically sqrt(n) times the error. A measurement far below that is a fluke.
        measured = jnp.maximum(measured, bound / (100 * math.sqrt(len(b))))
        error = jnp.where(old.passes < 2, bound, jnp.minimum(bound, measured)) / norm(x)
        return _Progress(old.passes + 1, x, rest, rounding, norm(rest) / length, tolerance, error)

    def goes_on(state: _Progress) -> Array:
        return (state.passes < _PASSES) & ~state.has_converged(rtol) & jnp.isfinite(state.residual)

    residual = norm(b) / length
    zero = jnp.zeros_like(residual)
    start = _Progress(0, 0 * b, b, jnp.abs(0 * b), residual, zero, zero)
    return lax.while_loop(goes_on, one_pass, start)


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
            fault = (
                f"but the relative error may be {error:.1e}, above {self.settings.rtol**0.5:.1e}"
            )
        return np.linalg.LinAlgError(
            f"sparse.solve: {method} did not converge on {subject}. The relative residual is "
            f"{residual:.1e}, {fault}, with maxiter={maxiter}. The matrix may be "
            f'singular or ill-conditioned{needs}. Try method="direct", a better preconditioner, '
            f"a larger maxiter, or float64.{skip}"
        )
