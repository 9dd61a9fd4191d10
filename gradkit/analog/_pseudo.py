"""Train stored parameters through what the hardware makes of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradkit._jaxpr import tree_like
from gradkit.surrogate import straight_through


def pseudo_parameters(view: Callable[..., Array]) -> Callable[..., Any]:
    """Applies `view` to each float leaf of a pytree, and hands the leaf its gradient unchanged.

    The stored values keep full precision, so small updates add up even outside a clamp's range.

    Args:
        view: `view(leaf)`, or `view(key, leaf)` if you pass a key. It keeps the leaf's shape.

    Returns:
        A function `(params, key=None)`. Each leaf gets its own key.

    Example:
        >>> used = gk.analog.pseudo_parameters(lambda w: gk.analog.clamp(w))
        >>> print(used(3.0), jax.grad(used)(3.0))
        1.0 1.0
    """
    if not callable(view):
        raise TypeError(f"pseudo_parameters takes a function, but got {view!r}.")

    def one(key: Array | None, number: int, leaf: Any) -> Any:
        if not jnp.issubdtype(
            getattr(leaf, "dtype", float if type(leaf) is float else int), jnp.inexact
        ):
            return leaf
        return straight_through(
            view if key is None else partial(view, jax.random.fold_in(key, number))
        )(leaf)

    def viewed(params: Any, key: Array | None = None) -> Any:
        return tree_like(params, [one(key, *pair) for pair in enumerate(jax.tree.leaves(params))])

    return viewed
