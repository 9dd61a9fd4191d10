"""Find the operation that made a NaN or an infinity which reaches a loss or its gradient.

The program runs with a label beside each non-finite element, which says which operation made it.
Labels travel as the elements do, so a value that is masked away blames nothing. The loss's program
is searched first, and then that of its gradient.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from gradkit._core import Leaves, Value, definition, merge, select
from gradkit._jaxpr import differentiated, evaluate, kinds, refuses_while_loop, trace
from gradkit.diagnose._arguments import Arguments, loss_of
from gradkit.diagnose._nan import _labels
from gradkit.diagnose._nan._explain import Birth, explain
from gradkit.diagnose._nan._follow import Follower
from gradkit.diagnose._nan._progress import shown
from gradkit.diagnose._nan._report import NanReport
from gradkit.diagnose._nan._sites import Gradient


def find_nan(
    loss: Callable[..., Any], *args: Any, returns_grads: bool = False, progress: bool = True
) -> NanReport | None:
    """Finds the line that made the NaN or infinity in a loss or its gradient.

    Values that are masked away before they reach either are ignored. An overflow that later
    turns into a NaN is blamed where it overflowed. `loss` runs several times.

    Args:
        loss: A function for which `loss(*args)` is a loss, or a tuple that begins with one.
        *args: Any pytrees. The gradient is taken with respect to the first.
        returns_grads: Whether `loss` returns `(its usual result, grads)` itself, as in `gk.fit`.
        progress: Whether a search that takes more than a few seconds says what it is doing.

    Returns:
        None if the loss and its gradient are finite, or else a report.

    Example:
        >>> def loss(x):
        ...     return jnp.sqrt(x).sum()
        >>> found = gk.find_nan(loss, jnp.array([4.0, 0.0]))
        >>> print(found.phase, found.operation, found.index)
        backward sqrt (1,)
    """
    arguments = Arguments(loss, args, floats=[0])
    arguments.require_concrete("find_nan")
    values, perturbed = arguments.values, arguments.belong_to([0])
    names = [f"the gradient of {leaf.name}" for leaf in select(arguments.leaves, perturbed)]

    def outputs(*values: Any) -> list[Value]:
        result = loss(*arguments.filled(values))
        if not returns_grads:
            return [loss_of(result)]
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError("With returns_grads, the function must return (result, grads).")
        grads = jax.tree.leaves_with_path(result[1])
        names[:] = [f"the gradient grads{jax.tree_util.keystr(path)}" for path, _ in grads]
        return [loss_of(result), *(grad for _, grad in grads)]

    def report(birth: Birth, gradient: Gradient | None = None) -> NanReport:
        status.stage = "describing the fault"
        return explain(birth, arguments, definition(loss), forward, gradient)

    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.numpy_rank_promotion("allow"),
        shown(progress) as status,
    ):
        program = trace(outputs, map(jax.typeof, values))
        if any(eqn in kinds.REFERENCE_ACCESSES for eqn in differentiated(program.eqns)):
            raise NotImplementedError("find_nan cannot follow values through a jax.Ref.")
        forward = Follower(program, values, status)
        status.stage = "searching the loss"
        if birth := _search(forward, ["the loss", *names]):
            return report(birth)
        status.stage = "tracing the gradient"
        gradient = None if returns_grads else _differentiated(program, perturbed)
        status.stage = "searching the gradient"
        if gradient and (birth := _search(Follower(gradient.program, values, status), names)):
            return report(birth, gradient)
        status.stage = "confirming under jit that all is finite"
        _confirm(program, values, perturbed if gradient else [False] * len(perturbed))
    return None


def _search(follower: Follower, names: Sequence[str]) -> Birth | None:
    """Runs once to learn which operation is to blame, and again to learn which element."""
    outs, _ = follower.run()
    stamps = [_labels.blame([out]) for out in outs]
    if all(stamp is None for stamp in stamps):
        return None
    # A fault in the loss comes before any in a gradient.
    chosen = slice(1) if names[0] == "the loss" and stamps[0] is not None else slice(None)
    number = _labels.blame(outs[chosen])
    assert number is not None
    follower.progress.stage = "finding the element"
    outs, visit = follower.run(number)
    return Birth(number, visit, _labels.blame(outs[chosen]) or 0, names[stamps.index(number)])


def _differentiated(program: ClosedJaxpr, perturbed: Sequence[bool]) -> Gradient | None:
    if not any(perturbed):
        return None
    try:
        return Gradient(program, perturbed)
    except ValueError as error:
        if not refuses_while_loop(error):
            raise
    warnings.warn(
        "find_nan checked the loss alone, which is finite. JAX cannot take its gradient through "
        "a while_loop. Wrap the loss in gk.reverse_mode to check the gradient too.",
        stacklevel=3,
    )
    return None


def _confirm(program: ClosedJaxpr, values: Leaves, perturbed: Sequence[bool]) -> None:
    """None must mean that the function is finite as the user runs it."""

    def compiled(*values: Any) -> Any:
        def run(*point: Any) -> list[Value]:
            return evaluate(program, merge(perturbed, point, select(values, perturbed, False)))

        if not any(perturbed):
            return run()
        outs, pullback = jax.vjp(run, *select(values, perturbed))
        return outs, pullback([jnp.ones_like(outs[0])])

    if not all(map(_labels.is_finite, jax.tree.leaves(jax.jit(compiled)(*values)))):
        raise RuntimeError(
            "The loss or its gradient is finite when run one operation at a time, but not under "
            "jit. The compiler rounds or orders a sum differently, so some value is at the edge "
            "of its domain or of overflow, or the function is not pure."
        )
