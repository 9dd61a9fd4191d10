"""The primitive that runs NumPy code on the host, eagerly or from a compiled program.

`jax.pure_callback` copies its operands with JAX on every call, which is slow, and can hang when
XLA has one thread. This primitive lowers straight to a Python callback, and nothing in it calls JAX
while a program runs. Under `vmap` it makes one call, which loops over the batch or hands it on
whole. It has no derivative: a caller that wants one wraps it in a rule, which may be another host
call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir

from gradkit._core import (
    EXIT_GATE,
    Aval,
    Executor,
    Leaves,
    OwnerThread,
    PyTree,
    Slot,
    Value,
    in_current_mode,
    is_key,
)
from gradkit._jaxpr._meshes import alike_on_mesh, sharded_like_batch
from gradkit._jaxpr._primitive import Dims, MappedAxis, define

ArrayFunction = Callable[[list[np.ndarray]], list[np.ndarray]]
BatchFunction = Callable[[int, list[np.ndarray]], list[np.ndarray]]


@dataclass(frozen=True, eq=False)
class HostCall:
    """A pure function of NumPy arrays, which can be called on JAX arrays under `jit` and `vmap`.

    Attributes:
        name: What errors and printed jaxprs call it.
        run: Takes a list of C-contiguous arrays, which it may keep or overwrite. It returns a list
            of arrays that nothing else refers to, and must not call JAX.
        results: The shape and dtype of each array that `run` returns.
        executor: Decides on which thread `run` is called.
        run_batch: `run_batch(size, arrays)` is `run` for a whole batch: every argument and result
            has a first axis of that size, which is at least 1. Nested `vmap`s share the one axis.
        remedy: What the error advises when JAX differentiates the call.
    """

    name: str
    run: ArrayFunction
    results: Sequence[Slot]
    executor: Executor
    run_batch: BatchFunction | None = None
    remedy: str = "For a second, take finite differences of the gradient."

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: Value) -> list[Value]:
        """The results of `run` on these JAX arrays. A PRNG key is passed as its raw data."""
        if not self.results:
            return []
        operands = alike_on_mesh(*map(_without_key_type, args))
        if not any(_is_64_bit(slot.dtype) for slot in self.results):
            return _host_p.bind(*operands, host=self)
        # JAX narrows a callback's results by the setting of the thread that runs it, which
        # `with jax.enable_x64()` does not reach. So they travel as 32-bit words.
        words = _host_p.bind(*operands, host=_in_words(self))
        return [_from_words(x, slot) for x, slot in zip(words, self.results, strict=True)]


def leaves_alike_on_mesh(tree: PyTree) -> PyTree:
    """`tree`, with all its arrays unsharded and varying over the same `shard_map` axes.

    Apply this to the inputs of a host call before a custom rule wraps it. JAX then sums the
    gradient of a replicated input over the shards.
    """
    alike = iter(alike_on_mesh(*(x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))))
    return jax.tree.map(lambda x: next(alike) if isinstance(x, jax.Array) else x, tree)


def _without_key_type(x: Value) -> Value:
    return jax.random.key_data(x) if is_key(x) else x


def _is_64_bit(dtype: np.dtype) -> bool:
    return dtype.itemsize == (16 if dtype.kind == "c" else 8)


def _in_words(host: HostCall) -> HostCall:
    """The same call, returning each 64-bit number as a pair of uint32."""
    results = [
        Slot((*shape, dtype.itemsize // 8, 2), np.dtype(np.uint32))
        if _is_64_bit(dtype)
        else Slot(shape, dtype)
        for shape, dtype in host.results
    ]

    def words(outs: list[np.ndarray], *batch: int) -> list[np.ndarray]:
        pairs = zip(outs, results, strict=True)
        return [x.ravel().view(slot.dtype).reshape(batch + slot.shape) for x, slot in pairs]

    whole = host.run_batch
    return replace(
        host,
        run=lambda args: words(host.run(args)),
        results=results,
        run_batch=whole and (lambda size, args: words(whole(size, args), size)),
    )


def _from_words(words: Value, slot: Slot) -> Value:
    if not _is_64_bit(slot.dtype):
        return words
    if slot.dtype.kind != "c":
        return lax.bitcast_convert_type(words, slot.dtype).reshape(slot.shape)
    parts = lax.bitcast_convert_type(words, np.float64)
    return lax.complex(parts[..., 0], parts[..., 1])


def _run_eagerly(*args: Value, host: HostCall) -> list[Value]:
    arrays = [np.array(x, jax.typeof(x).dtype, order="C") for x in args]
    return [jnp.asarray(x) for x in host.executor.run(host.run, arrays)]


def _shapes(*avals: Aval, host: HostCall) -> list[Aval]:
    # An operand's type says over which axes of a `shard_map` the results vary.
    like: Aval = avals[0] if avals else jax.core.ShapedArray((), np.float32)
    whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        like.update(shape=shape, dtype=dtype, sharding=whole, weak_type=False)
        for shape, dtype in host.results
    ]


def _lower(ctx: Any, *operands: Any, host: HostCall) -> Any:
    EXIT_GATE.in_use = True
    # An owner thread has a mode of its own, which is the same for eager calls.
    run = host.run if isinstance(host.executor, OwnerThread) else in_current_mode(host.run)

    def callback(*args: np.ndarray) -> list[np.ndarray]:
        if EXIT_GATE.is_shut:
            raise RuntimeError("Python is exiting.")
        return host.executor.run(run, [x.copy() for x in args])

    placement = _placement(ctx.module_context.axis_context)
    if placement and "tpu" in ctx.module_context.platforms:
        # There a call is several transfers, and only JAX's own callback knows how to place them.
        def through_jax(*args: Value) -> Leaves:
            types = [jax.ShapeDtypeStruct(*slot) for slot in host.results]
            return jax.pure_callback(lambda *xs: callback(*map(np.asarray, xs)), types, *args)

        return mlir.lower_fun(through_jax)(ctx, *operands)
    results: Any = mlir.emit_python_callback(
        ctx, callback, None, list(operands), ctx.avals_in, ctx.avals_out, has_side_effect=False
    )[0]
    if placement:
        _set_sharding(results[0].owner, placement, ctx.avals_out)
    return results


def _placement(axes: Any) -> Literal["each device", "first device"] | None:
    """Where a call runs in a program for several devices, by the rule of `jax.pure_callback`.

    None leaves it to XLA, as under a `shard_map` of only some axes, which JAX's callback refuses.
    """
    if hasattr(axes, "manual_axes"):
        return "each device" if set(axes.manual_axes) == set(axes.mesh.axis_names) else None
    return "first device" if getattr(axes, "num_devices", 1) > 1 else None


def _set_sharding(call: Any, placement: str, avals: Sequence[Aval]) -> None:
    """Annotates a call for XLA's partitioner. JAX has no public type for these shardings."""
    manual = placement == "each device"
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        text = "{manual}" if manual else "{maximal device=0}"
        call.attributes["mhlo.sharding"] = mlir.ir.StringAttr.get(text)
        return
    whole = (f"<mesh<[]>, [{', '.join(['{}'] * aval.ndim)}]>" for aval in avals)
    each = ", ".join(whole if manual else ["<mesh<[], device_ids=[0]>, []>"] * len(avals))
    call.attributes["sdy.sharding"] = mlir.ir.Attribute.parse(f"#sdy.sharding_per_value<[{each}]>")


def _batch(
    axis: MappedAxis, args: Sequence[Value], dims: Dims, *, host: HostCall
) -> tuple[Leaves, Dims]:
    """One call to the host for all the examples."""
    mapped = [dim is not None for dim in dims]
    batched = (_looped if host.run_batch is None or not axis.size else _whole)(
        host, axis.size, mapped
    )
    args = [x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True)]
    outs = _host_p.bind(*alike_on_mesh(*args), host=batched)
    return [sharded_like_batch(out, axis) for out in outs], [0] * len(outs)


def _looped(host: HostCall, size: int, mapped: Sequence[bool]) -> HostCall:
    """The call for a batch, which runs the examples one after another."""
    results = [slot.stacked(size) for slot in host.results]

    def run(args: list[np.ndarray]) -> list[np.ndarray]:
        stacks = [np.empty(*slot) for slot in results]
        for i in range(size):
            row = [x[i, ...] if m else x.copy() for x, m in zip(args, mapped, strict=True)]
            for stack, result in zip(stacks, host.run(row), strict=True):
                stack[i] = result
        return stacks

    return replace(host, run=run, results=results, run_batch=None)


def _whole(host: HostCall, size: int, mapped: Sequence[bool]) -> HostCall:
    """The call for a batch, which hands all of it to `run_batch`."""

    def run_batch(outer: int, args: list[np.ndarray]) -> list[np.ndarray]:
        assert host.run_batch is not None
        rows = [
            x.reshape(outer * size, *x.shape[2:]) if m else np.repeat(x, size, 0)
            for x, m in zip(args, mapped, strict=True)
        ]
        return [y.reshape(outer, size, *y.shape[1:]) for y in host.run_batch(outer * size, rows)]

    results = [slot.stacked(size) for slot in host.results]
    return replace(host, run=batch_of_one(run_batch), results=results, run_batch=run_batch)


def batch_of_one(run_batch: BatchFunction) -> ArrayFunction:
    """The `run` of a host call, made of its `run_batch`."""
    return lambda args: [y[0, ...] for y in run_batch(1, [x[None] for x in args])]


def _refuse_derivative(*_: object, host: HostCall) -> NoReturn:
    raise TypeError(
        f"{host.name} runs outside JAX and has no derivative of its own, so only first "
        f"derivatives pass through it. {host.remedy}"
    )


_host_p = define(
    "gradkit_host",
    impl=_run_eagerly,
    abstract_eval=_shapes,
    emit=_lower,
    jvp=_refuse_derivative,
    batch=_batch,
    cacheable=False,  # each call has its own callback
)
