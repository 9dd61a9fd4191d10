"""Choose a back end for each stage."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradkit.recurrence._schedule._backend import Backend, Estimate, Task
from gradkit.recurrence._schedule._cost import LEAST_BLOCK


@dataclass(frozen=True)
class Choice:
    """What the back ends answered about one stage.

    Attributes:
        task: The question that they were asked.
        offers: Those that can run the stage, with their estimates, the chosen one first.
        declined: The others, each with the reason.
    """

    task: Task
    offers: list[tuple[Backend, Estimate]]
    declined: list[tuple[Backend, str]]

    @property
    def backend(self) -> Backend:
        """The back end that runs the stage."""
        return self.offers[0][0]

    @property
    def estimate(self) -> Estimate:
        """The estimate of the back end that runs the stage."""
        return self.offers[0][1]

    @property
    def time(self) -> float:
        """The microseconds that one step of the stage is expected to take on an accelerator."""
        return self.estimate.cost / self.task.cost_of(1)


def choose_backend(task: Task, backends: Sequence[Backend], preferred: str = "") -> Choice:
    """Asks each of `backends` about a stage. Of two that cost the same, the earlier one wins.

    One whose name is `preferred` wins at any cost.
    """
    offers, declined = [], []
    for backend in backends:
        if (reason := backend.objection(task)) is not None:
            declined.append((backend, reason))
            continue
        estimate = backend.estimate(task)
        least = estimate.memory + LEAST_BLOCK * estimate.memory_per_step
        insists = backend.name == preferred and estimate.least_memory is not None
        if least > max(task.memory_budget, 0) and not insists:
            declined.append((backend, "it would take too much memory"))
        else:
            offers.append((backend, estimate))
    offers.sort(key=lambda offer: (offer[0].name != preferred, offer[1].cost))
    return Choice(task, offers, declined)
