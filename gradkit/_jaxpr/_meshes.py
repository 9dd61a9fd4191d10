"""Bring the operands of a primitive to one type on a mesh, as JAX's own operations do."""

from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec


def alike_on_mesh(*arrays: Any) -> list[Any]:
    """The arrays, none explicitly sharded, and each varying over the `shard_map` axes any does."""
    axes = frozenset().union(*map(_varying_axes, arrays))
    return [_varying(_whole(x), tuple(sorted(axes - _varying_axes(x)))) for x in arrays]


def _varying_axes(x: Any) -> frozenset[Any]:
    aval: Any = jax.typeof(x)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def _varying(x: Any, axes: tuple[Any, ...]) -> Any:
    if not axes:
        return x
    either: Any = lax
    return either.pcast(x, axes, to="varying") if hasattr(lax, "pcast") else either.pvary(x, axes)


def _whole(x: Any) -> Any:
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec()))
