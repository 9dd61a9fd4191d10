"""Replace chosen equations of a function's program, inside calls and control flow too."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from gradkit._jaxpr._loop import Loop
from gradkit._jaxpr._partial import merge, select
from gradkit._jaxpr._trees import tree_like
from gradkit._jaxpr._walk import PLAIN_CALLS, Apply, bind, evaluate, places_arrays, trace

# Marks the equations of a function whose derivative comes from a rule, not from them.
RULED_SCOPE = "gradkit_ruled"
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")


def traced_call(fn: Callable[[], Any]) -> tuple[ClosedJaxpr, Callable[[Sequence[Any]], Any]]:
    """The program of a call, and what builds its result from the program's outputs.

    The arguments are in `fn`'s closure, so whatever is not an array stays as it is.
    """
    seen: list[Any] = []

    def arrays() -> list[Any]:
        leaves = jax.tree.leaves(result := fn())
        flags = [isinstance(leaf, jax.Array) for leaf in leaves]
        seen[:] = jax.tree.map(lambda _: 0, result), flags, select(leaves, flags, False)
        return select(leaves, flags)

    program = trace(arrays, [])
    like, flags, others = seen
    return program, lambda outs: tree_like(like, merge(flags, outs, others))


def closed(body: Any) -> ClosedJaxpr:
    """A body as a closed jaxpr, whichever way its equation holds it."""
    return body if hasattr(body, "consts") else ClosedJaxpr(body, ())


def differentiated(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The equations at any depth, less the insides of functions that have their own rule."""
    for eqn in eqns:
        if RULED_SCOPE in str(eqn.source_info.name_stack):
            continue
        yield eqn
        if eqn.primitive.name not in CUSTOM_CALLS:
            for body in _bodies(list(eqn.params.values())):
                yield from differentiated(closed(body).jaxpr.eqns)


def _bodies(value: Any) -> Iterator[Any]:
    if isinstance(value, (ClosedJaxpr, Jaxpr)):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _bodies(item)


@dataclass(frozen=True)
class Rewrite:
    """Runs programs with `replace` in place of each equation that `matches`.

    Control flow is built anew by JAX's own functions, so a replacement may close over tracers.

    Attributes:
        name: The transform, for errors.
    """

    name: str
    matches: Callable[[JaxprEqn], Any]
    replace: Apply

    def run(self, body: Any, *args: Any) -> list[Any]:
        """The outputs of a program."""
        return evaluate(closed(body), args, self._apply)

    def _apply(self, eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
        found = next(filter(self.matches, differentiated([eqn])), None)
        if found is None:
            return bind(eqn, args)
        if found is eqn:
            return self.replace(eqn, args)
        name, params = eqn.primitive.name, eqn.params
        if name in PLAIN_CALLS and not places_arrays(eqn):
            return self.run(params[PLAIN_CALLS[name]], *args)
        if name in ("scan", "gradkit_scan"):
            return self._scan(eqn, args)
        if name == "cond":
            branches = [functools.partial(self.run, body) for body in params["branches"]]
            if params.get("branches_platforms") is None:
                return lax.switch(args[0], branches, *args[1:])
            return bind(
                eqn.replace(
                    params=params | {"branches": tuple(map(self._traced, params["branches"]))}
                ),
                args,
            )
        if name == "remat2":
            keep = params["prevent_cse"]
            options = {"policy": params["policy"], "prevent_cse": keep is not False}
            return jax.checkpoint(functools.partial(self.run, params["jaxpr"]), **options)(*args)
        if name in ("jit", "while"):
            key = "jaxpr" if name == "jit" else "body_jaxpr"
            return bind(eqn.replace(params=params | {key: self._traced(params[key])}), args)
        raise NotImplementedError(
            f"{self.name} cannot reach inside {name}, where it has work to do. Apply it to the "
            f"function that you give to {name} instead."
        )

    def _traced(self, body: ClosedJaxpr) -> ClosedJaxpr:
        new = trace(functools.partial(self.run, body), body.in_avals)
        if any(isinstance(const, jax.core.Tracer) for const in new.consts):
            raise NotImplementedError(
                f"{self.name}: inside while_loop or a jit with shardings, a rule cannot close over "
                "a traced value."
            )
        return new

    def _scan(self, eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
        loop = Loop.of(eqn.params)
        consts, init, xs = loop.inputs(args)

        def step(carry: list[Any], x: list[Any]) -> Any:
            return loop.outputs(self.run(loop.body, *consts, *carry, *x))

        def scan() -> list[Any]:
            carry, ys = lax.scan(step, init, xs, loop.length, loop.reverse, loop.unroll)
            return [*carry, *ys]

        def as_before(new: JaxprEqn, args: Sequence[Any]) -> list[Any]:
            if new.primitive.name == "scan":  # gk.scan's has the same parameters, and one more
                new = new.replace(primitive=eqn.primitive, params=eqn.params | new.params)
            return bind(new, args)

        return evaluate(trace(scan, []), [], as_before)
