import itertools
import json
import shutil
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradkit as gk
from tests.train import runs
from tests.train.runs import assert_same, contents, names

pytest.importorskip("orbax.checkpoint")


def quadratic(batches, params=1.0, loss=lambda w, x: (w - x) ** 2, **options):
    return gk.fit(loss, params, optax.sgd(0.1, 0.9), batches, progress=False, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    runs.fit(runs.batches(), steps=6, checkpoint_dir=folder)
    return folder


def test_resumes_bit_for_bit_and_keeps_the_last_two(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"checkpoint_dir": "a/run", "checkpoint_every": 8}
    runs.fit(runs.batches(), steps=7, **options)
    unbroken = runs.fit(runs.batches())
    # The saved key is used, and so are the saved parameters.
    other = {"start": jax.tree.map(jnp.ones_like, runs.params()), "key": jax.random.key(5)}
    assert_same(runs.fit(runs.batches(), **other, **options), unbroken)
    assert names(tmp_path / "a/run") == ["fit_16", "fit_20"]
    before = contents(tmp_path)
    assert_same(runs.fit(runs.batches(), **options), unbroken)
    assert contents(tmp_path) == before


def test_every_kind_of_leaf(tmp_path):
    params = {"low": jnp.ones(3, jnp.bfloat16), "z": 1j, "none": jnp.ones((0, 2)), "a.b/c": 2.0}

    def loss(p, carry, x, key):
        total = p["low"].sum() * x.sum() + jnp.abs(p["z"] * p["a.b/c"]) + p["none"].sum()
        carry = {"key": jax.random.split(carry["key"])[0], "widens": carry["widens"] + total}
        return total + jax.random.normal(key), (carry, (x, x > 0, x[:0], jax.random.key_data(key)))

    def run(**options):
        batches = [np.ones(n, "f") for n in (2, 2, 3, 2)]
        carry, key = {"key": jax.random.key(1), "widens": 0}, jax.random.PRNGKey(0)
        result = quadratic(batches, params, loss, carry=carry, key=key, has_aux=True, **options)
        result.carry["key"] = jax.random.key_data(result.carry["key"])
        return result

    run(steps=3, checkpoint_dir=tmp_path)
    assert_same(run(checkpoint_dir=tmp_path), run())


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_saves_when_the_loader_is_interrupted_or_fails(tmp_path, error):
    def loader():
        yield from [1.0, 2.0, 3.0]
        raise error

    with pytest.raises(error) as caught:
        quadratic(loader(), checkpoint_dir=tmp_path)
    assert names(tmp_path) == ["fit_3"]
    assert_same(caught.value.fit_result, quadratic([1.0, 2.0, 3.0]))


def test_ctrl_c_in_the_middle_of_a_step_waits_for_it(tmp_path):
    def loss(w, x):
        if x.shape == (2,):  # traced in the third step
            signal.raise_signal(signal.SIGINT)
        return ((w - x) ** 2).sum()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            quadratic([1.0, 2.0, np.ones(2), 4.0], loss=loss, checkpoint_dir=tmp_path)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert names(tmp_path) == ["fit_3"]


def test_a_step_that_is_not_finite_is_not_saved(tmp_path):
    for _ in range(2):
        with pytest.raises(gk.NonFiniteError) as caught:
            quadratic([1.0, 2.0, 3.0, np.nan, 5.0], checkpoint_dir=tmp_path, checkpoint_every=2)
        assert (caught.value.step, len(caught.value.losses), names(tmp_path)) == (3, 3, ["fit_2"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": runs.params() | {"w": jnp.eye(5)}}, r"params\['w'\]: float32\[4, 4\] there"),
        ({"start": runs.params() | {"b": 1.0}}, r"params\['b'\]: nothing there"),
        ({"start": runs.params(runs.PATTERN[::-1])}, r"params\['mix'\]: the sparse pattern"),
        ({"opt_state": ()}, r"opt_state\[0\].count: int32\[\] there, nothing here"),
        ({"carry": jnp.zeros((8, 4), jnp.float16)}, "carry: float32"),
        ({"key": None}, "key: "),
        ({"has_aux": False}, "has_aux"),
        ({"loss": lambda p, h, *_: (p["w"].sum(), (h, 1))}, "peak.*now returns"),
        ({"steps": 5}, "has had 6 batches.*only 5"),
    ],
)
def test_refuses_another_run_by_name(saved, change, message):
    before = contents(saved)
    with pytest.raises(ValueError, match=message):
        runs.fit(runs.batches(), checkpoint_dir=saved, **change)
    assert contents(saved) == before


def edit_record(**changes):
    def edit(folder):
        path = folder / "record" / "metadata"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_record(version=4, model=None), "format version 4.*Upgrade"),
        (edit_record(format="other"), "not a checkpoint of gk.fit"),
        (edit_record(step=3), "cannot be read.*step 3"),
        (lambda folder: (folder / "record" / "metadata").write_text("{"), "cannot be read"),
        (lambda folder: shutil.rmtree(folder / "arrays"), "cannot be read"),
    ],
)
def test_refuses_a_newer_or_damaged_checkpoint(saved, tmp_path, damage, message):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    damage(tmp_path / "fit_6")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        runs.fit(runs.batches(), checkpoint_dir=tmp_path)
    assert contents(tmp_path) == before


def test_warns_of_an_iterator_that_does_not_start_again(tmp_path):
    batches = map(float, itertools.count())
    quadratic(batches, steps=2, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="from the beginning") as caught:
        quadratic(batches, steps=3, checkpoint_dir=tmp_path)
    assert caught[0].filename == __file__


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    for name in ("7", "fit_notes"):
        (tmp_path / name).mkdir()
    quadratic([1.0] * 3, checkpoint_dir=tmp_path, checkpoint_every=1)
    assert names(tmp_path) == ["7", "fit_2", "fit_3", "fit_notes"]


def test_bad_arguments(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="without checkpoint_dir"):
        quadratic([1.0], checkpoint_every=2)
    with pytest.raises(ValueError, match="at least 1"):
        quadratic([1.0], checkpoint_dir=tmp_path, checkpoint_every=0)
    with pytest.raises(NotADirectoryError):
        quadratic([1.0], checkpoint_dir=__file__)
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ImportError, match=r"gradkit\[checkpoint\]"):
        quadratic([1.0], checkpoint_dir=tmp_path)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_opens_the_checkpoint_of_every_released_format(tmp_path, version):
    """These folders hold `runs.fit(runs.batches(), steps=6)`. Never write them again."""
    stored = Path(__file__).parent / "checkpoints" / f"version_{version}"
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    other = {"start": jax.tree.map(jnp.ones_like, runs.params()), "key": jax.random.key(5)}
    resumed = runs.fit(runs.batches(), steps=9, checkpoint_dir=tmp_path, **other)
    for a, b in zip(runs.arrays(resumed), runs.arrays(runs.fit(runs.batches(9))), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-6)
    records = [tmp_path / name / "record" / "metadata" for name in names(tmp_path)]
    assert [json.loads(path.read_text())["version"] for path in records] == [version, 3]
    assert_same(runs.fit(runs.batches(), steps=9, checkpoint_dir=tmp_path, **other), resumed)
