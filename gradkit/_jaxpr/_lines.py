"""The lines of source code behind an equation."""

from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from gradkit._core import Line, is_framework_file, is_jax_file, is_library_file
from gradkit._jaxpr._compat import kinds
from gradkit._jaxpr._compat.conventions import name_of, params_of
from gradkit._jaxpr._compat.frames import Origin, origin_of, own_stack_of
from gradkit._jaxpr._control_flow import bodies
from gradkit._jaxpr._evaluate import Path

P = ParamSpec("P")
R = TypeVar("R")

_NAMED_CALLS = kinds.JIT | kinds.CUSTOM_CALLS


def calling_lines(*paths: Path) -> list[Line]:
    """The calls that lead to the equations, innermost first, outside JAX, gradkit and Python."""
    lines = (line for path in paths for line in _lines(path) if not is_framework_file(line.file))
    return list(dict.fromkeys(lines))


def user_lines(*paths: Path) -> list[Line]:
    """`calling_lines` in the user's own code, or if there are none, in installed packages."""
    lines = calling_lines(*paths)
    return [line for line in lines if not is_library_file(line.file)] or lines


def line_of(path: Path) -> str:
    """The user's line that made the last of nested equations, for a message."""
    return str(next(iter(user_lines(path)), "an unknown line"))


def summary_of(eqn: JaxprEqn) -> str:
    """JAX's own short form of an equation's location, "file:line:column (function)"."""
    return source_info_util.summarize(eqn.source_info)


def same_location(a: JaxprEqn, b: JaxprEqn) -> bool:
    """Whether two equations record the same stack of calls."""
    return a.source_info.traceback == b.source_info.traceback


def callee(eqn: JaxprEqn) -> Origin:
    """The function that a `jit`, `custom_jvp` or `custom_vjp` equation calls.

    For any other equation, the result has the primitive's name and no place.
    """
    if eqn not in _NAMED_CALLS:
        return Origin(name_of(eqn), "")
    return origin_of(next(iter(bodies(eqn)), None) or params_of(eqn)["traced"].jaxpr)


def library_call(path: Path) -> str | None:
    """The library function, such as `norm`, that the user called on the way to the equation."""
    name = None
    for eqn in reversed(path[:-1]):
        if not is_library_file((origin := callee(eqn)).file):
            break
        name = origin.name.lstrip("_")
    return name


def _lines(path: Path) -> Iterator[Line]:
    for depth in reversed(range(len(path))):
        lines = list(own_stack_of(path[depth]))
        if depth and path[depth - 1] in kinds.JIT:
            # If a library function was first traced under a transform, all its frames are those
            # of whichever call filled JAX's cache.
            file = callee(path[depth - 1]).file
            if is_jax_file(file) and all(line.file != file for line in lines):
                continue
        yield from lines


def with_own_lines(rule: Callable[P, R]) -> Callable[P, R]:
    """`rule`, making equations that carry its own lines.

    JAX would give them the location of the call that the rule belongs to.
    """
    unset: Any = ()  # None would keep the location that is in force

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with source_info_util.user_context(unset):
            try:
                return rule(*args, **kwargs)
            except BaseException as error:  # JAX would try to add `unset` to its traceback
                failure = error
        raise failure

    return call
