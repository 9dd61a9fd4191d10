"""Runs in processes of their own: killed, short of disk, on four devices, and two at a time."""

import pickle
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.train import runs

pytest.importorskip("orbax.checkpoint")
pytestmark = pytest.mark.slow


def run(*commands):
    """Runs the script once per command, all at once. Returns each one's exit status and output."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    started = [
        subprocess.Popen([sys.executable, runs.__file__, *map(str, command)], **options)
        for command in commands
    ]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in started]
    finally:
        for process in started:
            process.kill()
    return [(process.returncode, text) for process, text in zip(started, outputs, strict=True)]


def result(out, *arguments):
    ((status, text),) = run([out, *arguments])
    assert status == 0, text
    return pickle.loads(out.read_bytes())


def pair(out, *arguments, kill=()):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = [*arguments, "--devices", 2, "--port", free.getsockname()[1], "--process"]
    return run([out, *shared, 0], [out.with_suffix(".1"), *shared, 1, *kill])


def assert_close(got, want):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-6)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return result(tmp_path_factory.mktemp("unbroken") / "out")


@pytest.mark.parametrize(
    ("kill", "status", "last"),
    [
        ("SIGKILL", -signal.SIGKILL, {8}),
        ("writing", -signal.SIGKILL, {8, 12}),
        ("renamed", -signal.SIGKILL, {12}),
        ("SIGINT", -signal.SIGINT, {10}),
        ("SIGTERM", -signal.SIGTERM, {10}),
        ("disk", 1, {8}),
    ],
)
def test_a_broken_run_ends_where_an_unbroken_one_does(tmp_path, unbroken, kill, status, last):
    out, folder = tmp_path / "out", tmp_path / "run"
    ((got, text),) = run([out, "--dir", folder, "--kill", kill])
    assert got == status, text
    assert max(int(p.name[4:]) for p in folder.iterdir() if p.name[4:].isdigit()) in last
    assert kill != "disk" or "That of step 8 is still whole" in text
    resumed = result(out, "--dir", folder)
    assert [a.tobytes() for a in resumed] == [a.tobytes() for a in unbroken]
    assert sorted(path.name for path in folder.iterdir()) == ["fit_16", "fit_20"]


def test_four_devices_take_up_a_run_of_one(tmp_path, unbroken):
    out, folder = tmp_path / "out", tmp_path / "run"
    assert_close(result(out, "--devices", 4), unbroken)
    runs.fit(runs.batches(), steps=7, checkpoint_dir=folder)
    assert_close(result(out, "--devices", 4, "--dir", folder), unbroken)


@pytest.mark.parametrize("kill", ["SIGINT", "SIGTERM"])
def test_two_processes_stop_together_and_resume(tmp_path, unbroken, kill):
    out, folder = tmp_path / "out", tmp_path / "run"
    stopped = pair(out, "--dir", folder, kill=["--kill", kill])
    if kill == "SIGINT":
        assert all(status and "KeyboardInterrupt" in text for status, text in stopped), stopped
    else:
        assert [status for status, _ in stopped] == [-signal.SIGTERM] * 2, stopped
    assert sorted(path.name for path in folder.iterdir()) == ["fit_12", "fit_16"]

    (first, bar), (second, no_bar) = pair(out, "--dir", folder)
    assert (first, second) == (0, 0), (bar, no_bar)
    assert "step/s" in bar and "step/s" not in no_bar
    for path in (out, out.with_suffix(".1")):
        assert_close(pickle.loads(path.read_bytes()), unbroken)
    assert_close(runs.arrays(runs.fit(runs.batches(), checkpoint_dir=folder)), unbroken)


def test_two_processes_refuse_together(tmp_path):
    out, folder = tmp_path / "out", tmp_path / "run"

    def batches():
        yield from runs.batches(2)
        runs.wait_for_saves()
        refused = pair(out, "--dir", folder)
        assert all(status and "Another run" in text for status, text in refused), refused

    runs.fit(batches(), checkpoint_dir=folder, checkpoint_every=1)
    shutil.rmtree(folder / "fit_2" / "arrays")
    shutil.copytree(folder / "fit_1" / "arrays", folder / "fit_2" / "arrays")
    refused = pair(out, "--dir", folder)
    assert all(status and "checksum does not match" in text for status, text in refused), refused
