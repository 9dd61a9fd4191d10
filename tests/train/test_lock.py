"""One run at a time in a folder."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import optax
import pytest

import gradkit as gk
from gradkit.train import _lock
from tests.train.runs import assert_same, contents, names, wait_for_saves

pytest.importorskip("orbax.checkpoint")
fcntl = pytest.importorskip("fcntl")


def fit(folder, batches):
    options = {"checkpoint_dir": folder, "checkpoint_every": 1, "progress": False}
    return gk.fit(lambda w, x: (w - x) ** 2, 0.0, optax.sgd(0.1), batches, **options)


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("has_flock", [True, False])
def test_another_thread_is_refused_under_any_name(tmp_path, monkeypatch, has_flock):
    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    folder, link = tmp_path / "run", tmp_path / "link"
    link.symlink_to(folder)

    def batches():
        yield 1.0
        wait_for_saves()
        before = contents(folder)
        for name in (folder, link):  # a refusal must not release the lock either
            with ThreadPoolExecutor() as pool, pytest.raises(ValueError, match="Another run"):
                pool.submit(fit, name, [1.0, 5.0]).result()
        assert contents(folder) == before
        yield 2.0

    assert_same(fit(folder, batches()), fit(link, [1.0, 2.0]))
    assert names(folder) == ["fit_1", "fit_2"]


def test_an_error_that_is_kept_does_not_keep_the_lock(tmp_path):
    with pytest.raises(gk.NonFiniteError) as kept:
        fit(tmp_path, [1.0, float("nan")])
    assert len(fit(tmp_path, [1.0, 2.0]).losses) == kept.value.step + 1


def test_without_a_lock_another_runs_checkpoints_are_not_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    theirs = {}

    def batches():
        yield 1.0
        wait_for_saves()
        with monkeypatch.context() as other_process:
            other_process.setattr(_lock, "_claims", {})
            fit(tmp_path, [1.0, 5.0, 5.0])
        theirs.update(contents(tmp_path))
        yield 2.0

    with pytest.raises(ValueError, match=r"Another run.*step 2 was not saved") as caught:
        fit(tmp_path, batches())
    assert contents(tmp_path) == theirs and len(caught.value.fit_result.losses) == 2


def test_a_read_only_folder_can_be_read(tmp_path, monkeypatch):
    saved, real_open = fit(tmp_path, [1.0]), os.open

    def read_only(path, flags, *rest, **options):
        return (failing(errno.EROFS)() if flags & os.O_CREAT else real_open)(path, flags, *rest)

    monkeypatch.setattr(os, "open", read_only)
    assert_same(fit(tmp_path, [1.0]), saved)


def test_a_lock_file_that_is_removed_while_it_is_being_locked(tmp_path, monkeypatch):
    flock, file = fcntl.flock, tmp_path / ".fit.lock"

    def late(*args):
        monkeypatch.setattr(fcntl, "flock", flock)
        file.unlink()
        flock(*args)

    monkeypatch.setattr(fcntl, "flock", late)
    with _lock.claimed(str(tmp_path)), file.open() as other, pytest.raises(BlockingIOError):
        flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


PAUSED = """
import os, sys, optax, gradkit as gk
from tests.train.runs import wait_for_saves

def batches():
    yield 1.0
    wait_for_saves()
    if os.fork():  # the child stands for a loader's worker, which outlives the run
        os.read(0, 1)
    print("paused", flush=True)
    os.read(0, 1)
    os._exit(0)

options = {"checkpoint_dir": sys.argv[1], "checkpoint_every": 1, "progress": False}
gk.fit(lambda w, x: (w - x) ** 2, 0.0, optax.sgd(0.1), batches(), **options)
"""


@pytest.mark.slow
def test_another_process_is_refused_until_it_is_killed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PAUSED, tmp_path], **pipes) as other:
        try:
            assert other.stdout.readline() == "paused\n"
            with pytest.raises(ValueError, match="Another run"):
                fit(tmp_path, [1.0, 2.0])
        finally:
            other.kill()
        other.wait()
        assert fit(tmp_path, [1.0, 2.0]).params == pytest.approx(0.56)
    assert names(tmp_path) == ["fit_1", "fit_2"]
