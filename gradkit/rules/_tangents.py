"""The primitive `linear`: running it calls an op's jvp, and transposing it calls the bprop.

Its operands are the op's inputs, its results, and the tangents of the inputs that are `perturbed`.
An input or result that the rules do not read is left out, so that JAX does not store it for the
backward pass, and `absent` has its type.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradkit._core import Aval, Leaves, Value, is_inexact, merge, select
from gradkit._jaxpr import (
    Dims,
    MappedAxis,
    batch_first,
    define,
    is_linear_input,
    is_zero,
    placeholder,
    sharded_like_batch,
    trace,
    zero_tangent,
)
from gradkit.rules._rules import Rules, batched

Absent = tuple[Aval | None, ...]


def or_none(tangents: Leaves) -> list[Value]:
    """The tangents or cotangents, with None for a symbolic zero and for that of an integer."""
    return [None if is_zero(t) or not is_inexact(t) else t for t in tangents]


def output_tangents(rules: Rules, inputs: Leaves, outs: Leaves, tangents: Leaves) -> list[Value]:
    """`rules.jvp(inputs, outs, tangents)`, which reverse mode transposes by `rules.bprop`."""
    if rules.bprop is None:
        return rules.jvp(inputs, outs, tangents)
    perturbed, point = tuple(t is not None for t in tangents), [*inputs, *outs]
    reads = rules.reads or [True] * len(point)
    absent = tuple(None if read else jax.typeof(x) for x, read in zip(point, reads, strict=True))
    operands = [*select(point, reads), *select(tangents, perturbed)]
    results = _linear_p.bind(*operands, rules=rules, perturbed=perturbed, absent=absent)
    return merge(map(is_inexact, outs), results, [None] * len(outs))


def _parts(
    args: Sequence[Any], perturbed: Sequence[bool], absent: Absent, stand_in: Any = placeholder
) -> tuple[list[Any], list[Any], list[Any]]:
    """Cuts one item per operand into those of the inputs, the results and the inputs' tangents."""
    count, given = len(perturbed), iter(args)
    point = [next(given) if aval is None else stand_in(aval) for aval in absent]
    return point[:count], point[count:], merge(perturbed, given, [None] * count)


def _linear(*args: Any, rules: Rules, **layout: Any) -> list[Value]:
    inputs, outs, tangents = _parts(args, **layout)
    pairs = zip(outs, rules.jvp(inputs, outs, tangents), strict=True)
    return [jnp.zeros_like(y) if dy is None else dy for y, dy in pairs if is_inexact(y)]


def _shapes(*avals: Aval, rules: Rules, **layout: Any) -> list[Aval]:
    return list(filter(is_inexact, _parts(avals, **layout, stand_in=lambda aval: aval)[1]))


def _transpose(
    cotangents: Leaves, *args: Any, rules: Rules, perturbed: tuple[bool, ...], absent: Absent
) -> list[Value]:
    assert rules.bprop is not None
    if all(d is None for d in or_none(cotangents)):
        return [None] * len(args)
    inputs, outs, tangents = _parts(args, perturbed, absent)
    douts = merge(map(is_inexact, outs), or_none(cotangents), [None] * len(outs))
    pairs = zip(tangents, rules.bprop(inputs, outs, douts), strict=True)
    results = [d if is_linear_input(tangent) else None for tangent, d in pairs]
    return [*[None] * (len(args) - sum(perturbed)), *select(results, perturbed)]


def _jvp(primals: Leaves, tangents: Leaves, **params: Any) -> Any:
    """The product rule: `linear` of the tangents' tangents, plus the change in the rule."""
    end, tangents = len(primals) - sum(params["perturbed"]), or_none(tangents)
    changed = [i < end and tangent is not None for i, tangent in enumerate(tangents)]
    outs, terms = _linear_p.bind(*primals, **params), []
    if any(tangent is not None for tangent in tangents[end:]):
        pairs = zip(primals[end:], tangents[end:], strict=True)
        outer = [jnp.zeros_like(x) if tangent is None else tangent for x, tangent in pairs]
        terms.append(_linear_p.bind(*primals[:end], *outer, **params))
    if any(changed):

        def at(*point: Any) -> list[Value]:
            return _linear(*merge(changed, point, select(primals, changed, False)), **params)

        terms.append(jax.jvp(at, select(primals, changed), select(tangents, changed))[1])
    if not terms:
        return outs, [zero_tangent(out) for out in outs]
    return outs, [sum(rest, first) for first, *rest in zip(*terms, strict=True)]


def _batch(
    axis: MappedAxis,
    args: Leaves,
    dims: Dims,
    *,
    rules: Rules,
    perturbed: tuple[bool, ...],
    absent: Absent,
) -> Any:
    count = len(perturbed)
    inputs, outs, tangents = _parts(args, perturbed, absent, lambda _: None)
    input_dims, out_dims, tangent_dims = _parts(dims, perturbed, absent, lambda _: None)
    kept = [aval is None for aval in absent]

    def stacked(aval: Aval) -> Aval:
        def zeros() -> list[Value]:
            (stack,) = batch_first([placeholder(aval)], [None], axis.size)
            return [sharded_like_batch(stack, axis)]

        return trace(zeros, []).out_avals[0]

    results = _linear_p.bind(
        *select(inputs, kept[:count]),
        *batch_first(select(outs, kept[count:]), select(out_dims, kept[count:]), axis.size),
        *select(tangents, perturbed),
        rules=batched(rules, axis, input_dims, tangent_dims),
        perturbed=perturbed,
        absent=(*absent[:count], *(x if x is None else stacked(x) for x in absent[count:])),
    )
    return results, [0] * len(results)


_linear_p = define(
    "gradkit_linear",
    impl=_linear,
    abstract_eval=_shapes,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    axes=lambda rules, **_: rules.axes,
    composite=True,
)
