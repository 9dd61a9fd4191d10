"""Follow labels through a program on concrete values, and record one operation on the way.

This goes one operation at a time, and finite arrays carry no labels. Compiling costs far more than
running an operation once, so a loop is compiled only if it is long, in one of two ways:

- Without labels, to skip the iterations that cannot change them. Those are the ones whose results
  are finite, and those that only carry the same faults along.
- With labels, if they keep changing. This takes several times as long to compile.

Either way, only one iteration's intermediates are held at a time.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gradkit._core import Leaves, Value, is_key
from gradkit._jaxpr import (
    Cond,
    ControlFlow,
    Path,
    Scan,
    While,
    bind_concrete,
    carries_its_step,
    control_flow,
    nested,
    quick_compilation,
)
from gradkit.diagnose._nan import _labels
from gradkit.diagnose._nan._inherit import may_drop
from gradkit.diagnose._nan._labels import Labelled
from gradkit.diagnose._nan._loop_state import LoopState
from gradkit.diagnose._nan._progress import Progress
from gradkit.diagnose._nan._skip import skipper
from gradkit.diagnose._nan._step_mark import step_mark_p
from gradkit.diagnose._nan._walk import NEVER, Walk, iterate

# Compiling a loop takes about as long as following this many of its iterations.
_WITHOUT_LABELS = 14
_WITH_LABELS = 28
# A fault gets this many iterations to spread, before a long loop is compiled with labels.
_TO_SPREAD = 8


@dataclass(frozen=True)
class Visit:
    """One run of one equation.

    Attributes:
        counts: How many iterations each loop on the path had done, or the step that it carries.
        steps: For each while loop that marks its steps, by its site, the step that this is part of.
    """

    path: Path
    counts: tuple[int, ...]
    operands: list[np.ndarray]
    results: list[np.ndarray]
    steps: dict[int, int] = field(default_factory=dict)


class Follower:
    """Runs one program, any number of times."""

    def __init__(self, program: ClosedJaxpr, args: Leaves, progress: Progress) -> None:
        self.program, self.progress, self._args = program, progress, args
        # Some calls are traced anew each time that they are opened.
        node: Callable[[JaxprEqn], Any] = cache(control_flow)
        self.node = node
        self.size = cache(lambda eqn: sum(1 for _ in nested([eqn])))
        self.without_labels = cache(lambda eqn: skipper(node(eqn)))
        self.with_labels = cache(
            lambda eqn: jax.jit(partial(iterate, node(eqn)), compiler_options=quick_compilation())
        )
        # Every run repeats the values of the first, so it need not run the outermost loops again.
        self.skipped: dict[tuple[Path, int, int], Any] = {}

    def run(self, target: int = -1) -> tuple[list[Labelled], Visit | None]:
        """The outputs, and the visit numbered `target`. The arguments have the first numbers."""
        walk = _EagerWalk(self, len(self._args), target)
        args = [_labels.argument(x, i, target) for i, x in enumerate(self._args)]
        outs = walk.run(self.program, args)
        if walk.clock >= _labels.MOST_OPERATIONS:
            raise ValueError("The function runs too many operations to number. Try fewer steps.")
        return outs, walk.visit

    def visit(self, path: Path, counts: Sequence[int]) -> Visit | None:
        """The run of the last equation of `path` after so many iterations of each loop."""
        walk = _EagerWalk(self, 0, NEVER, path, counts)
        with suppress(_Arrived):
            walk.run(self.program, list(map(Labelled, self._args)))
        return walk.visit


class _Arrived(Exception):
    """Ends a walk at the visit that it was after."""


class _EagerWalk(Walk):
    """Walks concrete values, and records the visit that has the number `target` or the `path`.

    Two walks must give an operation the same number. So how a loop is run depends only on what
    this walk has counted, and never on the time or on what is compiled already.
    """

    def __init__(
        self,
        follower: Follower,
        clock: int,
        target: int,
        path: Path = (),
        counts: Sequence[int] = (),
    ) -> None:
        super().__init__(clock, target)
        self.visit: Visit | None = None
        self._follower, self._progress = follower, follower.progress
        self._wanted, self._wanted_counts = path, counts
        self._counts: tuple[int, ...] = ()
        self._steps: dict[int, int] = {}
        # The equations that each loop has run one at a time.
        self._spent: Counter[JaxprEqn] = Counter()
        # How many equations could have dropped a fault, had other operands been different.
        self._choices = 0

    def node(self) -> ControlFlow | None:
        return self._follower.node(self.eqn)

    def equation(self, args: list[Labelled]) -> Sequence[Labelled]:
        self._progress.operations += 1
        outs = super().equation(args)
        if self.eqn.primitive is step_mark_p:
            self._steps[self.eqn.params["site"]] = int(np.max(args[1].value, initial=0))
        if self.path == self._wanted:
            self._record(args, [out.value for out in outs])
            raise _Arrived
        return outs

    def _operation(self, args: list[Labelled]) -> list[Labelled]:
        before, outs = self.clock, super()._operation(args)
        if before == self.target != self.clock:
            self._record(args, [out.value for out in outs])
        self._choices += _labels.any_in(args) and may_drop(self.eqn)
        return [out.trimmed() for out in outs]

    def _settled(
        self, args: list[Labelled], outs: list[Value], labels: list[Value]
    ) -> list[Labelled]:
        if self.clock == self.target:
            self._record(args, outs)
        return super()._settled(args, outs, labels)

    def _record(self, args: list[Labelled], outs: list[Value]) -> None:
        operands = [_on_host(arg.value) for arg in args]
        self.visit = Visit(self.path, self._counts, operands, list(map(_on_host, outs)))

    def _bind(self, values: Leaves) -> list[Value]:
        return bind_concrete(self.eqn, values)

    def _may_be_faulty(self, out: Value) -> bool:
        return not _labels.is_finite(out)

    def cond(self, cond: Cond, args: list[Labelled]) -> Sequence[Labelled]:
        self._choices += _labels.any_in(args)
        return self.run(cond.branches[int(args[0].value)], args[1:])

    def _loop(self, loop: Scan | While, args: list[Labelled]) -> list[Labelled]:
        eqn, depth, state = self.eqn, len(self.path), LoopState(loop, args)
        sought = depth < len(self._wanted) and self._wanted[:depth] == self.path
        stop = self._wanted_counts[len(self._counts)] if sought else NEVER
        self._choices += isinstance(loop, While) and _labels.any_in(args)
        followed, earlier = 0, self._spent[eqn]
        while state.goes_on():
            # What is not known to be ahead is guessed to be as much as is behind.
            behind = earlier if isinstance(loop, Scan) else self._spent[eqn]
            cost = behind / self._follower.size(eqn) + state.remaining
            if cost > _WITHOUT_LABELS and (end := min(state.skippable, stop)) > state.done:
                self._choices += _labels.any_in([*state.consts, *state.xs])
                state.skip(self._skip, end)
                if not state.goes_on():
                    break
            if cost > _WITH_LABELS and followed >= _TO_SPREAD and state.done != stop:
                return self._labelled_loop(loop, args, stop)
            if not self._counts:
                self._progress.detail = f"iteration {state.done:,}"
            work, choices = self._progress.operations, self._choices
            outs = self._iteration(state, sought=state.done == stop)
            state.advance(outs, had_choices=self._choices > choices)
            self._spent[eqn] += self._progress.operations - work
            followed += cost > _WITHOUT_LABELS
        self._progress.detail *= bool(self._counts)
        return state.results()

    def _iteration(self, state: LoopState, sought: bool) -> list[Labelled]:
        """The results of the body in the iteration that `state` has come to."""
        count = int(state.carry[0].value) if carries_its_step(self.eqn) else state.done
        outer = self._counts, self._steps, self._wanted
        self._counts, self._steps, earlier = (*self._counts, count), {}, self.visit
        self._wanted = self._wanted if sought else ()
        outs = self.run(state.loop.body, state.inputs())
        if self.visit is not earlier:  # the marks may come after it, so they are read only now
            assert self.visit is not None
            self.visit.steps.update(self._steps | self.visit.steps)
        self._counts, self._steps, self._wanted = outer
        return outs

    def _skip(self, *args: Any) -> Any:
        key, skipped = (self.path, int(args[-2]), int(args[-1])), self._follower.skipped
        if key in skipped:
            return skipped[key]
        result = self._compiled(partial(self._follower.without_labels(self.eqn), *args))
        if not self._counts:
            skipped[key] = result
        return result

    def _labelled_loop(self, loop: Scan | While, args: list[Labelled], stop: int) -> list[Labelled]:
        """Runs the whole loop compiled, and then the iteration that is wanted once more."""
        numbers = map(np.int32, (self.clock, self.target, stop))
        run = partial(self._follower.with_labels(self.eqn), args, *numbers)
        outs, clock, kept = self._compiled(run)
        if stop != NEVER or self.clock <= self.target < clock:
            state = LoopState(loop, args)
            state.done, state.carry = int(kept.done), [x.trimmed() for x in kept.carry]
            self.clock = int(kept.clock)
            self._iteration(state, sought=stop != NEVER)
        self.clock = int(clock) if clock >= 0 else NEVER
        self._choices += 1
        return [y.trimmed() for y in outs]

    def _compiled(self, run: Callable[[], Any]) -> Any:
        before, self._progress.detail = self._progress.detail, "compiling and running a loop"
        result = jax.block_until_ready(run())
        self._progress.detail = before
        return result


def _on_host(x: Value) -> np.ndarray:
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)
