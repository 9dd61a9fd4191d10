"""Give values a forward rule and a separate backward rule.

`jax.custom_jvp` alone cannot: reverse mode would transpose the forward rule. Up to JAX 0.10
it also loses its rule inside `scan` at second order. So there are three small primitives:

- `detach` is the identity, with a zero derivative. It keeps JAX out of the op's function.
- `attach` is the identity on that function's results, and has the rules as its derivative.
- `linear` is that derivative. It is in `_tangents`.
"""

from collections.abc import Callable
from typing import Any

from jax.extend.core import JaxprEqn

from gradkit._core import Leaves, Value, is_inexact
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
    kinds,
    marker,
    placeholder,
    zero_tangent,
)
from gradkit.rules._registry import is_reserved
from gradkit.rules._rules import Rules, batched
from gradkit.rules._tangents import or_none, output_tangents


def with_rules(fn: Callable[..., list[Value]], rules: Rules, inputs: Leaves) -> list[Value]:
    """`fn(*inputs)`, differentiated by `rules`."""
    return attach(rules, inputs, detached_call(fn, inputs))


def detached_call(fn: Callable[..., list[Value]], inputs: Leaves) -> list[Value]:
    """`fn(*inputs)`, which JAX does not differentiate."""
    with Scope.RULED.enter():
        return fn(*map(detach, inputs))


def detach(x: Value) -> Value:
    """`x`, with a derivative of zero."""
    return _detach_p.bind(x)[0] if is_inexact(x) else x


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
    cause = (
        f"Op {name!r} closes over a value that is being differentiated, and its rules give no "
        "gradient for that."
    )
    if is_reserved(name):
        return TypeError(f"{cause} Apply jax.lax.stop_gradient to the value.")
    return TypeError(
        f"{cause} Pass the value as a positional argument, or stop_gradient it. If it is inside a "
        "function fn(*args) that the op calls, make fn a pytree of what it closes over:\n"
        "    converted, values = jax.closure_convert(fn, *args)\n"
        "    fn = jax.tree_util.Partial(lambda values, *args: converted(*args, *values), values)\n"
        "Pass this fn as a positional argument. In the bprop, its cotangent for a cotangent d of "
        "fn(*args) is:\n"
        "    (d_fn,) = jax.vjp(lambda fn: fn(*args), fn)[1](d)"
    )


def _detach_jvp(primals: Leaves, _: Leaves) -> Any:
    return _detach_p.bind(*primals), [zero_tangent(x) for x in primals]


_detach_p = marker("gradkit_detach", jvp=_detach_jvp)


def _outputs(*args: Any, rules: Rules) -> list[Value]:
    return list(args[rules.num_inputs :])


def _attach_jvp(primals: Leaves, tangents: Leaves, *, rules: Rules) -> Any:
    count, tangents = rules.num_inputs, or_none(tangents)
    if any(tangent is not None for tangent in tangents[count:]):
        raise captured_error(rules.name)
    inputs, tangents = primals[:count], tangents[:count]
    perturbed = tuple(tangent is not None for tangent in tangents)
    has_tangents = any(perturbed) and any(map(is_inexact, primals[count:]))
    if has_tangents and rules.derivative is not None:
        outs, douts = rules.derivative(inputs, tangents)
    else:
        outs = _attach_p.bind(*primals, rules=rules)
        rules = rules if rules.only_for is None else rules.only_for(perturbed)
        blank = [None] * len(outs)
        douts = output_tangents(rules, inputs, outs, tangents) if has_tangents else blank
    return outs, [zero_tangent(y) if dy is None else dy for y, dy in zip(outs, douts, strict=True)]


def _attach_transpose(cotangents: Leaves, *args: Any, rules: Rules) -> list[Value]:
    count, douts = rules.num_inputs, or_none(cotangents)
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
    args = tuple(placeholder(x.aval) if is_linear_input(x) else x for x in args)
    return [*own.bprop(args[:count], args[count:], douts), *[None] * len(douts)]


def _attach_batch(axis: MappedAxis, args: Leaves, dims: Dims, *, rules: Rules) -> Any:
    count = rules.num_inputs
    outs = batch_first(args[count:], dims[count:], axis.size)
    mapped = batched(rules, axis, list(dims[:count]), list(dims[:count]))
    outs = _attach_p.bind(*args[:count], *outs, rules=mapped)
    # A result that a collective leaves unmapped stays so, which `out_axes=None` needs.
    alike = [dim is None and axis.name in rules.axes and axis.size > 0 for dim in dims[count:]]
    pairs = zip(outs, alike, strict=True)
    return [y[0] if same else y for y, same in pairs], [None if same else 0 for same in alike]


_attach_p = define(
    "gradkit_attach",
    impl=_outputs,
    abstract_eval=_outputs,
    jvp=_attach_jvp,
    transpose=_attach_transpose,
    batch=_attach_batch,
    axes=lambda rules: rules.axes,
    composite=True,
)
