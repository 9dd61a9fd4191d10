"""A loop on concrete, labelled values, which is run an iteration or a stretch at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradkit._core import Aval, Value, is_inexact, is_key, select
from gradkit._jaxpr import (
    Scan,
    While,
    bind_concrete,
    closure,
    evaluate,
    fits_numpy,
    inputs_read,
    placeholder,
    stacked_type,
)
from gradkit.diagnose._nan._labels import CLEAN, Labelled, any_in
from gradkit.diagnose._nan._skip import faults, has_faults
from gradkit.diagnose._nan._walk import NEVER, choose, parts


class LoopState:
    """A loop after `done` iterations.

    Its labels are steady if they must stay as they are for as long as the same elements are
    faulty. That is so once two iterations running have given the same labels, if the second either

    - had no fault in its row of xs, and no operation that could have dropped one, since an older
      fault takes the blame before a newer one; or
    - computed its faults only from values that it left as they were, as a solver does that keeps
      iterating on NaNs.

    Attributes:
        xs: Those of a scan, or the constants of a while loop's test.
    """

    def __init__(self, loop: Scan | While, args: list[Labelled]) -> None:
        self.loop, self.done = loop, 0
        self.consts, self.carry, xs = parts(loop, args)
        self.xs = [_on_host(x) for x in xs]
        self._ys: list[list[Labelled]] = []  # blocks of rows, in the order in which they ran
        self._last: Sequence[Labelled] = ()
        self._steady = False
        self._running: Any = True
        self._sources: dict[tuple[bool, ...], list[bool]] = {}
        stacks = [x.labels for x in self.xs if x.labels is not None and isinstance(loop, Scan)]
        rows = [np.nonzero(np.asarray(labels) != CLEAN)[0] for labels in stacks]
        self._faulty_rows = np.unique(self._position(np.concatenate([[], *rows]))).astype(int)

    @property
    def remaining(self) -> int:
        """How many iterations are sure to follow."""
        return self.loop.length - self.done if isinstance(self.loop, Scan) else 0

    @property
    def skippable(self) -> int:
        """The iteration up to which `skip` may go."""
        end = self.loop.length if isinstance(self.loop, Scan) else NEVER
        if not any_in(self.carry):
            return end
        later = self._faulty_rows[self._faulty_rows >= self.done]
        return int(later.min(initial=end)) if self._steady else self.done

    def goes_on(self) -> bool:
        """Whether there is another iteration."""
        if isinstance(self.loop, Scan):
            return self.done < self.loop.length
        values = [x.value for x in (*self.xs, *self.carry)]
        self._running = np.asarray(evaluate(self.loop.test, values, bind_concrete)[0])
        return bool(self._running.any())

    def inputs(self) -> list[Labelled]:
        """The arguments of the body in the next iteration."""
        if isinstance(self.loop, While):
            return [*self.consts, *self.carry]
        rows = jax.tree.map(lambda x: x[self._position(self.done), ...], self.xs)
        return [*self.consts, *self.carry, *(x.trimmed() for x in rows)]

    def advance(self, outs: list[Labelled], had_choices: bool) -> None:
        """Takes the results of the body. `goes_on` must have been asked first."""
        if not np.all(self._running):  # under vmap, rows that have finished keep their carry
            new, old = ([x.filled() for x in each] for each in (outs, self.carry))
            outs = [x.trimmed() for x in choose(self._running, new, old)]
        same = bool(self._last) and all(map(_same_labels, outs, self._last))
        passed_on = not had_choices and self.done not in self._faulty_rows
        self._steady = same and any_in(outs) and (passed_on or self._is_stuck(outs))
        self._last, self.carry, ys = outs, outs[: len(self.carry)], outs[len(self.carry) :]
        self._ys.append(jax.tree.map(lambda y: y[None], list(map(_on_host, ys))))
        self.done += 1

    def skip(self, skipper: Callable[..., Any], end: int) -> None:
        """Runs on without labels, as far as `end` or an iteration whose faults are different."""
        if any_in(self.carry):
            labels = [out.labels for out in self._last]
            expected = [faults(out.value) for out in self._last]
        else:
            avals = self.loop.body.out_avals
            labels = [None] * len(avals)
            expected = [np.zeros(x.shape, x.dtype) if is_inexact(x) else None for x in avals]
        # With no weak types, so that one compilation serves every call.
        values = [[_strong(x.value) for x in each] for each in (self.consts, self.carry, self.xs)]
        done, carry, outs, ys = skipper(*values, expected, np.int32(self.done), np.int32(end))
        good = has_faults(outs, expected)
        done, carry = (int(done), outs[: len(carry)]) if good else (int(done) - 1, carry)
        first, last = sorted(map(self._position, (self.done, done - 1)))
        count, block = done - self.done, []
        for y, own in zip(ys, labels[len(carry) :], strict=True):
            rows = _on_host(Labelled(y)).value[first : last + 1 if count else first]
            block.append(Labelled(rows, None if own is None else np.broadcast_to(own, rows.shape)))
        self._ys.append(block)
        self.done, self.carry = done, list(map(Labelled, carry, labels))
        self._last, self._steady = (), False

    def results(self) -> list[Labelled]:
        """The results of the loop's equation."""
        blocks = self._ys[::-1] if isinstance(self.loop, Scan) and self.loop.reverse else self._ys
        avals = self.loop.body.out_avals[len(self.carry) :]
        ys = [_joined([block[i] for block in blocks], aval) for i, aval in enumerate(avals)]
        return [*self.carry, *ys]

    def _is_stuck(self, outs: list[Labelled]) -> bool:
        """Whether the faulty results depend on no row of xs, and on no carry that has changed."""
        faulty = tuple(y.labels is not None for y in outs)
        first, count = len(self.consts), len(self.carry)
        if faulty not in self._sources:

            def carries_read(results: Sequence[bool]) -> list[bool]:
                read = inputs_read(self.loop.body, results)[first : first + count]
                return [*read, *[False] * (len(outs) - count)]

            self._sources[faulty] = inputs_read(self.loop.body, closure(carries_read, faulty))
        read = self._sources[faulty][first:]
        pairs = select(list(zip(self.carry, outs, strict=False)), read[:count])
        return not any(read[count:]) and all(_same_values(a.value, b.value) for a, b in pairs)

    def _position(self, done: Any) -> Any:
        """The row of xs and ys that belongs to an iteration."""
        reverse = isinstance(self.loop, Scan) and self.loop.reverse
        return self.loop.length - 1 - done if reverse else done  # type: ignore[union-attr]


def _on_host(x: Labelled) -> Labelled:
    """As NumPy arrays where the type allows, whose rows can be cut without compiling."""
    aval = jax.typeof(x.value)
    value = np.asarray(x.value, aval.dtype) if fits_numpy(aval) else jnp.asarray(x.value)
    return Labelled(value, None if x.labels is None else np.asarray(x.labels))


def _strong(x: Value) -> Value:
    return _on_host(Labelled(x)).value if jax.typeof(x).weak_type else x


def _same_values(a: Value, b: Value) -> bool:
    return not is_key(a) and np.array_equal(np.asarray(a), np.asarray(b), equal_nan=is_inexact(a))


def _same_labels(a: Labelled, b: Labelled) -> bool:
    if a.labels is None or b.labels is None:
        return a.labels is b.labels
    return np.array_equal(a.labels, b.labels)


def _joined(blocks: list[Labelled], row: Aval) -> Labelled:
    if not blocks:
        return Labelled(placeholder(stacked_type(row, 0)))
    values = [block.value for block in blocks]
    value = values[0] if len(values) == 1 else (np if fits_numpy(row) else jnp).concatenate(values)
    if not any_in(blocks):
        return Labelled(value)
    return Labelled(value, np.concatenate([block.filled().labels for block in blocks])).trimmed()
