"""The values that one quantity has had at each step, in an array that only grows.

A result and a checkpoint take views of that array, so neither costs more as the run gets longer.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np


class Piece(NamedTuple):
    """Some consecutive steps of a column.

    Attributes:
        numbers: All their entries, flattened.
        runs: Pairs `[shape, steps]`, each for that many consecutive steps of one shape.
    """

    numbers: np.ndarray
    runs: list[Any]


def piece_of(values: Sequence[np.ndarray] | np.ndarray) -> Piece:
    """Packs the values of one step or more, given as a list or stacked."""
    if isinstance(values, np.ndarray):
        return Piece(values.ravel(), [[list(values.shape[1:]), len(values)]])
    runs = [[list(shape), len(list(run))] for shape, run in groupby(x.shape for x in values)]
    return Piece(np.concatenate(values, axis=None), runs)


class Column:
    def __init__(self, *pieces: Piece) -> None:
        self.steps = self._size = 0
        self._numbers = np.zeros(0, np.float32)
        self._runs: list[Any] = []
        for piece in pieces:
            self.extend(piece)

    def extend(self, piece: Piece) -> None:
        if not piece.runs:
            return
        old, new = self._numbers, piece.numbers
        size = self._size + new.size
        dtype = np.result_type(old, new) if self._size else new.dtype
        if size > old.size or dtype != old.dtype:
            self._numbers = np.empty(2 * size, dtype)
            self._numbers[: self._size] = old[: self._size]
        self._numbers[self._size : size], self._size = new, size
        for shape, steps in piece.runs:
            self.steps += steps
            if self._runs and self._runs[-1][0] == shape:
                steps += self._runs.pop()[1]
            self._runs += [[shape, steps]] * bool(steps)

    def since(self, step: int) -> Piece:
        """The steps from this one on."""
        runs, left = [], self.steps - step
        for shape, steps in reversed(self._runs):
            if not left:
                break
            runs.append([shape, min(steps, left)])
            left -= min(steps, left)
        return Piece(self._numbers[self._size - size_of(runs) : self._size], runs[::-1])

    def values(self, copy: bool) -> Any:
        """The values stacked, or a list by step if their shape varies. A view is read-only."""
        numbers = self._numbers[: self._size]
        numbers = numbers.copy() if copy else numbers
        numbers.flags.writeable = copy
        if len(self._runs) < 2:
            return numbers.reshape(self.steps, *(self._runs[0][0] if self._runs else ()))
        shapes = [shape for shape, steps in self._runs for _ in range(steps)]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        return list(map(np.reshape, np.split(numbers, ends[:-1]), shapes))


def size_of(runs: list[Any]) -> int:
    return sum(math.prod(shape) * steps for shape, steps in runs)
