"""Build larger recurrences from steps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradkit.recurrence._options import Checkpoint, Truncate, positive
from gradkit.recurrence._scan import scan
from gradkit.recurrence._traced import Step


def stateless(fn: Callable[[Any], Any]) -> Step:
    """A step that applies `fn` to its input. Its carry is None."""
    return lambda carry, x: (carry, fn(x))


def stack(*steps: Step) -> Step:
    """A step that feeds each of `steps` the output of the one before. Its carry has one per step.

    Example:
        >>> total = lambda h, x: (h + x, h + x)
        >>> step = gk.recurrence.stack(total, gk.recurrence.stateless(jnp.square), total)
        >>> print(gk.scan(step, (0.0, None, 0.0), jnp.ones(3))[1])
        [ 1.  5. 14.]
    """
    if not steps or not all(map(callable, steps)):
        raise TypeError(f"stack takes one or more step functions, but got {steps!r}.")

    def stacked(carry: Any, x: Any) -> tuple[Any, Any]:
        _check_count("stack", carry, len(steps))
        carries = []
        for step, own in zip(steps, carry, strict=True):
            own, x = step(own, x)
            carries.append(own)
        return (carries if isinstance(carry, list) else tuple(carries)), x

    return stacked


def repeat(step: Step, times: int) -> Step:
    """A step that runs `step` `times` times on one input, and stacks the outputs to (times, ...).

    Example:
        >>> print(gk.recurrence.repeat(lambda h, x: (h * x, h), 4)(1.0, 2.0)[1])
        [1. 2. 4. 8.]
    """
    times = positive("times", times)
    return lambda carry, x: scan(lambda carry, _: step(carry, x), carry, length=times)


def bidirectional(forward: Step, backward: Step) -> Callable[..., tuple[Any, Any]]:
    """Runs one step along a sequence and another against it.

    Returns:
        A function `(init, xs, *, mask=None, truncate=None, checkpoint=None)`, with the options of
        `gk.scan`. `init` and the carry that it returns are pairs, forward first. The outputs are
        joined along their last axis. With a mask, each row's backward pass starts at its own
        last real step.
    """

    def run(
        init: Any,
        xs: Any,
        *,
        mask: Any = None,
        truncate: Truncate = None,
        checkpoint: Checkpoint = None,
    ) -> tuple[Any, Any]:
        _check_count("bidirectional", init, 2)
        options = {"mask": mask, "truncate": truncate, "checkpoint": checkpoint}
        last, along = scan(forward, init[0], xs, **options)
        first, against = scan(backward, init[1], xs, reverse=True, **options)
        leading = 1 if mask is None else jnp.ndim(mask)

        def join(a: Any, b: Any) -> Any:
            if a.ndim <= leading:
                raise ValueError(
                    f"bidirectional joins outputs along a last axis of features, but they stack "
                    f"to {a.shape}, which has none. Return y[..., None] from each step."
                )
            return jnp.concatenate([a, b], -1)

        return (last, first), jax.tree.map(join, along, against)

    return run


def _check_count(name: str, carry: Any, count: int) -> None:
    if not isinstance(carry, (tuple, list)) or len(carry) != count:
        raise TypeError(
            f"The carry of {name} must be a tuple with one entry for each of its {count} steps, "
            f"but is {jax.tree.structure(carry)}."
        )
