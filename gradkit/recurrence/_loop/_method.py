"""Refuse a `method=` that no stage of a loop can use."""

import jax

from gradkit._jaxpr import Scan
from gradkit.recurrence._backends import BACKENDS, is_coupled_elementwise
from gradkit.recurrence._schedule import (
    KERNEL,
    PARALLEL,
    PLATFORMS,
    Decision,
    Method,
    Target,
    decide,
)

_ADVICE = {
    "kernel": """With method="auto", XLA's loop runs what a kernel cannot.""",
    "parallel": 'method="auto" runs any step, and method="newton" most nonlinear ones.',
    "newton": 'method="auto" runs any step.',
}


def check_method(method: Method, memory_budget: int | None, loop: Scan) -> dict[str, str]:
    """Raises unless some stage of `loop` can use `method` on the platform that JAX uses.

    If only the backward pass can, the error is returned instead, as the option `refusal`.
    """
    if isinstance(loop.length, int) and loop.length < 2:
        return {}
    target = Target(PLATFORMS.get(jax.default_backend()))
    decision = decide(loop, target, memory_budget, BACKENDS, method, insist=True)
    if _is_used(method, decision):
        return {}
    declined = (pair for choice in decision.choices for pair in choice.declined)
    reasons = dict.fromkeys(why for backend, why in declined if backend.name == method)
    why = ", and ".join(reasons) or decision.reason or "all its work leaves the loop"
    message = f'method="{method}" cannot run any part of this loop, since {why}.'
    if method == PARALLEL and any(is_coupled_elementwise(c.task) for c in decision.choices):
        message += " It could run the backward pass, but no gradient is taken here."
        return {"refusal": f"{message} {_ADVICE[method]}"}
    raise ValueError(f"{message} {_ADVICE[method]}")


def _is_used(method: Method, decision: Decision) -> bool:
    if method == KERNEL or not decision.plan:
        return bool(decision.share_of(method))
    # A counter that runs in parallel is of no use beside a state that does not.
    choices = decision.plan.choices
    main = [choice for choice in choices if choice.task.has_inexact_carry] or choices
    return not main or any(choice.backend.name == method for choice in main)
