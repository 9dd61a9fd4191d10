"""Run a stage as a `fori_loop` over the steps of a block."""

from collections.abc import Mapping, Sequence
from functools import partial

from jax import Array, lax
from jax.extend.core import JaxprEqn

from gradkit._core import Leaves
from gradkit._jaxpr import bind, nbytes
from gradkit.recurrence._backends.xla import _chunks, _weights
from gradkit.recurrence._backends.xla._pieces import Pieces
from gradkit.recurrence._schedule import (
    Block,
    Estimate,
    Invariant,
    Method,
    Results,
    Runner,
    Target,
    Task,
    empty_stack,
    operation_count,
    put_rows,
)

# The share of a product's cost that a better layout of its weight is taken to save. It is a round
# figure and no measurement: the thresholds in `_weights` decide whether a layout gains at all.
_SAVING = 0.5


class XlaBackend:
    """XLA's loop, around products whose weights are laid out beforehand."""

    name = "xla"

    def is_candidate(self, target: Target, method: Method) -> bool:
        """It always is, for the stages that the named method cannot run."""
        return True

    def objection(self, task: Task) -> None:
        """There is none, since XLA runs whatever `lax.scan` does."""

    def estimate(self, task: Task) -> Estimate:
        """The plain cost, less what the weights' layouts save. The memory is their copies'."""
        if task.target.platform != "cpu":
            return _chunks.estimate(task)
        packed, transposed = _weights.choose_layouts(task)
        products = [*packed, *transposed]
        return Estimate(
            cost=task.plain_cost - _SAVING * sum(map(operation_count, products)),
            memory=nbytes(eqn.invars[task.step.weight_side(eqn)] for eqn in products),
            notes=dict.fromkeys(packed, "runs on the native kernel"),
        )

    def prepare(self, task: Task, invariant: Invariant) -> Runner:
        """Lays the weights out, and returns the loop."""
        if task.target.platform != "cpu":
            return partial(_chunks.run, task)
        packed, transposed = _weights.choose_layouts(task)
        products = {eqn: _weights.pack(task.step, eqn, invariant) for eqn in packed}
        products |= {eqn: _weights.transpose(task.step, eqn, invariant) for eqn in transposed}
        return partial(_run, task, products)


def _run(task: Task, products: Mapping[JaxprEqn, _weights.Multiply], block: Block) -> Results:
    size = block.size

    def body(count: Array, state: Results) -> Results:
        i = size - 1 - count if task.loop.reverse else count
        rows = {var: (stack, i) for var, stack in block.reads.items()}
        rows.update((var, (x, block.start + i)) for var, x in block.xs.items())
        env = block.invariants | {var: _row(*place) for var, place in rows.items()}
        pieces = Pieces(task.step, rows, task.stage.eqns, env)

        def apply(eqn: JaxprEqn, args: Sequence[Array]) -> Leaves:
            if eqn in products:
                return [products[eqn](args)]
            return pieces.cut(eqn) if pieces.can_cut(eqn) else bind(eqn, args)

        carry, ys, writes = task.run_step(state.carry, env, apply)
        return Results(
            carry,
            [put_rows(a, y[None], block.start + i) for a, y in zip(state.ys, ys, strict=True)],
            [put_rows(a, row[None], i) for a, row in zip(state.writes, writes, strict=True)],
        )

    state = Results(block.carry, block.ys, [empty_stack(var, size) for var in task.stage.writes])
    return lax.fori_loop(0, size, body, state, unroll=min(task.loop.unroll, size))


def _row(stack: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)
