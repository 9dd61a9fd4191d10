"""Split a program into what is known now and what must wait for other inputs."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval as pe

from gradkit._jaxpr._walk import evaluate, trace

T = TypeVar("T")


def select(items: Iterable[T], flags: Iterable[bool], wanted: bool = True) -> list[T]:
    """The items whose flag equals `wanted`."""
    return [item for item, flag in zip(items, flags, strict=True) if flag == wanted]


def merge(flags: Iterable[bool], if_true: Iterable[T], if_false: Iterable[T]) -> list[T]:
    """Undoes `select`: takes each next item from the side that its flag names."""
    sides = iter(if_false), iter(if_true)
    return [next(sides[flag]) for flag in flags]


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

    def whole(*args: Any) -> list[Any]:
        return evaluate(program, args)

    def first_half(*known: Any) -> list[Any]:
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
