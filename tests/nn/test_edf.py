"""Twenty steps of SGD, as recorded from EDF."""

import json
from pathlib import Path

import jax
import numpy as np
import optax

import gradkit as gk
from gradkit import nn

EDF = json.loads((Path(__file__).parents[1] / "reference" / "edf_mlp.json").read_text())


def layers(recorded):
    return [{name: np.float32(recorded[f"{name}{i}"]) for name in "wb"} for i in (1, 2, 3)]


def loss(params, batch):
    hidden = nn.relu(nn.affine(params[1], nn.sigmoid(nn.affine(params[0], batch[0]))))
    return nn.log_loss(nn.softmax(nn.affine(params[2], hidden)), batch[1]).mean()


def assert_matches(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=1e-5), got, want)


def test_training_is_reproduced():
    batches = list(zip(np.float32(EDF["batches_x"]), np.array(EDF["batches_y"]), strict=True))
    assert_matches(
        jax.grad(loss)(layers(EDF["init"]), batches[0]), layers(EDF["first_step"]["grads"])
    )
    result = gk.fit(loss, layers(EDF["init"]), optax.sgd(EDF["lr"]), batches, progress=False)
    assert_matches(result.losses, np.array(EDF["losses"]))
    assert_matches(result.params, layers(EDF["final"]))
