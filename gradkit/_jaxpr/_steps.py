"""Number the steps of a sequence that runs as several loops, as a truncated `gk.scan` does.

The code that cuts the sequence leaves named scopes, which cost nothing when the program runs.
"""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from gradkit._jaxpr._loop import LOOPS


def steps_from(part: str, first: int) -> AbstractContextManager[None]:
    """The loop in this scope goes on from step `first`. `part` tells nested scopes apart."""
    return jax.named_scope(f"gradkit_{part}_from_{first}")


def in_blocks(stride: int, latest: int) -> AbstractContextManager[None]:
    """Iteration i of the loop in this scope runs a loop from step min(i * stride, latest)."""
    return jax.named_scope(f"gradkit_blocks_{stride}_{latest}")


@dataclass
class UserLoop:
    """A loop as its user wrote it.

    Attributes:
        pieces: The loop equations that make it up, outermost first.
        continued: Whether earlier equations ran its first steps.
    """

    pieces: list[JaxprEqn] = field(default_factory=list)
    continued: bool = False
    _first: int = 0
    _blocks: list[tuple[int, int]] = field(default_factory=list)

    def step(self, counts: Sequence[Any]) -> Any:
        """The step that runs once each piece has done so many iterations, which may be arrays."""
        pairs = zip(counts, self._blocks, strict=False)
        starts = [np.minimum(count * stride, latest) for count, (stride, latest) in pairs]
        return self._first + sum(starts) + sum(counts[len(starts) :])


def user_loops(path: Sequence[JaxprEqn]) -> list[UserLoop]:
    """The loops among nested equations, outermost first."""
    loops, loop, blocks = [], UserLoop(), None
    for eqn in path:
        scopes = str(eqn.source_info.name_stack)
        # Differentiation can repeat a scope.
        for _, first in set(re.findall(r"gradkit_([a-z]+)_from_(\d+)", scopes)):
            loop._first += int(first)
            loop.continued |= not loop.pieces
        blocks = re.search(r"gradkit_blocks_(\d+)_(\d+)", scopes) or blocks
        if eqn.primitive.name not in LOOPS:
            continue
        loop.pieces.append(eqn)
        if blocks:
            loop._blocks.append((int(blocks[1]), int(blocks[2])))
        else:
            loops.append(loop)
            loop = UserLoop()
        blocks = None
    return [*loops, loop] if loop.pieces else loops
