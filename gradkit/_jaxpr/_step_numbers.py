"""Number the steps of a sequence that runs as several loops, as a truncated `gk.scan` does.

The code that cuts the sequence leaves named scopes, which cost nothing when the program runs.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
from jax.extend.core import JaxprEqn

from gradkit._core import Value
from gradkit._jaxpr._compat import kinds
from gradkit._jaxpr._compat.conventions import Scope

# The parts of a sequence that do not begin at its first step. They can be nested in each other.
Part = Literal["rest", "late", "groups", "window"]


def steps_from(part: Part, first: int) -> AbstractContextManager[None]:
    """The loop in this scope goes on from step `first`. `part` tells nested scopes apart."""
    return Scope.FROM_STEP.enter(get_args(Part).index(part), first)


def in_blocks(stride: int, latest: int) -> AbstractContextManager[None]:
    """Iteration i of the loop in this scope runs a loop from step min(i * stride, latest)."""
    return Scope.BLOCKS.enter(stride, latest)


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
    _blocks: list[tuple[int, ...]] = field(default_factory=list)

    @property
    def has_steps(self) -> bool:
        """Whether the last piece runs the steps themselves, and not blocks of them."""
        return len(self.pieces) > len(self._blocks)

    def step(self, counts: Sequence[Value]) -> Value:
        """The step that runs once each piece has done so many iterations, which may be arrays."""
        pairs = zip(counts, self._blocks, strict=False)
        starts = [np.minimum(count * stride, latest) for count, (stride, latest) in pairs]
        return self._first + sum(starts) + sum(counts[len(starts) :])


def is_user_loop(eqn: JaxprEqn) -> bool:
    """Whether an equation is a loop whose iterations are steps, or blocks of steps, in order."""
    return eqn in kinds.LOOPS and not Scope.SCHEDULE.is_on(eqn)


def user_loops(path: Sequence[JaxprEqn]) -> list[UserLoop]:
    """The loops among nested equations, outermost first."""
    loops, loop, blocks = [], UserLoop(), None
    for eqn in path:
        # Differentiation can repeat a scope.
        for _, first in set(Scope.FROM_STEP.numbers(eqn)):
            loop._first += first
            loop.continued |= not loop.pieces
        blocks = next(iter(Scope.BLOCKS.numbers(eqn)), blocks)
        if not is_user_loop(eqn):
            continue
        loop.pieces.append(eqn)
        if blocks:
            loop._blocks.append(blocks)
        else:
            loops.append(loop)
            loop = UserLoop()
        blocks = None
    return [*loops, loop] if loop.pieces else loops
