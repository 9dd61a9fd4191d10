"""Call a loss in the form that `gk.fit` was told it has, and check what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import ismethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from gradkit._core import PyTree, is_inexact, is_key, same_structure
from gradkit.sparse import _is_rows as is_rows
from gradkit.train._model import Model, split_model
from gradkit.train._optimizers import PER_EXAMPLE


class Outputs(NamedTuple):
    """What a loss gives besides its value.

    Attributes:
        grads: The gradients that it returned, if it does so.
        written: The model's arrays that it replaced in place, by position.
    """

    carry: PyTree
    aux: PyTree
    grads: PyTree
    written: dict[int, Array]


def loss_arguments(carry: PyTree, batch: PyTree, key: Array | None) -> tuple[Any, ...]:
    """What the loss gets after the parameters."""
    return (*[carry] * (carry is not None), batch, *[key] * (key is not None))


@dataclass(frozen=True, eq=False)
class Loss:
    fn: Callable[..., Any]
    has_aux: bool
    returns_grads: bool

    def is_same(self, other: "Loss") -> bool:
        # Each lookup of a method makes a new object. A module's == would compare its arrays.
        same_fn = self.fn is other.fn or (ismethod(self.fn) and self.fn == other.fn)
        same_form = (self.has_aux, self.returns_grads) == (other.has_aux, other.returns_grads)
        return same_fn and same_form

    def __call__(
        self, model: Model, arrays: dict[int, Array], carry: PyTree, batch: PyTree, key: Any
    ) -> tuple[Array, Outputs]:
        whole = model.whole(arrays)
        own = jax.tree.map(lambda x: x, carry)  # NNX lets only an object made in this trace change
        out, grads = self.fn(whole, *loss_arguments(own, batch, key)), None
        if self.returns_grads:
            out, grads = _pair(out, "(its usual result, grads), as returns_grads is set")
        loss, carry, aux = self._unpack(out, carry)
        return loss, Outputs(carry, aux, grads, model.written(whole, arrays))

    def trained_integers(
        self, params: PyTree, trainable: Any, carry: PyTree, key: Any, peek: Callable[[], list[Any]]
    ) -> set[int]:
        """The positions of the integer arrays for which this loss returns a gradient.

        `peek` returns a list of the next batch, or an empty one. It is called only if necessary.
        """
        if not self.returns_grads:
            return set()
        model, arrays = split_model(params, trainable)
        found = {i for i, x in arrays.items() if not (is_inexact(x) or is_key(x))}
        if found and not model.is_nnx and (batches := peek()):

            def gradients(*args: Any) -> dict[int, Any]:
                return model.gradients(self(model, *args)[1].grads)

            return found & jax.eval_shape(gradients, arrays, carry, batches[0], key).keys()
        return set()

    def _unpack(self, out: Any, old_carry: Any) -> tuple[Array, Any, Any]:
        loss, carry, aux = out, None, None
        if old_carry is not None and self.has_aux:
            form = "(loss, (carry, aux)), as carry and has_aux are set"
            loss, rest = _pair(out, form)
            carry, aux = _pair(rest, form)
        elif old_carry is not None:
            loss, carry = _pair(out, "(loss, carry), as carry is set")
        elif self.has_aux:
            loss, aux = _pair(out, "(loss, aux), as has_aux is set")
        if not isinstance(loss, (Array, float)):
            raise TypeError(
                f"loss_fn must return a scalar loss, but gave {jax.tree.structure(loss)}. If it "
                "returns more, say so with has_aux, carry or returns_grads."
            )
        if jnp.shape(loss):
            raise TypeError(
                f"loss_fn must return a scalar loss, but gave shape {jnp.shape(loss)}. "
                "Take its mean or sum."
            )
        _check_like(carry, old_carry, "a carry", "carry")
        return jnp.asarray(loss), carry, aux


def _pair(out: Any, form: str) -> tuple[Any, Any]:
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"loss_fn must return {form}, but gave {jax.tree.structure(out)}.")
    return out[0], out[1]


def checked_grads(model: Model, grads: PyTree, trained: PyTree, per_example: bool) -> PyTree:
    """The gradients that a loss returned, cut down to the trained leaves."""
    if model.is_nnx or not model.is_all_trained:
        found = model.gradients(grads)
        for position in model.trained:
            if position not in found:
                raise TypeError(
                    f"loss_fn returned no gradient for {model.name(position)}. Return one, or "
                    "freeze that leaf with trainable=."
                )
        grads = model.trained_tree(found)
    # A RowTensor stands for a dense array.
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if is_rows(x) else x,
        grads,
        is_leaf=is_rows,
    )
    if per_example and same_structure(shapes, trained):
        pairs = zip(jax.tree.leaves(shapes), jax.tree.leaves(trained), strict=True)
        if any(jnp.ndim(grad) != param.ndim + 1 for grad, param in pairs):
            raise ValueError(PER_EXAMPLE)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), shapes)
    _check_like(shapes, trained, "grads", "params")
    return grads


def _check_like(new: Any, old: Any, what: str, name: str) -> None:
    if not same_structure(new, old):
        raise TypeError(
            f"loss_fn returned {what} with the structure {jax.tree.structure(new)}, "
            f"but {name} has {jax.tree.structure(old)}."
        )
    for (path, was), now in zip(jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True):
        if jnp.shape(now) != jnp.shape(was):
            raise ValueError(
                f"loss_fn returned {what} with shape {jnp.shape(now)} for {name}{keystr(path)}, "
                f"which has shape {jnp.shape(was)}."
            )
