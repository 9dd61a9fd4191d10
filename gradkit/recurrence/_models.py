"""Jit a function that differentiates its first argument, when that may be a whole model."""

from collections.abc import Callable
from typing import Any

import jax

from gradkit._core import (
    PyTree,
    Skeleton,
    constant_leaves,
    is_inexact,
    library_class,
    merge,
    select,
    split_constants,
)


class JittedOnModels:
    """A jitted function of `(params, ...)` that returns `(result, grads)`.

    It has the methods of one, such as `lower`, which take parameters that are all floats.

    Args:
        fn: Is called as `fn(model_of, floats, ...)`, and returns `(result, grads of floats)`.
            `model_of(floats)` puts the parameters together again.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        def value_and_grad(params: PyTree, *args: Any, **kwargs: Any) -> Any:
            return fn(lambda floats: floats, params, *args, **kwargs)

        def of_model(skeleton: Skeleton, arrays: list[Any], *args: Any, **kwargs: Any) -> Any:
            has_gradient = list(map(is_inexact, arrays))
            others = select(arrays, has_gradient, False)

            def model_of(floats: list[Any]) -> PyTree:
                return skeleton.filled(merge(has_gradient, floats, others))

            result, grads = fn(model_of, select(arrays, has_gradient), *args, **kwargs)
            grads = merge(has_gradient, grads, [None] * len(others))
            return result, skeleton.without_constants(grads)

        self._of_floats = jax.jit(value_and_grad)
        self._of_model = jax.jit(of_model, static_argnums=0)
        # jax.export asks for these, and from Python 3.12 its check bypasses __getattr__.
        self.lower, self.trace = self._of_floats.lower, self._of_floats.trace

    def __call__(self, params: PyTree, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(params, *args, **kwargs)
        except library_class("flax.errors", "TraceContextError") as error:
            error.add_note(
                "The step of gk.tbptt cannot change the model, as dropout and batch norm do in "
                "training mode. Keep such variables in the carry, or pass keys in xs."
            )
            raise

    def _call(self, params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        is_constant = constant_leaves(params)
        if not any(is_constant) and all(map(is_inexact, jax.tree.leaves(params))):
            return self._of_floats(params, *args, **kwargs)
        arrays, skeleton = split_constants(params, is_constant)
        if not any(map(is_inexact, arrays)):
            raise TypeError(
                "params has no floating-point array, so there is no gradient to take. If it holds "
                "integers, make them floats. If it is a model, its class must be a pytree."
            )
        return self._of_model(skeleton, arrays, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_of_floats":  # as when a copy is being made
            raise AttributeError(name)
        return getattr(self._of_floats, name)
