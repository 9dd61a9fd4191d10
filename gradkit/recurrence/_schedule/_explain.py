"""Put the planner's decision about one loop into words, for `gk.recurrence.explain`."""

import os
from collections.abc import Iterator

from gradkit._jaxpr import Scan, aval_of, kinds, name_of, summary_of
from gradkit.recurrence._schedule._decision import Decision


def describe(loop: Scan, decision: Decision) -> str:
    """A line that says how `loop` runs, then lines on its equations and on its stages."""
    plan = decision.plan
    how = f"in blocks of {plan.block}" if plan else f"not split, since {decision.reason}"
    if not plan and (decision.unroll or 1) > 1:
        how += f"; {decision.unroll} steps are unrolled"
    direction = ", in reverse" if loop.reverse else ""
    heading = f"{loop.length} steps{direction}, {how}."
    return "\n  ".join([heading, *_equations(decision), *_backends(decision)])


def _equations(decision: Decision) -> list[str]:
    """A table of what moves and what stays, with the source line and the reason."""
    plan, rows = decision.plan, []
    inside = {eqn for stage in plan.stages for eqn in stage.eqns} if plan else decision.stays
    summed = {eqn for total in plan.accumulators for eqn in total.merged} if plan else set()
    notes = [choice.estimate.notes for choice in plan.choices] if plan else []
    for eqn, reason in decision.stays.items():
        if eqn not in inside:
            why = "it only adds to a sum" if eqn in summed else "no step has to wait for it"
        else:
            remarks = [own[eqn] for own in notes if eqn in own]
            why = "; ".join([reason or "the loop is not split", *remarks])
        shapes = " @ ".join(str(list(aval_of(atom).shape)) for atom in eqn.invars)
        what = shapes if eqn in kinds.DOT else name_of(eqn)
        place = os.path.basename(summary_of(eqn))
        rows.append(("stays" if eqn in inside else "moves", what, place, why))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _backends(decision: Decision) -> Iterator[str]:
    """A line for each stage on which a back end was passed over, with what each one answered."""
    for number, choice in enumerate(decision.choices, 1):
        if len(choice.offers) < 2 and not choice.declined:
            continue
        plain, answers = max(choice.task.plain_cost, 1), []
        for backend, estimate in choice.offers:
            verb = "runs it" if decision.plan and backend is choice.backend else "would run it"
            cost = f"at {estimate.cost / plain:.2f}x the plain cost"
            answers.append(" ".join(filter(None, [backend.name, verb, estimate.remark, cost])))
        answers += [f"{backend.name} is declined, since {why}" for backend, why in choice.declined]
        yield f"Stage {number}: {'; '.join(answers)}."
