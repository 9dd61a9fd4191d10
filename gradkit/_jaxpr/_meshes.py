"""Bring the operands of a primitive to one type on a mesh, as JAX's own operations do."""

from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec


def alike_on_mesh(*arrays: Any) -> list[Any]:
    """The arrays, none explicitly sharded, and each varying over the `shard_map` axes any does."""
    axes = frozenset().union(*map(_varying_axes, arrays))
    return [_varying(unsharded(x), tuple(sorted(axes - _varying_axes(x)))) for x in arrays]


def _varying_axes(x: Any) -> frozenset[Any]:
    aval: Any = jax.typeof(x)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def _varying(x: Any, axes: tuple[Any, ...]) -> Any:
    if not axes:
        return x
    either: Any = lax
    return either.pcast(x, axes, to="varying") if hasattr(lax, "pcast") else either.pvary(x, axes)


def unsharded(x: Any) -> Any:
    """`x`, gathered to every device if its type says that it is sharded."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec()))


def sharded_like_batch(x: Any, axis: Any) -> Any:
    """`x`, or None, with its first axis sharded as the mapped axis of a `vmap` explicitly is."""
    if x is None or not axis.explicit_mesh_axis:
        return x
    sharding = jax.typeof(x).sharding
    spec = PartitionSpec(axis.explicit_mesh_axis, *sharding.spec[1:])
    return jax.sharding.reshard(x, sharding.update(spec=spec) if sharding.mesh.axis_names else spec)
