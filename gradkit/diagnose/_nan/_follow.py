"""Run a program with labels beside its values.

Outside loops this goes one operation at a time, and finite arrays carry no labels. Each loop is
compiled whole, and holds one step's intermediates at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from gradkit._core import Aval, Leaves, Value, is_inexact, is_key
from gradkit._jaxpr import (
    Cond,
    Interpreter,
    Opaque,
    Path,
    Scan,
    Solve,
    While,
    bind,
    evaluate,
    kinds,
)
from gradkit.diagnose._nan import _labels
from gradkit.diagnose._nan._inherit import inherited, moved
from gradkit.diagnose._nan._labels import Labelled
from gradkit.diagnose._nan._step_mark import step_mark_p

_NEVER = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Visit:
    """One run of one equation.

    Attributes:
        counts: How many iterations each loop on the path had done.
        steps: For each while loop that marks its steps, by its site, the step that this is part of.
    """

    path: Path
    counts: tuple[int, ...]
    operands: list[np.ndarray]
    results: list[np.ndarray]
    steps: dict[int, int] = field(default_factory=dict)


class _Kept(NamedTuple):
    """The state in which one iteration of a loop began."""

    done: Value
    clock: Value
    carry: list[Labelled]


class Follower:
    """Runs one program, any number of times."""

    def __init__(self, program: ClosedJaxpr, args: Leaves) -> None:
        self.program, self._args = program, args
        self._compiled: dict[JaxprEqn, Callable[..., Any]] = {}

    def run(self, target: int = -1) -> tuple[list[Labelled], Visit | None]:
        """The outputs, and the visit numbered `target`. The arguments have the first numbers."""
        walk = _EagerWalk(self._compiled, len(self._args), target)
        args = [_labels.argument(x, i, target) for i, x in enumerate(self._args)]
        outs = walk.run(self.program, args)
        if walk.clock >= _labels.ELSEWHERE:
            raise ValueError("The function runs too many operations to number. Try fewer steps.")
        return outs, walk.visit

    def visit(self, path: Path, counts: Sequence[int]) -> Visit | None:
        """The run of the last equation of `path` after so many iterations of each loop."""
        walk = _EagerWalk(self._compiled, 0, _NEVER, path, counts)
        walk.run(self.program, list(map(Labelled, self._args)))
        return walk.visit


class _Walk(Interpreter[Labelled]):
    """Traces a program with its labels. `clock` numbers the operations as they run."""

    def __init__(self, clock: Value, target: Value) -> None:
        self.clock, self.target = clock, target

    def constant(self, value: Value, aval: Aval) -> Labelled:
        return _labels.constant(value)

    def primitive(self, args: list[Labelled]) -> Sequence[Labelled]:
        if self.eqn.primitive is step_mark_p:
            return args[:1]
        return [] if self.eqn in kinds.PRINTS else self._operation(args)

    def solve(self, solve: Solve, args: list[Labelled]) -> Sequence[Labelled]:
        return self.run(solve.solver, solve.solver_inputs(args))

    def opaque(self, opaque: Opaque, args: list[Labelled]) -> Sequence[Labelled]:
        """It counts as one operation, which gets the blame for any fault inside it."""
        return self._operation(args)

    def scan(self, scan: Scan, args: list[Labelled]) -> Sequence[Labelled]:
        return self._loop(scan, self._claimed(args))

    def while_loop(self, loop: While, args: list[Labelled]) -> Sequence[Labelled]:
        return self._loop(loop, self._claimed(args))

    def _claimed(self, args: list[Labelled]) -> list[Labelled]:
        """A loop that starts from a literal is the only line that the literal has."""
        for i, (atom, arg) in enumerate(zip(self.eqn.invars, args, strict=True)):
            if isinstance(atom, Literal) and arg.labels is not None:
                (args[i],) = self._settled([arg], [arg.value], [arg.labels])
        return args

    def _operation(self, args: list[Labelled]) -> list[Labelled]:
        eqn = self.eqn
        outs = self._bind([arg.value for arg in args])
        faulty = [a for a, arg in zip(eqn.invars, args, strict=True) if arg.labels is not None]
        if eqn in kinds.DATA_MOVEMENT and not any(isinstance(a, Literal) for a in faulty):
            labels = moved(eqn, args) if faulty else [None] * len(outs)
            return list(map(Labelled, outs, labels))
        if not any(map(self._may_be_faulty, outs)):
            self.clock += any(map(is_inexact, outs))
            return list(map(Labelled, outs))
        return self._settled(args, outs, inherited(eqn, args, outs))

    def _settled(
        self, args: list[Labelled], outs: list[Value], labels: list[Value]
    ) -> list[Labelled]:
        results, first = [], 0
        for out, least in zip(outs, labels, strict=True):
            faulty = self._may_be_faulty(out)
            own = _labels.settle(out, least, first, self.clock, self.target) if faulty else None
            results.append(Labelled(out, own))
            first += np.size(out)
        self.clock += 1
        return results

    def _bind(self, values: Leaves) -> list[Value]:
        outs = bind(self.eqn, values)
        # Otherwise XLA may simplify log(exp(x)), say, in one run and not in the next.
        return [lax.optimization_barrier(y) if is_inexact(y) else y for y in outs]

    def _may_be_faulty(self, out: Value) -> bool:
        return is_inexact(out)

    def cond(self, cond: Cond, args: list[Labelled]) -> Sequence[Labelled]:
        branches, platforms = cond.branches, cond.platforms
        if platforms is not None:
            here = jax.default_backend().replace("gpu", "cuda")
            chosen = next(i for i, names in enumerate(platforms) if not names or here in names)
            return self.run(branches[chosen], args[1:])
        each = [partial(_traced, body, self.target) for body in branches]
        self.clock, outs = lax.switch(args[0].value, each, self.clock, args[1:])
        return outs

    def _loop(self, loop: Scan | While, args: list[Labelled]) -> list[Labelled]:
        outs, self.clock, _ = _iterate(loop, args, self.clock, self.target, _NEVER)
        return outs


class _EagerWalk(_Walk):
    """Walks concrete values, and records the visit that has the number `target` or the `path`."""

    def __init__(
        self,
        compiled: dict[JaxprEqn, Callable[..., Any]],
        clock: int,
        target: int,
        path: Path = (),
        counts: Sequence[int] = (),
    ) -> None:
        super().__init__(clock, target)
        self.visit: Visit | None = None
        self._compiled, self._wanted, self._wanted_counts = compiled, path, counts
        self._counts: tuple[int, ...] = ()
        self._steps: dict[int, int] = {}

    def equation(self, args: list[Labelled]) -> Sequence[Labelled]:
        outs = super().equation(args)
        if self.eqn.primitive is step_mark_p:
            self._steps[self.eqn.params["site"]] = int(np.max(args[1].value, initial=0))
        if self.path == self._wanted:
            self._record(args, [out.value for out in outs])
        return outs

    def _operation(self, args: list[Labelled]) -> list[Labelled]:
        before, outs = self.clock, super()._operation(args)
        if before == self.target != self.clock:
            self._record(args, [out.value for out in outs])
        return outs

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
        return bind(self.eqn, values)

    def _may_be_faulty(self, out: Value) -> bool:
        return not _labels.is_finite(out)

    def cond(self, cond: Cond, args: list[Labelled]) -> Sequence[Labelled]:
        return self.run(cond.branches[int(args[0].value)], args[1:])

    def _loop(self, loop: Scan | While, args: list[Labelled]) -> list[Labelled]:
        eqn, depth = self.eqn, len(self.path)
        if eqn not in self._compiled:
            self._compiled[eqn] = jax.jit(partial(_iterate, loop))
        sought = depth < len(self._wanted) and self._wanted[depth - 1] is eqn
        stop = self._wanted_counts[len(self._counts)] if sought else _NEVER
        numbers = map(np.int32, (self.clock, self.target, stop))
        outs, clock, kept = self._compiled[eqn](args, *numbers)
        if sought or self.clock <= self.target < clock:
            outer, self._counts = self._counts, (*self._counts, int(kept.done))
            self.clock = int(kept.clock)
            steps, self._steps = self._steps, {}
            self.run(*_iteration(loop, args, kept))
            if self.visit is not None:  # the marks may come after it, so they are read only now
                self.visit.steps.update(self._steps | self.visit.steps)
            self._counts, self._steps = outer, steps
        self.clock = int(clock) if clock >= 0 else _NEVER
        return [Labelled(y.value) if _labels.is_finite(y.value) else y for y in outs]


def _on_host(x: Value) -> np.ndarray:
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


def _traced(body: ClosedJaxpr, target: Value, clock: Value, args: Sequence[Labelled]) -> Any:
    walk = _Walk(clock, target)
    outs = [out.filled() for out in walk.run(body, args)]
    return walk.clock, outs


def _parts(loop: Scan | While, args: list[Labelled]) -> tuple[list[Labelled], ...]:
    """A loop's constants, its first carry, and its xs or its test's constants."""
    if isinstance(loop, Scan):
        return loop.inputs(args)
    test_consts, consts, carry = loop.inputs(args)
    return consts, carry, test_consts


def _iteration(
    loop: Scan | While, args: list[Labelled], kept: _Kept
) -> tuple[ClosedJaxpr, list[Labelled]]:
    """The body, and its arguments in the iteration that was kept."""
    consts, _, xs = _parts(loop, args)
    if isinstance(loop, While):
        return loop.body, [*consts, *kept.carry]
    position = loop.length - 1 - int(kept.done) if loop.reverse else int(kept.done)
    return loop.body, [*consts, *kept.carry, *jax.tree.map(lambda x: x[position], xs)]


def _iterate(
    loop: Scan | While, args: list[Labelled], clock: Value, target: Value, stop: Value
) -> Any:
    """Runs a loop. Keeps the last iteration to begin by `target` with at most `stop` done."""
    consts, init, xs = _parts(loop, args)
    start = _Kept(jnp.int32(0), clock, [x.filled() for x in init])

    def step(state: tuple[_Kept, _Kept], x: Sequence[Labelled]) -> Any:
        now, kept = state
        kept = _choose((now.clock <= target) & (now.done <= stop), now, kept)
        clock, outs = _traced(loop.body, target, now.clock, [*consts, *now.carry, *x])
        return (_Kept(now.done + 1, clock, outs[: len(init)]), kept), outs[len(init) :]

    if isinstance(loop, Scan):
        (last, kept), ys = lax.scan(step, (start, start), xs, loop.length, loop.reverse)
        return [*last.carry, *ys], last.clock, kept

    def test(state: tuple[_Kept, _Kept]) -> Any:
        values = [x.value for x in (*xs, *state[0].carry)]
        return jnp.asarray(evaluate(loop.test, values)[0])

    def while_step(state: tuple[_Kept, _Kept]) -> Any:
        (now, kept), _ = step(state, [])
        # Under vmap, rows that have finished keep their carry.
        return now._replace(carry=_choose(test(state), now.carry, state[0].carry)), kept

    last, kept = lax.while_loop(lambda state: test(state).any(), while_step, (start, start))
    return last.carry, last.clock, kept


def _choose(where: Any, new: Any, old: Any) -> Any:
    def choose(a: Any, b: Any) -> Any:
        return lax.select(lax.broadcast_in_dim(where, jnp.shape(a), range(where.ndim)), a, b)

    return jax.tree.map(choose, new, old)
