"""The interface between the planner and the back ends, which are the ways to run a stage.

A back end answers three questions about a stage: whether it can run it, what that would cost, and
how to run it. The planner asks every back end the first two, and takes the cheapest. The plan
records only which one that was. A back end's own choices, such as the layout of a weight, follow
from the `Task`, which is the same object in all three questions.

A loop is differentiated before it is planned, and its backward pass is a loop like any other. So a
back end has to get values right, and never derivatives.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple, Protocol

from jax import Array
from jax.extend.core import JaxprEqn, Var

from gradkit._core import Leaves, is_inexact
from gradkit._jaxpr import Apply, Atom, Scan, bind, variables
from gradkit.recurrence._kernel import Program, Role, stage_program
from gradkit.recurrence._schedule._cost import Target, operation_count
from gradkit.recurrence._schedule._launches import step_time
from gradkit.recurrence._schedule._stacks import put_rows, take_rows
from gradkit.recurrence._schedule._stages import Stage
from gradkit.recurrence._schedule._step_graph import (
    StepGraph,
)

# How the caller wants stages to run. Each of the NAMED methods is the name of a back end.
Method = Literal["auto", "sequential", "kernel", "parallel", "newton"]
KERNEL: Final = "kernel"
PARALLEL: Final = "parallel"
NEWTON: Final = "newton"
NAMED = (KERNEL, PARALLEL, NEWTON)


@dataclass(frozen=True, eq=False)
class Task:
    """A stage, with all that a back end may base its answers on.

    Attributes:
        stage: The equations to run at each step, and what they read and write.
        step: The graph of the whole step, of which the stage is a part.
        loop: The whole loop, for its length, direction and `unroll`.
        target: The machine that the program is lowered for.
        memory_budget: The bytes that are left for this stage and the later ones.
        products_move: Whether products leave the loop, so that it runs in blocks in any case. If
            not, what the back end gains must also repay running the loop in blocks.
        block: The number of steps that a block is expected to have.
    """

    stage: Stage
    step: StepGraph
    loop: Scan
    target: Target
    memory_budget: int
    products_move: bool
    block: int

    @property
    def plain_cost(self) -> float:
        """The cost of one step of the stage in `lax.scan`, which is its count of operations."""
        return sum(map(operation_count, self.stage.eqns))

    @property
    def has_inexact_carry(self) -> bool:
        """Whether the stage advances any floating-point or complex array."""
        return any(is_inexact(self.step.carry[index].aval) for index in self.stage.carry)

    @property
    def plain_time(self) -> float:
        """The microseconds of one step of the stage in `lax.scan`, on an accelerator."""
        return step_time(self.stage.eqns, len([*self.stage.ys, *self.stage.writes]), 1)

    def cost_of(self, time: float) -> float:
        """So many microseconds for one step on an accelerator, on the scale of `plain_cost`."""
        return max(self.plain_cost, 1) * time / self.plain_time

    def program(self) -> Program:
        """The stage as a kernel's program. It raises `UnsupportedError` if there is none."""
        step, stage = self.step, self.stage
        carry = [(step.carry[index], step.next_carry[index]) for index in stage.carry]
        outputs: dict[Role, Sequence[Atom]] = {
            Role.Y: [step.ys[index] for index in stage.ys],
            Role.WRITE: list(stage.writes),
        }
        read = [*(new for _, new in carry), *(atom for eqn in stage.eqns for atom in eqn.invars)]
        weights = [var for var in variables(read) if var in step.invariant]
        inputs = {Role.INVARIANT: weights, Role.X: stage.xs, Role.READ: stage.reads}
        return stage_program(stage.eqns, carry, inputs, outputs)

    def run_step(
        self, carry: Sequence[Array], env: dict[Var, Array], apply: Apply = bind
    ) -> tuple[Leaves, Leaves, Leaves]:
        """Traces one step of the stage.

        Args:
            carry: The values at the places `stage.carry`.
            env: `Block.invariants`, and this step's row of each of `stage.xs` and `stage.reads`.
                The step's other values are added to it.
            apply: Runs one equation on its operands.

        Returns:
            The next carry, the step's row of each of `stage.ys`, and of each of `stage.writes`.
        """
        step, stage = self.step, self.stage
        env.update(zip((step.carry[index] for index in stage.carry), carry, strict=True))
        groups: list[Sequence[Atom]] = [
            [step.next_carry[index] for index in stage.carry],
            [step.ys[index] for index in stage.ys],
            stage.writes,
        ]
        wanted = [atom for group in groups for atom in group]
        values = iter(step.compute(wanted, env, apply, stage.effects))
        new, ys, writes = ([next(values) for _ in group] for group in groups)
        return new, ys, writes


@dataclass(frozen=True)
class Estimate:
    """What running a stage on one back end would cost.

    Attributes:
        cost: The time for one step, on the scale of `Task.plain_cost`. Half of that means twice as
            fast as `lax.scan`. A loop in which no product moves is split only if this is lower.
        memory: The bytes that the back end holds for the whole loop, such as packed weights.
        memory_per_step: The bytes of its temporaries for each step in a block.
        block: How many steps it would like to run at once. Memory may allow fewer.
        least_memory: If the caller has named it, the bytes that a block may take whatever the
            budget. With any number here, even 0, a block also gets a few dozen steps at any cost.
        notes: Remarks on single equations, for `explain` to show.
        remark: How the back end would run the stage, in words that follow "It runs it".
    """

    cost: float
    memory: int = 0
    memory_per_step: int = 0
    block: int = 1
    least_memory: int | None = None
    notes: Mapping[JaxprEqn, str] = field(default_factory=dict)
    remark: str = ""


@dataclass(frozen=True)
class Block:
    """The inputs of a stage for the `size` steps whose positions begin at `start`.

    Rows are stored by position, so a loop in reverse runs the last row first. `xs` and `ys` span
    the whole loop, so that a back end can read and write them in place.

    Attributes:
        start: The first position, which may be traced.
        size: The number of steps. The last block to run may be shorter than the others.
        invariants: The values that are the same at every step.
        xs: For each of `stage.xs`, an array (T, ...).
        reads: For each of `stage.reads`, an array (size, ...).
        carry: The values at the places `stage.carry`, before the block.
        ys: For each of `stage.ys`, an array (T, ...) that earlier blocks have partly filled.
    """

    start: Array | int
    size: int
    invariants: dict[Var, Array]
    xs: dict[Var, Array]
    reads: dict[Var, Array]
    carry: Leaves
    ys: Leaves

    def rows(self) -> dict[Var, Array]:
        """This block's part of `xs`, and `reads`, each of shape (size, ...)."""
        own = {var: take_rows(x, self.start, self.size) for var, x in self.xs.items()}
        return own | self.reads

    def filled_ys(self, rows: Sequence[Array]) -> Leaves:
        """`ys`, with one array (size, ...) written into each at this block's positions."""
        return [put_rows(y, new, self.start) for y, new in zip(self.ys, rows, strict=True)]


class Results(NamedTuple):
    """The outputs of a stage for one block.

    Attributes:
        carry: The values at the places `stage.carry`, after the block.
        ys: `Block.ys`, with this block's rows filled in.
        writes: For each of `stage.writes`, an array (size, ...).
    """

    carry: Leaves
    ys: Leaves
    writes: Leaves


Runner = Callable[[Block], Results]
# Gives the value of a variable that is the same at every step.
Invariant = Callable[[Atom], Array]


class Backend(Protocol):
    """One way to run a stage.

    Attributes:
        name: What `explain` calls it.
    """

    name: str

    def is_candidate(self, target: Target, method: Method) -> bool:
        """Whether the planner is to ask it at all, for this platform and this `method=`."""

    def objection(self, task: Task) -> str | None:
        """The reason that this back end cannot run the stage, or None if it can.

        The reason completes the sentence "It is declined, since ...".
        """

    def estimate(self, task: Task) -> Estimate:
        """What the stage would cost. This is asked only if there is no objection."""

    def prepare(self, task: Task, invariant: Invariant) -> Runner:
        """Returns the function that runs the stage on one block.

        What is traced here, such as the packing of a weight, runs once, before the first block.
        `invariant` may be called only here; the function that is returned gets `Block.invariants`.
        """
