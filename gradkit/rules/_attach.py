"""Give values a forward rule and a separate backward rule.

`jax.custom_jvp` alone cannot: reverse mode would transpose the forward rule. Up to JAX 0.10
it also loses its rule inside `scan` at second order. So there are three small primitives:

- `detach` is the identity, with a zero derivative. It keeps JAX out of the op's function.
- `attach` is the identity on that function's results, and has the rules as its derivative.
- `linear` is that derivative. Running it calls the jvp; transposing it calls the bprop.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from gradkit._core import Aval, Leaves, Value, is_inexact, merge, select
from gradkit._jaxpr import (
    Call,
    Dims,
    MappedAxis,
    Scope,
    batch_first,
    bind,
    bodies,
    define,
    evaluate,
    is_linear_input,
    is_zero,
    kinds,
    marker,
    sharded_like_batch,
    zero_tangent,
    zeros_of_type,
)

FlatFunction = Callable[..., list[Value]]
# (inputs, outputs, tangents or cotangents) -> the opposite side's. None stands for zero.
FlatRule = Callable[[Leaves, Leaves, Leaves], list[Value]]


@dataclass(frozen=True, eq=False)
class Rules:
    """One call's rules over flat lists of arrays. Without `bprop`, JAX transposes `jvp`.

    Attributes:
        reverse_only: Whether `jvp` only refuses.
        owner: Stands for the op that was called. For another function, the call's equation.
        swap: `swap(rule, inputs, outs)` gives `outs` a user's backward rule in place of these.
        implied: Whether `jvp` is worked out from an exact `bprop`, or from the function.
        precision: The default matmul precision at the call.
        overridden: Whether `bprop` is one that `gk.override` put in.
        only_for: Gives the rules for a derivative in only the inputs that are flagged, if those
            differ from these.
        linear: Whether the op is declared linear. Transposing the call then runs its bprop.
        before_transpose: Is told which inputs are linear, and which results have a cotangent,
            before JAX transposes the function's own equations. It may raise.
    """

    name: str
    num_inputs: int
    jvp: FlatRule
    bprop: FlatRule | None
    reverse_only: bool = False
    owner: Hashable = None
    swap: Any = None
    surrogate: bool = False
    implied: bool = False
    precision: str | None = None
    overridden: bool = False
    only_for: Callable[[Sequence[bool]], "Rules"] | None = None
    linear: bool = False
    before_transpose: Callable[[Sequence[bool], Sequence[bool]], None] | None = None

    def __repr__(self) -> str:
        return self.name

    def __call__(self) -> None:
        """Does nothing. JAX's caches then hold the rules, and what they refer to, weakly."""

    def mapped(self, wrap: Callable[[FlatRule], FlatRule]) -> "Rules":
        """The same rules, with `wrap(rule)` in the place of each."""
        own = self.only_for
        only_for = None if own is None else lambda perturbed: own(perturbed).mapped(wrap)
        bprop = self.bprop and wrap(self.bprop)
        return replace(self, jvp=wrap(self.jvp), bprop=bprop, only_for=only_for)


def with_rules(fn: Callable[..., list[Value]], rules: Rules, inputs: Leaves) -> list[Value]:
    """`fn(*inputs)`, differentiated by `rules`."""
    return attach(rules, inputs, detached_call(fn, inputs))


def detached_call(fn: Callable[..., list[Value]], inputs: Leaves) -> list[Value]:
    """`fn(*inputs)`, which JAX does not differentiate."""
    with Scope.RULED.enter():
        return fn(*(_detach_p.bind(x)[0] if is_inexact(x) else x for x in inputs))


def attach(rules: Rules, inputs: Leaves, outs: Leaves) -> list[Value]:
    """The results of a `detached_call`, differentiated by `rules`."""
    return _attach_p.bind(*inputs, *outs, rules=rules)


def rules_of(eqn: JaxprEqn) -> Rules | None:
    """The rules of the op that `eqn` ends a call of, or carries in a `custom_vjp`."""
    if eqn in kinds.CUSTOM_VJP:
        inner = _carried(eqn)
        return None if inner is None else inner.params["rules"]
    return eqn.params["rules"] if eqn.primitive is _attach_p else None


def lacks_jvp(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a call that forward mode cannot pass."""
    rules = rules_of(eqn)
    return eqn in kinds.CUSTOM_VJP or (rules is not None and rules.reverse_only)


def _carried(eqn: JaxprEqn) -> JaxprEqn | None:
    """The `attach` in the body of a `custom_vjp`, if that carries an op."""
    for inner in (inner for body in bodies(eqn) for inner in body.jaxpr.eqns):
        if inner in kinds.ATTACH and Scope.CARRIER.is_on(inner) and not Scope.RULED.is_on(inner):
            return inner
    return None


def on_rules(eqn: JaxprEqn, args: Leaves, finish: Callable[..., list[Value]]) -> list[Value]:
    """Runs an equation that has `rules_of`, with `finish(rules, inputs, outs)` for `attach`."""
    if eqn.primitive is _attach_p:
        rules = eqn.params["rules"]
        return finish(rules, args[: rules.num_inputs], args[rules.num_inputs :])
    last = _carried(eqn)
    return evaluate(
        Call(eqn).body,
        args,
        lambda inner, args: on_rules(inner, args, finish) if inner is last else bind(inner, args),
    )


def captured_error(name: str) -> TypeError:
    """For an op whose function closes over a value that is being differentiated."""
    return TypeError(
        f"Op {name!r} closes over a value that is being differentiated, and its rules give no "
        "gradient for that. Pass the value as a positional argument, or stop_gradient it."
    )


def _or_none(tangents: Leaves) -> list[Value]:
    return [None if is_zero(t) or not is_inexact(t) else t for t in tangents]


def _detach_jvp(primals: Leaves, _: Leaves) -> Any:
    return _detach_p.bind(*primals), [zero_tangent(x) for x in primals]


_detach_p = marker("gradkit_detach", jvp=_detach_jvp)


def _outputs(*args: Any, rules: Rules) -> list[Value]:
    return list(args[rules.num_inputs :])


def _attach_jvp(primals: Leaves, tangents: Leaves, *, rules: Rules) -> Any:
    count, tangents = rules.num_inputs, _or_none(tangents)
    if any(tangent is not None for tangent in tangents[count:]):
        raise captured_error(rules.name)
    inputs, outs = primals[:count], _attach_p.bind(*primals, rules=rules)
    perturbed = tuple(tangent is not None for tangent in tangents[:count])
    inexact = [is_inexact(out) for out in outs]
    rules = rules if rules.only_for is None else rules.only_for(perturbed)
    if not any(perturbed) or not any(inexact):
        douts = [None] * len(outs)
    elif rules.bprop is None:
        douts = rules.jvp(inputs, outs, tangents[:count])
    else:
        given = select(tangents[:count], perturbed)
        results = _linear_p.bind(*inputs, *outs, *given, rules=rules, perturbed=perturbed)
        douts = merge(inexact, results, [None] * len(outs))
    return outs, [zero_tangent(y) if dy is None else dy for y, dy in zip(outs, douts, strict=True)]


def _attach_transpose(cotangents: Leaves, *args: Any, rules: Rules) -> list[Value]:
    count, douts = rules.num_inputs, _or_none(cotangents)
    wanted, used = list(map(is_linear_input, args[:count])), [d is not None for d in douts]
    if not any(used):
        return [None] * len(args)
    if not rules.linear:
        if rules.before_transpose is not None:
            rules.before_transpose(wanted, used)
        return [*[None] * count, *cotangents]
    assert rules.only_for is not None
    if not (own := rules.only_for(wanted)).linear or own.bprop is None:
        raise TypeError(
            f"Op {rules.name!r} has linear=True, but is transposed in a value that it closes over "
            "or that its bprop reads. The bprop of a linear op depends on dout, and not on out or "
            "on the inputs in which the op is linear."
        )
    args = tuple(zeros_of_type(x.aval) if is_linear_input(x) else x for x in args)
    return [*own.bprop(args[:count], args[count:], douts), *[None] * len(douts)]


def _attach_batch(axis: MappedAxis, args: Leaves, dims: Dims, *, rules: Rules) -> Any:
    count = rules.num_inputs
    outs = batch_first(args[count:], dims[count:], axis.size)
    batched = _batched(rules, axis, list(dims[:count]), list(dims[:count]))
    return _attach_p.bind(*args[:count], *outs, rules=batched), [0] * len(outs)


def _batched(rules: Rules, axis: MappedAxis, input_dims: Dims, tangent_dims: Dims) -> Rules:
    """The rules of a vmapped call whose outputs have the batch first."""

    vmap = partial(
        jax.vmap, axis_name=axis.name, axis_size=axis.size, spmd_axis_name=axis.spmd_name
    )

    def mapped(rule: FlatRule, dims: Any, *args: Leaves) -> list[Value]:
        inputs, outs, changes = map(list, args)
        outs = [sharded_like_batch(out, axis) for out in outs]
        changes = [sharded_like_batch(d, axis) for d in changes] if dims == 0 else changes
        return vmap(rule, (input_dims, 0, dims))(inputs, outs, changes)

    def bprop(*args: Leaves) -> list[Value]:
        assert rules.bprop is not None
        return [
            d if d is None else d.sum(0) if dim is None else jnp.moveaxis(d, 0, dim)
            for d, dim in zip(mapped(rules.bprop, 0, *args), tangent_dims, strict=True)
        ]

    def jvp(*args: Leaves) -> list[Value]:
        return mapped(rules.jvp, tangent_dims, *args)

    def swap(rule: Any, *args: Leaves) -> list[Value]:
        outs = [sharded_like_batch(out, axis) for out in args[1]]
        return vmap(partial(rules.swap, rule), (input_dims, 0))(list(args[0]), outs)

    def only_for(perturbed: Sequence[bool]) -> Rules:
        assert rules.only_for is not None
        return _batched(rules.only_for(perturbed), axis, input_dims, tangent_dims)

    return replace(
        rules, jvp=jvp, bprop=rules.bprop and bprop, swap=swap, only_for=rules.only_for and only_for
    )


_attach_p = define(
    "gradkit_attach",
    impl=_outputs,
    abstract_eval=_outputs,
    jvp=_attach_jvp,
    transpose=_attach_transpose,
    batch=_attach_batch,
    composite=True,
)


def _parts(args: Leaves, perturbed: Sequence[bool]) -> tuple[list[Value], list[Value], list[Value]]:
    """Cuts `linear`'s operands into inputs, outputs and one tangent or None per input."""
    count, end = len(perturbed), len(args) - sum(perturbed)
    return list(args[:count]), list(args[count:end]), merge(perturbed, args[end:], [None] * count)


def _linear(*args: Any, rules: Rules, perturbed: tuple[bool, ...]) -> list[Value]:
    inputs, outs, tangents = _parts(args, perturbed)
    pairs = zip(outs, rules.jvp(inputs, outs, tangents), strict=True)
    return [jnp.zeros_like(y) if dy is None else dy for y, dy in pairs if is_inexact(y)]


def _linear_shapes(*avals: Aval, rules: Rules, perturbed: tuple[bool, ...]) -> list[Value]:
    return list(filter(is_inexact, _parts(avals, perturbed)[1]))


def _linear_transpose(
    cotangents: Leaves, *args: Any, rules: Rules, perturbed: tuple[bool, ...]
) -> list[Value]:
    assert rules.bprop is not None
    inputs, outs, tangents = _parts(args, perturbed)
    douts = merge(map(is_inexact, outs), _or_none(cotangents), [None] * len(outs))
    if all(dout is None for dout in douts):
        return [None] * len(args)
    pairs = zip(tangents, rules.bprop(inputs, outs, douts), strict=True)
    results = [d if is_linear_input(tangent) else None for tangent, d in pairs]
    return [*[None] * (len(inputs) + len(outs)), *select(results, perturbed)]


def _linear_jvp(primals: Leaves, tangents: Leaves, **params: Any) -> Any:
    """The product rule: `linear` of the tangents' tangents, plus the change in the rule."""
    end, tangents = len(primals) - sum(params["perturbed"]), _or_none(tangents)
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


def _linear_batch(
    axis: MappedAxis, args: Leaves, dims: Dims, *, rules: Rules, perturbed: tuple[bool, ...]
) -> Any:
    inputs, outs, tangents = _parts(args, perturbed)
    input_dims, out_dims, tangent_dims = _parts(dims, perturbed)
    results = _linear_p.bind(
        *inputs,
        *batch_first(outs, out_dims, axis.size),
        *select(tangents, perturbed),
        rules=_batched(rules, axis, input_dims, tangent_dims),
        perturbed=perturbed,
    )
    return results, [0] * len(results)


_linear_p = define(
    "gradkit_linear",
    impl=_linear,
    abstract_eval=_linear_shapes,
    jvp=_linear_jvp,
    transpose=_linear_transpose,
    batch=_linear_batch,
    composite=True,
)
