"""Answer the planner's questions about running a stage as one kernel, and call that kernel."""

from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from gradkit._core import Aval
from gradkit._jaxpr import aval_of, nbytes, nested, stacked_type
from gradkit.recurrence._backends._calls import call_native
from gradkit.recurrence._backends.cpu_kernel import _jit
from gradkit.recurrence._backends.cpu_kernel._function import row_bytes, write_module
from gradkit.recurrence._backends.cpu_kernel._layout import padded_row
from gradkit.recurrence._backends.cpu_kernel._packing import Packed
from gradkit.recurrence._backends.cpu_kernel._timing import relative_time, repays_threads
from gradkit.recurrence._backends.cpu_kernel._tuning import Kernel, tune
from gradkit.recurrence._kernel import Role, Tensor, UnsupportedError
from gradkit.recurrence._schedule import (
    KERNEL,
    Block,
    Estimate,
    Invariant,
    Method,
    Results,
    Runner,
    Target,
    Task,
)

# LLVM takes up to a second for 10,000 instructions. A kernel may have about that many, and more as
# XLA's own time to compile the step grows.
_INSTRUCTIONS, _PER_EQUATION, _MOST_INSTRUCTIONS = 12_000, 40, 40_000
# The stacks that pass between a kernel and the products around it should stay in the cache.
_BLOCK_BYTES, _BLOCK_STEPS = 2**21, 256


class CpuKernelBackend:
    """Machine code that runs all steps of a block, one tile of the lanes after another."""

    name = KERNEL

    def __init__(self) -> None:
        self._kernels: WeakKeyDictionary[Task, Kernel | str] = WeakKeyDictionary()

    def is_candidate(self, target: Target, method: Method) -> bool:
        """It is on a CPU, unless XLA's loop is asked for."""
        return target.platform == "cpu" and method != "sequential"

    def objection(self, task: Task) -> str | None:
        """The reason that there is no kernel for the stage, or None."""
        if task.target.exported:
            return "an exported program must run without gradkit"
        if task.target.partitioned:
            return "XLA cannot spread it over several devices"
        kernel = self._tuned(task)
        return kernel if isinstance(kernel, str) else None

    def estimate(self, task: Task) -> Estimate:
        """The plain cost, scaled by how a kernel's time compares with `lax.scan`'s."""
        kernel, stage = self._kernel(task), task.stage
        passed = nbytes([*stage.reads, *stage.writes])
        by_role = {role: [t for t in kernel.results if t.role is role] for role in Role}
        packed = [tensor for tensor in kernel.operands if isinstance(tensor.key, Packed)]
        lanes = kernel.routines[0].layout.lanes.count
        return Estimate(
            cost=max(task.plain_cost, 1) * relative_time(task, kernel),
            memory=sum(tensor.nbytes for tensor in (*packed, *by_role[Role.TOTAL])),
            memory_per_step=sum(map(row_bytes, by_role[Role.PARTIAL])),
            block=min(_BLOCK_BYTES // passed, _BLOCK_STEPS) if passed else task.loop.length,
            remark=f"on {lanes} lanes in {kernel.tiles} tiles" if kernel.tiles else "without lanes",
        )

    def prepare(self, task: Task, invariant: Invariant) -> Runner:
        """Compiles the kernel and packs its weights."""
        kernel = self._kernel(task)
        key = _jit.register(write_module(kernel, _jit.host(), task.loop.reverse), kernel.tiles)

        def value(key: Var | Packed) -> Array:
            return key.of(value(key.weight.key)) if isinstance(key, Packed) else invariant(key)

        weights = {t: value(t.key) for t in kernel.operands if t.role is Role.INVARIANT}
        return partial(_run, task, kernel, key, weights)

    def _kernel(self, task: Task) -> Kernel:
        kernel = self._tuned(task)
        assert isinstance(kernel, Kernel)
        return kernel

    def _tuned(self, task: Task) -> Kernel | str:
        if task not in self._kernels:
            try:
                self._kernels[task] = _tune(task)
            except UnsupportedError as error:
                self._kernels[task] = str(error)
        return self._kernels[task]


def _tune(task: Task) -> Kernel:
    program = task.program()
    if reason := _jit.obstacle():
        raise UnsupportedError(reason)
    count = sum(1 for _ in nested(task.stage.eqns))
    most = min(_INSTRUCTIONS + _PER_EQUATION * count, _MOST_INSTRUCTIONS)
    return tune(program, _jit.host(), most)


def _run(
    task: Task, kernel: Kernel, key: str, weights: dict[Tensor, Array], block: Block
) -> Results:
    step, stage, size = task.step, task.stage, block.size
    given: dict[Role, Mapping[Any, Array]] = {
        Role.X: block.xs,
        Role.READ: block.reads,
        Role.FIRST: dict(enumerate(block.carry)),
    }
    args = [jnp.stack([jnp.int32(block.start), jnp.int32(size)])]
    args += [weights[t] if t in weights else given[t.role][t.key] for t in kernel.operands]
    types = {
        Role.LAST: [aval_of(step.carry[index]) for index in stage.carry],
        Role.Y: list(map(jax.typeof, block.ys)),
        Role.WRITE: [stacked_type(aval_of(var), size) for var in stage.writes],
    }

    def result_type(tensor: Tensor) -> Aval:
        if tensor.role in types:
            return types[tensor.role][tensor.key]
        rows = size if tensor.role is Role.PARTIAL else 1
        return jax.core.ShapedArray((rows, tensor.shape[0], padded_row(tensor)), tensor.dtype)

    aliases = {}
    for number, tensor in enumerate(kernel.results):
        # A kernel that writes every row needs no array to write into.
        if tensor.role is Role.Y and size < task.loop.length:
            aliases[len(args)] = number
            args.append(block.ys[tensor.key])
    threads = repays_threads(kernel, size)
    values = call_native(
        "run_kernel",
        args,
        list(map(result_type, kernel.results)),
        aliases,
        key=key,
        threads=threads,
    )
    found = {(t.role, t.key): value for t, value in zip(kernel.results, values, strict=True)}
    carry, ys, writes = ([found[role, i] for i in range(len(own))] for role, own in types.items())
    return Results(carry, ys, writes)
