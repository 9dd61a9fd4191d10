"""The program of a gradient, in which each equation says which of the loss's it comes from."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gradkit._core import Leaves, Value, is_inexact, merge, select
from gradkit._jaxpr import (
    Call,
    Cond,
    Path,
    Rewriter,
    Scan,
    Scope,
    While,
    bind,
    control_flow,
    kinds,
    map_rules,
    rescan,
    rewhile,
    trace,
    unchanged_carries,
    with_own_lines,
)
from gradkit.diagnose._nan._step_mark import at_step
from gradkit.rules import _rules_of


class Gradient:
    """The gradient of a program's first output, with respect to the `perturbed` inputs."""

    def __init__(self, loss: ClosedJaxpr, perturbed: Sequence[bool]) -> None:
        self._marker = _SiteMarker()

        def gradient(*args: Value) -> list[Value]:
            def marked(*point: Value) -> Value:
                inputs = merge(perturbed, point, select(args, perturbed, False))
                return self._marker.run(loss, inputs)[0]

            value, pullback = jax.vjp(marked, *select(args, perturbed))
            return list(pullback(jnp.ones_like(value)))

        self.program = trace(gradient, loss.in_avals)

    def path(self, number: int) -> Path:
        """The site with this number."""
        return self._marker.sites[number]

    def site(self, eqn: JaxprEqn) -> Path | None:
        """Where in the loss an equation of the gradient comes from, if it says."""
        sites = (self.path(number) for (number,) in Scope.SITE.numbers(eqn))
        return max(sites, key=len, default=None)


def is_entered(eqn: JaxprEqn) -> bool:
    """Whether the equations inside `eqn` are sites. If not, all of its derivative is one site."""
    match control_flow(eqn):
        case Call(has_rule=False) | Cond(platforms=None) | Scan():
            return True
    return eqn in kinds.GRADKIT_WHILE


class _SiteMarker(Rewriter):
    """Runs each equation in a name scope with its number among `sites`."""

    name = "find_nan"

    def __init__(self) -> None:
        self.sites: list[Path] = []

    def equation(self, args: list[Value]) -> Leaves:
        self.sites.append(self.path)
        with Scope.SITE.enter(len(self.sites) - 1):
            if is_entered(self.eqn):
                return super().equation(args)
            return bind(_with_rule_lines(self.eqn), args)

    def call(self, call: Call, args: list[Value]) -> Leaves:
        return super().call(replace(call, has_shardings=False), args)

    def scan(self, scan: Scan, args: list[Value]) -> Leaves:
        step = partial(self.run, scan.body)
        # The backward pass then stores each step's carry, and none of its intermediates.
        run = step if self.eqn.effects else jax.checkpoint(step, prevent_cse=False)
        # With snapshots, the steps of the backward pass would not be the iterations of one loop.
        plain = {"snapshots": None, "refusal": None} if self.eqn in kinds.GRADKIT_SCAN else {}
        eqn = self.eqn.replace(params=self.eqn.params | plain)
        return rescan(eqn, scan, args, lambda inputs, _: run(inputs))

    def while_loop(self, loop: While, args: list[Value]) -> Leaves:
        site, first = len(self.sites) - 1, loop.num_body_consts
        changed = [not same for same in unchanged_carries(loop)]

        def marked(carry: Leaves, count: Value) -> Leaves:
            pairs = zip(carry, changed, strict=True)
            return [at_step(x, count, site) if new and is_inexact(x) else x for x, new in pairs]

        def step(inputs: list[Value], count: Value) -> Leaves:
            inputs = [*inputs[:first], *marked(inputs[first:], count)]
            return marked(self.run(loop.body, inputs), count)

        return rewhile(self.eqn, loop, args, step)[0]


def _with_rule_lines(eqn: JaxprEqn) -> JaxprEqn:
    if eqn in kinds.CUSTOM_CALLS:
        return map_rules(eqn, with_own_lines)
    if (rules := _rules_of(eqn)) is None:
        return eqn
    return eqn.replace(params=eqn.params | {"rules": rules.mapped(with_own_lines)})
