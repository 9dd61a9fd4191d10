"""Let the equations that a custom rule makes carry the rule's own source lines.

JAX gives them the location of the call that the rule belongs to.
"""

from collections.abc import Callable
from typing import Any

from jax.extend import linear_util, source_info_util
from jax.extend.core import JaxprEqn

_RULE_PARAMETERS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd")


def with_own_lines(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, run with no source location in force."""
    unset: Any = ()  # None would keep the one that is in force

    def call(*args: Any, **kwargs: Any) -> Any:
        with source_info_util.user_context(unset):
            try:
                return fn(*args, **kwargs)
            except BaseException as error:  # JAX would try to add `unset` to its traceback
                failure = error
        raise failure

    return call


def rules_with_own_lines(eqn: JaxprEqn) -> JaxprEqn:
    """A `custom_jvp` or `custom_vjp` equation whose rules run `with_own_lines`."""
    params = dict(eqn.params)
    for key in _RULE_PARAMETERS:
        rule = params.get(key)
        # JAX tells a rule that accumulates in place by its type, and keeps its lines anyway.
        if rule is not None and "Accums" not in type(rule.f).__name__:
            call = with_own_lines(rule.call_wrapped)
            params[key] = linear_util.wrap_init(call, debug_info=rule.debug_info)
    return eqn.replace(params=params)
