"""Test the claim of each op with `linear=True` that a function calls.

A false claim does not show at the point if the bprop is right there. So the function is run once to
get the operands of each such op, and the op alone is then tried on other values of them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gradkit._core import Aval, Leaves, Value, displaced, in_double, is_inexact, norm
from gradkit._jaxpr import (
    Call,
    Opaque,
    Rewriter,
    Solve,
    bind,
    evaluate,
    kinds,
    nested,
    trace,
)
from gradkit.diagnose._check._objective import FlatFunction, random_direction, rms
from gradkit.diagnose._check._report import GradReport
from gradkit.rules import _rules_of

_AFFINE = "is affine: it does not give zero for inputs of zero"
_NONLINEAR = "is not linear: f(a x + b y) differs from a f(x) + b f(y)"
_NOT_NEARBY = "is affine or nonlinear near its inputs"
# Groups of operands are tried one by one only for an op with at most this many.
_MOST_OPERANDS = 8


@dataclass
class _Call:
    """A linear op at one place in a program.

    Attributes:
        own: The positions of its float inputs among the operands of `program`. The others are
            integers, or values that it closes over.
    """

    name: str
    program: ClosedJaxpr
    own: list[int]
    operands: Leaves = ()


def false_claim(
    fn: FlatFunction,
    point: Sequence[Value],
    rtol: float | None,
    max_step: float,
    rng: np.random.Generator,
) -> GradReport | None:
    """A failing report if `fn` calls an op that is declared linear, and is not."""
    program = _with_forward_rules(fn, point)
    if not _has_linear_op(program.eqns):
        return None
    watcher = _Watcher()
    run = jax.jit(partial(watcher.run, program))

    def operands_at(point: Sequence[Value]) -> list[Leaves]:
        jax.block_until_ready(run(list(point)))
        jax.effects_barrier()
        return [call.operands for call in watcher.calls]

    nudged = operands_at([_nudged(np.asarray(x), max_step, rng) for x in point])
    for operands, others, call in zip(operands_at(point), nudged, watcher.calls, strict=True):
        if not operands:  # it is in a branch that was not taken
            continue
        moved = [i for i in call.own if others and not np.array_equal(operands[i], others[i])]
        if fault := _fault(call, moved, rtol, max_step, rng):
            reason = (
                f"Op {call.name!r} is declared with linear=True, but {fault[0]}. Its derivatives "
                "can be wrong in forward mode, in a solver and at second order. Remove the "
                "keyword, or let the op close over the inputs that are only coefficients."
            )
            return GradReport(status="fail", error=fault[1], reason=reason)
    return None


def _nudged(x: np.ndarray, max_step: float, rng: np.random.Generator) -> np.ndarray:
    step = max(4 * float(jnp.finfo(x.dtype).eps), 1e-4) * (rms(in_double(x)) or 1.0)
    return displaced(x, min(step, max_step / 3) * random_direction(rng, x))


def _with_forward_rules(fn: FlatFunction, point: Sequence[Value]) -> ClosedJaxpr:
    """The program of `fn`, and if possible that of its jvp, as a rule may apply a linear op."""
    program = trace(fn, map(jax.typeof, point))
    if any(path[-1] in kinds.CUSTOM_JVP for path in nested(program.eqns)):
        with suppress(TypeError, NotImplementedError):
            both = trace(lambda *x: jax.tree.leaves(jax.jvp(fn, x, x)), program.in_avals)
            if not any(path[-1] in kinds.CUSTOM_LIN for path in nested(both.eqns)):
                return both
    return program


def _is_linear_op(eqn: JaxprEqn) -> bool:
    return eqn in kinds.ATTACH and (rules := _rules_of(eqn)) is not None and rules.linear


def _has_linear_op(eqns: Sequence[JaxprEqn]) -> bool:
    return any(path[-1] in kinds.SEALED or _is_linear_op(path[-1]) for path in nested(eqns))


class _Watcher(Rewriter):
    """Runs a program for its values, and notes the last operands of each linear op.

    Such an op is one sealed equation with its function, and then one that attaches its rules.
    """

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self._sealed: tuple[ClosedJaxpr, Leaves] | None = None

    def equation(self, args: list[Value]) -> Leaves:
        eqn = self.eqn
        if _is_linear_op(eqn) and self._sealed is not None:
            program, operands = self._sealed
            rules, self._sealed = eqn.params["rules"], None
            count, first = rules.num_inputs, len(operands) - rules.num_inputs
            floats = [i for i in range(count) if is_inexact(args[i]) and np.size(args[i])]
            # The bprop gives no cotangent for a value that the op closes over.
            own = [i for i in floats if rules.only_for([i == k for k in range(count)]).bprop]
            self.calls.append(call := _Call(rules.name, program, [first + i for i in own]))
            jax.debug.callback(partial(setattr, call, "operands"), list(operands))
        outs = super().equation(args) if _has_linear_op([eqn]) else bind(eqn, args)
        if eqn in kinds.SEALED:
            self._sealed = eqn.params["program"], args
        return outs

    def call(self, call: Call, args: list[Value]) -> Leaves:
        return self.run(call.body, args)

    def solve(self, solve: Solve, args: list[Value]) -> Leaves:
        return self.run(solve.solver, solve.solver_inputs(args))

    def opaque(self, opaque: Opaque, args: list[Value]) -> Leaves:
        return bind(self.eqn, args)


def _fault(
    call: _Call, moved: list[int], rtol: float | None, max_step: float, rng: np.random.Generator
) -> tuple[str, float] | None:
    """How the op fails to be linear and by how much, or None.

    It must be linear in all its inputs together, or in those that the checked arguments have
    `moved`. An external function cannot close over coefficients, so any run of its inputs will do.
    """
    groups = [call.own, moved]
    outside = any(path[-1] in kinds.HOST_CALL for path in nested(call.program.eqns))
    if (outside or not moved) and len(call.own) <= _MOST_OPERANDS:
        groups += [call.own[i:j] for i, j in combinations(range(len(call.own) + 1), 2)]
    function = jax.jit(partial(evaluate, call.program))
    types: list[Aval] = [x.aval for path in nested(call.program.eqns) for x in path[-1].outvars]
    types = [aval for aval in (*types, *call.program.in_avals) if is_inexact(aval)]
    eps = max((float(jnp.finfo(aval.dtype).eps) for aval in types), default=0.0)
    tolerance = max(rtol or 0.0, 16 * eps, 3e-4 if eps > 1e-10 else 1e-6)
    has_room = all(float(jnp.finfo(aval.dtype).max) > 1e30 for aval in types)  # float16 has none
    trials = [
        _Trial(function, call.operands, group, eps, tolerance)
        for group in dict.fromkeys(tuple(group) for group in groups if group)
    ]
    nearby = {trial: trial.fault_nearby(max_step, rng) for trial in trials}
    faults = {}
    # The likely groups go first, as host code may refuse a coefficient such as a singular matrix.
    for trial in sorted(trials, key=lambda trial: nearby[trial] is not None):
        try:
            afar = trial.fault_afar(has_room, max_step, rng)
            faults[trial] = afar or (nearby[trial] if max_step < np.inf else None)
        except (RuntimeError, ValueError):
            faults[trial] = nearby[trial]
        if faults[trial] is None:
            return None
    return faults[trials[0]] if trials else None


@dataclass(eq=False)
class _Trial:
    """An op as a function of the operands at the positions `group`, while the others stay."""

    function: Callable[[Leaves], Leaves]
    operands: Leaves
    group: Sequence[int]
    eps: float
    tolerance: float

    def at(self, values: Sequence[np.ndarray]) -> np.ndarray:
        point = list(self.operands)
        for i, value in zip(self.group, values, strict=True):
            point[i] = value.astype(point[i].dtype)
        outs = [in_double(y) for y in self.function(point) if is_inexact(y)]
        return np.concatenate([0.0, *outs], axis=None)

    def fault_nearby(self, max_step: float, rng: np.random.Generator) -> tuple[str, float] | None:
        """The fault that shows when each element moves by at most a tenth, and `max_step`."""
        x = [in_double(self.operands[i]) for i in self.group]
        # Half of the room is left for rounding.
        part = min(0.1, max_step / (2.5 * (max(np.abs(each).max() for each in x) or 1.0)))
        shifts = [part * each * random_direction(rng, each) for each in x]
        base, shrunk = self.at(x), self.at([(1 - part) * each for each in x])
        above, below = (
            self.at([a + sign * b for a, b in zip(x, shifts, strict=True)]) for sign in (1, -1)
        )
        gap = max(norm(above + below - 2 * base), norm(shrunk - (1 - part) * base))
        # Where terms cancel in the result, its change shows how large they are.
        scale = 2 * norm(base) + (norm(above - base) + norm(below - base)) / part
        return (_NOT_NEARBY, gap / scale) if gap > self.tolerance * scale else None

    def fault_afar(
        self, has_room: bool, max_step: float, rng: np.random.Generator
    ) -> tuple[str, float] | None:
        """The fault that shows at zero, either sign or 100 times the size, within `max_step`."""
        x = [in_double(self.operands[i]) for i in self.group]

        def in_reach(values: Sequence[np.ndarray]) -> bool:
            moves = (np.abs(a - b) + self.eps * np.abs(a) for a, b in zip(values, x, strict=True))
            return not any((move > max_step).any() for move in moves)

        if not in_reach(zeros := [0 * each for each in x]):
            return None
        base, offset = self.at(x), norm(self.at(zeros))
        if not np.isfinite(base).all():  # the function masks this call's result, or is itself NaN
            return None
        own = [rms(each) or 1.0 for each in x]
        # A function may be linear near the point, as clip is.
        for sizes in (own, [1.0] * len(x), *[[100 * max(s, 1.0) for s in own]] * has_room):
            y = [size * random_direction(rng, each) for size, each in zip(sizes, x, strict=True)]
            mix = [a / 2 - 2 * b for a, b in zip(x, y, strict=True)]
            if not (in_reach(y) and in_reach(mix)):
                continue
            other, mixed = self.at(y), self.at(mix)
            gap, scale = norm(mixed - base / 2 + 2 * other), norm(base) / 2 + 2 * norm(other)
            if offset > 16 * self.eps * scale:
                return _AFFINE, offset / max(scale, offset)
            if not gap <= self.tolerance * scale:
                return _NONLINEAR, gap / scale if scale and np.isfinite(gap) else np.inf
        return None
