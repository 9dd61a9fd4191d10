"""Run a loop by its plan, one block of steps at a time.

Before the first block, the values that no step changes are computed, and each back end prepares
its stage. In a block, the stages run in order. Every other equation runs under `vmap` for all of
the block's steps, at the point where a stage, an output or an accumulator first needs its result.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from gradkit._core import Leaves
from gradkit._jaxpr import Atom, aval_of, bind, kinds, sums_in_float16
from gradkit.recurrence._backends import BlockProducts, blank_stacks
from gradkit.recurrence._loop._block_sums import BlockSum
from gradkit.recurrence._schedule import Block, Invariant, Plan, put_rows, take_rows

# The carry, and the ys of all steps, filled in as far as the loop has come.
State = tuple[Leaves, Leaves]


def run_plan(plan: Plan, args: Sequence[Array]) -> Leaves:
    """The outputs of `plan.loop` on `args`."""
    loop, step, size = plan.loop, plan.step, plan.block
    consts, carry, xs = loop.inputs(args)
    blocks = _Blocks(plan, consts, xs)
    for total in plan.accumulators:
        carry[total.index] = jnp.asarray(carry[total.index])
    state: State = (carry, blank_stacks(step.ys, loop.length, plan.target, [*carry, *xs]))

    def full_block(i: Array | int, state: State) -> State:
        return blocks.run(loop.length - (i + 1) * size if loop.reverse else i * size, size, state)

    count, left = divmod(loop.length, size)
    state = full_block(0, state) if count == 1 else lax.fori_loop(0, count, full_block, state)
    if left:
        state = blocks.run(0 if loop.reverse else count * size, left, state)
    return [*state[0], *state[1]]


class _Blocks:
    """Runs blocks of steps on one set of weights and xs."""

    def __init__(self, plan: Plan, consts: Leaves, xs: Leaves) -> None:
        self._plan, self._step, self._products = plan, plan.step, BlockProducts(plan.target)
        self._xs = dict(zip(plan.step.xs, xs, strict=True))
        env = plan.step.environment(consts)
        self._hoisted = dict(zip(plan.hoisted, plan.step.compute(plan.hoisted, env), strict=True))
        self._runners = [c.backend.prepare(c.task, self._reader(env)) for c in plan.choices]

    def run(self, start: Array | int, size: int, state: State) -> State:
        """Advances `state` over the steps at positions `start` to `start + size`."""
        plan, step = self._plan, self._step
        carry, ys = map(list, state)
        # The varying values here are stacked over the block.
        env = self._hoisted | {var: take_rows(x, start, size) for var, x in self._xs.items()}

        def value(atom: Atom) -> Array:
            return step.compute([atom], env, self._for_all_steps)[0]

        for stage, runner in zip(plan.stages, self._runners, strict=True):
            block = Block(
                start,
                size,
                invariants=dict(self._hoisted),
                xs={var: self._xs[var] for var in stage.xs},
                reads={var: value(var) for var in stage.reads},
                carry=[carry[index] for index in stage.carry],
                ys=[ys[index] for index in stage.ys],
            )
            results = runner(block)
            env.update(zip(stage.writes, results.writes, strict=True))
            for index, new in zip(stage.carry, results.carry, strict=True):
                carry[index] = new
            for index, new in zip(stage.ys, results.ys, strict=True):
                ys[index] = new
        direct = {index for stage in plan.stages for index in stage.ys}
        for index, y in enumerate(step.ys):
            if index not in direct:
                rows = value(y) if step.varies(y) else lax.broadcast(value(y), (size,))
                ys[index] = put_rows(ys[index], rows, start)
        for total in plan.accumulators:
            terms = BlockSum(step, total, size, value, self._products)
            carry[total.index] = terms.add_to(carry[total.index])
        return carry, ys

    def _for_all_steps(self, eqn: JaxprEqn, args: Sequence[Array]) -> Leaves:
        axes = [0 if self._step.varies(atom) else None for atom in eqn.invars]
        if 0 not in axes:
            return bind(eqn, args)
        if None in axes and self._products.accepts(eqn):
            # What is traced inside a block must not outlive it, so the environment is a copy.
            invariant = self._reader(dict(self._hoisted))
            out = self._products.with_weight(self._step, eqn, args[axes.index(0)], invariant)
            if out is not None:
                return [out]
        if eqn in kinds.DOT and sums_in_float16() and aval_of(eqn.outvars[0]).dtype == jnp.float16:
            wide = eqn.replace(params=eqn.params | {"preferred_element_type": jnp.dtype("float32")})
            return [jax.vmap(lambda *args: bind(wide, args), axes)(*args)[0].astype(jnp.float16)]
        return jax.vmap(lambda *args: bind(eqn, args), axes)(*args)

    def _reader(self, env: dict[Var, Array]) -> Invariant:
        return lambda atom: self._step.compute([atom], env)[0]
