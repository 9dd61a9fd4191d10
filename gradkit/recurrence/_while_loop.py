"""`gk.while_loop` and `gk.reverse_mode`, which put gradkit's while loop in the place of JAX's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from gradkit._core import Carry, Leaves, Value, tree_like
from gradkit._jaxpr import (
    bind,
    can_be_own,
    evaluate,
    from_caller,
    is_tracing,
    is_zero,
    kinds,
    line_of,
    marker,
    pointing_to_reverse_mode,
    traced_call,
)
from gradkit.recurrence._options import Last, Snapshots
from gradkit.recurrence._while import Options, reversible, with_reverse_mode

_DEFAULT = Snapshots(16)
_STATEFUL = "it uses a jax.Ref or checkify.check, so its steps cannot be run again"


def while_loop(
    cond_fun: Callable[[Carry], ArrayLike],
    body_fun: Callable[[Carry], Carry],
    init_val: Carry,
    *,
    checkpoint: Snapshots | None = None,
    truncate: Last | None = None,
) -> Carry:
    """Runs `body_fun` while `cond_fun` holds, like `jax.lax.while_loop`, but works under `grad`.

    It needs no bound on the number of iterations. The backward pass recomputes each carry from a
    fixed number of stored ones, so its memory does not depend on that number. Prints and callbacks
    in the body still run once for each iteration.

    Args:
        cond_fun: `cond_fun(carry)` returns a boolean scalar.
        body_fun: `body_fun(carry)` returns the next carry, with the same shapes and dtypes.
        init_val: The first carry, a pytree of arrays.
        checkpoint: `gk.Snapshots(n)` stores n carries, by default 16. A larger n recomputes less.
        truncate: With `gk.Last(k)`, the carry that enters the last k iterations is a constant.
            For a solver that has converged, that gives nearly the whole gradient.

    Returns:
        The first carry for which `cond_fun` is False.

    Example:
        >>> def root(a):
        ...     return gk.while_loop(lambda x: abs(x * x - a) > 1e-5, lambda x: (x + a / x) / 2, a)
        >>> print(root(4.0).round(4), jax.grad(root)(4.0).round(4))
        2.0 0.25
    """
    options = _options(checkpoint, truncate)
    run = functools.partial(lax.while_loop, cond_fun, body_fun, init_val)
    if not is_tracing() and truncate is None and jax.config.values["jax_disable_jit"]:
        return run()

    def apply(eqn: JaxprEqn, args: Leaves) -> list[Value]:
        outs = bind(_edit(options, from_caller(eqn)), args)
        return _forward_only_p.bind(*outs) if eqn in kinds.WHILE and not can_be_own(eqn) else outs

    with jax.disable_jit(False):
        program, shapes = jax.make_jaxpr(run, return_shape=True)()
    return tree_like(shapes, evaluate(program, [], apply))


def reverse_mode(
    fn: Callable[..., Any], *, checkpoint: Snapshots | None = None, truncate: Last | None = None
) -> Callable[..., Any]:
    """Lets `jax.grad` and `jax.vjp` pass through every while loop in a function.

    Each `lax.while_loop`, and each `lax.fori_loop` with traced bounds, becomes a `gk.while_loop`,
    at any depth. Values do not change. A loop inside a function that has a rule of its own, such as
    a `custom_vjp`, is left to that rule. Each call traces `fn` again, so wrap it in `jax.jit`.

    Args:
        fn: Any function that JAX can trace. Its arguments need not be arrays.
        checkpoint: As in `gk.while_loop`, for each loop.
        truncate: As in `gk.while_loop`, for each loop.

    Returns:
        A function with the same arguments and values as `fn`.

    Example:
        >>> def power(x, n):
        ...     return jax.lax.fori_loop(0, n, lambda i, y: y * x, 1.0)
        >>> print(jax.jit(jax.grad(gk.reverse_mode(power)))(2.0, 3))
        12.0
    """
    if not callable(fn):
        raise TypeError(f"reverse_mode takes a function, but got {fn!r}.")
    edit = functools.partial(_edit, _options(checkpoint, truncate))

    @functools.wraps(fn, updated=())
    def in_both_modes(*args: Any, **kwargs: Any) -> Any:
        with jax.disable_jit(False), pointing_to_reverse_mode():
            program, rebuild = traced_call(lambda: fn(*args, **kwargs))
        return rebuild(evaluate(with_reverse_mode(program, edit), []))

    return in_both_modes


def _options(checkpoint: object, truncate: object) -> Options:
    if not (checkpoint is None or isinstance(checkpoint, Snapshots)):
        raise TypeError(
            f"A while loop's checkpoint must be gk.Snapshots(n), but is {checkpoint!r}. Segments "
            "of a fixed size would need a bound on the number of iterations."
        )
    if not (truncate is None or isinstance(truncate, Last)):
        raise TypeError(f"A while loop's truncate must be gk.Last(k), but is {truncate!r}.")
    return Options((checkpoint or _DEFAULT).n, None if truncate is None else truncate.rho)


def _edit(options: Options, eqn: JaxprEqn) -> JaxprEqn:
    if options.last is not None and eqn in kinds.LAX_WHILE and not can_be_own(eqn):
        raise NotImplementedError(
            f"The while loop at {line_of((eqn,))} cannot be truncated, because {_STATEFUL}."
        )
    return reversible(eqn, options)


def _refuse(*_: Any) -> Any:
    raise NotImplementedError(
        f"gk.while_loop has no reverse mode for this loop, because {_STATEFUL}. Keep the state in "
        "the carry, and check values after the loop."
    )


def _forward_only_jvp(primals: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
    marked = [d if is_zero(d) else _untransposable_p.bind(d)[0] for d in tangents]
    return _forward_only_p.bind(*primals), marked


# JAX's own refusal would come next, and would blame lax.while_loop.
_forward_only_p = marker("gradkit_forward_only", jvp=_forward_only_jvp)
_untransposable_p = marker("gradkit_untransposable", jvp=_forward_only_jvp, transpose=_refuse)
