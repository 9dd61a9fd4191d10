"""Stop gradients in pytrees that may also hold integers, keys and references."""

import jax
from jax import Array, lax

from gradkit._core import PyTree, is_inexact


def has_gradient(value: Array) -> bool:
    """Whether `value` is a floating-point or complex array."""
    aval = jax.typeof(value)
    return isinstance(aval, jax.core.ShapedArray) and is_inexact(aval)


def constant(tree: PyTree) -> PyTree:
    """`stop_gradient` on the floating-point leaves. It would raise on a reference."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if has_gradient(x) else x, tree)
