"""Recurrent cells with PyTorch's equations, gate order and initialisation.

Each has the parameters "w_ih" (n_in, gates * n_hidden), "w_hh" (n_hidden, gates * n_hidden),
"b_ih" and "b_hh". The weights are the transposes of PyTorch's.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradkit.nn._checks import check_sizes, check_width
from gradkit.nn._layers import Params, add_bias


def rnn_init(key: Array, n_in: int, n_hidden: int, *, dtype: DTypeLike = float) -> Params:
    """Parameters for `rnn`, uniform in +-1 / sqrt(n_hidden)."""
    return _init(key, n_in, n_hidden, 1, dtype)


def rnn(params: Params, h: Array, x: Array) -> tuple[Array, Array]:
    """h' = tanh(x W_ih + b_ih + h W_hh + b_hh). Returns (h', h').

    `x` is (..., n_in) and `h` is (..., n_hidden).
    """
    from_x, from_h = _products("rnn", 1, params, h, x)
    h = jnp.tanh(from_x + from_h)
    return h, h


def gru_init(key: Array, n_in: int, n_hidden: int, *, dtype: DTypeLike = float) -> Params:
    """Parameters for `gru`, uniform in +-1 / sqrt(n_hidden)."""
    return _init(key, n_in, n_hidden, 3, dtype)


def gru(params: Params, h: Array, x: Array) -> tuple[Array, Array]:
    """A gated recurrent unit (Cho et al., 2014), with gates in the order r, z, n.

    The reset gate acts after the product with `h`. `x` is (..., n_in) and `h` is
    (..., n_hidden). Returns (h', h').
    """
    from_x, from_h = _products("gru", 3, params, h, x)
    (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(from_x, 3, -1), jnp.split(from_h, 3, -1)
    r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
    h = (1 - z) * jnp.tanh(x_n + r * h_n) + z * h
    return h, h


def lstm_init(key: Array, n_in: int, n_hidden: int, *, dtype: DTypeLike = float) -> Params:
    """Parameters for `lstm`, uniform in +-1 / sqrt(n_hidden)."""
    return _init(key, n_in, n_hidden, 4, dtype)


def lstm(params: Params, carry: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
    """Long short-term memory (Hochreiter and Schmidhuber, 1997), with gates i, f, g, o.

    `x` is (..., n_in), and `carry` is (h, c), each (..., n_hidden). Returns ((h', c'), h').

    Example:
        >>> params = gk.nn.lstm_init(jax.random.key(0), 3, 8)
        >>> zeros, xs = jnp.zeros((4, 8)), jnp.ones((20, 4, 3))
        >>> _, hs = gk.scan(lambda carry, x: gk.nn.lstm(params, carry, x), (zeros, zeros), xs)
        >>> hs.shape
        (20, 4, 8)
    """
    if not isinstance(carry, (tuple, list)) or len(carry) != 2:
        raise TypeError(f"lstm: carry must be a pair (h, c), but is {jax.tree.structure(carry)}.")
    h, c = carry
    if jnp.shape(h) != jnp.shape(c):
        raise ValueError(f"lstm: h has shape {jnp.shape(h)}, but c has shape {jnp.shape(c)}.")
    from_x, from_h = _products("lstm", 4, params, h, x)
    i, f, g, o = jnp.split(from_x + from_h, 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def _init(key: Array, n_in: int, n_hidden: int, gates: int, dtype: DTypeLike) -> Params:
    check_sizes(n_in=n_in, n_hidden=n_hidden)
    width, limit = gates * n_hidden, 1 / math.sqrt(n_hidden)
    shapes = {"w_ih": (n_in, width), "w_hh": (n_hidden, width), "b_ih": (width,), "b_hh": (width,)}
    return {
        name: jax.random.uniform(own_key, shape, dtype, -limit, limit)
        for own_key, (name, shape) in zip(jax.random.split(key, 4), shapes.items(), strict=True)
    }


def _products(cell: str, gates: int, params: Params, h: Array, x: Array) -> tuple[Array, Array]:
    w_ih, w_hh = params["w_ih"], params["w_hh"]
    check_width(cell, "x", x, w_ih)
    check_width(cell, "h", h, w_hh)
    if w_hh.shape[1] != gates * w_hh.shape[0]:
        raise ValueError(
            f"{cell}: w_hh must be (n_hidden, {gates} * n_hidden), as from {cell}_init, "
            f"but has shape {w_hh.shape}."
        )
    return add_bias(x @ w_ih, params["b_ih"]), add_bias(h @ w_hh, params["b_hh"])
