"""Build a call or a piece of control flow anew, with its bodies run by a pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from gradkit._jaxpr._loop import SCANS, Loop
from gradkit._jaxpr._walk import PLAIN_CALLS, bind, called, evaluate, located, trace


def can_rebuild(eqn: JaxprEqn) -> bool:
    """Whether `rebuilt` takes this equation."""
    name = eqn.primitive.name
    if name == "cond":
        return eqn.params.get("branches_platforms") is None
    return name in PLAIN_CALLS or name in SCANS or name == "remat2"


def rebuilt(
    eqn: JaxprEqn, args: Sequence[Any], run: Callable[..., list[Any]], extra: Any = None
) -> list[Any]:
    """The results of `eqn`, with `run(body, extra, *args)` in place of each of its bodies.

    JAX's own functions build the control flow, so `run` may close over tracers. In a scan,
    `extra` is sliced by step, as xs is. A `jit` is opened, and loses any shardings.
    """
    name, params = eqn.primitive.name, eqn.params
    with located(eqn):
        if name in PLAIN_CALLS:
            return run(called(eqn), extra, *args)
        if name == "cond":
            branches = [partial(run, body, extra) for body in params["branches"]]
            return lax.switch(args[0], branches, *args[1:])
        if name == "remat2":
            keep = params["prevent_cse"] is not False
            body = partial(run, params["jaxpr"])
            return jax.checkpoint(body, policy=params["policy"], prevent_cse=keep)(extra, *args)
        return _scan(eqn, args, run, extra)


def _scan(
    eqn: JaxprEqn, args: Sequence[Any], run: Callable[..., list[Any]], extra: Any
) -> list[Any]:
    loop = Loop.of(eqn.params)
    consts, init, xs = loop.inputs(args)

    def step(carry: list[Any], rows: Any) -> Any:
        return loop.outputs(run(loop.body, rows[1], *consts, *carry, *rows[0]))

    def scan() -> list[Any]:
        carry, ys = lax.scan(step, init, (xs, extra), loop.length, loop.reverse, loop.unroll)
        return [*carry, *ys]

    def as_before(new: JaxprEqn, args: Sequence[Any]) -> list[Any]:
        if new.primitive.name == "scan":  # gk.scan's has the same parameters, and one more
            new = new.replace(primitive=eqn.primitive, params=eqn.params | new.params)
        return bind(new, args)

    return evaluate(trace(scan, []), [], as_before)
