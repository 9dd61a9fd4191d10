"""Estimate how a kernel's time compares with that of the same stage in `lax.scan`.

The constants are nanoseconds, fitted roughly on an x86-64 server. They need only tell which of the
two is clearly the faster. A kernel gains where XLA pays for each operation, and loses where XLA
gives large operations to several threads while the kernel has no lanes.
"""

import math
import os

from jax.extend.core import JaxprEqn

from gradkit._jaxpr import aval_of, kinds, nested
from gradkit.recurrence._backends.cpu_kernel._tuning import Kernel
from gradkit.recurrence._schedule import StepGraph, Task, operation_count, weight_product

_PER_INSTRUCTION = 0.14
# A call costs less than this, but a smaller gain does not repay compiling the kernel.
_PER_CALL = 10_000
_XLA_PER_EQUATION = 25
_XLA_PER_ENTRY = 0.12
_XLA_PER_MULTIPLICATION = 0.055
# XLA gives an operation to several threads if each gets this much of it.
_XLA_PER_THREAD = 20_000
_LARGE = 2**13
# XLA folds these into the operations that read their results.
_FUSED = kinds.CONCATENATE | kinds.PAD | kinds.SLICE | kinds.SPLIT | kinds.VIEWS


def relative_time(task: Task, kernel: Kernel) -> float:
    """The kernel's time over that of `lax.scan`."""
    # These are the machine's cores, so confining a process to fewer does not change its results.
    threads, stage = os.cpu_count() or 1, task.stage
    plain: float = _XLA_PER_EQUATION * (
        1 + len([*stage.xs, *stage.reads, *stage.ys, *stage.writes])
    )
    for *outer, eqn in nested(stage.eqns):
        time = _xla_time(task.step, eqn)
        time /= min(max(time / _XLA_PER_THREAD, 1), threads)
        repeats = math.prod(loop.params["length"] for loop in outer if loop in kinds.LAX_SCAN)
        plain += repeats * (time + _XLA_PER_EQUATION)
    time = _PER_INSTRUCTION * kernel.cost(threads) + _PER_CALL / task.loop.length
    # On large arrays XLA is fast too, and both estimates are rough, so it gets the close calls.
    made = (var for eqn in stage.eqns for var in eqn.outvars)
    large = any(aval_of(var).size >= _LARGE for var in made if task.step.varies(var))
    return time / plain * (1.5 if large and not kernel.tiles else 1)


def repays_threads(kernel: Kernel, steps: int) -> bool:
    """Whether so many steps are enough work to wake other threads for."""
    return _PER_INSTRUCTION * kernel.cost(1) * steps > 2 * _PER_CALL


def _xla_time(step: StepGraph, eqn: JaxprEqn) -> float:
    """The time of an equation's arithmetic in XLA, on one thread."""
    if eqn in _FUSED or not eqn.invars or not eqn.outvars:
        return 0
    first = aval_of(eqn.invars[0])
    scale = 4 if getattr(first.dtype, "kind", "") == "c" else 1
    if eqn in kinds.DOT:
        product = weight_product(step, eqn)
        reading = 1.5 / product.rows if product and product.rows else 0
        return scale * operation_count(eqn) * _XLA_PER_MULTIPLICATION * (1 + reading)
    entries = first.size if eqn in kinds.REDUCTIONS else operation_count(eqn)
    if eqn in kinds.DYNAMIC_UPDATE_SLICE | kinds.SCATTERS:  # XLA updates in place
        entries = aval_of(eqn.invars[2 if eqn in kinds.SCATTERS else 1]).size
    scale *= 8 if eqn in kinds.TRANSCENDENTAL | kinds.DIV | kinds.SQRT else 1
    return scale * entries * _XLA_PER_ENTRY
