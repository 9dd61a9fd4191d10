"""The equations that hold programs, in one form for every version of JAX.

`control_flow(eqn)` describes such an equation as a `Call`, `Scan`, `While`, `Cond` or `Solve`.
Any other equation that holds a program is `Opaque`, so that no pass can take it for arithmetic.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, TypeVar

import jax
from jax import export, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from gradkit._core import Aval, Carry, Leaves, PyTree, Value
from gradkit._jaxpr._compat import kinds
from gradkit._jaxpr._compat.conventions import is_hijax, is_reference, params_of
from gradkit._jaxpr._compat.versions import (
    Params,
    closed,
    is_closed,
    scan_counts,
    uses_scan3,
)
from gradkit._jaxpr._evaluate import trace
from gradkit._jaxpr._primitive import is_composite

T = TypeVar("T")
_WHILE_PARAMS = ("cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts")


class Checkpoint(NamedTuple):
    """The options of a `jax.checkpoint`.

    Attributes:
        differentiated: Whether it is the part of a backward pass that recomputes.
    """

    policy: Callable[..., Any] | None
    prevent_cse: bool
    differentiated: bool


@dataclass(frozen=True)
class Call:
    """An equation whose results are those of `body` on its operands.

    Attributes:
        has_rule: Whether its derivative comes from a rule, and not from the body.
        checkpoint: The options, if it is a `jax.checkpoint`.
        has_shardings: Whether it is a `jit` that asks for shardings, which inlining would drop.
    """

    eqn: JaxprEqn
    has_rule: bool = False
    checkpoint: Checkpoint | None = None
    has_shardings: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it means no more than its body, in every respect."""
        return not (self.has_rule or self.checkpoint or self.has_shardings)

    @cached_property
    def body(self) -> ClosedJaxpr:
        """The program that gives its values."""
        eqn, params = self.eqn, params_of(self.eqn)
        if not is_composite(eqn) and (
            self.checkpoint or not is_hijax(eqn) or "call_jaxpr" in params
        ):
            return closed(params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"])
        primitive: Any = eqn.primitive
        run = primitive.to_lojax if is_hijax(eqn) else primitive.impl
        return trace(partial(run, **eqn.params), [atom.aval for atom in eqn.invars])


@dataclass(frozen=True)
class Scan:
    """A scan whose `body` maps (*consts, *carry, *x) to (*carry, *y)."""

    body: ClosedJaxpr
    num_consts: int
    num_carry: int
    length: int
    reverse: bool
    unroll: int

    @classmethod
    def of(cls, params: Params) -> Self:
        """Reads the parameters of an equation of `lax.scan` or `gk.scan`."""
        length = params["length"]
        unroll = params["unroll"] or max(length, 1)  # 0 stands for all steps
        return cls(params["jaxpr"], *scan_counts(params), length, params["reverse"], unroll)

    def inputs(self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Cuts one item per input into those of the consts, the carry and xs."""
        first_x = self.num_consts + self.num_carry
        consts, carry = items[: self.num_consts], items[self.num_consts : first_x]
        return list(consts), list(carry), list(items[first_x:])

    def outputs(self, items: Sequence[T]) -> tuple[list[T], list[T]]:
        """Cuts one item per output into those of the carry and ys."""
        return list(items[: self.num_carry]), list(items[self.num_carry :])

    def run_plain(self, body: Callable[[list[Value]], Leaves], args: Leaves, unroll: int) -> Leaves:
        """The results of this loop as a `lax.scan`, with a function in the place of its body."""
        consts, init, xs = self.inputs(args)

        def step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
            return self.outputs(body([*consts, *carry, *x]))

        carry, ys = plain_scan(step, init, xs, self.length, self.reverse, unroll)
        return [*carry, *ys]


@dataclass(frozen=True)
class While:
    """A loop that maps (*body consts, *carry) to the carry while `test` gives True.

    Under `vmap`, `test` gives one flag for each row. The loop then runs while any is True, and a
    finished row keeps its carry.
    """

    test: ClosedJaxpr
    body: ClosedJaxpr
    num_test_consts: int
    num_body_consts: int

    @classmethod
    def of(cls, params: Params) -> Self:
        """Reads the parameters of an equation of `lax.while_loop` or `gk.while_loop`."""
        return cls(*(params[name] for name in _WHILE_PARAMS))

    @property
    def params(self) -> dict[str, Any]:
        """The parameters of the equation."""
        values = (self.test, self.body, self.num_test_consts, self.num_body_consts)
        return dict(zip(_WHILE_PARAMS, values, strict=True))

    @property
    def rows(self) -> tuple[int, ...]:
        """The shape of the test's flags, with which the shape of each carry begins."""
        return self.test.out_avals[0].shape

    @property
    def avals(self) -> list[Aval]:
        """The types of the operands."""
        return [*self.test.in_avals[: self.num_test_consts], *self.body.in_avals]

    def inputs(self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Cuts one item per input into those of the test's consts, the body's, and the carry."""
        first, last = self.num_test_consts, self.num_test_consts + self.num_body_consts
        return list(items[:first]), list(items[first:last]), list(items[last:])


@dataclass(frozen=True)
class Cond:
    """A choice of one of `branches` by the first operand. The others are the branch's inputs.

    Attributes:
        platforms: For `lax.platform_dependent`, the platforms of each branch, or None for any.
    """

    branches: Sequence[ClosedJaxpr]
    platforms: Sequence[Sequence[str] | None] | None = None

    @property
    def local_branch(self) -> ClosedJaxpr:
        """The branch of a `lax.platform_dependent` that the default backend takes."""
        here = jax.default_backend().replace("gpu", "cuda")
        pairs = zip(self.branches, self.platforms or (), strict=True)
        return next(branch for branch, names in pairs if not names or here in names)


@dataclass(frozen=True)
class Solve:
    """A `lax.custom_linear_solve`, whose `solver` maps (*solver consts, *b) to the results.

    Attributes:
        solver_consts: Where the solver's consts lie among the operands.
        num_consts: How many operands come before b. They describe the matrix.
    """

    solver: ClosedJaxpr
    solver_consts: slice
    num_consts: int

    def solver_inputs(self, items: Sequence[T]) -> list[T]:
        """Picks the solver's inputs from one item per operand."""
        return [*items[self.solver_consts], *items[self.num_consts :]]


@dataclass(frozen=True)
class Opaque:
    """An equation that holds programs, and runs them in a way that gradkit does not know.

    Attributes:
        body: A program whose inputs and outputs are the equation's, one for one, if there is
            one. Their shapes may differ, as under `shard_map`, so only an analysis can use it.
    """

    programs: Sequence[ClosedJaxpr]
    body: ClosedJaxpr | None = None


ControlFlow = Call | Scan | While | Cond | Solve | Opaque


def control_flow(eqn: JaxprEqn) -> ControlFlow | None:
    """What kind of call or loop an equation is. None if it holds no program."""
    params = params_of(eqn)
    if eqn in kinds.PLAIN_CALLS:
        shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
        return Call(eqn, has_shardings=any(isinstance(x, jax.sharding.Sharding) for x in shardings))
    if eqn in kinds.CHECKPOINT:
        prevent_cse, differentiated = (
            params["prevent_cse"] is not False,
            params.get("differentiated"),
        )
        return Call(eqn, checkpoint=Checkpoint(params["policy"], prevent_cse, bool(differentiated)))
    if eqn in kinds.SCAN3:
        return _scan3(params)
    if eqn in kinds.SCANS:
        return Scan.of(params)
    if eqn in kinds.WHILE:
        return While.of(params)
    if eqn in kinds.COND:
        return Cond(params["branches"], params.get("branches_platforms"))
    if eqn in kinds.LINEAR_SOLVE:
        counts = params["const_lengths"]
        first = counts.matvec + counts.vecmat
        return Solve(params["jaxprs"].solve, slice(first, first + counts.solve), sum(counts))
    if eqn in kinds.CUSTOM_CALLS or is_composite(eqn) or (is_hijax(eqn) and _on_arrays(eqn)):
        return Call(eqn, has_rule=True)
    if eqn in kinds.SHARD_MAP | kinds.CUSTOM_VMAP:
        return Opaque(bodies(eqn), closed(params["jaxpr" if eqn in kinds.SHARD_MAP else "call"]))
    # A scatter's program only says how to combine the updates.
    programs = () if eqn in kinds.SCATTERS else bodies(eqn)
    return Opaque(programs) if programs or is_hijax(eqn) else None


def _scan3(params: Params) -> Scan | Opaque:
    """The scan of the flag jax_scan3, whose carry is in references among its consts."""
    stacked, body = list(params["extensives"]), closed(params["jaxpr"])
    if stacked != sorted(stacked):  # as after a jvp, which puts further consts after xs
        return Opaque([body])
    return Scan(body, stacked.count(False), 0, params["length"], False, 1)


def _on_arrays(eqn: JaxprEqn) -> bool:
    """Whether a hijax primitive's types are ordinary, so that its expansion can be traced."""
    avals = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
    return all(isinstance(aval, jax.core.ShapedArray) or is_reference(aval) for aval in avals)


def bodies(eqn: JaxprEqn) -> list[ClosedJaxpr]:
    """The programs among an equation's parameters."""
    return list(_programs_in(list(params_of(eqn).values())))


def _programs_in(value: object) -> Iterator[ClosedJaxpr]:
    if isinstance(value, (ClosedJaxpr, Jaxpr)):
        # A library may keep a program whose constants are elsewhere, which cannot be run.
        if is_closed(value) or not value.constvars:
            yield closed(value)
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _programs_in(item)


def plain_scan(
    step: Callable[[Carry, PyTree], tuple[Carry, PyTree]],
    init: Carry,
    xs: PyTree,
    length: Any,
    reverse: bool,
    unroll: int,
) -> tuple[Carry, PyTree]:
    """`lax.scan`, which takes a symbolic length from `xs` but not as an argument."""
    if reverse and uses_scan3():
        flip = partial(jax.tree.map, lambda x: x[::-1])
        carry, ys = plain_scan(step, init, flip(xs), length, False, unroll)
        return carry, flip(ys)
    if not export.is_symbolic_dim(length):
        return lax.scan(step, init, xs, length, reverse, unroll)
    sized = (xs, lax.full((length, 0), False))
    return lax.scan(lambda carry, x: step(carry, x[0]), init, sized, None, reverse, unroll)
