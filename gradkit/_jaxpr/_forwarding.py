"""Find the parts of a loop's carry that its body returns as they are.

JAX turns such a carry into a const, but only if it sees the very same variable come back. It
misses one that passes through `jit` or a copy, and in a while loop one that the test reads.
"""

from collections.abc import Sequence

from gradkit._core import Aval, Value
from gradkit._jaxpr._compat import kinds
from gradkit._jaxpr._control_flow import Call, Opaque, Scan, Solve, While
from gradkit._jaxpr._graph import aval_of
from gradkit._jaxpr._interpreter import Analysis

_COPIES = kinds.COPY | kinds.CAST | kinds.CHECKPOINT_NAME | kinds.TAP | kinds.RESHARDS


def unchanged_carries(loop: Scan | While) -> list[bool]:
    """For each carry, whether the body gives back the value that it got."""
    if isinstance(loop, Scan):
        first, count = loop.num_consts, loop.num_carry
    else:
        first, count = loop.num_body_consts, len(loop.body.out_avals)
    sources = _Sources().run(loop.body, range(len(loop.body.in_avals)))
    return [source == first + index for index, source in enumerate(sources[:count])]


class _Sources(Analysis[int | None]):
    """Gives the number of the input that each value is a copy of, or None."""

    def constant(self, value: Value, aval: Aval) -> None:
        return None

    def join(self, facts: Sequence[int | None]) -> int | None:
        return facts[0] if len(set(facts)) == 1 else None

    def row(self, stack: int | None) -> None:
        return None

    def stacked(self, row: int | None) -> None:
        return None

    def primitive(self, args: list[int | None]) -> Sequence[int | None]:
        eqn = self.eqn
        if eqn in _COPIES and aval_of(eqn.invars[0]).dtype == aval_of(eqn.outvars[0]).dtype:
            return args[:1]
        return [self.join(args[1:]) if eqn in kinds.SELECT else None] * len(eqn.outvars)

    def call(self, call: Call, args: list[int | None]) -> Sequence[int | None]:
        return self.primitive(args) if call.has_rule else super().call(call, args)

    def solve(self, solve: Solve, args: list[int | None]) -> Sequence[int | None]:
        return self.primitive(args)

    def opaque(self, opaque: Opaque, args: list[int | None]) -> Sequence[int | None]:
        return self.primitive(args)
