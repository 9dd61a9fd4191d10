"""Meaning that rides on the stack frames that JAX records, and on the names of its own files."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gradkit._core import Line, is_jax_file

_JAX = Path(jax.__file__).parent
# JAX's library of array functions, as against its transforms.
_LIBRARY = frozenset(
    "image linalg.py nn numpy ops other.py random random.py scipy third_party".split()
)
# The part of `lax.associative_scan` that does arithmetic of its own.
_HELPERS = frozenset({"_interleave"})
# These files and functions only pass a call on, or call the function that they were handed.
_GO_BETWEENS = frozenset(
    "array_methods.py ufunc_api.py vectorize.py _piecewise apply_along_axis apply_over_axes "
    "around fromfunction piecewise".split()
)
_CUSTOM_CALLS = {"custom_jvp.__call__": jax.custom_jvp, "custom_vjp.__call__": jax.custom_vjp}


class Origin(NamedTuple):
    """The function that a program was traced from.

    Attributes:
        place: "file:line" of its definition, or "" if JAX does not know that.
    """

    name: str
    place: str

    @property
    def file(self) -> str:
        """The file in which it is defined."""
        return self.place.rpartition(":")[0]


def origin_of(program: ClosedJaxpr) -> Origin:
    """The function that a program was traced from."""
    name, _, place = (program.jaxpr.debug_info.func_src_info or "").partition(" at ")
    return Origin(name, place)


def stack_of(eqn: JaxprEqn) -> list[Line]:
    """The calls that led to an equation, innermost first."""
    return [Line(frame.file_name, frame.line_num, frame.function_name) for frame in _frames(eqn)]


def own_stack_of(eqn: JaxprEqn) -> Iterator[Line]:
    """`stack_of`, as far as the start of the equation's own trace.

    Beyond that are the frames of whichever call first filled JAX's cache.
    """
    return takewhile(lambda line: "trace_to_jaxpr" not in line.function, stack_of(eqn))


def enclosing_definitions(eqn: JaxprEqn) -> set[str]:
    """The "file:line" at which each function on an equation's stack is defined."""
    return {f"{frame.file_name}:{frame.function_start_line}" for frame in _frames(eqn)}


def custom_call_of(eqn: JaxprEqn) -> tuple[type, Line] | None:
    """The class of the custom function whose call an equation stands for, and the calling line.

    When JAX differentiates a program that it has already traced, the equations of a rule get the
    stack of the call that they replace, in which the rule itself does not appear.
    """
    kind = None
    for line in stack_of(eqn):
        if not is_jax_file(line.file):
            return None if kind is None else (kind, line)
        kind = kind or _CUSTOM_CALLS.get(line.function)
    return None


def is_for_jax_itself(eqn: JaxprEqn, name: str = "") -> bool:
    """Whether one of JAX's array functions made an equation, as `jnp.median` calls `floor`.

    The function called `name` does not count.
    """
    for line in stack_of(eqn):
        path, function = Path(line.file), line.function.partition(".")[0]
        if not is_jax_file(line.file):
            if path.name == "contextlib.py":
                continue
            return False
        passes_on = line.function == name or {function, path.name} & _GO_BETWEENS
        computes = function in _HELPERS or not _LIBRARY.isdisjoint(path.relative_to(_JAX).parts)
        if computes and not passes_on:
            return True
    return False


def is_from_collective(eqn: JaxprEqn) -> bool:
    """Whether a function such as `lax.psum` made an equation. `vmap` turns it into arithmetic."""
    jax_lines = takewhile(lambda line: is_jax_file(line.file), own_stack_of(eqn))
    return any(Path(line.file).parts[-2:] == ("lax", "parallel.py") for line in jax_lines)


def _frames(eqn: JaxprEqn) -> Sequence[Any]:
    return getattr(eqn.source_info.traceback, "frames", ())
