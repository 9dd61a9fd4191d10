"""Define a primitive for the three gradients of a trilinear form.

Let f(a, b, c) be a scalar that is linear in each of three arrays. Its gradient for one of them is
bilinear in the other two, and the transposes of that are the other two gradients. So one primitive,
with a parameter that says which array is `missing`, has derivatives of every order.

Its operands are any integer arrays, and then the two given arrays in their order. Each has a first
axis for `vmap`, of size 1 if the whole batch shares it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive

from gradkit._core import Aval, Leaves, Value
from gradkit._jaxpr import alike_on_mesh, define, is_linear_input, is_zero
from gradkit.sparse._checks import Shape
from gradkit.sparse._matmul._primitives import (
    batch_size,
    bind_batched,
    product_rule,
    result_type,
    summed_like,
)


def trilinear(name: str, shapes: Callable[..., list[Shape]], **rules: Any) -> Primitive:
    """The primitive. `rules` say how to run it, as `define` takes them.

    Args:
        shapes: From the types of the integer operands, and the parameters other than `missing`, to
            the shapes of the three arrays, without their first axis.
    """

    def abstract_eval(*avals: Aval, missing: int, **params: Any) -> Aval:
        return result_type(avals[-1], (batch_size(avals), *shapes(*avals[:-2], **params)[missing]))

    def jvp(primals: Leaves, tangents: Leaves, **params: Any) -> tuple[Value, Value]:
        out = primitive.bind(*primals, **params)
        return out, product_rule(primitive, primals, tangents[-2:], out, **params)

    def transpose(cotangent: Value, *args: Value, missing: int, **params: Any) -> list[Value]:
        results: list[Value] = [None] * len(args)
        if not is_zero(cotangent):
            place = -2 if is_linear_input(args[-2]) else -1
            wanted = [k for k in range(3) if k != missing][place]
            arrays = [*args[-2:]]
            arrays.insert(missing, cotangent)
            del arrays[wanted]
            gradient = primitive.bind(*alike_on_mesh(*args[:-2], *arrays), missing=wanted, **params)
            results[place] = summed_like(gradient, args[place])
        return results

    primitive: Primitive = define(
        name,
        abstract_eval=abstract_eval,
        jvp=jvp,
        transpose=transpose,
        batch=lambda *args, **params: bind_batched(primitive, *args, **params),
        multiple_results=False,
        **rules,
    )
    return primitive


def run_compiled(primitive: Callable[[], Primitive], *static: str) -> Callable[..., Value]:
    """An eager rule that compiles `primitive()`, whose parameters have the names `static`."""

    @partial(jax.jit, static_argnames=static)
    def compiled(*args: Value, **params: Any) -> Value:
        return primitive().bind(*args, **params)

    def run(*args: Value, **params: Any) -> Value:
        with jax.disable_jit(False):
            return compiled(*args, **params)

    return run
