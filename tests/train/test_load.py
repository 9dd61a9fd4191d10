"""`gk.load_checkpoint`."""

import pickle
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradkit as gk
from gradkit import sparse
from gradkit.train._outline import path_in
from tests.helpers import assert_close
from tests.train import runs
from tests.train.runs import assert_same, contents

pytest.importorskip("orbax.checkpoint")

STORED = Path(__file__).parent / "checkpoints"


@pytest.fixture(scope="module")
def unbroken():
    first = runs.fit(runs.batches(6))
    return first, runs.fit(list(runs.batches(9))[6:], resume=first)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_format(version, unbroken, monkeypatch):
    monkeypatch.setattr(pickle, "loads", None)
    folder, (first, want) = STORED / f"version_{version}", unbroken
    before, plain = contents(folder), gk.load_checkpoint(folder)
    like = gk.load_checkpoint(folder, like=jax.eval_shape(runs.params))
    assert plain.step == 6 and contents(folder) == before
    assert_close((like.params, plain.params["w"]), (first.params, first.params["w"]), 1e-3)
    assert_close(
        (plain.losses, plain.aux, plain.carry), (first.losses, first.aux, first.carry), 1e-3
    )
    assert_close(plain.opt_state[0]["mu"]["w"], first.opt_state[0].mu["w"], 1e-3)
    mix = first.params["mix"]
    assert_close(plain.params["mix"], mix if version >= 3 else {"values": mix.values}, 1e-3)

    resumed = runs.fit(list(runs.batches(9))[6:], resume=plain, key=None)
    assert_close(runs.arrays(resumed), runs.arrays(want), 1e-3)


def test_like_takes_a_stored_pattern_and_is_checked_against_a_hash_of_one():
    other = runs.params() | {"mix": sparse.from_dense(np.ones((3, 4)))}
    loaded = gk.load_checkpoint(STORED / "version_3", like=other).params["mix"]
    np.testing.assert_array_equal(loaded.indices, runs.PATTERN)
    with pytest.raises(ValueError, match=r"params\['mix'\]: the sparse pattern"):
        gk.load_checkpoint(STORED / "version_2", like=runs.params(runs.PATTERN[::-1]))


class Layer(NamedTuple):
    w: jax.Array
    b: jax.Array | None


def test_every_kind_of_container_and_leaf(tmp_path):
    dynamic = sparse.DynamicTensor([[0, 1]], [2.0], (2, 2), nnz=2)
    params = {
        "layers": (Layer(jnp.ones(2, jnp.bfloat16), None), [], jnp.ones((0, 2))),
        "by number": {7: 1.0, 0: 2.0},
        "by path": {("a", "b"): 3.0},
        "it's [odd].": {"act": jnp.tanh, "mode": "fast", "depth": 2, "key": jax.random.key(1)},
        "dynamic": dynamic,
        "empty": sparse.from_dense(np.zeros((2, 2))),
    }

    def loss(p, x):
        return p["by number"][7] * x, (x.astype(jnp.bfloat16), jax.random.key(2))

    options = {"has_aux": True, "progress": False, "checkpoint_dir": tmp_path}
    result = gk.fit(loss, params, optax.sgd(0.5), [np.float32(1)], **options)
    loaded = gk.load_checkpoint(tmp_path)
    got = loaded.params
    assert got["by number"] == {0: 2.0, 7: 0.5} and got["by path"] == {("a", "b"): 3.0}
    assert got["it's [odd]."] == params["it's [odd]."] | {"act": None}
    layer, nothing, empty = got["layers"]
    assert (layer["w"].dtype, layer["b"], nothing, empty.shape) == (jnp.bfloat16, None, [], (0, 2))
    assert_close((got["dynamic"], got["empty"]), (dynamic, params["empty"]))
    assert loaded.aux[0].dtype == jnp.bfloat16 and loaded.aux[1] == [jax.random.key(2)]
    whole = gk.load_checkpoint(tmp_path, like=params).params
    assert jax.tree.structure(whole) == jax.tree.structure(result.params)
    assert whole["by number"][7] == 0.5 and whole["it's [odd]."]["act"] is jnp.tanh


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("params", []),
        ("params.layers[0].w", ["layers", 0, "w"]),
        ("""params["it's ].['a']"]['b\\\\']""", ["it's ].['a']", "b\\"]),
        ("params[<flat index 1>][('a', 1)].values", [1, "('a', 1)", "values"]),
    ],
)
def test_the_paths_of_formats_1_and_2(name, path):
    assert path_in(name) == ["params", *path]


def test_a_pattern_that_a_callback_changes_is_resumed(tmp_path):
    def prune(run):
        return replace(run, params=sparse.from_dense(run.params.todense() * jnp.array([1, 0, 1])))

    def run(steps, **options):
        options |= {"callback": prune, "callback_every": 2, "progress": False}
        start = sparse.from_dense(np.ones(3))
        return gk.fit(lambda A, x: A.sum() * x, start, optax.sgd(0.1), [1.0] * steps, **options)

    run(2, checkpoint_dir=tmp_path)
    resumed = run(3, checkpoint_dir=tmp_path)
    assert resumed.params.indices.tolist() == [[0], [2]]
    assert_same(resumed, run(3))


def test_like_keeps_its_sharding():
    sharding = NamedSharding(Mesh(jax.devices("cpu")[:2], ("data",)), P("data"))
    like = runs.params() | {"w": jax.ShapeDtypeStruct((4, 4), "f", sharding=sharding)}
    assert gk.load_checkpoint(STORED / "version_3", like).params["w"].sharding == sharding


def test_choosing_a_step_and_bad_arguments(tmp_path):
    folder = tmp_path / "run"
    with pytest.raises(FileNotFoundError, match=r"has no checkpoint of gk\.fit"):
        gk.load_checkpoint(folder)
    assert not folder.exists()
    options = {"checkpoint_dir": folder, "checkpoint_every": 1, "progress": False}
    gk.fit(lambda p, x: p["w"].sum(), {"w": jnp.zeros(2)}, optax.sgd(1.0), [0.0] * 3, **options)
    assert gk.load_checkpoint(folder, step=2).params["w"][0] == -2
    assert gk.load_checkpoint(str(folder / "fit_2")).step == 2
    with pytest.raises(FileNotFoundError, match=r"of step 1.*\[2, 3\]"):
        gk.load_checkpoint(folder, step=1)
    for like, message in [
        ({"w": jnp.zeros(3)}, r"float32\[2\] there, float32\[3\] here"),
        ({"w": jnp.zeros(2), "b": 0.0}, r"\['b'\]: nothing there"),
        ({}, r"\['w'\]: .* nothing here"),
    ]:
        with pytest.raises(ValueError, match=message):
            gk.load_checkpoint(folder, like)
    shutil.rmtree(folder / "fit_3" / "arrays")
    with pytest.raises(ValueError, match="fit_3 is damaged"):
        gk.load_checkpoint(folder)
