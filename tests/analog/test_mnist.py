"""An analog and a spiking network learn MNIST's digits."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradkit as gk
from gradkit import analog, nn, surrogate


def through_hardware(key, x):
    x = analog.reduce_precision(analog.clamp(x), 16)
    return analog.gaussian_noise(key, x, leakage=0.5, precision=16)


def analog_network(layers, x, key):
    layers = analog.pseudo_parameters(through_hardware)(layers, jax.random.fold_in(key, 9))
    for i, layer in enumerate(layers):
        before, after = jax.random.split(jax.random.fold_in(key, i))
        x = nn.affine(layer, through_hardware(before, x))
        x = analog.reduce_precision(
            analog.clamp(analog.gaussian_noise(after, x, leakage=0.5, precision=16)), 16
        )
        x = nn.relu(x) if i < len(layers) - 1 else 4 * x
    return x


def spiking_network(layers, x, key):
    def step(v, key):
        v = 0.8 * v + nn.affine(layers[0], jnp.float32(jax.random.bernoulli(key, x)))
        spikes = surrogate.spike(v - 1, width=0.5)
        return v * (1 - jax.lax.stop_gradient(spikes)), nn.affine(layers[1], spikes)

    return gk.scan(step, jnp.zeros((len(x), 128)), jax.random.split(key, 10))[1].mean(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "sizes", "steps"),
    [(analog_network, (784, 256, 128, 10), 600), (spiking_network, (784, 128, 10), 300)],
    ids=["analog", "spiking"],
)
def test_passes_90_percent(network, sizes, steps, data):
    mnist, key = np.load(data / "mnist_5k.npz"), jax.random.key(0)
    images, labels = np.float32(mnist["images"]).reshape(-1, 784) / 255, np.int32(mnist["labels"])
    held_out = np.arange(len(labels)) % 5 == 0
    picks = np.random.default_rng(0).choice(np.flatnonzero(~held_out), (steps, 128))
    layers = [nn.affine_init(jax.random.key(i), *pair) for i, pair in enumerate(pairwise(sizes))]

    def loss(layers, batch, key):
        return nn.cross_entropy(network(layers, batch[0], key), batch[1]).mean()

    optimizer = optax.adam(optax.cosine_decay_schedule(4e-3, steps))
    batches = ((images[rows], labels[rows]) for rows in picks)
    result = gk.fit(loss, layers, optimizer, batches, key=key, progress=False)
    guesses = jax.jit(network)(result.params, images[held_out], key).argmax(1)
    accuracy = (guesses == labels[held_out]).mean()
    print(f"Held-out accuracy: {accuracy:.1%}")
    assert accuracy > 0.9
