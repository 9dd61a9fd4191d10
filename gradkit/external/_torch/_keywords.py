"""Carry the arrays among a call's keyword arguments as one more input of the op.

An op's keywords are static, but an attention mask may be traced, and a bias differentiated. A
concrete array stays static, since the shape of the result may depend on its values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import numpy as np

from gradkit._core import PyTree, Skeleton, Value, is_inexact, is_key, split_constants
from gradkit.external._host_function import Attributes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Keywords:
    """The keyword arguments that hold arrays. Only those arrays are its leaves."""

    arrays: list[Value]
    skeleton: Skeleton = field(metadata={"static": True})


@dataclass(eq=False)
class Concrete:
    """A keyword argument that holds concrete arrays.

    Attributes:
        narrowed: The same pytree, with NumPy copies of the arrays in JAX's precision.
    """

    given: PyTree
    narrowed: PyTree

    def __hash__(self) -> NoReturn:
        raise TypeError("Arrays have no hash, so nothing is remembered for them.")


def with_concrete(attributes: Attributes) -> Attributes:
    """The keyword arguments, with a `Concrete` for each that holds arrays."""

    def narrowed(x: Any) -> Any:
        if not _is_array(x):
            return x
        x = jax.random.key_data(x) if is_key(x) else x
        return np.array(x, jax.dtypes.canonicalize_dtype(x.dtype) if is_inexact(x) else None)

    return {
        name: Concrete(x, jax.tree.map(narrowed, x)) if _holds(x, _is_array) else x
        for name, x in attributes.items()
    }


def opened(
    attributes: Attributes, convert: Callable[[Any, np.ndarray], object] | None = None
) -> Attributes:
    """The inverse of `with_concrete`, with `convert(given, narrowed)` in place of each array."""

    def value(x: Concrete) -> PyTree:
        if convert is None:
            return x.given
        return jax.tree.map(lambda a, b: convert(a, b) if _is_array(a) else a, x.given, x.narrowed)

    return {name: value(x) if isinstance(x, Concrete) else x for name, x in attributes.items()}


def gathered(
    inputs: Sequence[PyTree], attributes: Attributes, *, only_traced: bool = False
) -> tuple[tuple[PyTree, ...], Attributes]:
    """The same call, with the keywords that hold arrays, or traced ones, as its last input."""
    is_moved = _is_traced if only_traced else _is_array
    moved = {name: x for name, x in attributes.items() if _holds(x, is_moved)}
    if not moved:
        return tuple(inputs), attributes
    keywords = Keywords(*split_constants(moved, [not _is_array(x) for x in jax.tree.leaves(moved)]))
    return (*inputs, keywords), {name: x for name, x in attributes.items() if name not in moved}


def spread(inputs: Sequence[PyTree], attributes: Attributes) -> tuple[Sequence[PyTree], Attributes]:
    """The call as the user wrote it, before it was `gathered`."""
    while inputs and isinstance(last := inputs[-1], Keywords):
        inputs, attributes = inputs[:-1], attributes | last.skeleton.filled(last.arrays)
    return inputs, attributes


def taking_gathered(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fn`, for the arguments of a `gathered` call."""

    def call(*args: PyTree, **kwargs: object) -> PyTree:
        inputs, attributes = spread(args, opened(kwargs))
        return fn(*inputs, **attributes)

    return call


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    )


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _holds(value: object, matches: Callable[[object], bool]) -> bool:
    try:
        return any(map(matches, jax.tree.leaves(value)))
    except (TypeError, ValueError):  # a dict whose keys cannot be sorted
        return False
