"""Answer the planner's questions about running all steps of a block at once, and run them."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from gradkit._core import Leaves, is_inexact
from gradkit._jaxpr import aval_of, kinds, name_of, nbytes, nested
from gradkit.recurrence._backends.parallel._recurrences import Recurrence, recurrences
from gradkit.recurrence._backends.parallel._solve import MOST_ITERATIONS, WIDEST_BLOCK, Solver
from gradkit.recurrence._schedule import (
    BYTES_PER_MICROSECOND,
    LAUNCH,
    NEWTON,
    PARALLEL,
    Block,
    Estimate,
    Invariant,
    Method,
    Results,
    Runner,
    Target,
    Task,
    is_movable,
    launches,
    needs_launch,
    step_time,
)

_LONGEST_BLOCK = 4096
# Wider blocks are slow to compile, so they run in parallel only on request.
_WIDEST_UNASKED = 4
# Roughly the launches of one elementwise solve, and how often it reads or writes all its states.
_LAUNCHES, _PASSES = 22, 16


class ParallelBackend:
    """A parallel scan, for a stage whose floating-point carries are all affine."""

    name: str = PARALLEL
    # The bytes that it may take for a longer block when it is named, whatever the loop's budget.
    memory = 0

    def is_candidate(self, target: Target, method: Method) -> bool:
        """Unasked, it is only for accelerators, since it does more arithmetic than the loop."""
        return method == PARALLEL or (method == "auto" and target.platform != "cpu")

    def objection(self, task: Task) -> str | None:
        """The reason that the stage is not affine in small blocks, or None."""
        parts = _recurrences(task)
        if reason := _common_objection(task, parts):
            return reason
        floats = [part for part in parts if part.is_inexact]
        for part in floats or parts:
            if part.is_cyclic and part.nonlinearity:
                return f"the step is not recognised as affine: it {part.nonlinearity}"
            if part.is_cyclic and not _is_affine(part):
                most = f"{WIDEST_BLOCK} can be" if floats else "only floating-point ones can be"
                return f"{part.width} entries of the carry depend on each other, and {most} solved"
        return None

    def estimate(self, task: Task) -> Estimate:
        """The launches of a block, shared among its steps, and the memory traffic of a step."""
        parts = [part for part in _recurrences(task) if part.is_cyclic]
        unfused = (var for eqn in task.stage.eqns if needs_launch(eqn) for var in eqn.outvars)
        memory = nbytes(unfused) + sum(map(_bytes_per_step, parts))
        count, time = 2 + launches(task.stage.eqns), 0.0
        for part in parts:
            if part.is_inexact or _is_affine(part):
                passes = 1 if _is_affine(part) else MOST_ITERATIONS / 10
                count += passes * _LAUNCHES * (1 + math.log2(_width(part)))
                count += 4 * launches(part.eqns)
                time += passes * _PASSES * _width(part) * nbytes(part.state) / BYTES_PER_MICROSECOND
            else:
                time += step_time(part.eqns, len(part.places), 1)
        widths = ", ".join(str(part.width) for part in parts if part.is_inexact and part.width > 1)
        cost = task.cost_of(time + LAUNCH * count / min(task.block, _LONGEST_BLOCK))
        on_cpu = task.target.platform == "cpu"
        if on_cpu or any(_width(p) > _WIDEST_UNASKED for p in parts):
            cost = max(cost, 4 * task.plain_cost)  # the step is computed that many times
        return Estimate(
            cost=cost,
            least_memory=self.memory,
            memory_per_step=memory * (2 if on_cpu else 1),  # XLA fuses less there
            block=_LONGEST_BLOCK,
            remark=f"with {widths} entries coupled" if widths else "elementwise",
        )

    def prepare(self, task: Task, invariant: Invariant) -> Runner:
        """Nothing is done before the first block."""
        return partial(_run, task, _recurrences(task))


class NewtonBackend(ParallelBackend):
    """Newton's method, for any stage. What is affine in it needs only the parallel scan."""

    name = NEWTON
    memory = 2**27

    def is_candidate(self, target: Target, method: Method) -> bool:
        """It runs only on request, since its time depends on how the iteration converges."""
        return method == NEWTON

    def objection(self, task: Task) -> str | None:
        """The reason that the stage cannot be iterated on, or None."""
        parts = _recurrences(task)
        if not any(part.is_inexact or _is_affine(part) for part in parts):
            return "its carry has no floating-point numbers"
        return _common_objection(task, parts)


def is_coupled_elementwise(task: Task) -> bool:
    """Whether a stage's backward loop can run in parallel, even if the stage itself cannot."""
    parts = _recurrences(task)
    floats = [part for part in parts if part.is_inexact and part.is_cyclic]
    return (
        bool(floats)
        and not _common_objection(task, parts)
        and not any(eqn in kinds.PRODUCTS for part in floats for eqn in part.eqns)
        and all(part.width <= WIDEST_BLOCK for part in floats)
    )


def _recurrences(task: Task) -> list[Recurrence]:
    return recurrences(task.step, task.stage.carry)


def _common_objection(task: Task, parts: list[Recurrence]) -> str | None:
    for *_, eqn in nested(task.stage.eqns):
        if eqn.effects:
            return f"its {name_of(eqn)} has a side effect"
        if not _runs_on_guesses(eqn):
            return f"its {name_of(eqn)} cannot run for many steps at once"
    for part in parts:
        if not all(aval_of(var).size for var in part.state):
            return "its carry has an empty array"
        if not (part.is_inexact and part.is_cyclic):
            continue
        if not all(is_inexact(var.aval) for var in part.state):
            return "floating-point and other parts of its carry depend on each other"
        types = sorted({jnp.finfo(aval_of(var).dtype).dtype.name for var in part.state})
        if types not in (["float32"], ["float64"]):
            return (
                f"the loop rounds its carry to {' and '.join(types)} at each step, and only "
                "float32 or float64 alone can be solved"
            )
    return None


def _runs_on_guesses(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is the same under `vmap`, and sure to end on whatever state it is given."""
    if eqn in kinds.RANDOM | kinds.UNMAPPABLE_RANDOM:
        return is_movable(eqn)
    return eqn in kinds.PURE - kinds.WHILE - kinds.COLLECTIVES


def _is_affine(part: Recurrence) -> bool:
    """Whether one linear scan solves it."""
    dtype = aval_of(part.state[0]).dtype
    if part.nonlinearity or not isinstance(dtype, np.dtype) or dtype.kind == "b":
        return False
    return part.width <= (WIDEST_BLOCK if part.is_inexact else 1)


def _width(part: Recurrence) -> int:
    """The number of coefficients for each entry of the state."""
    return part.width if part.is_inexact and part.width <= WIDEST_BLOCK else 1


def _bytes_per_step(part: Recurrence) -> int:
    state = nbytes(part.state)
    if _is_affine(part) or not part.is_inexact:
        return (2 * _width(part) + 3) * state
    made = nbytes(var for eqn in part.eqns if needs_launch(eqn) for var in eqn.outvars)
    return (2 * _width(part) + 5) * state + _width(part) * made


def _run(task: Task, parts: list[Recurrence], block: Block) -> Results:
    def in_order(stack: jax.Array) -> jax.Array:
        return stack[::-1] if task.loop.reverse else stack

    step, first = task.step, dict(zip(task.stage.carry, block.carry, strict=True))
    rows = {var: in_order(stack) for var, stack in block.rows().items()}
    for part in parts:
        solver = Solver(part, block.invariants, rows, [first[i] for i in part.places], block.size)
        rows.update(zip(part.state, _solve(part, solver, task.target), strict=True))

    def outputs(row: Leaves) -> tuple[Leaves, Leaves, Leaves]:
        env = block.invariants | dict(zip(rows, row, strict=True))
        return task.run_step([env[step.carry[i]] for i in task.stage.carry], env)

    carry, ys, writes = jax.vmap(outputs)(list(rows.values()))
    return Results(
        [stack[-1] for stack in carry],
        block.filled_ys(list(map(in_order, ys))),
        list(map(in_order, writes)),
    )


def _solve(part: Recurrence, solver: Solver, target: Target) -> Leaves:
    if not part.is_cyclic:
        return solver.by_delay()
    if _is_affine(part):
        # Products of matrices can lose all their digits, so blocks are always checked. Elementwise
        # ones are safe from overflow, and on a GPU a check makes the host wait for each block.
        return solver.affine(checked=part.width > 1 or target.platform != "gpu")
    return solver.newton() if part.is_inexact else solver.step_by_step()
