"""Run a program with labels beside its values, in a form that can be compiled."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal

from gradkit._core import Aval, Leaves, Value, is_inexact
from gradkit._jaxpr import Cond, Interpreter, Opaque, Scan, Solve, While, bind, evaluate, kinds
from gradkit.diagnose._nan import _labels
from gradkit.diagnose._nan._inherit import inherited, moved
from gradkit.diagnose._nan._labels import Labelled
from gradkit.diagnose._nan._step_mark import step_mark_p

NEVER = np.iinfo(np.int32).max


class Kept(NamedTuple):
    """The state in which one iteration of a loop began."""

    done: Value
    clock: Value
    carry: list[Labelled]


class Walk(Interpreter[Labelled]):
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
        if cond.platforms is not None:
            return self.run(cond.local_branch, args[1:])
        each = [partial(_traced, body, self.target) for body in cond.branches]
        self.clock, outs = lax.switch(args[0].value, each, self.clock, args[1:])
        return outs

    def _loop(self, loop: Scan | While, args: list[Labelled]) -> list[Labelled]:
        outs, self.clock, _ = iterate(loop, args, self.clock, self.target, NEVER)
        return outs


def _traced(body: ClosedJaxpr, target: Value, clock: Value, args: Sequence[Labelled]) -> Any:
    walk = Walk(clock, target)
    outs = [out.filled() for out in walk.run(body, args)]
    return walk.clock, outs


def parts(loop: Scan | While, args: list[Labelled]) -> tuple[list[Labelled], ...]:
    """A loop's constants, its first carry, and its xs or its test's constants."""
    if isinstance(loop, Scan):
        return loop.inputs(args)
    test_consts, consts, carry = loop.inputs(args)
    return consts, carry, test_consts


def iterate(
    loop: Scan | While, args: list[Labelled], clock: Value, target: Value, stop: Value
) -> Any:
    """Runs a loop. Keeps the last iteration to begin by `target` with at most `stop` done."""
    consts, init, xs = parts(loop, args)
    start = Kept(jnp.int32(0), clock, [x.filled() for x in init])

    def step(state: tuple[Kept, Kept], x: Sequence[Labelled]) -> Any:
        now, kept = state
        kept = choose((now.clock <= target) & (now.done <= stop), now, kept)
        clock, outs = _traced(loop.body, target, now.clock, [*consts, *now.carry, *x])
        return (Kept(now.done + 1, clock, outs[: len(init)]), kept), outs[len(init) :]

    if isinstance(loop, Scan):
        (last, kept), ys = lax.scan(step, (start, start), xs, loop.length, loop.reverse)
        return [*last.carry, *ys], last.clock, kept

    def test(state: tuple[Kept, Kept]) -> Any:
        values = [x.value for x in (*xs, *state[0].carry)]
        return jnp.asarray(evaluate(loop.test, values)[0])

    def while_step(state: tuple[Kept, Kept]) -> Any:
        (now, kept), _ = step(state, [])
        # Under vmap, rows that have finished keep their carry.
        return now._replace(carry=choose(test(state), now.carry, state[0].carry)), kept

    last, kept = lax.while_loop(lambda state: test(state).any(), while_step, (start, start))
    return last.carry, last.clock, kept


def choose(where: Any, new: Any, old: Any) -> Any:
    """One of two pytrees, by flags that stand for the leading axes of each array."""

    def pick(a: Any, b: Any) -> Any:
        return lax.select(lax.broadcast_in_dim(where, jnp.shape(a), range(where.ndim)), a, b)

    return jax.tree.map(pick, new, old)
