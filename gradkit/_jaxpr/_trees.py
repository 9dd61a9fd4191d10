"""Pytree structures, on whose methods JAX's type hints are silent."""

from collections.abc import Iterable
from typing import Any

import jax


def tree_like(like: Any, leaves: Iterable[Any]) -> Any:
    """A pytree with the structure of `like` and these leaves."""
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def same_structure(a: Any, b: Any) -> bool:
    """Whether two pytrees differ in nothing but their leaves."""
    structure: object = jax.tree.structure(a)
    return structure == jax.tree.structure(b)
