"""Run a program with JAX's own primitives in the place of gradkit's."""

from contextlib import nullcontext
from functools import partial

import jax
from jax.extend.core import JaxprEqn

from gradkit._core import Leaves, Value, is_inexact
from gradkit._jaxpr._compat import kinds
from gradkit._jaxpr._compat.conventions import is_hijax, name_of
from gradkit._jaxpr._control_flow import Call, Opaque, Scan, Solve, While
from gradkit._jaxpr._evaluate import trace
from gradkit._jaxpr._lines import line_of
from gradkit._jaxpr._primitive import is_own, plain_form
from gradkit._jaxpr._rewriter import Rewriter
from gradkit._jaxpr._search import nested
from gradkit._jaxpr._while_rules import plain_while

_FOLDED = kinds.VECTORISABLE | kinds.JIT | kinds.SCATTERS | kinds.SORT


def _must_go(eqn: JaxprEqn) -> bool:
    return is_own(eqn) or _only_places(eqn)


def _only_places(eqn: JaxprEqn) -> bool:
    """Whether an equation passes its operands on, and names no device for them."""
    is_copy = eqn in kinds.DEVICE_PUT and all(device is None for device in eqn.params["devices"])
    # A barrier would hide from a reader that the indices behind it are constants.
    return is_copy or eqn in kinds.BARRIER


class PlainRewriter(Rewriter):
    """Keeps a program's values. A composite leaves its body, and so loses its own derivative."""

    def equation(self, args: list[Value]) -> Leaves:
        eqns = [path[-1] for path in nested([self.eqn])]
        if any(map(_must_go, eqns)):
            return super().equation(args)
        # Arithmetic on constant indices is done here, since a reader may not be able to follow it.
        on_indices = not any(isinstance(x, jax.core.Tracer) or is_inexact(x) for x in args)
        folds = on_indices and all(eqn in _FOLDED for eqn in eqns)
        with jax.ensure_compile_time_eval() if folds else nullcontext():
            return super().primitive(args)

    def primitive(self, args: list[Value]) -> Leaves:
        if _only_places(self.eqn):
            return args
        if (form := plain_form(self.eqn)) is None:
            what = self.eqn.params.get("host", name_of(self.eqn))
            raise NotImplementedError(
                f"{self.name}: {what}, which is called at {line_of(self.path)}, has no form in "
                "JAX's own primitives."
            )
        run = partial(form, **self.eqn.params)
        program = trace(lambda *xs: jax.tree.leaves(run(*xs)), map(jax.typeof, args))
        return self.run(program, args)

    def opaque(self, opaque: Opaque, args: list[Value]) -> Leaves:
        return self.primitive(args) if is_own(self.eqn) else super().opaque(opaque, args)

    def call(self, call: Call, args: list[Value]) -> Leaves:
        if is_own(self.eqn):
            return self.run(call.body, args)
        if not call.has_rule:
            return super().call(call, args)
        if is_hijax(self.eqn):
            return self.opaque(Opaque([call.body]), args)
        return self._rebound({"call_jaxpr": self._retraced(call.body)}, args)

    def scan(self, scan: Scan, args: list[Value]) -> Leaves:
        return scan.run_plain(partial(self.run, scan.body), args, scan.unroll)

    def while_loop(self, loop: While, args: list[Value]) -> Leaves:
        test, body = map(self._retraced, (loop.test, loop.body))
        params = While(test, body, loop.num_test_consts, loop.num_body_consts).params
        return plain_while(*args, **params)

    def solve(self, solve: Solve, args: list[Value]) -> Leaves:
        programs = self.eqn.params["jaxprs"]
        plain = (program and self._retraced(program) for program in programs)
        return self._rebound({"jaxprs": type(programs)(*plain)}, args)
