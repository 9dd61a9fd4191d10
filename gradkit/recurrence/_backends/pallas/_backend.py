"""Answer the planner's questions about running a stage as a Pallas kernel, and call that kernel."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradkit._core import Aval
from gradkit._jaxpr import Atom, aval_of, has_mosaic_gpu, varying, varying_axes_of
from gradkit.recurrence._backends.pallas import _launch
from gradkit.recurrence._backends.pallas._operations import vector_dtype
from gradkit.recurrence._backends.pallas._vectors import STACKS, VectorProgram
from gradkit.recurrence._kernel import Role, Tensor, UnsupportedError
from gradkit.recurrence._schedule import (
    BYTES_PER_MICROSECOND,
    KERNEL,
    LAUNCH,
    Block,
    Estimate,
    Invariant,
    Method,
    Results,
    Runner,
    Target,
    Task,
)

_LEAST_MEMORY = 2**26


class PallasBackend:
    """One kernel for a block, in which each lane keeps its carry in registers for all steps."""

    name = KERNEL

    def is_candidate(self, target: Target, method: Method) -> bool:
        """It runs only on request, since it has never run on a GPU or a TPU."""
        return method == KERNEL and target.platform != "cpu"

    def objection(self, task: Task) -> str | None:
        """The reason that there is no kernel for the stage, or None."""
        if task.target.platform is None:
            return "a kernel is for one GPU or TPU platform at a time"
        if task.target.platform == "gpu" and not has_mosaic_gpu():
            return "kernels for GPUs need jax 0.11 or newer"
        if task.target.partitioned:
            return "XLA cannot spread it over several devices"
        try:
            _program(task)
        except UnsupportedError as error:
            return str(error)
        return None

    def estimate(self, task: Task) -> Estimate:
        """One launch for a block, and the memory traffic of each step."""
        program = _program(task)
        layout, tensors = program.layout, [*program.operands, *program.results]
        sizes = {tensor: 4 * math.prod(layout.shape(tensor)) for tensor in tensors}
        stacks = [tensor for tensor in tensors if tensor.role in STACKS]
        time = LAUNCH / task.block + sum(map(sizes.__getitem__, stacks)) / BYTES_PER_MICROSECOND
        return Estimate(
            cost=task.cost_of(time),
            memory=sum(size for t, size in sizes.items() if t.role is Role.INVARIANT),
            # A stack needs a copy if it is padded or broadcast.
            memory_per_step=sum(sizes[t] for t in stacks if sizes[t] != t.nbytes),
            block=task.loop.length,
            least_memory=_LEAST_MEMORY,
            remark=f"on {layout.lanes} lanes in {layout.tiles} tiles",
        )

    def prepare(self, task: Task, invariant: Invariant) -> Runner:
        """Lays out the values that are the same at every step."""
        program = _program(task)
        fixed = (tensor for tensor in program.operands if tensor.role is Role.INVARIANT)
        weights = {tensor: program.layout.pack(tensor, invariant(tensor.key)) for tensor in fixed}
        return partial(_run, task, program, weights)


def _program(task: Task) -> VectorProgram:
    return VectorProgram(task.program(), _launch.TILES[str(task.target.platform)])


def _run(task: Task, program: VectorProgram, weights: dict[Tensor, Array], block: Block) -> Results:
    step, stage, layout = task.step, task.stage, program.layout
    given: dict[Any, Array] = {**block.rows(), **dict(enumerate(block.carry))}
    atoms: dict[Role, list[Atom]] = {
        Role.LAST: [step.carry[index] for index in stage.carry],
        Role.Y: [step.ys[index] for index in stage.ys],
        Role.WRITE: list(stage.writes),
    }

    def packed(tensor: Tensor) -> Array:
        pack = partial(layout.pack, tensor)
        return (jax.vmap(pack) if tensor.role in STACKS else pack)(given[tensor.key])

    def packed_type(tensor: Tensor) -> Aval:
        shape = (*[block.size] * (tensor.role in STACKS), *layout.shape(tensor))
        aval, dtype = aval_of(atoms[tensor.role][tensor.key]), vector_dtype(tensor.dtype)
        whole = aval.sharding.update(spec=jax.P())
        return aval.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)

    def unpacked(tensor: Tensor, x: Array) -> Array:
        aval = aval_of(atoms[tensor.role][tensor.key])
        unpack = partial(layout.unpack, tensor, jnp.issubdtype(aval.dtype, jnp.complexfloating))
        x = (jax.vmap(unpack) if tensor.role in STACKS else unpack)(x)
        return varying(x, varying_axes_of(aval))

    args = [weights[t] if t in weights else packed(t) for t in program.operands]
    launch = _launch.on_gpu if task.target.platform == "gpu" else _launch.on_tpu
    types = list(map(packed_type, program.results))
    values = launch(program, args, types, block.size, task.loop.reverse)
    found = {(t.role, t.key): unpacked(t, x) for t, x in zip(program.results, values, strict=True)}
    carry, ys, writes = ([found[role, i] for i in range(len(own))] for role, own in atoms.items())
    return Results(carry, block.filled_ys(ys), writes)
