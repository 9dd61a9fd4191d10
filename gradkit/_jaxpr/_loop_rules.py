"""What the rules of gradkit's loop primitives have in common."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive

from gradkit._core import Leaves, Value, is_inexact, merge, select
from gradkit._jaxpr._evaluate import Apply, bind, evaluate, trace
from gradkit._jaxpr._graph import Graph
from gradkit._jaxpr._primitive import is_zero, type_of, zero_tangent

T = TypeVar("T")
Params = dict[str, Any]


class Halves(NamedTuple):
    """Two programs that together do a loop's work, as partial evaluation needs them.

    Attributes:
        known: From the known inputs to (*known outputs, *residuals).
        unknown: From (*residuals, *unknown inputs) to the other outputs.
        unknown_outputs: Which of the loop's outputs come from `unknown`.
        options: The options for the loops in both programs.
    """

    known: ClosedJaxpr
    unknown: ClosedJaxpr
    unknown_outputs: list[bool]
    options: Params

    def stage(
        self, staging: Any, tracers: Sequence[Any], wrap: Callable[[Apply], Apply] = lambda f: f
    ) -> list[Value]:
        """Runs the known half, and leaves the other to the trace of a partial evaluation."""

        def stage(eqn: JaxprEqn, args: Leaves) -> list[Value]:
            out = staging.default_process_primitive(eqn.primitive, args, eqn.params)
            return out if eqn.primitive.multiple_results else [out]

        unknown = unknowns(tracers)
        known = [tracer.pval.get_known() for tracer in select(tracers, unknown, False)]
        outs = evaluate(self.known, known, wrap(bind))
        count = self.unknown_outputs.count(False)
        staged = evaluate(self.unknown, [*outs[count:], *select(tracers, unknown)], wrap(stage))
        return merge(self.unknown_outputs, staged, outs[:count])


def unknowns(tracers: Sequence[Any]) -> tuple[bool, ...]:
    """Which of the operands of a partial evaluation have to wait."""
    return tuple(not tracer.pval.is_known() for tracer in tracers)


class Derived:
    """Caches what rules derive from a loop's body, so that eager calls do not compile again."""

    def __init__(self, body: str) -> None:
        """`body` names the parameter that holds the body. Its entries are dropped with it."""
        self._body = body
        self._caches: WeakKeyDictionary[ClosedJaxpr, dict[Hashable, Any]] = WeakKeyDictionary()

    def __call__(
        self, params: Params, args: Sequence[object], what: Hashable, make: Callable[[], T]
    ) -> T:
        others = tuple(item for item in sorted(params.items()) if item[0] != self._body)
        key = (what, others, tuple(map(type_of, args)))
        cache = self._caches.setdefault(params[self._body], {})
        if key not in cache:
            cache[key] = make()
        return cache[key]


@dataclass(frozen=True)
class TracedJvp:
    """The program of a jvp, from (*primals, *nonzero tangents) to the same for the results.

    Attributes:
        nonzero: Which results have a tangent.
    """

    program: ClosedJaxpr
    nonzero: Sequence[bool]

    @classmethod
    def of_rule(
        cls, rule: Callable[[Leaves, Leaves], Any], primals: Leaves, tangents: Leaves
    ) -> "TracedJvp":
        """Traces a jvp rule, which takes and gives symbolic zeros."""
        count, nonzero = len(primals), [not is_zero(tangent) for tangent in tangents]
        zeros, nonzero_out = select(tangents, nonzero, False), list[bool]()

        def flat(*args: Value) -> list[Value]:
            outs, douts = rule(args[:count], merge(nonzero, args[count:], zeros))
            nonzero_out[:] = [not is_zero(dout) for dout in douts]
            return [*outs, *select(douts, nonzero_out)]

        return cls(trace(flat, map(type_of, [*primals, *select(tangents, nonzero)])), nonzero_out)

    @classmethod
    def of(cls, fn: Callable[..., Leaves], primals: Leaves, tangents: Leaves) -> "TracedJvp":
        """Differentiates a function. Zero tangents stay symbolic, so that no 0 * inf arises."""
        nonzero = [not is_zero(tangent) for tangent in tangents]

        def rule(xs: Leaves, dxs: Leaves) -> tuple[Leaves, Leaves]:
            def at(*point: Value) -> list[Value]:
                return list(fn(*merge(nonzero, point, select(xs, nonzero, False))))

            outs, douts = jax.jvp(at, select(xs, nonzero), select(dxs, nonzero))
            pairs = zip(outs, douts, strict=True)
            return outs, [d if is_inexact(y) else zero_tangent(y) for y, d in pairs]

        whole = cls.of_rule(rule, primals, tangents)
        count = len(whole.nonzero)
        program, flags = without_zeros(whole.program, count)
        return cls(program, merge(whole.nonzero, flags, [False] * count))

    def run(self, primals: Leaves, tangents: Leaves, apply: Apply = bind) -> tuple[Leaves, Leaves]:
        """The results and their tangents, as a jvp rule returns them."""
        given = [tangent for tangent in tangents if not is_zero(tangent)]
        outs, count = evaluate(self.program, [*primals, *given], apply), len(self.nonzero)
        zeros = map(zero_tangent, select(outs[:count], self.nonzero, False))
        return outs[:count], merge(self.nonzero, outs[count:], zeros)


def without_zeros(program: ClosedJaxpr, first: int = 0) -> tuple[ClosedJaxpr, list[bool]]:
    """Drops the outputs from `first` on that are literal zeros, and says which of those are left.

    JAX's transforms fill in such zeros where they know a derivative to vanish.
    """
    graph = Graph(program)
    nonzero = [not graph.is_zeros(atom) for atom in graph.outputs[first:]]
    outvars = select(graph.outputs, [*[True] * first, *nonzero])
    jaxpr = program.jaxpr.replace(outvars=outvars)
    return ClosedJaxpr(jaxpr, program.consts), nonzero


def runs_op_by_op() -> bool:
    """Whether one of JAX's flags for debugging needs to see each equation run.

    To find a NaN, JAX runs a jitted function again one equation at a time. A primitive that then
    compiled itself again would never let it find the equation.
    """
    flags = ("jax_debug_nans", "jax_debug_infs", "jax_disable_jit")
    return any(jax.config.values[flag] for flag in flags)


def run_compiled(primitive: Primitive, params: Params, args: Leaves) -> Leaves:
    """Runs a primitive eagerly by its lowering, which is compiled once for equal parameters."""
    return _run_compiled(primitive, tuple(sorted(params.items())), *args)


@partial(jax.jit, static_argnums=(0, 1))
def _run_compiled(
    primitive: Primitive, params: tuple[tuple[str, Hashable], ...], *args: Value
) -> Leaves:
    return primitive.bind(*args, **dict(params))
