"""Cut a program: into what is known now and what must wait, or down to what is needed."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import partial_eval as pe

from gradkit._core import Value, merge, select
from gradkit._jaxpr._evaluate import evaluate, trace
from gradkit._jaxpr._search import nested


def partial_eval(
    program: ClosedJaxpr, unknown: Sequence[bool], force: Sequence[bool]
) -> tuple[ClosedJaxpr, ClosedJaxpr, list[bool]]:
    """Splits `program` by which inputs are `unknown`; outputs in `force` count as unknown.

    Returns:
        A program from the known inputs to (*known outputs, *residuals), one from
        (*residuals, *unknown inputs) to the unknown outputs, and which outputs those are.
    """
    unknown_avals = select(program.in_avals, unknown)
    found: dict[str, Any] = {}

    def whole(*args: Value) -> list[Value]:
        return evaluate(program, args)

    def first_half(*known: Value) -> list[Value]:
        inputs = merge(
            unknown, map(pe.PartialVal.unknown, unknown_avals), map(pe.PartialVal.known, known)
        )
        info = jax.api_util.debug_info("partial_eval", whole, program.in_avals, {})
        found["rest"], outputs, residuals = pe.trace_to_jaxpr_nounits(
            linear_util.wrap_init(whole, debug_info=info.with_unknown_names()),
            inputs,
            instantiate=list(force),
        )
        found["waits"] = [not out.is_known() for out in outputs]
        return [out.get_known() for out in outputs if out.is_known()] + list(residuals)

    first = trace(first_half, select(program.in_avals, unknown, False))
    residual_avals = first.out_avals[found["waits"].count(False) :]
    count = len(residual_avals)
    second = trace(
        lambda *args: jax.core.eval_jaxpr(found["rest"], args[:count], *args[count:]),
        [*residual_avals, *unknown_avals],
    )
    return first, second, found["waits"]


def pruned(program: ClosedJaxpr, used: Sequence[bool] | None = None) -> ClosedJaxpr:
    """The program less what its `used` outputs do not need. It keeps all its inputs."""
    used = [True] * len(program.out_avals) if used is None else used
    return ClosedJaxpr(pe.dce_jaxpr(program.jaxpr, used, True)[0], program.consts)


def inputs_read(program: ClosedJaxpr, used: Sequence[bool]) -> list[bool]:
    """For each input, whether the `used` outputs or the program's effects need it."""
    return list(pe.dce_jaxpr(program.jaxpr, used, False)[1])


def restricted(program: ClosedJaxpr, inputs: Sequence[bool], used: Sequence[bool]) -> ClosedJaxpr:
    """`pruned`, with only the flagged `inputs`. They must include all that it reads."""
    jaxpr, kept = pe.dce_jaxpr(program.jaxpr, used, list(inputs))
    assert list(kept) == list(inputs)
    return ClosedJaxpr(jaxpr, program.consts)


def closure(step: Callable[[list[bool]], Sequence[bool]], flags: Sequence[bool]) -> list[bool]:
    """Sets the flags that `step(flags)` asks for, until it asks for no more."""
    flags = list(flags)
    while (more := [a or b for a, b in zip(flags, step(flags), strict=True)]) != flags:
        flags = more
    return flags


def computes_first_output(program: ClosedJaxpr, eqn: JaxprEqn) -> bool:
    """Whether the first output needs `eqn`, which is at any depth and holds no program."""
    first = pruned(program, [i == 0 for i in range(len(program.out_avals))])
    return any(path[-1].outvars == eqn.outvars for path in nested(first.jaxpr.eqns))
