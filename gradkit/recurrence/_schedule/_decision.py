"""What the planner returns: a plan for a loop, or the reason that there is none."""

from dataclasses import dataclass, field

from jax.extend.core import JaxprEqn, Var

from gradkit._jaxpr import Scan
from gradkit.recurrence._schedule._accumulators import Accumulator
from gradkit.recurrence._schedule._choice import Choice
from gradkit.recurrence._schedule._cost import Target
from gradkit.recurrence._schedule._stages import Stage
from gradkit.recurrence._schedule._step_graph import (
    StepGraph,
)


@dataclass(frozen=True)
class Plan:
    """How to run a loop in blocks of steps.

    Attributes:
        target: The machine that the plan is for.
        loop: The loop as it was traced.
        step: The graph of its step, which the other attributes refer to.
        choices: The stages in the order they run, each with its back end.
        accumulators: The carries that are updated once per block.
        hoisted: The values that are computed once, before the first block.
        block: The number of steps in a block.
    """

    target: Target
    loop: Scan
    step: StepGraph
    choices: list[Choice]
    accumulators: list[Accumulator]
    hoisted: list[Var]
    block: int

    @property
    def stages(self) -> list[Stage]:
        """The loops within a block. All other equations run once per block."""
        return [choice.task.stage for choice in self.choices]


@dataclass(frozen=True)
class Decision:
    """A plan, or else the `reason` that the loop runs as an ordinary scan.

    Attributes:
        stays: For each product, effect and inner loop in the step, the reason that it would stay
            in a stage, or None if it is free to leave.
        choices: What the back ends answered about each stage, even if no plan came of it.
        unroll: Without a plan, how many steps to unroll in place of the loop's own `unroll`.
    """

    plan: Plan | None
    reason: str = ""
    stays: dict[JaxprEqn, str | None] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)
    unroll: int | None = None

    def share_of(self, name: str) -> float:
        """How much of the stages' work the plan gives to the back end of this name, from 0 to 1."""
        choices = self.plan.choices if self.plan else []
        costs = [(choice.backend.name, choice.task.plain_cost + 1) for choice in choices]
        total = sum(cost for _, cost in costs)
        return sum(cost for own, cost in costs if own == name) / max(total, 1)
