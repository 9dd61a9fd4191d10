"""Outside code that takes a whole batch: every array has one more axis in front."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import jax
import numpy as np

from gradkit._core import Executor, PyTree, Slot
from gradkit._jaxpr import ArrayFunction, HostCall, batch_of_one

# Makes the function of a host call for a batch of this size, or for one example if it is None.
RunForSize = Callable[[int | None], ArrayFunction]


def host_call(
    source: str, run_for: RunForSize, results: Sequence[Slot], executor: Executor, batched: bool
) -> HostCall:
    """The host call of code that takes one example, or always a batch if it is `batched`."""
    if not batched:
        return HostCall(source, run_for(None), results, executor)
    cached = cache(run_for)

    def run_batch(size: int, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return cached(size)(arrays)

    return HostCall(source, batch_of_one(run_batch), results, executor, run_batch)


def row_by_row(host: HostCall, for_each: Callable[[Callable[[int], None], int], None]) -> HostCall:
    """The same call, with `for_each(fn, size)` in place of the loop over the examples."""

    def run_batch(size: int, arrays: list[np.ndarray]) -> list[np.ndarray]:
        stacks = [np.empty(*slot.stacked(size)) for slot in host.results]

        def run_row(i: int) -> None:
            for stack, result in zip(stacks, host.run([x[i, ...] for x in arrays]), strict=True):
                stack[i] = result

        for_each(run_row, size)
        return stacks

    return replace(host, run_batch=run_batch)


def on_one_example(source: str, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)` without the axis of the batch, for an `fn` that needs one."""

    def only_row(path: jax.tree_util.KeyPath, leaf: PyTree) -> np.ndarray:
        if np.shape(leaf)[:1] != (1,):
            raise ValueError(
                f"{source} is declared to be batched, so every result must have the batch as its "
                f"first axis. For a batch of 1, result{jax.tree_util.keystr(path)} has shape "
                f"{np.shape(leaf)}."
            )
        return np.asarray(leaf)[0, ...]

    return jax.tree.map_with_path(only_row, fn(*jax.tree.map(lambda x: x[None], args)))
