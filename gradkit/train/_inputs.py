"""Check and copy what `gk.fit` is given."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr

from gradkit._core import PyTree, Value, is_key
from gradkit.train._results import FitResult

_KEYS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


def check_arguments(optimizer: Any, batches: Any, mesh: Any, checkpoint_dir: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax optimiser such as optax.adam(1e-3), but is {optimizer!r}."
        )
    iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not iterable or isinstance(batches, (Mapping, str)):
        raise TypeError(
            f"batches must yield one batch per step, but is a {type(batches).__name__}. "
            "To train on a single batch, pass itertools.repeat(batch) and steps."
        )
    if mesh is not None and not isinstance(mesh, jax.sharding.Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, but is {mesh!r}.")
    if checkpoint_dir is None:
        return
    check_folder("checkpoint_dir", checkpoint_dir)
    spanned = set() if mesh is None else {device.process_index for device in mesh.devices.flat}
    if jax.process_count() > max(len(spanned), 1):
        raise ValueError(
            f"All {jax.process_count()} processes write one checkpoint together, so "
            "checkpoint_dir needs a mesh that has devices of each."
        )


def check_options(
    callback: Any, callback_every: Any, nonfinite: Any, resume: Any, opt_state: Any, steps: Any
) -> None:
    check_count("steps", steps, 0)
    check_count("callback_every", callback_every, 1)
    if callback is not None and not (callable(callback) and callback_every):
        raise TypeError(
            "callback must be a function and callback_every a number, but they are "
            f"{callback!r} and {callback_every!r}."
        )
    if nonfinite not in ("raise", "skip", "pass"):
        raise ValueError(f'nonfinite must be "raise", "skip" or "pass", but is {nonfinite!r}.')
    if resume is None:
        return
    if not isinstance(resume, FitResult):
        raise TypeError(
            f"resume must be a FitResult, but is a {type(resume).__name__}. To resume from a "
            "folder, pass it as checkpoint_dir."
        )
    if opt_state is not None:
        raise ValueError(
            "Pass either resume or opt_state. To resume with another state of the optimiser, pass "
            "resume=dataclasses.replace(result, opt_state=...)."
        )
    if steps is not None and steps < resume.step:
        raise ValueError(
            f"steps is {steps}, but it counts the {resume.step} steps of resume too. For {steps} "
            f"more, pass steps={resume.step + steps}."
        )


def check_folder(name: str, folder: Any) -> None:
    if not isinstance(folder, (str, os.PathLike)) or folder == "":
        raise TypeError(f"{name} must be a path, but is {folder!r}.")


def check_count(name: str, count: Any, least: int) -> None:
    if count is not None and not isinstance(count, (int, np.integer)):
        raise TypeError(f"{name} must be an integer or None, but is {count!r}.")
    if count is not None and count < least:
        raise ValueError(f"{name} must be at least {least}, but is {count}.")


def copied(tree: PyTree, name: str) -> Any:
    """The same arrays in new buffers, which a step may donate."""

    def copy(path: Any, leaf: Value) -> Array:
        if not isinstance(leaf, (Array, np.ndarray, np.generic, int, float, complex)):
            raise TypeError(
                f"{name}{keystr(path)} must be an array, but is {leaf!r}. Only params may hold "
                "functions and strings."
            )
        # Unlike jnp.array, this compiles nothing for a new shape or sharding.
        plain = isinstance(leaf, Array) and is_local(leaf)
        array = jax.device_put(leaf, may_alias=False) if plain else jnp.array(leaf)
        # A weak type would turn strong after one step, and the step would be compiled again.
        return array.astype(array.dtype) if jax.typeof(array).weak_type else array

    return jax.tree.map_with_path(copy, tree)


def numbers(leaf: Value) -> Any:
    """An array, with a key as its integers."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def typed(data: Any, dtype: str) -> Any:
    """Undoes `numbers`, given the name of the dtype. A key of an unknown kind stays integers."""
    return jax.random.wrap_key_data(data, impl=_KEYS[dtype]) if dtype in _KEYS else data


def is_local(leaf: Value) -> bool:
    """Whether this process holds all of an array."""
    return not isinstance(leaf, Array) or leaf.is_fully_addressable


def digest(tree: PyTree) -> str:
    """A hash of the numbers in a pytree, less the arrays that span processes."""
    total = hashlib.sha256()
    for leaf in filter(is_local, jax.tree.leaves(tree)):
        total.update(np.asarray(numbers(leaf)).tobytes())
    return total.hexdigest()
