"""One spelling for the functions and parameters that differ between JAX's versions."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
from jax import lax
from jax.extend import core
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from gradkit._core import Aval, PyTree, Value

# The parameters of an equation.
Params = Mapping[str, Any]
# The name of an axis of a mesh or of a `vmap`.
AxisName = Any


def _from_core(name: str) -> Any:
    """A function that later versions have moved from `jax.core` to `jax.extend.core`."""
    return getattr(core, name, None) or getattr(jax.core, name)


def is_tracing() -> bool:
    """Whether this call is inside any of JAX's transforms."""
    state = _from_core("get_opaque_trace_state")
    with jax.core.eval_context():
        outside = state()
    return state() != outside


def row_type(stack: Value) -> Aval:
    """The type of one row of an array, as a scan's step would see it."""
    return _from_core("mapped_aval")(stack.shape[0], 0, jax.typeof(stack))


def stacked_type(row: Aval, length: int) -> Aval:
    """The type of an array with `length` rows of this type."""
    return _from_core("unmapped_aval")(length, 0, row)


def closed(body: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    """A program as a closed jaxpr. From jax 0.12 the two classes are one."""
    return cast(ClosedJaxpr, body) if is_closed(body) else ClosedJaxpr(cast(Jaxpr, body), ())


def is_closed(body: Jaxpr | ClosedJaxpr) -> bool:
    """Whether a program holds the values of its constants."""
    return hasattr(body, "consts")


def bind_arguments(eqn: JaxprEqn) -> tuple[Sequence[Any], Params]:
    """The functions and the parameters that the primitive of an equation is bound with."""
    params: Any = eqn.primitive.get_bind_params(eqn.params)
    return params if isinstance(params, tuple) else ((), params)


def scan_counts(params: Params) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are the carry."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def has_mosaic_gpu() -> bool:
    """Whether Pallas has the interface to Mosaic GPU that gradkit's kernels are written for."""
    return jax.__version_info__ >= (0, 11)


def joins_constants() -> bool:
    """Whether XLA computes `x + c + d` as `x + (c + d)` for constants, and products likewise."""
    return jax.__version_info__ < (0, 12)


def sums_in_float16() -> bool:
    """Whether XLA for CPUs may round each partial sum of a large product to its float16 result."""
    return jax.__version_info__ < (0, 10)


def quick_compilation() -> dict[str, Any]:
    """The `compiler_options` for a program that takes longer to compile than to run."""
    emitters = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_backend_optimization_level": 1, **emitters}


def uses_scan3() -> bool:
    """Whether `lax.scan` is the one of the flag jax_scan3, which always runs forward."""
    return jax.config.values.get("jax_scan3", False)


def uses_remat3() -> bool:
    """Whether `jax.checkpoint` is that of jax_remat3, whose forward pass is not differentiated."""
    return jax.config.values.get("jax_remat3", False)


def uses_custom_vjp3() -> bool:
    """Whether `jax.custom_vjp` is that of jax_custom_vjp3, which is expanded before lowering."""
    return jax.config.values.get("jax_custom_vjp3", False)


def varying_axes(tree: PyTree) -> frozenset[AxisName]:
    """The `shard_map` axes over which any array in a pytree differs from device to device."""
    return frozenset().union(*(varying_axes_of(jax.typeof(x)) for x in jax.tree.leaves(tree)))


def varying_axes_of(aval: Aval) -> frozenset[AxisName]:
    """`varying_axes` for an array of this type."""
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def cast_to_varying(x: Value, axes: Sequence[AxisName]) -> Value:
    """`x`, with a type that says that it may differ over these further `shard_map` axes."""
    either: Any = lax
    return either.pcast(x, axes, to="varying") if hasattr(lax, "pcast") else either.pvary(x, axes)
