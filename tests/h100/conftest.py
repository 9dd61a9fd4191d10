import sys
from pathlib import Path

import jax
import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))


@pytest.fixture(autouse=True)
def _users_settings():
    """Products have the GPU's usual precision, which decides what XLA makes of them."""
    with jax.default_matmul_precision(None), jax.numpy_rank_promotion("allow"):
        yield
