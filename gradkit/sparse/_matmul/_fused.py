"""Get both gradients of an SpMM from one pass over the matrix's entries.

The gradient of `A @ x` is an SDDMM for A's values and an SpMM for x, which read the same memory.
JAX transposes one equation at a time, so to fuse them, both terms of the product rule are bound as
one `tangent` primitive, whose transpose is the fused `pullback` primitive. Under every other
transform, each of the two is replaced by the plain SpMMs and SDDMMs that it stands for.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from gradkit._core import Aval, Leaves, Value, merge, select, unsharded
from gradkit._jaxpr import (
    Dims,
    MappedAxis,
    Params,
    define,
    instantiate_zeros,
    is_linear_input,
    is_zero,
    trace,
    type_of,
)
from gradkit.sparse._matmul._primitives import Entries, kernel_primitive, sddmm, spmm, unpack

Parts = Callable[..., list[Array]]


def spmm_tangent(entries: Entries, values: Array, x: Array, d_values: Array, dx: Array) -> Array:
    """The tangent of `spmm(entries, values, x)`. All operands have a batch of 1."""
    return entries.bind(_tangent_p, values, x, d_values, dx)[0]


def _tangent(*args: Value, **params: Any) -> list[Array]:
    entries, (values, x, d_values, dx) = unpack(args, params)
    return [spmm(entries, d_values, x) + spmm(entries, values, dx)]


def _pullback(*args: Value, **params: Any) -> list[Array]:
    transposed, (values, x, dout) = unpack(args, params)
    return [spmm(transposed, values, dout), sddmm(transposed, x, dout)]


def _jvp(parts: Parts, primals: Leaves, tangents: Leaves, **params: Any) -> tuple[Leaves, Leaves]:
    has_tangent = [not is_zero(tangent) for tangent in tangents]
    fn = _in_terms_of(has_tangent, parts, primals, params)
    return jax.jvp(fn, select(primals, has_tangent), select(tangents, has_tangent))


def _in_terms_of(chosen: Sequence[bool], parts: Parts, args: Leaves, params: Params) -> Parts:
    return lambda *given: parts(*merge(chosen, given, select(args, chosen, False)), **params)


def _transpose(parts: Parts, cotangents: Leaves, *args: Value, **params: Any) -> list[Value]:
    linear = list(map(is_linear_input, args))
    if all(map(is_zero, cotangents)):
        return [None] * len(args)
    if parts is _tangent and linear[3:] == [False, False, True, True]:
        entries, (values, x, _, _) = unpack(args, params)
        dx, d_values = entries.transposed.bind(_pullback_p, values, x, cotangents[0])
        return [*[None] * 5, d_values, dx]
    avals = map(type_of, select(args, linear))
    transposed = jax.linear_transpose(_in_terms_of(linear, parts, args, params), *avals)
    return merge(linear, transposed(list(map(instantiate_zeros, cotangents))), [None] * len(args))


def _batch(
    parts: Parts, _: MappedAxis, args: Leaves, dims: Dims, **params: Any
) -> tuple[Leaves, Dims]:
    outs = jax.vmap(partial(parts, **params), tuple(dims))(*map(unsharded, args))
    return outs, [0] * len(outs)


def _prune(used: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """The rule for dead code: if only one gradient is used, a plain SpMM or SDDMM is left."""
    if all(used) or not any(used):
        return [any(used)] * len(eqn.invars), eqn if any(used) else None
    program = trace(partial(_pullback, **eqn.params), [atom.aval for atom in eqn.invars])
    part = program.jaxpr.eqns[used.index(True)]
    reads = [var in part.invars for var in program.jaxpr.invars]
    invars, outvars = select(eqn.invars, reads), select(eqn.outvars, used)
    return reads, eqn.replace(primitive=part.primitive, invars=invars, outvars=outvars)


def _tangent_shapes(*avals: Aval, **params: Any) -> list[Aval]:
    x = avals[-1]
    return [x.update(shape=(1, params["shape"][0], x.shape[2]), weak_type=False)]


def _rules(parts: Parts) -> dict[str, Any]:
    rules: dict[str, Callable[..., object]] = {
        "jvp": _jvp,
        "transpose": _transpose,
        "batch": _batch,
    }
    return {name: partial(rule, parts) for name, rule in rules.items()}


_tangent_p = define(
    "gradkit_product_tangent",
    impl=_tangent,
    plain=_tangent,
    abstract_eval=_tangent_shapes,
    **_rules(_tangent),
)
_pullback_p = kernel_primitive(
    "gradkit_product_pullback",
    lambda *operands: operands,
    lambda *both: list(both),
    prune=_prune,
    **_rules(_pullback),
)
