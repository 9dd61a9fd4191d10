"""Check and convert the indices, the values and the shape of a sparse tensor."""

import operator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradkit._core import Value

Shape = tuple[int, ...]
# A shape as a user may give it: a sequence or a concrete array of integers.
ShapeLike: TypeAlias = Any

# Indices are int32, and padding lies one past the end of each axis.
MAX_SIZE = 2**31 - 1


def is_traced(value: Value) -> bool:
    """Whether an array, or any item of a nested list, is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def checked_shape(dense_shape: ShapeLike) -> Shape:
    """`dense_shape` as a tuple of Python integers."""
    if is_traced(dense_shape):
        raise TypeError("dense_shape must be known when tracing. Make it static in the jit.")
    try:
        sizes = dense_shape.tolist() if hasattr(dense_shape, "tolist") else dense_shape
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(
            f"dense_shape must be a sequence of integers, but is {dense_shape!r}."
        ) from None
    for axis, size in enumerate(shape):
        if size < 0:
            raise ValueError(f"dense_shape is {shape}, whose axis {axis} has a negative size.")
        check_size(size, f"Axis {axis} of the shape {shape} has size")
    return shape


def check_size(size: int, subject: str) -> None:
    """Refuses a size that int32 cannot index. The error message starts with `subject`."""
    if size > MAX_SIZE:
        raise ValueError(f"{subject} {size}, which is too large: int32 indices reach {MAX_SIZE}.")


def static_integer(value: Any, name: str, least: int | None = None) -> int:
    """`value` as a Python integer. `name` is the subject of an error message."""
    if is_traced(value):
        raise TypeError(f"{name} must be known when tracing. Make it static in the jit.")
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}.") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, but is {number}.")
    return number


def check_optimizer(optimizer: Any, caller: str) -> None:
    """Refuses anything but an optax optimiser."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"{caller} takes an optax optimiser such as optax.adam(1e-3), but got {optimizer!r}."
        )


def integers(value: Value, name: str) -> Any:
    """`value` as an integer array. A concrete one stays in NumPy, so that int64 is not narrowed."""
    try:
        array: Value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if not array.size:
        return array.astype(np.int32)  # an empty list comes out as float
    if jnp.issubdtype(array.dtype, jnp.integer):
        return array
    if array.dtype == object and all(isinstance(item, int) for item in array.flat):
        check_size(max(map(abs, array.flat)), f"{name} holds a number of size")
    example = ""
    if isinstance(array, np.ndarray) and array.dtype.kind == "f":
        at = np.unravel_index(np.argmax(array != np.floor(array)), array.shape)
        example = f": {name}{list(map(int, at))} is {array[at]}"
    raise TypeError(f"{name} must be integers, but has dtype {array.dtype}{example}.")


def checked_indices(indices: Value, shape: Shape, values: Value = None) -> Any:
    """`indices` as an int32 array (nnz, ndim), after checking that concrete ones lie in `shape`.

    If `values` is given, an entry may also be padding: its index equals `shape`, and its value is
    0.
    """
    array = integers(indices, "indices")
    if array.shape == (0,):
        array = array.reshape(0, len(shape))
    if array.ndim != 2 or array.shape[1] != len(shape):
        transposed = array.ndim == 2 and len(array) == len(shape)
        raise ValueError(
            f"indices must have shape (nnz, {len(shape)}), one row per entry of a tensor of shape "
            f"{shape}, but has shape {array.shape}.{' Transpose it.' if transposed else ''}"
        )
    check_size(len(array), "The number of entries is")
    if is_traced(array):
        return narrowed(array)
    outside = (array < 0) | (array >= np.array(shape, np.int64))
    if values is not None and outside.any():
        zero = is_traced(values) or np.asarray(checked_values(values, len(array))) == 0
        outside[(array == np.array(shape)).all(1) & zero] = False
    if outside.any():
        entry, axis = np.argwhere(outside)[0]
        index = array[entry, axis]
        fault = "negative" if index < 0 else f"out of range for size {shape[axis]}"
        like_padding = tuple(array[entry]) == shape
        raise ValueError(
            f"Entry {entry} of indices is {array[entry].tolist()}: index {index} on axis {axis} "
            f"is {fault}. The shape is {shape}, and indices count from 0."
            f"{' Only DynamicTensor takes padding, whose value is 0.' if like_padding else ''}"
        )
    return np.array(array, np.int32, order="C")


def narrowed(indices: Value) -> jax.Array:
    """Converts integers to int32. One that does not fit is clipped, so it stays out of range."""
    if indices.dtype.itemsize > 4:
        indices = jnp.clip(indices, -1 if indices.dtype.kind == "i" else 0, MAX_SIZE)
    return indices.astype(jnp.int32)


def checked_values(values: Value, nnz: int) -> Any:
    """`values` as a JAX or NumPy array (nnz,), in a dtype that JAX will not narrow further."""
    if not isinstance(values, jax.Array):
        values = jnp.asarray(values) if is_traced(values) else _in_jax_dtype(np.asarray(values))
    if values.shape != (nnz,):
        raise ValueError(
            f"values must have shape ({nnz},), one for each of the {nnz} rows of indices, but has "
            f"shape {values.shape}. For a batch of values on one pattern, use jax.vmap."
        )
    return values


def _in_jax_dtype(values: np.ndarray) -> np.ndarray:
    if not (jnp.issubdtype(values.dtype, jnp.number) or values.dtype == bool):
        raise TypeError(f"values must be numbers, but has dtype {values.dtype}.")
    widest = {"g": np.float64, "G": np.complex128}  # in place of long doubles
    dtype = jax.dtypes.canonicalize_dtype(
        widest.get(values.dtype.char, values.dtype.newbyteorder("="))
    )
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype)
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    lost = narrow != values if is_integer else np.isfinite(narrow) != np.isfinite(values)
    if lost.any():
        entry = np.argmax(lost)
        raise ValueError(
            f"Entry {entry} of values is {values.flat[entry]}, which does not fit in {dtype}. "
            "Turn on jax_enable_x64, or scale the values."
        )
    return narrow
