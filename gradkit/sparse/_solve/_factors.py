"""Factorise a matrix with SciPy's SuperLU, and tell whether it is singular. This runs on the host.

Rounding seldom leaves a singular matrix an exactly zero pivot, and a small residual proves nothing
if b happens to lie in its range. So two steps of inverse iteration find vectors v and w with
w* A v = v* v. If A is nearly singular they are its near-null vectors, and changing each entry by
the fraction v* v / (|w| |A| |v|) can, to first order, make it singular. That is its `distance`.
"""

from typing import Any

import numpy as np

_REFINEMENTS = 3
_BYTES_PER_INDEX = 4


class Factors:
    """The LU factors of a matrix whose rows and columns have been scaled to a similar size.

    Attributes:
        distance: The relative change of the entries that would make the matrix singular.
        nbytes: Roughly the memory that this object holds.
    """

    def __init__(self, indices: np.ndarray, values: np.ndarray, size: int) -> None:
        from scipy.sparse import csc_array

        self._matrix = matrix = csc_array((values, tuple(indices.T)), (size, size))
        columns = np.repeat(np.arange(size), np.diff(matrix.indptr))
        self._rows = _scales(matrix.indices, matrix.data, size)
        matrix.data *= self._rows[matrix.indices]
        self._columns = _scales(columns, matrix.data, size)
        matrix.data *= self._columns[columns]
        self._lu = _factorised(matrix)
        self.distance = 0.0 if self._lu is None else self._distance()
        entries = matrix.nnz + (0 if self._lu is None else self._lu.nnz)
        self.nbytes = entries * (values.itemsize + _BYTES_PER_INDEX) + 64 * size

    def _distance(self) -> float:
        v = self._lu.solve(np.random.default_rng(0).standard_normal(len(self._rows)))
        v /= np.abs(v).max()
        w = self._lu.solve(v, "H")
        distance = np.vdot(v, v).real / (np.abs(w) @ (abs(self._matrix) @ np.abs(v)))
        return float(np.nan_to_num(distance, nan=0))

    def solve(self, b: np.ndarray, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
        """The solution for b (n, k), and the relative residual (k,) of the scaled system."""
        if self._lu is None:
            return np.full_like(b, np.nan), np.full(b.shape[1], np.inf)
        matrix = self._matrix.T if transposed else self._matrix
        before, after = (self._columns, self._rows) if transposed else (self._rows, self._columns)
        b = b * before[:, None]
        x, rest, sizes = np.zeros_like(b), b, np.abs(b).max(0)
        # Pivots are chosen for sparsity as well as for size, which refinement makes up for.
        for _ in range(_REFINEMENTS):
            x += self._lu.solve(rest, "T" if transposed else "N")
            rest = b - matrix @ x
            left = np.abs(rest).max(0)
            if not (left > 1e-14 * (sizes + np.abs(x).max(0))).any():
                break
        return x * after[:, None], left / np.where(sizes == 0, 1, sizes)


def _scales(lines: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """For each row or column, the power of two that brings its largest value near to 1."""
    largest = np.zeros(size)
    np.maximum.at(largest, lines, np.abs(values))
    return np.ldexp(1.0, -np.frexp(largest)[1].clip(-1000, 1000))


def _factorised(matrix: Any) -> Any:
    """SuperLU's factors, or None if it meets a zero pivot."""
    from scipy.sparse.csgraph import structural_rank
    from scipy.sparse.linalg import splu

    matrix.eliminate_zeros()
    size, diagonal = matrix.shape[0], np.abs(matrix.diagonal())
    # SuperLU is not safe on a pattern that no values could make regular.
    if not diagonal.all() and structural_rank(matrix) < size:
        return None
    options: dict[str, Any] = {}
    if diagonal.min() >= 0.1 and _is_like_a_mesh(matrix):
        # This halves the fill, provided that the pivots can stay on the diagonal. A mesh has few
        # columns that are alike, so narrow panels are quicker too.
        options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0.01}
        options |= {"options": {"SymmetricMode": True}, "panel_size": 6}
    try:
        return splu(matrix, **options)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None


def _is_like_a_mesh(matrix: Any) -> bool:
    """Whether the pattern is about symmetric, with no long column to slow the ordering down."""
    stored = matrix.astype(bool)
    is_short = np.diff(matrix.indptr).max() <= 10 * np.sqrt(matrix.shape[0])
    return bool(is_short and (stored + stored.T).nnz <= 1.1 * matrix.nnz)
