"""`sparse.solve`, which checks its arguments and gives a solver its derivatives.

`lax.custom_linear_solve` differentiates A x = b implicitly: every derivative, of any order, is a
product with A's tangent and one more solve with A or its transpose. So a solver only has to give
right values, or fail, for any right-hand side.
"""

import operator
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from gradkit._core import wide_dtype
from gradkit._jaxpr import alike_on_mesh
from gradkit.sparse._matmul import entries_of, spmm
from gradkit.sparse._ops import dense_operand, operand
from gradkit.sparse._solve._direct import direct_solver
from gradkit.sparse._solve._iterative import KRYLOV_METHODS, Settings, iterative_solver
from gradkit.sparse._tensor import Tensor


def solve(
    matrix: Tensor,
    b: ArrayLike,
    *,
    method: Literal["direct", "cg", "bicgstab", "gmres"] = "direct",
    preconditioner: Literal["jacobi"] | Callable[[Array], Array] | None = "jacobi",
    rtol: float | None = None,
    maxiter: int | None = None,
    restart: int = 30,
    rcond: float | None = None,
    throw: bool = True,
) -> Array:
    """Solves `matrix @ x = b`, and fails if the matrix is singular or the residual stays large.

    The result can be differentiated in both modes and to any order, with respect to the matrix's
    values and to `b`. The solves that a derivative needs are checked in the same way. A NaN or an
    infinity in the matrix or in `b` gives NaN.

    Args:
        matrix: A square sparse matrix (n, n) of either kind. Entries at the same position add.
        b: (n,) or (n, k).
        method: "direct" factorises the matrix on the host, in double precision, and uses the
            factors again for derivatives. The others are JAX's iterative methods, which stay on the
            device. "cg" needs a symmetric, or Hermitian, positive definite matrix.
        preconditioner: For an iterative method, "jacobi" to divide by the diagonal, None, or a
            linear function that takes a vector r (n,) to an approximation of `solve(matrix, r)`.
        rtol: The largest residual to accept, relative to the norm of each column of `b`. The
            default depends on the method and the dtype. An iterative method also holds its estimate
            of the solution's relative error to the square root of this.
        maxiter: The most iterations in each of the up to four passes of an iterative method. The
            default is 10 n + 100, but at most 10,000.
        restart: The number of iterations after which "gmres" restarts.
        rcond: For "direct", the matrix counts as singular if a change of its entries by this
            fraction could make it so. The default is the precision of its dtype. With any method,
            0 turns off every test but that of the residual.
        throw: Whether a failure raises an error. If False, it gives NaN.

    Returns:
        The solution, with the shape of `b`.

    Raises:
        numpy.linalg.LinAlgError: If the solve fails. A compiled program raises JAX's
            `JaxRuntimeError` with the same message, and an exported one gives NaN.

    Example:
        >>> A = gk.sparse.from_dense([[2.0, 1.0], [0.0, 4.0]])
        >>> print(gk.sparse.solve(A, jnp.array([4.0, 8.0])))
        [1. 2.]
    """
    matrix, b = operand(matrix, "solve", 2), dense_operand(b, "solve")
    n = matrix.shape[0]
    if matrix.shape != (n, n):
        raise ValueError(f"solve takes a square matrix, but got shape {matrix.shape}.")
    if b.ndim not in (1, 2) or len(b) != n:
        raise ValueError(
            f"solve: the matrix has shape {matrix.shape}, so b must be ({n},) or ({n}, k), but has "
            f"shape {b.shape}. For a batch of systems, use jax.vmap."
        )
    _check_options(method, preconditioner, rtol, maxiter, restart, rcond)
    dtype = jnp.result_type(matrix.values, b, 1.0)
    if not b.size:
        return b.astype(dtype)
    stored, working = matrix.dtype, wide_dtype(dtype)
    values, columns = alike_on_mesh(matrix.values.astype(working), b.astype(working).reshape(n, -1))
    fixed, entries = matrix.with_values(lax.stop_gradient(values)), entries_of(matrix).alike(values)
    if method == "direct":
        solver = direct_solver(fixed, stored, rtol, rcond, throw)
    else:
        limit = min(10 * n + 100, 10_000)
        tolerance = (1e-12 if jnp.finfo(working).bits == 64 else 1e-6) if rtol is None else rtol
        settings = Settings(
            method, tolerance, rtol is None, maxiter or limit, min(restart, n), throw
        )
        solver = iterative_solver(fixed, preconditioner, settings, 0 if rcond == 0 else limit)
    x = lax.custom_linear_solve(
        lambda x: spmm(entries, values[None], x[None])[0],
        columns,
        solve=lambda _, b: solver(b, False),
        transpose_solve=lambda _, b: solver(b, True),
    )
    return x.reshape(b.shape).astype(dtype)


def _check_options(
    method: Any, preconditioner: Any, rtol: Any, maxiter: Any, restart: Any, rcond: Any
) -> None:
    if method not in (methods := ("direct", *KRYLOV_METHODS)):
        raise ValueError(f"solve: method must be one of {methods}, but is {method!r}.")
    is_default = isinstance(preconditioner, str) and preconditioner == "jacobi"
    if not (is_default or preconditioner is None or callable(preconditioner)):
        raise TypeError(
            f'solve: preconditioner must be "jacobi", None or a function, but is '
            f"{preconditioner!r}. For a matrix M that approximates the inverse, pass "
            "lambda r: M @ r."
        )
    if method == "direct" and (callable(preconditioner) or maxiter is not None):
        raise ValueError(
            f"solve: preconditioner and maxiter are for the methods {tuple(KRYLOV_METHODS)}, but "
            'method is "direct".'
        )
    for name, value in {"rtol": rtol, "rcond": rcond}.items():
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) < 1):
            raise ValueError(
                f"solve: {name} must be a number that is at least 0, below 1 and not traced, but "
                f"is {value!r}."
            )
    if method != "direct" and rcond:
        raise ValueError(f"solve: with method={method!r}, rcond must be None or 0, but is {rcond}.")
    for name, count in {"maxiter": 1 if maxiter is None else maxiter, "restart": restart}.items():
        if not hasattr(count, "__index__") or operator.index(count) < 1:
            raise ValueError(f"solve: {name} must be an integer of at least 1, but is {count!r}.")
