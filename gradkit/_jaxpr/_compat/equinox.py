"""What gradkit infers from the insides of Equinox, on which diffrax and optimistix are built.

Equinox promises none of this. tests/diagnose/test_libraries.py fails when it changes.
"""

from pathlib import Path

from jax.extend.core import JaxprEqn

from gradkit._core import is_jax_file
from gradkit._jaxpr._compat import kinds
from gradkit._jaxpr._compat.conventions import has_scope
from gradkit._jaxpr._compat.frames import own_stack_of


def is_plumbing(file: str) -> bool:
    """Whether a file only does arithmetic or runs loops for the library that calls it."""
    return "/equinox/internal/" in Path(file).as_posix()


def carries_its_step(eqn: JaxprEqn) -> bool:
    """Whether a loop is the backward pass of a checkpointed loop.

    It takes the steps out of order, and some several times. Its first carry is the step at hand.
    """
    return eqn in kinds.WHILE and has_scope(eqn, "checkpointed-bwd")


def is_inner_level(eqn: JaxprEqn) -> bool:
    """Whether a scan runs a block of the steps of the scan around it, as in a bounded loop."""
    lines = [line for line in own_stack_of(eqn) if not is_jax_file(line.file)]
    callers = [(Path(line.file).parts[-2:], line.function) for line in lines[1:2]]
    return callers == [(("_loop", "bounded.py"), "_while_loop.<locals>.call")]
