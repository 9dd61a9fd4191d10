"""The one walk over a program and the control flow in it.

An `Interpreter` runs a program on values of its own choosing, and has one method for each kind of
equation. It comes in two forms, which supply those methods for calls, loops and branches:

- An `Analysis` runs on facts about arrays. It joins the facts from the branches of a `cond`, and
  repeats the body of a loop until the facts about the carry stop changing.
- A `Rewriter`, in `_rewriter`, runs on arrays, and builds the control flow anew round its bodies.

Any equation with a program that a pass has no method for goes to `opaque`, which raises unless the
pass says what such an equation means to it. So no program is passed over in silence.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from gradkit._core import Aval, Value
from gradkit._jaxpr._compat.conventions import name_of
from gradkit._jaxpr._control_flow import (
    Call,
    Cond,
    ControlFlow,
    Opaque,
    Scan,
    Solve,
    While,
    control_flow,
)
from gradkit._jaxpr._evaluate import Atom, Path
from gradkit._jaxpr._lines import line_of

V = TypeVar("V")


class Interpreter(ABC, Generic[V]):
    """Runs programs on values of type V. Each method gives the results of `self.eqn`.

    Attributes:
        name: The transform that the user called, for errors.
        path: The equation that is being run, after those that hold it.
    """

    name = "gradkit"
    path: Path = ()

    @property
    def eqn(self) -> JaxprEqn:
        """The equation that is being run."""
        return self.path[-1]

    def run(self, program: ClosedJaxpr, args: Sequence[V]) -> list[V]:
        """The outputs of a program."""
        jaxpr, outer = program.jaxpr, self.path
        consts = zip(jaxpr.constvars, program.consts, strict=True)
        env = {var: self.constant(value, var.aval) for var, value in consts}
        env.update(zip(jaxpr.invars, args, strict=True))

        def read(atoms: Iterable[Atom]) -> list[V]:
            return [self.literal(x) if isinstance(x, Literal) else env[x] for x in atoms]

        try:
            for eqn in jaxpr.eqns:
                self.path = (*outer, eqn)
                env.update(zip(eqn.outvars, self.equation(read(eqn.invars)), strict=True))
        finally:
            self.path = outer
        return read(jaxpr.outvars)

    def node(self) -> ControlFlow | None:
        """What kind of call or loop the equation is, or None if it holds no program."""
        return control_flow(self.eqn)

    def equation(self, args: list[V]) -> Sequence[V]:
        """Hands the equation to the method for its kind."""
        match node := self.node():
            case None:
                return self.primitive(args)
            case Call():
                return self.call(node, args)
            case Scan():
                return self.scan(node, args)
            case While():
                return self.while_loop(node, args)
            case Cond():
                return self.cond(node, args)
            case Solve():
                return self.solve(node, args)
            case Opaque():
                return self.opaque(node, args)

    @abstractmethod
    def constant(self, value: Value, aval: Aval) -> V:
        """What stands for an array that a program closes over."""

    def literal(self, literal: Literal) -> V:
        """What stands for a number that is written into a program."""
        return self.constant(literal.val, literal.aval)

    @abstractmethod
    def primitive(self, args: list[V]) -> Sequence[V]:
        """For an equation that holds no program."""

    def call(self, call: Call, args: list[V]) -> Sequence[V]:
        """For a call. By default its body is run in its place."""
        return self.run(call.body, args)

    def scan(self, scan: Scan, args: list[V]) -> Sequence[V]:
        """For `lax.scan` and `gk.scan`."""
        return self.opaque(Opaque([scan.body]), args)

    def while_loop(self, loop: While, args: list[V]) -> Sequence[V]:
        """For `lax.while_loop`."""
        return self.opaque(Opaque([loop.test, loop.body]), args)

    def cond(self, cond: Cond, args: list[V]) -> Sequence[V]:
        """For `lax.cond` and `lax.switch`."""
        return self.opaque(Opaque(cond.branches), args)

    def solve(self, solve: Solve, args: list[V]) -> Sequence[V]:
        """For `lax.custom_linear_solve`."""
        return self.opaque(Opaque([solve.solver]), args)

    def opaque(self, opaque: Opaque, args: list[V]) -> Sequence[V]:
        """For an equation with a program that cannot be entered. By default that is an error."""
        name = name_of(self.eqn)
        raise NotImplementedError(
            f"{self.name} cannot reach inside {name}, which is called at {line_of(self.path)}. "
            f"Apply it to the function that you give to {name} instead."
        )


class Analysis(Interpreter[V]):
    """Works out facts about the results of a program from facts about its inputs.

    `join` must only ever move a fact one way through a finite set, or a loop would not end.
    """

    @abstractmethod
    def join(self, facts: Sequence[V]) -> V:
        """The fact about a value that is any one of several."""

    def row(self, stack: V) -> V:
        """The fact about one row of a scan's xs."""
        return stack

    def stacked(self, row: V) -> V:
        """The fact about a scan's ys."""
        return row

    def chosen_by(self, choice: V, fact: V) -> V:
        """The fact about a value that a branch's index, or a loop's test, has a say in."""
        return fact

    def scan(self, scan: Scan, args: list[V]) -> Sequence[V]:
        consts, init, xs = scan.inputs(args)
        x = list(map(self.row, xs))
        outs = self.fixed_point(lambda carry: self.run(scan.body, [*consts, *carry, *x]), init)
        carry, ys = scan.outputs(outs)
        return [*carry, *map(self.stacked, ys)]

    def while_loop(self, loop: While, args: list[V]) -> Sequence[V]:
        test_consts, consts, init = loop.inputs(args)

        def step(carry: list[V]) -> list[V]:
            (goes_on,) = self.run(loop.test, [*test_consts, *carry])
            return [self.chosen_by(goes_on, x) for x in self.run(loop.body, [*consts, *carry])]

        return self.fixed_point(step, init)

    def cond(self, cond: Cond, args: list[V]) -> Sequence[V]:
        branches = [self.run(branch, args[1:]) for branch in cond.branches]
        return [self.chosen_by(args[0], self.join(each)) for each in zip(*branches, strict=True)]

    def fixed_point(self, step: Callable[[list[V]], list[V]], carry: list[V]) -> list[V]:
        """Repeats `step`, from the carry to (*carry, *others), until the carry stays as it is."""
        while True:
            outs = step(carry)
            joined = [self.join(pair) for pair in zip(carry, outs, strict=False)]
            if joined == carry:
                return [*carry, *outs[len(carry) :]]
            carry = joined
