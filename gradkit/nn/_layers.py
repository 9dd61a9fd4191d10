"""Affine, embedding and dropout layers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from gradkit._core import PyTree, Value, cast_like
from gradkit.nn._checks import check_indices, check_sizes, check_width, past_the_end
from gradkit.rules import op
from gradkit.sparse import Tensor, sampled_matmul

Params = dict[str, Array]


def affine_init(key: Array, n_in: int, n_out: int, *, dtype: DTypeLike = float) -> Params:
    """Returns {"w": (n_in, n_out) uniform in +-sqrt(3 / n_in), "b": (n_out,) zeros}."""
    check_sizes(n_in=n_in, n_out=n_out)
    limit = math.sqrt(3 / n_in)
    w = jax.random.uniform(key, (n_in, n_out), dtype, -limit, limit)
    return {"w": w, "b": jnp.zeros(n_out, dtype)}


def add_bias(x: Array, b: Array) -> Array:
    """x + b along the last axis, also where implicit rank promotion is forbidden."""
    return x + jax.lax.broadcast_to_rank(b, x.ndim)


@op(name="nn.affine")
def affine(params: Params, x: Array) -> Array:
    """x @ w + b, for x of shape (..., n_in). The weight w, or x, may be a sparse matrix.

    Example:
        >>> params = gk.nn.affine_init(jax.random.key(0), 3, 2)
        >>> gk.nn.affine(params, jnp.ones((5, 3))).shape
        (5, 2)
    """
    if not hasattr(params, "keys") or set(params) != {"w", "b"}:
        raise TypeError(
            f"affine: params must hold just 'w' and 'b', but is {jax.tree.structure(params)}."
        )
    w, b = params["w"], params["b"]
    check_width("affine", "x", x, w)
    if b.shape != w.shape[1:]:
        raise ValueError(f"affine: b has shape {b.shape}, but w of {w.shape} needs {w.shape[1:]}.")
    return add_bias(_product(x, w), b)


def _product(x: Value, w: Value) -> Array:
    return (x.todense() if isinstance(x, Tensor) and isinstance(w, Tensor) else x) @ w


@affine.def_bprop
def _affine_bprop(params: Params, x: Array, out: Array, dout: Array) -> tuple[Params, Array]:
    rows = tuple(range(x.ndim - 1))
    w, inputs, douts = params["w"], _as_matrix(x), _as_matrix(dout)
    grads = {"w": _gradient(w, inputs.T, douts), "b": cast_like(dout.sum(rows), params["b"])}
    d_params = jax.tree.map_with_path(
        lambda path, _: grads[path[0].key], params, is_leaf=lambda p: isinstance(p, Tensor)
    )
    return d_params, _gradient(x, douts, w.T)


def _as_matrix(x: Value) -> Value:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _gradient(operand: Value, left: Value, right: Value) -> Value:
    """`left @ right` as the cotangent of a dense or sparse operand."""
    if not isinstance(operand, Tensor):
        return cast_like(_product(left, right), operand).reshape(operand.shape)
    left, right = (x.todense() if isinstance(x, Tensor) else x for x in (left, right))
    values = sampled_matmul(_as_matrix(operand), left, right).values
    return operand.with_values(cast_like(values, operand.values))


@affine.def_jvp
def _affine_jvp(inputs: PyTree, tangents: PyTree, out: Array) -> Array:
    (params, x), (d_params, dx) = inputs, tangents
    w, dw, dx = params["w"], _tangent(params["w"], d_params["w"]), _tangent(x, dx)
    return add_bias(_product(dx, w) + _product(x, dw), d_params["b"])


def _tangent(operand: Value, tangent: Value) -> Value:
    """A tangent that can be multiplied. That of a `DynamicTensor` comes without its indices."""
    return operand.with_values(tangent.values) if isinstance(operand, Tensor) else tangent


def embedding_init(key: Array, n_ids: int, n_out: int, *, dtype: DTypeLike = float) -> Array:
    """Returns a (n_ids, n_out) table drawn from the standard normal distribution."""
    check_sizes(n_ids=n_ids, n_out=n_out)
    return jax.random.normal(key, (n_ids, n_out), dtype)


def embedding(table: Array, ids: ArrayLike) -> Array:
    """The rows of `table` (n_ids, n_out) at the integers `ids` (...), as (..., n_out).

    An id outside the table, even a negative one, is an error if known and gives NaN if traced.
    """
    table = jnp.asarray(table)
    if table.ndim != 2:
        raise ValueError(f"embedding: table must be (n_ids, n_out), but has shape {table.shape}.")
    check_indices("embedding: ids", ids, len(table))
    return table.at[past_the_end(ids, len(table))].get(mode="fill")


def dropout(key: Array, x: ArrayLike | Tensor, rate: ArrayLike) -> Any:
    """Zeroes each entry with probability `rate`, and divides the others by 1 - rate.

    Pass a rate of 0 to evaluate. A traced rate outside [0, 1] gives NaN. A sparse tensor keeps its
    pattern, and each of its stored entries is dropped on its own.
    """
    if isinstance(x, Tensor):
        return x.with_values(dropout(key, x.values, rate))
    x = jnp.asarray(x)
    if not isinstance(rate, jax.core.Tracer):
        known = np.asarray(rate)
        if known.ndim or not 0 <= known <= 1:
            raise ValueError(f"dropout: rate must be a number from 0 to 1, but is {rate}.")
        if known == 0:
            return x
    keep = 1 - jnp.asarray(rate, float)
    scale = (1 / jnp.where(keep == 0, 1, keep)).astype(jnp.result_type(x, float))
    dropped = jnp.where(jax.random.bernoulli(key, keep, x.shape), x * scale, 0)
    return jnp.where((keep >= 0) & (keep <= 1), dropped, jnp.nan)
