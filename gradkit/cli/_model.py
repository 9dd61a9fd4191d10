"""The demo's character-level language model."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import gradkit as gk
from gradkit import nn

EMBEDDING, HIDDEN = 64, 256


def init(key: Array, n_chars: int) -> dict[str, Any]:
    keys = jax.random.split(key, 3)
    return {
        "embedding": nn.embedding_init(keys[0], n_chars, EMBEDDING),
        "lstm": nn.lstm_init(keys[1], EMBEDDING, HIDDEN),
        "output": nn.affine_init(keys[2], HIDDEN, n_chars),
    }


def blank_state(*batch: int) -> tuple[Array, Array]:
    return jnp.zeros((*batch, HIDDEN)), jnp.zeros((*batch, HIDDEN))


def _predict(params: Any, state: Any, chars: Array) -> tuple[Any, Array]:
    state, h = nn.lstm(params["lstm"], state, nn.embedding(params["embedding"], chars))
    return state, nn.affine(params["output"], h)


def _score(params: Any, state: Any, pair: Any) -> tuple[Any, Array]:
    state, logits = _predict(params, state, pair[0])
    return state, nn.cross_entropy(logits, pair[1])


def loss(params: Any, state: Any, batch: Any) -> tuple[Array, Any]:
    """Nats per character on a batch of (inputs, targets), and the state after it."""
    state, losses = gk.scan(partial(_score, params), state, batch)
    return losses.mean(), state


@jax.jit
def evaluate(params: Any, chars: Array) -> Array:
    """Nats per character on one stream (N,), read from start to end."""
    return loss(params, blank_state(), (chars[:-1], chars[1:]))[0]


@partial(jax.jit, static_argnames="length")
def sample(params: Any, key: Array, prompt: Array, length: int) -> Array:
    """The `length` characters that the model writes after `prompt`."""

    def write(carry: Any, key: Array) -> tuple[Any, Array]:
        state, logits = _predict(params, *carry)
        char = jax.random.categorical(key, logits / 0.7).astype(prompt.dtype)
        return (state, char), char

    state, _ = gk.scan(partial(_predict, params), blank_state(), prompt[:-1])
    return gk.scan(write, (state, prompt[-1]), jax.random.split(key, length))[1]
