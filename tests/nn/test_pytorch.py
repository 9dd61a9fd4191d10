"""The cells against PyTorch's, in values and gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradkit as gk
from gradkit import nn
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

T, B, D, H = 6, 4, 3, 4
NAMES = {"w_ih": "weight_ih", "w_hh": "weight_hh", "b_ih": "bias_ih", "b_hh": "bias_hh"}


def to_jax(tensor):
    return jnp.asarray(tensor.detach().numpy())


def parameters(module, suffix="", read=lambda tensor: tensor):
    return {
        ours: to_jax(read(getattr(module, f"{theirs}_l0{suffix}"))).T
        for ours, theirs in NAMES.items()
    }


gradients = partial(parameters, read=lambda tensor: tensor.grad)


@pytest.mark.parametrize("name", ["rnn", "gru", "lstm"])
def test_cell(name):
    torch.manual_seed(0)
    module = getattr(torch.nn, name.upper())(D, H)
    xs, h = torch.randn(T, B, D, requires_grad=True), torch.randn(1, B, H, requires_grad=True)
    ys, _ = module(xs, (h, 2 * h) if name == "lstm" else h)
    ys.sin().sum().backward()

    def loss(params, h, xs):
        _, ys = gk.scan(partial(getattr(nn, name), params), (h, 2 * h) if name == "lstm" else h, xs)
        return jnp.sin(ys).sum(), ys

    params = parameters(module)
    got = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(params, to_jax(h)[0], to_jax(xs))
    assert_close(got, ((gradients(module), to_jax(h.grad)[0], to_jax(xs.grad)), to_jax(ys)), 1e-5)
    fresh = getattr(nn, f"{name}_init")(jax.random.key(0), D, H)
    assert jax.tree.map(jnp.shape, fresh) == jax.tree.map(jnp.shape, params)


def test_a_masked_bidirectional_lstm_equals_packed_sequences():
    torch.manual_seed(0)
    module, lengths = torch.nn.LSTM(D, H, bidirectional=True), [3, 6, 1, 4]
    xs = torch.randn(T, B, D, requires_grad=True)
    packed, (h, c) = module(
        torch.nn.utils.rnn.pack_padded_sequence(xs, lengths, enforce_sorted=False)
    )
    ys, _ = torch.nn.utils.rnn.pad_packed_sequence(packed)
    (ys.sin().sum() + (h * c).sum()).backward()
    mask, zeros = gk.recurrence.length_mask(lengths, T), jnp.zeros((B, H))

    def loss(params, xs):
        run = gk.recurrence.bidirectional(*(partial(nn.lstm, own) for own in params))
        (along, against), ys = run(((zeros, zeros),) * 2, xs, mask=mask)
        h, c = jnp.stack([along[0], against[0]]), jnp.stack([along[1], against[1]])
        return jnp.sin(ys).sum() + (h * c).sum(), (ys, h, c)

    padded = jnp.where(mask[..., None], to_jax(xs), np.nan)
    params = [parameters(module), parameters(module, "_reverse")]
    want = [gradients(module), gradients(module, "_reverse")], to_jax(xs.grad)
    got = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, padded)
    assert_close(got, (want, (to_jax(ys), to_jax(h), to_jax(c))), 1e-5)
