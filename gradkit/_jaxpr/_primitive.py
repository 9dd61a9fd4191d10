"""The one way to define a primitive, and what its rules need of JAX's interpreters."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from gradkit._core import Aval, Leaves, Value, is_inexact, is_key

Rule = Callable[..., Any]
# For each operand or result under `vmap`, its mapped axis, or None.
Dims = Sequence[int | None]

_OWN: set[Primitive] = set()
_COMPOSITES: set[Primitive] = set()
_PLAIN_FORMS: dict[Primitive, Rule] = {}


class MappedAxis(Protocol):
    """What JAX tells a batching rule about the `vmap`."""

    name: Hashable
    size: int
    spmd_name: Hashable
    explicit_mesh_axis: Hashable


@dataclass(frozen=True)
class Lowering:
    """What is known about a program when a primitive in it is lowered.

    Attributes:
        platforms: JAX's names for the platforms that will run the result. A CPU gets its own.
        partitioned: Whether XLA may spread the program over several devices.
        for_export: Whether `jax.export` makes it, so that it may run where gradkit is missing.
        avals: The types of the primitive's operands.
    """

    platforms: Sequence[str]
    partitioned: bool
    for_export: bool
    avals: Sequence[Aval]

    @property
    def on_cpu(self) -> bool:
        """Whether the result is for a CPU."""
        return "cpu" in self.platforms


def define(
    name: str,
    *,
    impl: Rule,
    abstract_eval: Rule,
    lower: Rule | None = None,
    emit: Rule | None = None,
    plain: Rule | None = None,
    jvp: Rule | None = None,
    transpose: Rule | None = None,
    batch: Rule | None = None,
    axes: Rule | None = None,
    prune: Callable[[Sequence[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]] | None = None,
    effects: Rule | None = None,
    multiple_results: bool = True,
    composite: bool = False,
    cacheable: bool = True,
    is_high: Callable[[], bool] | None = None,
) -> Primitive:
    """A new primitive with these rules. Each rule also gets the parameters, as keywords.

    Args:
        impl: `impl(*operands)` runs it eagerly. By default it is also traced to lower it.
        abstract_eval: `abstract_eval(*avals)` gives the types of the results.
        lower: `lower(lowering, *operands)` is traced in the place of `impl`; see `Lowering`.
        emit: A lowering rule that writes MLIR itself.
        plain: `plain(*operands)` gives the results and their derivatives from JAX's own
            primitives, for `gk.plain_jax`. A composite needs none.
        jvp: `jvp(primals, tangents)` gives the results and their tangents. See `is_zero`.
        transpose: `transpose(cotangents, *operands)` gives one cotangent, or None, for each
            operand. See `is_linear_input`.
        batch: `batch(axis, operands, dims)` gives the results and their mapped axes. It is called
            only if some operand is mapped, or if the axis is among `axes`.
        axes: `axes()` gives the names of the axes over which its rules call collectives.
        prune: `prune(used_results, eqn)` gives the operands that are still read, and a smaller
            equation or None.
        effects: `effects()` gives the side effects of an equation. By default it has none.
        composite: Whether it exists only for its derivative, so that a pass that wants values may
            put the trace of `impl` in its place.
        cacheable: Whether equal equations may share one lowering.
        is_high: Says whether JAX is to put `impl` in its place when it expands hijax primitives,
            which is before it lowers any.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(impl)
    primitive.def_abstract_eval(abstract_eval)
    if effects is not None:
        primitive.def_effectful_abstract_eval(
            lambda *avals, **params: (abstract_eval(*avals, **params), effects(**params))
        )
    if lower is not None:
        register_lowering(primitive, lower)
    else:
        rule = emit or mlir.lower_fun(impl, multiple_results)
        mlir.register_lowering(primitive, rule, cacheable=cacheable)
    if plain is not None:
        _PLAIN_FORMS[primitive] = plain
    if jvp is not None:
        ad.primitive_jvps[primitive] = jvp
    if transpose is not None:
        ad.primitive_transposes[primitive] = transpose
    if batch is not None:
        batcher = partial(_batch_if_mapped, primitive, batch, axes)
        batching.fancy_primitive_batchers[primitive] = batcher
    if prune is not None:
        # JAX's versions pass different flags between these two.
        pe.dce_rules[primitive] = lambda *args: prune(args[0], args[-1])
    if is_high is not None:
        vars(primitive).update(is_high=lambda *_, **params: is_high(), to_lojax=impl)
    return declare_own(primitive, composite=composite)


def marker(
    name: str, *, jvp: Rule | None = None, transpose: Rule | None = None, batch: Rule | None = None
) -> Primitive:
    """A primitive that returns its operands, and adds nothing to a compiled program.

    By default the tangents get the same mark. Cotangents pass through unmarked.
    """

    def identity(*args: Value, **_: object) -> list[Value]:
        return list(args)

    def marked_jvp(primals: Leaves, tangents: Leaves, **params: object) -> tuple[Leaves, Leaves]:
        def mark(tangent: Value) -> Value:
            absent = is_zero(tangent) or not is_inexact(tangent)
            return tangent if absent else primitive.bind(tangent, **params)[0]

        return primitive.bind(*primals, **params), list(map(mark, tangents))

    def passed_on(cotangents: Leaves, *args: Value, **_: object) -> list[Value]:
        return [d if is_linear_input(x) else None for d, x in zip(cotangents, args, strict=True)]

    def same_dims(_: MappedAxis, args: Leaves, dims: Dims, **params: object) -> tuple[Leaves, Dims]:
        return primitive.bind(*args, **params), dims

    primitive = define(
        name,
        impl=identity,
        abstract_eval=identity,
        emit=lambda _, *args, **params: list(args),
        jvp=jvp or marked_jvp,
        transpose=transpose or passed_on,
        batch=batch or same_dims,
        composite=True,
    )
    return primitive


def declare_own(primitive: Primitive, *, composite: bool = False) -> Primitive:
    """Notes that a primitive is gradkit's, and returns it. `composite` is as in `define`."""
    _OWN.add(primitive)
    if composite:
        _COMPOSITES.add(primitive)
    return primitive


def is_own(eqn: JaxprEqn) -> bool:
    """Whether the primitive of an equation is gradkit's."""
    return eqn.primitive in _OWN


def is_composite(eqn: JaxprEqn) -> bool:
    """Whether the primitive of an equation was defined as a composite."""
    return eqn.primitive in _COMPOSITES


def plain_form(eqn: JaxprEqn) -> Rule | None:
    """The rule `plain` that the primitive of an equation was defined with."""
    return _PLAIN_FORMS.get(eqn.primitive)


def register_lowering(primitive: Primitive, lower: Rule) -> None:
    """Lowers a primitive by tracing `lower(lowering, *operands, **params)`."""

    def rule(on_cpu: bool, ctx: Any, *args: Any, **params: Any) -> Any:
        for_export = ctx.module_context.lowering_parameters.for_export
        others = [name for name in ctx.module_context.platforms if name != "cpu"]
        platforms = ["cpu"] if on_cpu else others
        lowering = Lowering(platforms, _is_partitioned(ctx), for_export, ctx.avals_in)
        run = partial(lower, lowering, **params)
        return mlir.lower_fun(run, primitive.multiple_results)(ctx, *args)

    mlir.register_lowering(primitive, partial(rule, False))
    mlir.register_lowering(primitive, partial(rule, True), "cpu")


def _is_partitioned(ctx: Any) -> bool:
    axes = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1) > 1


def _batch_if_mapped(
    primitive: Primitive,
    batch: Rule,
    axes: Rule | None,
    axis: MappedAxis,
    args: Leaves,
    dims: Dims,
    /,
    **params: Any,
) -> Any:
    if any(dim is not None for dim in dims) or (axes and axis.name in axes(**params)):
        return batch(axis, args, dims, **params)
    out = primitive.bind(*args, **params)
    return out, [None] * len(out) if primitive.multiple_results else None


def is_zero(tangent: Value) -> bool:
    """Whether a tangent or cotangent is a symbolic zero, which has a type but no array."""
    return isinstance(tangent, ad.Zero)


def zero_tangent(value: Value) -> Value:
    """The symbolic zero that is the tangent of a constant `value`."""
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def instantiate_zeros(tangent: Value) -> Value:
    """An array of zeros for a symbolic zero. Any other tangent is returned as it is."""
    return ad.instantiate_zeros(tangent)


def zeros_of_type(aval: Aval) -> Value:
    """Zeros with the shape, dtype and sharding of a type."""
    return ad.zeros_like_aval(aval)


def placeholder(aval: Aval) -> Value:
    """What stands for a value of this type that is not read: zeros, even for keys."""
    return jnp.zeros(aval.shape, aval.dtype) if is_key(aval) else zeros_of_type(aval)


def is_linear_input(operand: Value) -> bool:
    """Whether a transpose rule is to give this operand a cotangent. It has only a type."""
    return ad.is_undefined_primal(operand)


def type_of(value: Value) -> Aval:
    """`jax.typeof`, for symbolic zeros and linear inputs too."""
    if isinstance(value, (ad.Zero, ad.UndefinedPrimal, jax.core.Tracer)):
        return value.aval
    return jax.typeof(value)


def batch_first(values: Leaves, dims: Dims, size: int) -> list[Value]:
    """The values with the mapped axis first. One that is not mapped is broadcast along it."""
    return [batching.bdim_at_front(x, dim, size) for x, dim in zip(values, dims, strict=True)]
