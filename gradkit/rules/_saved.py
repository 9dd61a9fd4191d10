"""Run an op's `def_forward`, so that what it saves reaches the rules and can be differentiated.

A second derivative differentiates the forward pass. There the op's results must follow the op's
rules again, and so must whatever is computed from them, such as a Jacobian at the solution of a
solver. The rest of what is saved has JAX's own derivative. So the forward is traced and then run in
three parts: what only the results need is detached, the results are attached to the rules, and
what is computed from the results comes last.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from gradkit._core import Aval, Leaves, PyTree, Value, is_inexact, merge, select
from gradkit._jaxpr import (
    Scope,
    bind,
    inline,
    inputs_read,
    is_reference,
    placeholder,
    read,
    trace,
    variables,
)
from gradkit.rules._attach import attach, detach
from gradkit.rules._implied import implied_jvp, with_checkpointed_steps
from gradkit.rules._rules import FlatFunction, FlatRule, Rules
from gradkit.rules._tangents import output_tangents

# Builds `saved` from its arrays.
Unflatten = Callable[[Leaves], PyTree]
# From the inputs to the results, the saved arrays and their structure.
Saver = Callable[..., tuple[list[Value], list[Value], Unflatten]]


class Saving:
    """One call of an op that has a `def_forward`.

    Attributes:
        rules: The call's rules, which take only the op's inputs and results.
    """

    def __init__(
        self,
        function: FlatFunction,
        rules: Rules,
        saver: Saver,
        rules_for: Callable[[Unflatten], Rules],
        completed: Callable[[Rules], Rules],
    ) -> None:
        """
        Args:
            rules_for: Gives the user's rules, which take the saved arrays after the results.
            completed: Gives rules a `jvp`, if the user gave none.
        """
        self._function, self._saver, self._rules_for = function, saver, rules_for
        jvp, bprop = partial(self._recomputing, "jvp"), partial(self._recomputing, "bprop")
        own = completed(replace(rules, jvp=jvp, bprop=rules.bprop and bprop))
        self._has_jvp = own.jvp is jvp
        self.rules = replace(own, derivative=self._derivative)

    def with_pullback(self, *inputs: Value) -> tuple[list[Value], Callable[[Leaves], list[Value]]]:
        """The results, and the bprop as a pytree whose leaves are the arrays that it reads."""
        outs, point, rules = self._forward(inputs)
        bprop, reads, total, count = rules.bprop, rules.reads, len(point), len(inputs)
        assert bprop is not None and reads is not None
        absent = list(map(jax.typeof, select([*point, *outs], reads, False)))

        def pullback(kept: Leaves, douts: Leaves) -> list[Value]:
            values = merge(reads, kept, map(placeholder, absent))
            return bprop(values[:total], values[total:], douts)[:count]

        return outs, jax.tree_util.Partial(pullback, select([*point, *outs], reads))

    def _derivative(self, inputs: Leaves, tangents: Leaves) -> tuple[list[Value], list[Value]]:
        outs, point, rules = self._forward(inputs)
        tangents = [*tangents, *[None] * (len(point) - len(inputs))]
        if self.rules.implied:
            assert rules.bprop is not None
            frugal = replace(rules, bprop=with_checkpointed_steps(rules.bprop))
            jvp = implied_jvp(lambda *point: self._function(*point[: len(inputs)]), frugal)
            rules = replace(rules, jvp=jvp, reads=None)
        elif not self._has_jvp:
            rules = replace(rules, jvp=self.rules.jvp)  # it only refuses
        elif rules.reads is not None:
            types = [None if t is None else jax.typeof(t) for t in tangents]
            reads = _reads(rules.jvp, _types(point), _types(outs), types)[0]
            rules = replace(rules, reads=[a or b for a, b in zip(reads, rules.reads, strict=True)])
        return outs, output_tangents(rules, point, outs, tangents)

    def _recomputing(self, role: str, inputs: Leaves, outs: Leaves, changes: Leaves) -> list[Value]:
        _, point, rules = self._forward(inputs)
        if role == "jvp":
            return rules.jvp(point, outs, [*changes, *[None] * (len(point) - len(inputs))])
        assert rules.bprop is not None
        return rules.bprop(point, outs, changes)[: len(inputs)]

    def _forward(self, inputs: Leaves) -> tuple[list[Value], list[Value], Rules]:
        """The results, the inputs followed by the saved arrays, and rules that take all those."""
        if not any(isinstance(x, jax.core.Tracer) for x in inputs):
            outs, saved, unflatten = self._saver(*inputs)
            point = [*inputs, *saved]
            return outs, point, self._inner_rules(unflatten, _types(point), _types(outs))[0]
        found: list[Any] = []

        def arrays(*inputs: Value) -> list[Value]:
            outs, saved, unflatten = self._saver(*inputs)
            found[:] = len(outs), unflatten
            return [*outs, *saved]

        program = inline(trace(arrays, _types(inputs)), keep_rules=True)
        count, types = found[0], program.out_avals
        rules, ruled = self._inner_rules(found[1], [*_types(inputs), *types[count:]], types[:count])
        values = _run_forward(program, inputs, ruled, partial(attach, self.rules, inputs))
        return values[:count], [*inputs, *values[count:]], rules

    def _inner_rules(
        self, unflatten: Unflatten, point: Sequence[Aval], outs: Sequence[Aval]
    ) -> tuple[Rules, list[bool]]:
        """Rules with the saved arrays as further inputs, and the results that they differentiate.

        A bprop may ignore the cotangent of a result that is only for information. Its derivative
        is then zero, which is not so for a saved value that is the same array.
        """
        own, count = self._rules_for(unflatten), self.rules.num_inputs

        def jvp(point: Leaves, outs: Leaves, tangents: Leaves) -> list[Value]:
            return own.jvp(point[:count], [*outs, *point[count:]], tangents[:count])

        def bprop(point: Leaves, outs: Leaves, douts: Leaves) -> list[Value]:
            assert own.bprop is not None
            cotangents = own.bprop(point[:count], [*outs, *point[count:]], douts)
            return [*cotangents, *[None] * (len(point) - count)]

        rules = Rules(own.name, len(point), jvp, None, precision=own.precision)
        if own.bprop is None:
            return rules, list(map(is_inexact, outs))
        reads, ruled = _reads(bprop, point, outs, [y if is_inexact(y) else None for y in outs])
        return replace(rules, bprop=bprop, reads=reads), ruled


def _types(values: Leaves) -> list[Aval]:
    return list(map(jax.typeof, values))


def _reads(
    rule: FlatRule, inputs: Sequence[Aval], outs: Sequence[Aval], changes: Sequence[Aval | None]
) -> tuple[list[bool], list[bool]]:
    """Which of the inputs and results a rule reads, and which of its tangents or cotangents."""
    given, count, end = [x is not None for x in changes], len(inputs), len(inputs) + len(outs)

    def flat(*args: Value) -> list[Value]:
        changes = merge(given, args[end:], [None] * len(given))
        return jax.tree.leaves(rule(args[:count], args[count:end], changes))

    try:
        program = trace(flat, [*inputs, *outs, *select(changes, given)])
    except Exception:  # it needs concrete values, or has a fault that it will raise when it is run
        return [True] * end, given
    flags = inputs_read(program, [True] * len(program.out_avals))
    return flags[:end], merge(given, flags[end:], [False] * len(given))


def _run_forward(
    program: ClosedJaxpr,
    inputs: Leaves,
    ruled: Sequence[bool],
    attached: Callable[[Leaves], list[Value]],
) -> list[Value]:
    """The outputs of a traced forward: the results, and then the saved arrays.

    Args:
        ruled: For each result, whether what is saved from it follows the op's rules.
        attached: Gives the results the op's rules.
    """
    jaxpr, count = program.jaxpr, len(ruled)
    results, saved, eqns = jaxpr.outvars[:count], jaxpr.outvars[count:], jaxpr.eqns
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs], strict=True))
    replaced = set(variables(select(results, ruled))) - set(env)
    early = _needed(eqns, variables(results), [bool(eqn.effects) for eqn in eqns])
    late = select(eqns, early, False)
    wanted = set(variables([*saved, *(x for eqn in late for x in eqn.invars)])) - replaced
    # Values pass through a reference in ways that the variables do not show.
    has_references = any(is_reference(x.aval) for eqn in eqns for x in eqn.invars)
    first = select(eqns, early)
    live = _needed(first, wanted, [has_references] * len(first))
    constant: dict[Var, Value] = {}

    def detached(atoms: Sequence[Any]) -> list[Value]:
        constant.update((x, detach(env[x])) for x in variables(atoms) if x not in constant)
        return read(constant, atoms)

    for eqn, is_live in zip(first, live, strict=True):
        if is_live:
            env.update(zip(eqn.outvars, bind(eqn, read(env, eqn.invars)), strict=True))
        else:
            with Scope.RULED.enter():
                constant.update(zip(eqn.outvars, bind(eqn, detached(eqn.invars)), strict=True))
    outs = attached([jnp.asarray(y) for y in detached(results)])
    env.update(
        (x, y) for x, y in zip(results, outs, strict=True) if isinstance(x, Var) and x in replaced
    )
    for eqn in late:
        env.update(zip(eqn.outvars, bind(eqn, read(env, eqn.invars)), strict=True))
    return [*outs, *map(jnp.asarray, read(env, saved))]


def _needed(eqns: Sequence[JaxprEqn], wanted: Iterable[Var], kept: Sequence[bool]) -> list[bool]:
    """Which equations the `wanted` variables and the `kept` equations need, those included."""
    wanted, flags = set(wanted), list(kept)
    for i, eqn in reversed(list(enumerate(eqns))):
        if flags[i] or not wanted.isdisjoint(eqn.outvars):
            flags[i] = True
            wanted.update(variables(eqn.invars))
    return flags
