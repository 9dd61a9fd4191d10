"""Raise an error that depends on traced values.

The program calls the host only once the check has failed, so a check that passes costs a branch. An
exported program cannot call the host, and does not raise. The caller must therefore also turn its
result into NaN, with the flag that `guard` returns. That use keeps the check from being pruned.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradkit._core import Leaves, LockedExecutor, Slot, Value, unsharded
from gradkit._jaxpr import Dims, HostCall, Lowering, MappedAxis, alike_on_mesh, batch_first, define

# Makes the exception from the numbers of the first failure.
Complaint = Callable[..., Exception]


def guard(complaint: Complaint, failed: Array, *numbers: Value) -> Array:
    """Raises `complaint(*numbers)` if any flag in `failed` is True, and returns `failed`.

    The numbers broadcast to the flags' shape. `complaint` must be hashable.
    """
    arrays = jnp.broadcast_arrays(failed, *map(lax.stop_gradient, numbers))
    return _guard_p.bind(*alike_on_mesh(*arrays), complaint=complaint)


def _check(failed: Value, *numbers: Value, complaint: Complaint) -> Value:
    if (flags := np.asarray(failed)).any():
        raise complaint(*(np.asarray(x).flat[flags.argmax()].item() for x in numbers))
    return failed


def _lower(lowering: Lowering, failed: Array, *numbers: Array, complaint: Complaint) -> Array:
    if lowering.for_export:
        return failed

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [_check(*arrays, complaint=complaint)]

    host = HostCall("a check", run, [Slot(failed.shape, failed.dtype)], LockedExecutor())
    return lax.cond(failed.any(), lambda: host(failed, *numbers)[0], lambda: failed)


def _batch(axis: MappedAxis, args: Leaves, dims: Dims, *, complaint: Complaint) -> Value:
    operands = batch_first(list(map(unsharded, args)), dims, axis.size)
    return _guard_p.bind(*operands, complaint=complaint), 0


_guard_p = define(
    "gradkit_guard",
    impl=_check,
    abstract_eval=lambda failed, *_, complaint: failed,
    lower=_lower,
    plain=lambda failed, *_, complaint: failed,
    batch=_batch,
    multiple_results=False,
)
