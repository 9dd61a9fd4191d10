"""Linear systems with a sparse matrix, by a factorisation on the host or by a Krylov method."""

from gradkit.sparse._solve._solve import solve

__all__ = ["solve"]
