"""Let the processes of one run reach the same decision. All must make the same calls."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def gathered(values: np.ndarray) -> np.ndarray:
    """Every process's `values` (n,), as (processes, n). An entry has 32 or 64 bits."""
    if jax.process_count() == 1:
        return values[None]
    # JAX would cut 64-bit numbers short.
    words = multihost_utils.process_allgather(values.view(np.uint32))
    return np.array(words).view(values.dtype)


def in_any_process(holds: bool) -> bool:
    """Whether any process passes True."""
    return bool(gathered(np.array([holds], np.uint32)).any())


def largest(number: int) -> int:
    """The largest of the numbers that the processes pass, none of which is negative."""
    return int(gathered(np.array([number], np.uint32)).max())


def from_each_process(data: Any) -> list[Any]:
    """The JSON value that each process passes."""
    text = json.dumps(data).encode()
    padded = text.ljust(4 * largest(len(text) // 4 + 1))
    return [json.loads(row.tobytes()) for row in gathered(np.frombuffer(padded, np.uint32))]
