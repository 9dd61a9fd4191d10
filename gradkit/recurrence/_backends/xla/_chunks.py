"""Run a stage in chunks of unrolled steps, which is how an accelerator needs the fewest launches.

Each chunk cuts its rows from a stack once, and its steps index those with constants. Their results
go into each stack in one write. XLA is then free to fuse the arithmetic of several steps.
"""

import jax.numpy as jnp
from jax import Array, lax

from gradkit._jaxpr import nbytes
from gradkit.recurrence._schedule import (
    LAUNCH,
    Block,
    Estimate,
    Results,
    Task,
    chunk_size,
    empty_stack,
    put_rows,
    step_time,
    take_rows,
)


def estimate(task: Task) -> Estimate:
    """The cost of the stage in chunks."""
    stage, chunk = task.stage, _chunk(task, task.block)
    time = step_time(stage.eqns, len([*stage.ys, *stage.writes]), chunk)
    # XLA copies the carry before a loop.
    time += LAUNCH * (len(stage.carry) + 1) / task.block
    return Estimate(task.cost_of(time), remark="in unrolled chunks" if chunk > 1 else "")


def run(task: Task, block: Block) -> Results:
    """Runs the steps of one block."""
    size, reverse = block.size, task.loop.reverse
    chunk = _chunk(task, size)

    def run_chunk(first: Array | int, count: int, state: Results) -> Results:
        rows = {var: take_rows(x, first, count) for var, x in block.reads.items()}
        rows |= {var: take_rows(x, block.start + first, count) for var, x in block.xs.items()}
        carry, direction, outputs = state.carry, -1 if reverse else 1, []
        for i in range(count)[::direction]:
            own = {var: lax.index_in_dim(x, i, keepdims=False) for var, x in rows.items()}
            carry, ys, writes = task.run_step(carry, block.invariants | own)
            outputs.append([*ys, *writes])
        new = (jnp.stack(steps) for steps in zip(*outputs[::direction], strict=True))
        ys = [put_rows(y, next(new), block.start + first) for y in state.ys]
        return Results(carry, ys, [put_rows(stack, next(new), first) for stack in state.writes])

    def full_chunk(i: Array | int, state: Results) -> Results:
        return run_chunk(size - (i + 1) * chunk if reverse else i * chunk, chunk, state)

    state = Results(block.carry, block.ys, [empty_stack(var, size) for var in task.stage.writes])
    count, left = divmod(size, chunk)
    state = full_chunk(0, state) if count == 1 else lax.fori_loop(0, count, full_chunk, state)
    return run_chunk(0 if reverse else count * chunk, left, state) if left else state


def _chunk(task: Task, size: int) -> int:
    stage = task.stage
    rows = [*stage.xs, *stage.reads, *stage.writes, *(task.step.ys[i] for i in stage.ys)]
    return chunk_size(stage.eqns, size, nbytes(rows), task.loop.unroll)
