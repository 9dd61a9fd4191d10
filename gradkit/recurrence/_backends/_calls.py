"""Call the native library for results of any types, and make stacks with it."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from gradkit import _native
from gradkit._core import Aval, Leaves, merge, select
from gradkit._jaxpr import Atom, aval_of, define, nbytes, stacked_type
from gradkit.recurrence._schedule import Target, empty_stack

# Filling a smaller stack with zeros takes no time worth saving.
_LARGE_STACK = 2**18


def call_native(
    handler: str,
    args: Sequence[Array],
    avals: Sequence[Aval],
    aliases: Mapping[int, int],
    **attributes: Hashable,
) -> Leaves:
    """Results of types `avals`. `aliases` maps operands to the results that begin as them."""
    pairs = {"aliases": tuple(aliases.items()), "attributes": tuple(attributes.items())}
    return _call_p.bind(*args, handler=handler, avals=tuple(avals), **pairs)


def blank_stacks(
    atoms: Sequence[Atom], length: int, target: Target, inputs: Sequence[Array]
) -> Leaves:
    """Stacks for a loop that writes every row before it reads any. Large ones are not cleared.

    They are made once the loop's `inputs` are ready, so that they take no memory any earlier.
    """
    large = [_is_plain(aval_of(x)) and length * nbytes([x]) >= _LARGE_STACK for x in atoms]
    if not (any(large) and target.is_local_cpu and _native.is_available()):
        return [empty_stack(atom, length) for atom in atoms]
    avals = [stacked_type(aval_of(atom), length) for atom in select(atoms, large)]
    ready = [x for x in inputs if _is_plain(jax.typeof(x))]
    stacks = call_native("allocate", ready, avals, {}, clear=False)
    return merge(large, stacks, [empty_stack(x, length) for x in select(atoms, large, False)])


def cleared_arrays(avals: Sequence[Aval], target: Target) -> Leaves | None:
    """Zeros of these types from the native library, or None where it cannot make them."""
    usable = all(map(_is_plain, avals)) and target.is_local_cpu and _native.is_available()
    return call_native("allocate", [], avals, {}, clear=True) if usable else None


def _is_plain(aval: Aval) -> bool:
    on_device = aval.memory_space == jax.memory.Space.Device
    return isinstance(aval.dtype, np.dtype) and aval.dtype.kind in "biufc" and on_device


def _emit(ctx: Any, *args: Any, handler: str, avals: Any, aliases: Any, attributes: Any) -> Any:
    rule = jax.ffi.ffi_lowering(f"gradkit_{handler}", operand_output_aliases=dict(aliases))
    return rule(ctx, *args, **dict(attributes))


def _eagerly(*args: Array, **params: Any) -> Leaves:
    return jax.jit(partial(_call_p.bind, **params))(*args)


# Unlike `ffi_call`, this gives each result a type of its own under `shard_map`.
_call_p = define(
    "gradkit_native", impl=_eagerly, abstract_eval=lambda *_, avals, **__: list(avals), emit=_emit
)
