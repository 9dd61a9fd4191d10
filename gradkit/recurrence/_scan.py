"""`gk.scan`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from gradkit._jaxpr import evaluate
from gradkit.recurrence._primitive import with_splitting


def scan(step: Callable[..., Any], init: Any, xs: Any = None, length: int | None = None, reverse: bool = False, unroll: int | bool = 1) -> Any:
    program, shapes = jax.make_jaxpr(
        lambda: lax.scan(step, init, xs, length, reverse, unroll), return_shape=True
    )()
    return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(program, [], with_splitting()))
