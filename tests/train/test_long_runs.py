"""Saving beside training, the files of history, iterators with a state, and object stores."""

import os
import random
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import optax
import pytest

import gradkit as gk
from gradkit.train._store import Store
from tests.train.runs import assert_same, names, wait_for_saves

pytest.importorskip("orbax.checkpoint")

SGD = optax.sgd(0.1, 0.9)


def loss(w, x):
    return (w - x) ** 2, np.ones(600, "f") * x


def fit(batches, **options):
    return gk.fit(loss, 0.0, SGD, batches, has_aux=True, progress=False, **options)


def test_steps_go_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    begin_save, released = Store.begin_save, threading.Event()

    def held(*args):
        assert released.wait(30)
        return begin_save(*args)

    def batches():
        yield from [1.0] * 5
        assert names(tmp_path) == [".fit.lock"]
        released.set()

    monkeypatch.setattr(Store, "begin_save", held)
    fit(batches(), checkpoint_dir=tmp_path, checkpoint_every=3)
    assert gk.load_checkpoint(tmp_path, step=3).params == fit([1.0] * 3).params


def test_a_write_that_fails_stops_the_run_at_the_next_step(tmp_path):
    def batches():
        yield from [1.0] * 3
        wait_for_saves()
        yield from [1.0] * 2

    (tmp_path / "fit_history").touch()
    with pytest.raises(OSError, match=r"Could not write .*fit_3") as caught:
        fit(batches(), checkpoint_dir=tmp_path, checkpoint_every=3)
    assert caught.value.fit_result.step == 4


def test_a_save_writes_no_step_twice(tmp_path):
    batches = [1.0, np.nan, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0]
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 2, "nonfinite": "skip"}
    fit(batches[:7], **options)
    resumed, want = fit(batches, **options), fit(batches, nonfinite="skip")
    assert_same(resumed, want)
    files = [path.stat().st_size for path in (tmp_path / "fit_history").iterdir()]
    assert len(files) == 4 and max(files) < 1.05 * min(files) < 1.5 * want.aux[:2].nbytes
    loaded = gk.load_checkpoint(tmp_path)
    assert loaded.skipped.tolist() == resumed.skipped.tolist() == [1]
    np.testing.assert_array_equal(loaded.aux, want.aux)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"0")])
def test_damage_to_the_history_does_not_lose_the_weights(tmp_path, damage):
    want = fit([1.0] * 3, checkpoint_dir=tmp_path)
    damage(next((tmp_path / "fit_history").iterdir()))
    with pytest.raises(ValueError, match=r"history of .* is damaged.*load_checkpoint"):
        fit([1.0] * 4, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="losses come as NaN"):
        loaded = gk.load_checkpoint(tmp_path)
    assert (loaded.params, loaded.step) == (want.params, 3)
    assert fit([1.0], resume=loaded).params == fit([1.0] * 4).params


def test_the_stored_files_of_history_still_open():
    """The folder holds `fit([1.0, 2.0, 3.0, 4.0, 5.0], checkpoint_every=2)`."""
    loaded = gk.load_checkpoint(Path(__file__).parent / "checkpoints/history_3")
    np.testing.assert_array_equal(loaded.aux, np.outer([1, 2, 3, 4, 5], np.ones(600)))


class Loader:
    """Yields random numbers, and raises at the one numbered `fails_at` once it has drawn it."""

    def __init__(self, fails_at=None, wrap=lambda state: state):
        self.random, self.read, self.fails_at, self.wrap = random.Random(0), 0, fails_at, wrap

    def __iter__(self):
        return self

    def __next__(self):
        number, self.read = self.random.random(), self.read + 1
        if self.read == self.fails_at:
            raise KeyboardInterrupt
        return number

    def get_state(self):
        return self.wrap({"state": self.random.getstate(), 1: b"\xff", "ids": np.arange(2)})

    def set_state(self, state):
        assert state[1] == b"\xff" and state["ids"].tolist() == [0, 1]
        self.random.setstate(state["state"])


def test_an_iterator_with_a_state_is_not_read_again(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(Loader(fails_at=4), checkpoint_dir=tmp_path)
    want = fit(Loader(), steps=7)
    for reads in (4, 0):
        assert_same(fit(loader := Loader(), steps=7, checkpoint_dir=tmp_path), want)
        assert loader.read == reads


def test_a_state_that_would_need_a_pickle(tmp_path):
    with pytest.warns(UserWarning, match="cannot store the state of batches.*a set"):
        fit(Loader(wrap=set), steps=2, checkpoint_dir=tmp_path)
    assert_same(fit(Loader(), steps=3, checkpoint_dir=tmp_path), fit(Loader(), steps=3))


def test_resume_and_a_folder_together(tmp_path):
    batches, folder = [1.0, 2.0, 3.0, 4.0, 5.0], tmp_path / "run"
    first, want = fit(batches[:2], checkpoint_dir=folder), fit(batches)
    early, other = fit(batches[:1]), fit(batches[1:3])
    with pytest.raises(ValueError, match="another run than resume"):
        fit(batches, resume=other, checkpoint_dir=folder)
    fit(batches[2:4], resume=first, checkpoint_dir=folder)
    with pytest.raises(ValueError, match="did not start from there"):
        fit(batches[1:], resume=early, checkpoint_dir=folder)
    shutil.copytree(folder, tmp_path / "copy")
    assert_same(fit(batches[2:], resume=first, checkpoint_dir=folder), want)
    assert_same(fit(batches, checkpoint_dir=tmp_path / "copy"), want)


def test_a_handler_for_sigterm_runs_after_the_save(tmp_path):
    def handler(*_):
        raise SystemExit(gk.load_checkpoint(tmp_path).step)

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(SystemExit, match="2"):
            callback = lambda _: signal.raise_signal(signal.SIGTERM)  # noqa: E731
            fit([1.0] * 5, checkpoint_dir=tmp_path, callback=callback, callback_every=2)
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A local folder that behaves as an object store, for code that uses it through `epath`.

    A folder in it exists only while it has files, and nothing can be renamed.
    """
    from etils.epath import backend
    from orbax.checkpoint.path import atomicity, atomicity_defaults

    local = type(backend.os_backend)

    def is_missing(path):
        empty = os.path.isdir(path) and not any(files for _, _, files in os.walk(path))
        # Orbax checks a checkpoint's inner folders only where it does not know the store.
        return empty and "fit_" not in os.path.relpath(path, tmp_path)

    def patch(name, if_missing):
        real = getattr(local, name)
        monkeypatch.setattr(
            local, name, lambda self, path: if_missing() if is_missing(path) else real(self, path)
        )

    def refuse(*_, **__):
        raise FileNotFoundError("An object store has no empty folders, and cannot rename.")

    patch("exists", lambda: False)
    patch("isdir", lambda: False)
    patch("listdir", refuse)
    monkeypatch.setattr(local, "rename", refuse)
    monkeypatch.setattr("gradkit.train._lock._locked", lambda path: None)
    monkeypatch.setattr(
        atomicity_defaults,
        "get_default_temporary_path_class",
        lambda *_, **__: atomicity.CommitFileTemporaryPath,
    )
    monkeypatch.setattr(
        atomicity_defaults,
        "get_item_default_temporary_path_class",
        lambda *_, **__: atomicity.CommitFileTemporaryPath,
    )
    return tmp_path / "run"


def test_an_object_store(bucket):
    batches = [1.0, 2.0, 3.0]
    fit(batches[:2], checkpoint_dir=bucket, checkpoint_every=1)
    (bucket / "fit_2" / "commit_success.txt").unlink()  # as if the run had been killed before that
    assert gk.load_checkpoint(bucket).step == 1
    assert_same(fit(batches, checkpoint_dir=bucket, checkpoint_every=1), fit(batches))
    assert names(bucket) == ["fit_2", "fit_3", "fit_history"]
