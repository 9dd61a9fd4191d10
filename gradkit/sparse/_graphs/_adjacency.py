"""Self-loops, and normalisation by degree."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradkit._core import wide_dtype
from gradkit.sparse._ops import assembled, cast, dense_operand, numpy_for, operand, positions
from gradkit.sparse._tensor import Tensor


def add_self_loops(graph: Tensor, weight: ArrayLike = 1) -> Any:
    """Appends an edge from each node to itself, which gives A + weight I.

    The other edges keep their order, and the n new ones follow them. A node that has a loop already
    gets a second one.

    Args:
        graph: A sparse matrix (n, n).
        weight: The value of the new edges: a scalar, or one for each node (n,).

    Example:
        >>> print(gk.sparse.add_self_loops(gk.sparse.from_dense([[0, 5], [0, 0]])).values)
        [5 1 1]
    """
    graph = operand(graph, "add_self_loops", 2)
    n, loops = graph.shape[0], dense_operand(weight, "add_self_loops")
    if graph.shape != (n, n) or loops.shape not in ((), (n,)):
        raise ValueError(
            "add_self_loops takes a matrix (n, n) and a weight () or (n,), but got the shapes "
            f"{graph.shape} and {loops.shape}."
        )
    axes, kept = positions(graph)
    join = numpy_for(kept).concatenate
    dtype = jnp.result_type(graph.values, weight if np.isscalar(weight) else loops)
    values = jnp.concatenate([graph.values, jnp.broadcast_to(loops, n)], dtype=dtype)
    axes = [join([axis, np.arange(n)]) for axis in axes]
    return assembled(axes, join([kept, np.ones(n, bool)]), values, graph.shape)


def normalize(graph: Tensor, mode: Literal["symmetric", "row"] = "symmetric") -> Any:
    """Divides the value of each edge by the degrees of its nodes, which are sums of values.

    An edge at a node of degree 0 gets the value 0.

    Args:
        graph: A sparse matrix (m, n).
        mode: "symmetric" divides the entry at (i, j) by the square roots of the sums of row i and
            of column j, as a graph convolution does. A negative sum then gives NaN. "row" divides
            it by the sum of row i.

    Example:
        >>> A = gk.sparse.from_dense([[1.0, 3.0], [0.0, 0.0]])
        >>> print(gk.sparse.normalize(A, "row").values)
        [0.25 0.75]
    """
    graph = operand(graph, "normalize", 2)
    if mode not in ("symmetric", "row"):
        raise ValueError(f'mode must be "symmetric" or "row", but is {mode!r}.')
    dtype = jnp.result_type(graph.values, 1.0)
    out = graph = cast(graph, wide_dtype(dtype))
    for axis in (1,) if mode == "row" else (1, 0):
        degrees = graph.sum(axis, keepdims=True)
        safe = jnp.where(degrees == 0, 1, degrees)
        out /= jnp.where(degrees == 0, jnp.inf, safe if mode == "row" else jnp.sqrt(safe))
    return out.astype(dtype)
