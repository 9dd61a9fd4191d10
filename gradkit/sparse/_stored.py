"""What every kind of sparse array has."""

from typing import Any

import numpy as np
from jax import Array

from gradkit.sparse._checks import Shape


class Stored:
    """Some values of a dense array, which is zero elsewhere."""

    _values: Any
    _shape: Shape

    __array_ufunc__ = None  # NumPy then leaves `x @ A` and `x + A` to A's own methods

    @property
    def values(self) -> Array:
        """One number for each entry, or one row for each index, in the order given."""
        return self._values

    @property
    def shape(self) -> Shape:
        """The shape of the dense array."""
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self._values.dtype

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"A {type(self).__name__} does not turn dense by itself. Call its todense()."
        )
