"""Run a program on arrays with some of its equations changed, inside control flow too.

Control flow is built anew round the changed bodies, mostly by JAX's own functions, so that what a
pass puts into a body may close over traced values.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gradkit._core import Aval, Carry, Leaves, PyTree, Value
from gradkit._jaxpr._compat import kinds
from gradkit._jaxpr._compat.conventions import name_of
from gradkit._jaxpr._control_flow import (
    Call,
    Cond,
    Opaque,
    Scan,
    While,
    control_flow,
    plain_scan,
)
from gradkit._jaxpr._evaluate import (
    Path,
    bind,
    constants_as_inputs,
    evaluate,
    located,
    trace,
)
from gradkit._jaxpr._interpreter import Interpreter
from gradkit._jaxpr._lines import line_of
from gradkit._jaxpr._search import differentiated


class Rewriter(Interpreter[Value]):
    """Runs programs as they are. A subclass changes some equations, or how bodies are run."""

    def constant(self, value: Value, aval: Aval) -> Value:
        return value

    def primitive(self, args: list[Value]) -> Leaves:
        return bind(self.eqn, args)

    def call(self, call: Call, args: list[Value]) -> Leaves:
        if call.has_rule:
            return bind(self.eqn, args)
        if call.has_shardings:
            return self._rebound({"jaxpr": self._retraced(call.body)}, args)
        with located(self.eqn):
            if (options := call.checkpoint) is None:
                return self.run(call.body, args)
            run = partial(self.run, call.body)
            return jax.checkpoint(run, policy=options.policy, prevent_cse=options.prevent_cse)(args)

    def scan(self, scan: Scan, args: list[Value]) -> Leaves:
        return rescan(self.eqn, scan, args, lambda inputs, _: self.run(scan.body, inputs))

    def while_loop(self, loop: While, args: list[Value]) -> Leaves:
        body = trace(lambda *inputs: self.run(loop.body, inputs), loop.body.in_avals)
        return _with_programs(self.eqn, loop, loop.test, body, args)

    def cond(self, cond: Cond, args: list[Value]) -> Leaves:
        if cond.platforms is not None:
            return self._rebound({"branches": tuple(map(self._retraced, cond.branches))}, args)
        with located(self.eqn):
            return lax.switch(args[0], [partial(self.run, b) for b in cond.branches], args[1:])

    def _rebound(self, params: dict[str, object], args: Leaves) -> Leaves:
        return bind(self.eqn.replace(params=self.eqn.params | params), args)

    def _retraced(self, body: ClosedJaxpr) -> ClosedJaxpr:
        new = trace(lambda *args: self.run(body, args), body.in_avals)
        if any(isinstance(const, jax.core.Tracer) for const in new.consts):
            raise NotImplementedError(
                f"{self.name} cannot bring a traced value, such as one that a rule closes over, "
                f"into the jit with shardings or the platform_dependent at {line_of(self.path)}."
            )
        return new


def rescan(
    eqn: JaxprEqn,
    scan: Scan,
    args: Leaves,
    step: Callable[[list[Value], PyTree], Leaves],
    more_xs: PyTree = None,
) -> list[Value]:
    """The results of a scan with another body. `gk.scan`'s loop stays one of its kind.

    Args:
        step: From the body's inputs and a row of `more_xs`, to its outputs and any further ys.
    """
    consts, init, xs = scan.inputs(args)

    def body(carry: Carry, rows: PyTree) -> tuple[Carry, PyTree]:
        return scan.outputs(step([*consts, *carry, *rows[0]], rows[1]))

    def loop() -> list[Value]:
        carry, ys = plain_scan(body, init, (xs, more_xs), scan.length, scan.reverse, scan.unroll)
        return [*carry, *ys]

    def as_before(new: JaxprEqn, args: Leaves) -> list[Value]:
        if new in kinds.LAX_SCAN and eqn in kinds.GRADKIT_SCAN:  # it has further parameters
            new = new.replace(primitive=eqn.primitive, params=eqn.params | new.params)
        return bind(new, args)

    with located(eqn):
        return evaluate(trace(loop, []), [], as_before)


def rewhile(
    eqn: JaxprEqn, loop: While, args: Leaves, step: Callable[[list[Value], Value], Leaves]
) -> tuple[list[Value], Value]:
    """The results of a while loop with another body, and the number of iterations of each row.

    Args:
        step: From the body's inputs and the number of iterations so far, to its outputs.
    """
    zero = jax.numpy.zeros(loop.rows, "int32")
    count = jax.typeof(zero)
    test = trace(lambda *inputs: evaluate(loop.test, inputs[:-1]), [*loop.test.in_avals, count])

    def counting(*inputs: Value) -> Leaves:
        return [*step(list(inputs[:-1]), inputs[-1]), inputs[-1] + 1]

    body = trace(counting, [*loop.body.in_avals, count])
    *outs, total = _with_programs(eqn, loop, test, body, [*args, zero])
    return outs, total


def _with_programs(
    eqn: JaxprEqn, loop: While, test: ClosedJaxpr, body: ClosedJaxpr, args: Leaves
) -> list[Value]:
    # `lax.while_loop` would refuse the test of a loop under vmap, which is no scalar.
    test_consts, consts, carry = loop.inputs(args)
    consts = [*body.consts, *consts]
    new = While(test, constants_as_inputs(body), len(test_consts), len(consts))
    return bind(eqn.replace(params=eqn.params | new.params), [*test_consts, *consts, *carry])


class Replacer(Rewriter):
    """Runs `replace(path, operands)` for each differentiated equation that `matches`."""

    def __init__(
        self,
        name: str,
        matches: Callable[[JaxprEqn], object],
        replace: Callable[[Path, Leaves], Leaves],
    ) -> None:
        self.name, self._matches, self._replace = name, matches, replace

    def equation(self, args: list[Value]) -> Leaves:
        found = self._first_match()
        if found is None:
            return bind(self.eqn, args)
        return self._replace(self.path, args) if found is self.eqn else super().equation(args)

    def opaque(self, opaque: Opaque, args: list[Value]) -> Leaves:
        name, found = name_of(self.eqn), self._first_match()
        raise NotImplementedError(
            f"{self.name} cannot reach inside {name}, where it has work to do at "
            f"{line_of((*self.path, found or self.eqn))}. Apply it to the function that you give "
            f"to {name} instead."
        )

    def _first_match(self) -> JaxprEqn | None:
        return next(filter(self._matches, differentiated([self.eqn])), None)


def inline(program: ClosedJaxpr, *, keep_rules: bool) -> ClosedJaxpr:
    """Replaces calls by their bodies, at any depth. Loops and branches are left whole.

    Without `keep_rules`, custom derivatives and checkpoints are opened too, and the result is good
    for its values only.
    """

    def apply(eqn: JaxprEqn, args: Sequence[Value]) -> list[Value]:
        call = control_flow(eqn)
        if isinstance(call, Call) and (call.is_plain if keep_rules else not call.has_shardings):
            return evaluate(call.body, args, apply)
        return bind(eqn, args)

    return trace(lambda *args: evaluate(program, args, apply), program.in_avals)
