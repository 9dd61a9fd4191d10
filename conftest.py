"""Settings for the tests and for the examples in docstrings."""

import gc
import os
from contextlib import nullcontext
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradkit as gk
from gradkit.rules import _registry

pytest_plugins = ["pytester", "tests.suites", "tests.thinning"]

os.environ.setdefault("NUMBA_DISABLE_JIT", "1")  # asdex would compile its colouring for 10 s
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")  # GPUs round to fewer bits otherwise


def pytest_addoption(parser):
    parser.getgroup("gradkit").addoption(
        "--default-xla",
        action="store_true",
        help="compile with XLA's default settings, as users do, and not with quicker ones",
    )
    parser.getgroup("gradkit").addoption(
        "--h100",
        action="store_true",
        help="collect tests/h100, which needs XLA's compiler for GPUs",
    )


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "h100" and not config.option.h100 else None


def pytest_configure(config):
    if not config.option.default_xla:
        # Splitting a program for several compiler threads takes more work, and no core is free.
        flags = ["--xla_cpu_parallel_codegen_split_count=1", os.environ.get("XLA_FLAGS", "")]
        if jax.__version_info__ < (0, 11):  # XLA's older code generator compiles in half the time
            flags.insert(0, "--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join(flags)


def pytest_collection_finish():
    """Spares Python's garbage collector from going over JAX's modules and caches so often."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)


@pytest.fixture(autouse=True)
def _optimise_only_training(request):
    """Tests spend their time compiling, except those that train a model or are about rounding."""
    marked = any(map(request.node.get_closest_marker, ("slow", "default_xla")))
    quick = not (marked or request.config.option.default_xla)
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture(autouse=True)
def _rank_promotion(request):
    """Lets the tests with the marker `rank_promotion` broadcast arrays of different ranks."""
    allowed = request.node.get_closest_marker("rank_promotion")
    with jax.numpy_rank_promotion("allow") if allowed else nullcontext():
        yield


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(gk=gk, jax=jax, jnp=jnp)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    """Ops that one test defines are not there for the next."""
    monkeypatch.setattr(_registry, "_ops", dict(_registry._ops))
    monkeypatch.setattr(_registry, "_origins", dict(_registry._origins))


@pytest.fixture(autouse=True)
def _own_random_numbers(request):
    """Rewinds a module's generators, so that a test's inputs do not depend on what ran before."""
    module = getattr(request.node, "module", None)
    names = vars(module) if module else {}
    sources = [x.bit_generator for x in names.values() if isinstance(x, np.random.Generator)]
    states = [source.state for source in sources]
    yield
    for source, state in zip(sources, states, strict=True):
        source.state = state


@pytest.fixture
def data():
    """The folder of public data sets, which are not part of the project."""
    folder = Path(os.environ.get("GRADKIT_DATA", Path(__file__).parent.parent / "shared" / "data"))
    if not folder.is_dir():
        reason = f"no data folder at {folder}; set GRADKIT_DATA"
        pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)
    return folder
