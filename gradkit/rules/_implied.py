"""The forward rule that a backward rule implies."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from gradkit._core import Leaves, Value, is_inexact, merge, select
from gradkit._jaxpr import (
    AffineError,
    NotLinearError,
    Rewriter,
    Scan,
    bind,
    check_linear,
    evaluate,
    kinds,
    rescan,
    trace,
    traced_call,
    uses_remat3,
    with_older_checkpoints,
)
from gradkit.rules._checks import filled
from gradkit.rules._precision import at_precision
from gradkit.rules._registry import is_reserved
from gradkit.rules._rules import FlatFunction, FlatRule, Rules


def implied_jvp(forward: FlatFunction, rules: Rules) -> FlatRule:
    """The forward rule of an exact op, which `jax.hessian` needs.

    It is the bprop's transpose where JAX can form that, because the function itself may be
    opaque or unstable to differentiate. Otherwise it is the function's own derivative.
    """

    def jvp(inputs: Leaves, outs: Leaves, tangents: Leaves) -> list[Value]:
        perturbed, inexact = [t is not None for t in tangents], [is_inexact(out) for out in outs]
        point, direction, blank = (
            select(inputs, perturbed),
            select(tangents, perturbed),
            [None] * len(outs),
        )

        def backward(douts: list[Value]) -> list[Value]:
            assert rules.bprop is not None
            cotangents = rules.bprop(inputs, outs, merge(inexact, douts, blank))
            return filled(select(cotangents, perturbed), point)

        def function(*point: Any) -> list[Value]:
            return select(
                forward(*merge(perturbed, point, select(inputs, perturbed, False))), inexact
            )

        try:
            (douts,) = jax.linear_transpose(backward, select(outs, inexact))(direction)
        except (AssertionError, NotImplementedError, TypeError, ValueError):
            _, douts = jax.jvp(function, point, direction)
        return merge(inexact, douts, blank)

    return at_precision(rules.precision, jvp)


def with_checkpointed_steps(bprop: FlatRule) -> FlatRule:
    """The same rule, whose transpose does not store what each step of its scans computes."""

    def run(inputs: Leaves, outs: Leaves, douts: Leaves) -> list[Value]:
        program, rebuild = traced_call(lambda: bprop(inputs, outs, douts))
        if not uses_remat3():
            return rebuild(_Checkpointer().run(program, []))
        # The checkpoint of that flag has no transpose.
        newer = trace(lambda: _Checkpointer().run(program, []), [])
        return rebuild(evaluate(with_older_checkpoints(newer), []))

    return run


class _Checkpointer(Rewriter):
    def equation(self, args: list[Value]) -> Leaves:
        if self.eqn in kinds.SCANS | kinds.PLAIN_CALLS and not self.eqn.effects:
            return super().equation(args)
        return bind(self.eqn, args)

    def scan(self, scan: Scan, args: list[Value]) -> Leaves:
        step = jax.checkpoint(lambda inputs: self.run(scan.body, inputs), prevent_cse=False)
        return rescan(self.eqn, scan, args, lambda inputs, _: step(inputs))


def transposed_jvp(rules: Rules) -> FlatRule:
    """The forward rule that `gk.forward_mode` gives: the bprop's transpose, if that is linear."""
    bprop = rules.bprop
    assert bprop is not None

    def jvp(inputs: Leaves, outs: Leaves, tangents: Leaves) -> list[Value]:
        perturbed, inexact = [t is not None for t in tangents], [is_inexact(out) for out in outs]
        blank, results = [None] * len(outs), select(outs, inexact)

        def backward(*douts: Any) -> list[Value]:
            pairs = zip(bprop(inputs, outs, merge(inexact, douts, blank)), inputs, strict=True)
            return [
                jnp.zeros_like(x) if dx is None else dx for dx, x in select(list(pairs), perturbed)
            ]

        program = trace(backward, map(jax.typeof, results))
        try:
            check_linear(program)
            transposed = jax.linear_transpose(lambda *douts: evaluate(program, douts), *results)
            douts = transposed(select(tangents, perturbed))
        except (
            NotLinearError,
            AssertionError,
            NotImplementedError,
            TypeError,
            ValueError,
        ) as error:
            if rules.implied and not isinstance(error, AffineError):
                return rules.jvp(inputs, outs, tangents)
            cause = (
                error
                if isinstance(error, NotLinearError)
                else (f"it is nonlinear, or uses something that JAX cannot transpose ({error!r})")
            )
            raise TypeError(
                f"forward_mode: the backward rule of {rules.name!r} has no transpose, since "
                f"{cause}. {other_remedies(rules)}"
            ) from error
        return merge(inexact, douts, blank)

    return at_precision(rules.precision, jvp)


def other_remedies(rules: Rules) -> str:
    """What can be done, without `gk.forward_mode`, about a call that has no forward rule."""
    reverse = (
        "Use reverse mode: jax.jacrev for a Jacobian, and jax.grad(lambda x: "
        "jnp.vdot(jax.grad(f)(x), v)) for a Hessian-vector product."
    )
    if rules.overridden or is_reserved(rules.name):
        return reverse
    if isinstance(rules.owner, JaxprEqn):
        return f"{reverse} Or write the function as a gk.op, with def_bprop and def_jvp."
    return f"{reverse} Or give the op a forward rule with def_jvp."
