"""The two kinds of sparse tensor, and their base class.

The classes hold data only. Their methods call the ops through the table that `_operators.py` fills
in. Pickles name this module and the classes' attributes, so neither may be renamed.
"""

import copy
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike, DTypeLike

from gradkit._core import PyTree, Value
from gradkit.sparse._base import SparseArray
from gradkit.sparse._checks import (
    Shape,
    ShapeLike,
    check_size,
    checked_indices,
    checked_shape,
    checked_values,
    integers,
    is_traced,
)
from gradkit.sparse._pattern import Pattern, pattern_of


class Tensor(SparseArray):
    """A sparse tensor in coordinate (COO) format: a `SparseTensor` or a `DynamicTensor`.

    Use this base class in type annotations and with `isinstance`. To build a tensor, call one of
    the two subclasses or `make_sparse_tensor`. A `RowTensor` is not a `Tensor`.

    A tensor stores `nnz` entries, each with a position and a value. Entries may come in any order,
    and those at the same position add. Tensors support `+`, `-`, `*`, `/`, `@` and indexing, all of
    which can be differentiated with respect to the values.

    Example:
        >>> A = gk.sparse.make_sparse_tensor([[0, 1], [1, 0]], [2.0, 3.0], (2, 2))
        >>> print(isinstance(A, gk.sparse.Tensor), A.nnz, A @ jnp.ones(2))
        True 2 [2. 3.]
    """

    _indices: Value
    _pattern: Pattern | None = None

    @property
    def indices(self) -> Any:
        """The position of each entry, as an int32 array (nnz, ndim) in the order given.

        For a `SparseTensor` this is a read-only NumPy array, also under `jit`.
        """
        return self._indices

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def nnz(self) -> int:
        """The number of stored entries, including repeats, stored zeros and padding."""
        return self._indices.shape[-2]

    @property
    def T(self) -> Self:
        """The tensor with its axes reversed. The values keep their order."""
        return self.transpose()

    def transpose(self, axes: Sequence[int] | None = None) -> Self:
        """Permutes the axes of the tensor. The values keep their order.

        Args:
            axes: The old axes in their new order. By default the axes are reversed.
        """
        return self._operators.transpose(self, axes)

    def reorder(self) -> Self:
        """Sorts the entries into row-major order. Repeats are kept, and padding comes last."""
        return self._operators.reorder(self)

    def coalesce(self) -> Self:
        """Sorts the entries into row-major order, and adds up those at the same position.

        Stored zeros are kept. A `DynamicTensor` keeps its `nnz`, so it ends with more padding.

        Example:
            >>> A = gk.sparse.make_sparse_tensor([[2], [0], [2]], [1, 2, 3], (3,)).coalesce()
            >>> print(A.indices.tolist(), A.values)
            [[0], [2]] [2 4]
        """
        return self._operators.coalesce(self)

    def sum(self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Array:
        """Sums the tensor over some axes, and returns a dense array.

        Args:
            axis: An axis or a sequence of axes. By default all axes are summed.
            keepdims: Whether the summed axes stay in the result, with size 1.
        """
        return self._operators.sum(self, axis, keepdims)

    def mean(self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Array:
        """The dense mean over some axes, which counts the zeros that are not stored.

        The arguments are those of `sum`.
        """
        return self._operators.mean(self, axis, keepdims)

    def max(self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Array:
        """The dense maximum over some axes, which counts the zeros that are not stored.

        The arguments are those of `sum`. Stored elements that tie share the gradient equally.
        """
        return self._operators.extreme(self, axis, keepdims, "max")

    def min(self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Array:
        """The dense minimum over some axes, which counts the zeros that are not stored.

        The arguments are those of `sum`. Stored elements that tie share the gradient equally.
        """
        return self._operators.extreme(self, axis, keepdims, "min")

    def diagonal(self, k: int = 0) -> Array:
        """The elements `A[i, i + k]` of a matrix, as a dense vector."""
        return self._operators.diagonal(self, k)

    def reshape(self, *shape: Any, order: str = "C") -> Self:
        """Gives the tensor another shape with as many elements. The values keep their order.

        Args:
            shape: The sizes, one by one or as a sequence. One of them may be -1.
            order: "C" to number the elements row by row, or "F" to do so column by column.
        """
        return self._operators.reshape(self, shape, order)

    def astype(self, dtype: DTypeLike) -> Self:
        """Casts the values. Repeats are merged first if the cast would change how they add."""
        return self._operators.astype(self, dtype)

    def conj(self) -> Self:
        """The tensor with the complex conjugates of its values."""
        return checked_tensor(self, "A.conj").with_values(self._values.conj())

    def with_values(self, values: ArrayLike) -> Self:
        """Returns a tensor with the same positions and these `values`, of shape (nnz,)."""
        other = copy.copy(self)
        other._values = jnp.asarray(checked_values(values, self.nnz))
        return other

    def todense(self) -> Array:
        """Converts the tensor to a dense array. Entries at the same position add."""
        return self._operators.todense(self)

    def toarray(self) -> Array:
        """SciPy's name for `todense`."""
        return self.todense()

    def to_csr(self) -> tuple[Value, Value, Array]:
        """Converts a matrix to compressed sparse row (CSR) format.

        The entries are sorted by row and then by column, and repeats are kept. The padding of a
        `DynamicTensor` comes last, from `indptr[-1]` on.

        Returns:
            `indptr` (rows + 1,), the column indices (nnz,) and the values (nnz,).
        """
        return self._operators.to_csr(self)

    def to_scipy(self) -> Any:
        """Copies the entries, in order and without padding, to a `scipy.sparse.coo_array`."""
        return self._operators.to_scipy(self)

    def to_bcoo(self) -> Any:
        """Converts the tensor to a `jax.experimental.sparse.BCOO` with the same entries."""
        return self._operators.to_bcoo(self)

    def __getitem__(self, key: Any) -> Any:
        """Indexes the tensor as NumPy would.

        Slices, and for a `SparseTensor` an array on one axis, give a sparse result, and cannot be
        traced. An integer or a vector for every axis picks single elements, as a dense array.
        """
        return self._operators.getitem(self, key)

    def __neg__(self) -> Self:
        """The tensor with its values negated."""
        checked_tensor(self, "-A")
        return self.with_values(-self._values)

    def __abs__(self) -> Self:
        """The absolute value of each element. Repeats are merged first."""
        return self._operators.absolute(self)

    def __pow__(self, p: ArrayLike) -> Self:
        """Raises each stored element to the scalar power `p`. Repeats are merged first."""
        return self._operators.power(self, p)

    def __add__(self, other: Any) -> Any:
        """`A + B` for a tensor of the same shape is sparse. `A + x` for an array is dense."""
        return self._operators.add(self, other, "+")

    def __radd__(self, other: Any) -> Any:
        """`x + A`, which is dense. `0 + A` is `A`, so that Python's `sum` works on tensors."""
        return self._operators.add(self, other, "+", reflected=True)

    def __sub__(self, other: Any) -> Any:
        """`A - B` for a tensor of the same shape is sparse. `A - x` for an array is dense."""
        return self._operators.add(self, other, "-")

    def __rsub__(self, other: Any) -> Any:
        """`x - A`, which is dense. `0 - A` is `-A`."""
        return self._operators.add(self, other, "-", reflected=True)

    def __mul__(self, other: Any) -> Any:
        """The sparse elementwise product with a tensor, or an array that broadcasts to `shape`."""
        return self._operators.multiply(self, other)

    __rmul__ = __mul__

    def __truediv__(self, x: ArrayLike) -> Self:
        """Divides each stored entry by the element of `x`, which broadcasts to `shape`."""
        return self._operators.divide(self, x)

    def __matmul__(self, other: Any) -> Any:
        """The product of an (m, n) matrix and a dense array (n,) or (..., n, k), which is dense.

        The product of two `SparseTensor`s is a `SparseTensor`.
        """
        return self._operators.matmul(self, other)

    def __rmatmul__(self, x: ArrayLike) -> Array:
        """The dense product of an array (..., m) and an (m, n) matrix."""
        return self._operators.rmatmul(x, self)

    def __repr__(self) -> str:
        dtype = getattr(self._values, "dtype", None)
        if dtype is None or not hasattr(self._indices, "shape"):  # after a tree.map
            return f"{type(self).__name__}(shape={self.shape}, values={self._values!r})"
        return f"{type(self).__name__}(shape={self.shape}, nnz={self.nnz}, dtype={dtype})"


@jax.tree_util.register_pytree_with_keys_class
class SparseTensor(Tensor):
    """A sparse tensor whose positions are fixed, so that it can be a trainable parameter.

    Its values are its only pytree leaf. Its gradient is a tensor on the same positions, and no
    optimiser can change the indices. `jit` compiles once for each distinct set of positions.

    Args:
        indices: (nnz, ndim) integers, in any order. They cannot be traced. Entries at the same
            position add.
        values: (nnz,), the value of each entry.
        dense_shape: The shape of the dense array.

    Example:
        >>> A = gk.sparse.SparseTensor([[0, 1], [1, 0]], [2.0, 3.0], (2, 2))
        >>> print(jax.grad(lambda A: (A @ jnp.array([10.0, 20.0])).sum())(A).values)
        [20. 10.]
    """

    def __init__(self, indices: ArrayLike, values: ArrayLike, dense_shape: ShapeLike) -> None:
        if is_traced(indices):
            raise TypeError(
                "A SparseTensor's indices must be known when tracing. For traced ones use "
                "DynamicTensor, or make_sparse_tensor, which chooses."
            )
        self._shape = checked_shape(dense_shape)
        self._pattern = pattern_of(checked_indices(indices, self._shape), self._shape)
        self._indices = self._pattern.indices
        self._values = jnp.asarray(checked_values(values, self.nnz))

    def tree_flatten_with_keys(self) -> Any:
        """For JAX: like `tree_flatten`, with a key beside each leaf."""
        return [(GetAttrKey("values"), self._values)], self._pattern

    def tree_flatten(self) -> Any:
        """For JAX: the values as leaves, and the pattern as static data."""
        return [self._values], self._pattern

    @classmethod
    def tree_unflatten(cls, pattern: Pattern, leaves: PyTree) -> Self:
        """For JAX: rebuilds a tensor from the pattern and the leaves, with no checks."""
        tensor = object.__new__(cls)
        tensor._pattern, tensor._indices, tensor._shape = pattern, pattern.indices, pattern.shape
        (tensor._values,) = leaves
        return tensor


@jax.tree_util.register_pytree_with_keys_class
class DynamicTensor(Tensor):
    """A sparse tensor whose positions may be traced, or change from one batch to the next.

    Its indices and its values are both pytree leaves, so tensors with the same shape and `nnz`
    share a compiled program. An entry whose traced index is out of range or negative is left out of
    every result, and its gradient is zero.

    Args:
        indices: (count, ndim) integers. Concrete ones must lie within the shape, or be padding.
        values: (count,), the value of each entry.
        dense_shape: The shape of the dense array.
        nnz: The number of entries to pad to. A padding entry has the value zero, and its index
            equals `dense_shape`.

    Example:
        >>> A = gk.sparse.DynamicTensor([[0, 1]], [2.0], (2, 2), nnz=3)
        >>> print(A.indices.tolist(), A @ jnp.ones(2))
        [[0, 1], [2, 2], [2, 2]] [2. 0.]
    """

    def __init__(
        self,
        indices: ArrayLike,
        values: ArrayLike,
        dense_shape: ShapeLike,
        *,
        nnz: int | None = None,
    ) -> None:
        self._shape = checked_shape(dense_shape)
        rows = checked_indices(indices, self._shape, values)
        entries = checked_values(values, len(rows))
        if nnz is not None:
            missing = _count_padding(nnz, len(rows))
            rows = _joined(rows, np.tile(np.array(self._shape, np.int32), (missing, 1)))
            entries = _joined(entries, np.zeros(missing, entries.dtype))
        self._indices, self._values = _on_device(rows), _on_device(entries)

    def tree_flatten_with_keys(self) -> Any:
        """For JAX: like `tree_flatten`, with a key beside each leaf."""
        keys = GetAttrKey("indices"), GetAttrKey("values")
        return list(zip(keys, (self._indices, self._values), strict=True)), self._shape

    def tree_flatten(self) -> Any:
        """For JAX: the indices and values as leaves, and the shape as static data."""
        return [self._indices, self._values], self._shape

    @classmethod
    def tree_unflatten(cls, shape: Shape, leaves: PyTree) -> Self:
        """For JAX: rebuilds a tensor from the shape and the leaves, with no checks."""
        tensor = object.__new__(cls)
        tensor._shape, (tensor._indices, tensor._values) = shape, leaves
        return tensor


def _count_padding(nnz: Any, count: int) -> int:
    if is_traced(nnz) or integers(nnz, "nnz").ndim:
        raise TypeError(f"nnz must be one integer that is known when tracing, but is {nnz!r}.")
    check_size(int(nnz), "nnz is")
    if nnz < count:
        raise ValueError(f"nnz is {nnz}, but there are {count} entries. Raise it to hold them all.")
    return int(nnz) - count


def _joined(array: Value, padding: np.ndarray) -> Any:
    # On the host where possible, since JAX would compile for each new count.
    return (jnp if is_traced(array) else np).concatenate([array, padding])


def _on_device(array: Value) -> Array:
    return array if isinstance(array, Array) else jax.device_put(array)


def checked_tensor(tensor: Any, caller: str, ndim: int | None = None) -> Any:
    """Returns `tensor` if it is a single tensor of rank `ndim`. Errors name the `caller`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{caller} takes a SparseTensor or DynamicTensor, but got a {type(tensor).__name__}. "
            "Convert it with sparse.from_dense, from_scipy or from_bcoo."
        )
    if ndim is not None and tensor.ndim != ndim:
        raise ValueError(f"{caller} takes a sparse matrix, but got shape {tensor.shape}.")
    count = np.shape(tensor.values)
    if len(count) != 1 or tensor.indices.shape != (*count, tensor.ndim):
        raise ValueError(
            f"{caller} takes one tensor, but this one has values of shape {count} and indices of "
            f"shape {tensor.indices.shape}. Use jax.vmap on a stack of tensors."
        )
    if not jnp.issubdtype(tensor.indices.dtype, jnp.integer):
        raise TypeError(f"{caller}: the indices have become {tensor.indices.dtype}, not integers.")
    return tensor


def in_range(indices: Value, shape: Shape) -> Any:
    """A mask (nnz,) of the `indices` (nnz, ndim) that lie in `shape`, as padding does not."""
    return ((indices >= 0) & (indices < np.array([shape], np.int32))).all(-1)
