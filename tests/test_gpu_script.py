"""`benchmarks/gpu.py`, as far as it can be tried without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
SCRIPT = Path(__file__).parent.parent / "benchmarks" / "gpu.py"


def run(*options):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    command = [sys.executable, SCRIPT, *options]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_every_check_and_contender_runs():
    result = run("--small")
    assert not result.returncode and "Error" not in result.stdout, result.stdout + result.stderr
    assert result.stdout.count("| right |") == 7 and result.stdout.count("x |") == 16


def test_it_fails_without_a_gpu_or_without_time():
    assert "not on a GPU" in run().stderr
    late = run("--small", "--seconds", "0")
    assert late.returncode and "there was no time left" in late.stdout
