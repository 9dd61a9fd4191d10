"""One LSTM language model, written the natural way for each contender."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from gradkit import nn


def make(length, batch, hidden, vocabulary, layers):
    """Parameters, and (inputs, targets) of shape (length, batch)."""
    keys = jax.random.split(jax.random.key(0), layers + 3)
    params = {
        "table": nn.embedding_init(keys[0], vocabulary, hidden),
        "cells": [nn.lstm_init(key, hidden, hidden) for key in keys[3:]],
        "head": nn.affine_init(keys[1], hidden, vocabulary),
    }
    tokens = jax.random.randint(keys[2], (length + 1, batch), 0, vocabulary)
    return params, (tokens[:-1], tokens[1:])


def blank_state(params, batch):
    zeros = jnp.zeros((batch, params["table"].shape[1]))
    return [(zeros, zeros) for _ in params["cells"]]


def step(params, state, pair, cell=nn.lstm):
    """Embedding, all layers, the output layer and the loss, in plain JAX."""
    x, new_state = params["table"][pair[0]], []
    for weights, carry in zip(params["cells"], state, strict=True):
        carry, x = cell(weights, carry, x)
        new_state.append(carry)
    log_probs = jax.nn.log_softmax(x @ params["head"]["w"] + params["head"]["b"])
    return new_state, -jnp.take_along_axis(log_probs, pair[1][:, None], -1)[:, 0]


def loss(scan, params, pairs, **options):
    state = blank_state(params, pairs[0].shape[1])
    return scan(partial(step, params), state, pairs, **options)[1].mean()


def flax_loss(params, pairs):
    """The same model on `flax.linen.RNN`, with the embedding and output layer outside the loop."""
    from flax import linen

    x = params["table"][pairs[0]]
    for cell in params["cells"]:
        w_ih, w_hh, b = (
            jnp.split(w, 4, -1) for w in (cell["w_ih"], cell["w_hh"], cell["b_ih"] + cell["b_hh"])
        )
        weights = {f"i{gate}": {"kernel": w_ih[i]} for i, gate in enumerate("ifgo")}
        weights |= {f"h{gate}": {"kernel": w_hh[i], "bias": b[i]} for i, gate in enumerate("ifgo")}
        layer = linen.RNN(linen.OptimizedLSTMCell(x.shape[-1]), time_major=True)
        x = layer.apply({"params": {"cell": weights}}, x)
    log_probs = jax.nn.log_softmax(x @ params["head"]["w"] + params["head"]["b"])
    return -jnp.take_along_axis(log_probs, pairs[1][..., None], -1).mean()


class Torch:
    """The same model on `torch.nn.LSTM`. Calling it computes the loss and all gradients."""

    def __init__(self, params, pairs):
        import torch

        self.torch, device = torch, "cuda" if jax.default_backend() == "gpu" else "cpu"
        vocabulary, hidden = params["table"].shape
        self.table = torch.nn.Embedding(vocabulary, hidden, device=device)
        self.lstm = torch.nn.LSTM(hidden, hidden, len(params["cells"]), device=device)
        self.head = torch.nn.Linear(hidden, vocabulary, device=device)
        names = {"w_ih": "weight_ih", "w_hh": "weight_hh", "b_ih": "bias_ih", "b_hh": "bias_hh"}
        self.params = {
            "table": self.table.weight,
            "cells": [
                {ours: getattr(self.lstm, f"{theirs}_l{i}") for ours, theirs in names.items()}
                for i in range(len(params["cells"]))
            ],
            "head": {"w": self.head.weight, "b": self.head.bias},
        }
        values = self._turned(params)
        with torch.no_grad():
            jax.tree.map(lambda p, value: p.copy_(torch.tensor(value)), self.params, values)
        self.pairs = [torch.tensor(np.array(x, np.int64), device=device) for x in pairs]

    def __call__(self):
        logits = self.head(self.lstm(self.table(self.pairs[0]))[0])
        loss = self.torch.nn.functional.cross_entropy(logits.flatten(0, 1), self.pairs[1].flatten())
        grads = self.torch.autograd.grad(loss, jax.tree.leaves(self.params))
        return loss.item(), grads  # reading the loss waits for the device

    def in_jax_layout(self):
        loss, grads = self()
        grads = jax.tree.structure(self.params).unflatten([g.cpu().numpy() for g in grads])
        return loss, self._turned(grads)

    @staticmethod
    def _turned(params):
        turned = jax.tree.map(lambda w: np.asarray(w).T, params)
        return turned | {"table": np.asarray(params["table"])}
