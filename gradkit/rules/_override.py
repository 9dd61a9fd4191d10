"""Replace the backward rules of calls inside a function that one does not own.

A rule that is looked up when the backward pass runs would go stale under `jit`. So `override`
traces the function, finds the calls of each target in the program, and runs the program again with
the new rules attached to those calls.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from jax.extend.core import JaxprEqn

from gradkit._core import Leaves, Value
from gradkit._jaxpr import Path, Replacer, differentiated, traced_call
from gradkit.rules._attach import on_rules, rules_of
from gradkit.rules._foreign import detached_equation, swap_rule
from gradkit.rules._precision import has_other_precision
from gradkit.rules._targets import Target, label, target_of
from gradkit.rules._transposes import not_linear_p
from gradkit.rules._unreached import missed_targets


def override(fn: Callable[..., Any], rules: Mapping[Any, Callable[..., Any]]) -> Callable[..., Any]:
    """Replaces the backward rules of some of the functions that `fn` calls.

    The new function gives the same values as `fn`, which is itself unchanged. Each call of it
    traces `fn` again, so wrap it in `jax.jit`. If nested overrides have the same target, the
    outermost rule is used.

    Args:
        fn: Any function that JAX can trace. Its arguments need not be arrays.
        rules: A dict from target to rule. A target is an op or its registered name, a
            `custom_jvp` or `custom_vjp` function, or an elementwise function that is one
            primitive, such as `jnp.floor`. A rule is called as `rule(*inputs, out, dout)`, and
            returns a tuple with one entry per input. The rule for an op also gets the op's
            keyword arguments, and may take `saved` if the op has a `def_forward`.

    Raises:
        ValueError: When the result is called, if a target does not occur.

    Warns:
        UserWarning: For each call of a target that is out of reach, and so keeps its rule.

    Example:
        >>> def loss(x):
        ...     return jnp.round(x) ** 2
        >>> straight = gk.override(loss, {jnp.round: lambda x, out, dout: (dout,)})
        >>> print(jax.grad(loss)(2.8), jax.grad(straight)(2.8))
        0.0 6.0
    """
    if not callable(fn) or not isinstance(rules, Mapping):
        raise TypeError(
            f"override takes a function and a dict of rules, but got {fn!r}, {rules!r}."
        )
    rules = dict(rules)
    _resolved(rules)

    @functools.wraps(fn, updated=())
    def overridden(*args: Any, **kwargs: Any) -> Any:
        pairs = _resolved(rules)  # by now a name may stand for a new op
        program, rebuild = traced_call(lambda: fn(*args, **kwargs))
        eqns = list(differentiated(program.jaxpr.eqns))
        missed = missed_targets(program, [target for target, _ in pairs])
        for target, _ in pairs:
            if not any(map(target.matches, eqns)):
                found = ", ".join(sorted(set(filter(None, map(label, eqns))))) or "nothing"
                raise ValueError(
                    f"override: the target {target.name} does not occur in "
                    f"{getattr(fn, '__name__', 'the function')}, outside of other functions' own "
                    f"rules. What does occur: {found}."
                    + "".join(f" {sentence}" for other, sentence in missed if other is target)
                )
        for _, sentence in missed:
            warnings.warn(f"override: {sentence}", stacklevel=2)

        def match(eqn: JaxprEqn) -> Any:
            if eqn.primitive is not_linear_p:  # it goes with the `custom_vjp` that is replaced
                return next((x for x in pairs if x[0].owner == eqn.params["op"].owner), None)
            return next((pair for pair in pairs if pair[0].matches(eqn)), None)

        mixed = has_other_precision(program.jaxpr.eqns)
        replacer = Replacer(
            "override", match, lambda at, args: _replaced(match(at[-1]), at, args, mixed)
        )
        return rebuild(replacer.run(program, []))

    return overridden


def _resolved(rules: Mapping[Any, Any]) -> list[tuple[Target, Callable[..., Any]]]:
    pairs = [(target_of(function), rule) for function, rule in rules.items()]
    for i, (target, rule) in enumerate(pairs):
        if not callable(rule):
            raise TypeError(f"The rule for {target.name} must be a function, but is {rule!r}.")
        for other, given in pairs[:i]:
            # An op and its copy are one target, and may both be listed with the same rule.
            repeated = rule is given and target.op is not other.op
            if target.owner == other.owner and not repeated:
                raise ValueError(f"override was given two rules for {target.name}.")
    return pairs


def _replaced(
    pair: tuple[Target, Any], path: Path, args: Leaves, mixed_precision: bool
) -> list[Value]:
    (target, rule), eqn = pair, path[-1]
    if eqn.primitive is not_linear_p:
        return list(args)
    if rules_of(eqn) is not None:
        return on_rules(eqn, args, lambda old, inputs, outs: old.swap(rule, inputs, outs))
    return swap_rule(path, target.name, rule, args, detached_equation(eqn, args), mixed_precision)
