import sys
from pathlib import Path

import jax
import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))


@pytest.fixture(autouse=True)
def _users_settings(_optimise_only_training):
    """The counts are those of XLA's defaults, with products in the GPU's usual precision."""
    jax.config.update("jax_disable_most_optimizations", False)
    with jax.default_matmul_precision(None), jax.numpy_rank_promotion("allow"):
        yield
