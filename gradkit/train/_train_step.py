"""One training step, as a pure function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import keystr

from gradkit._core import PyTree, same_structure
from gradkit._jaxpr import pointing_to_reverse_mode
from gradkit.sparse import _is_rows as is_rows
from gradkit.train._overflow import applied, watched


class State(NamedTuple):
    """What a step hands to the next. Once `healthy` is False, no step changes it."""

    params: PyTree
    opt_state: PyTree
    carry: PyTree
    step: Array
    healthy: Array


class Report(NamedTuple):
    """What the host learns of a step.

    `finite` has the loss first, then each gradient leaf, and then each leaf that the update writes.
    """

    loss: Array
    finite: Array
    aux: PyTree


def loss_arguments(carry: PyTree, batch: PyTree, key: Array | None) -> tuple[Any, ...]:
    """What the loss gets after the parameters."""
    return (*[carry] * (carry is not None), batch, *[key] * (key is not None))


@dataclass(eq=False)
class TrainStep:
    """Calls a loss in the form that `gk.fit` was told it has, and applies the update."""

    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformation
    has_aux: bool
    returns_grads: bool
    # What the entries of `Report.finite` are about, once traced: before the update, and after.
    checked: tuple[str, ...] = ()
    watched: tuple[str, ...] = ()

    def __call__(self, state: State, batch: PyTree, key: Array | None) -> tuple[State, Report]:
        key = None if key is None else jax.random.fold_in(key, state.step)
        args = loss_arguments(state.carry, batch, key)

        def evaluate(params: PyTree) -> tuple[Array, tuple[Any, Any, Any]]:
            out, grads = self.loss_fn(params, *args), None
            if self.returns_grads:
                out, grads = _pair(out, "(its usual result, grads), as returns_grads is set")
            loss, carry, aux = self._unpack(out, state.carry)
            return loss, (carry, aux, grads)

        if self.returns_grads:
            loss, (carry, aux, grads) = evaluate(state.params)
            _check_like(grads, state.params, "grads", "params")
        else:
            gradient = pointing_to_reverse_mode()(jax.value_and_grad(evaluate, has_aux=True))
            (loss, (carry, aux, _)), grads = gradient(state.params)

        leaves = jax.tree.leaves_with_path(grads, is_leaf=is_rows)
        self.checked = ("the loss", *(f"the gradient of params{keystr(p)}" for p, _ in leaves))
        self.watched = tuple(name for name, _ in watched(state[:2]).values())

        def update() -> tuple[Any, Any]:
            return self._update(state, grads, loss, lambda params: evaluate(params)[0])

        healthy = state.healthy & jnp.isfinite(loss)
        (params, opt_state), fine = applied(healthy, update, state[:2], grads)
        healthy &= fine.all()
        carry, step = jax.tree.map(
            lambda new, old: jnp.where(healthy, new, old), (carry, state.step + 1), state[2:4]
        )
        report = Report(loss, jnp.append(jnp.isfinite(loss), fine), aux)
        return State(params, opt_state, carry, step, healthy), report

    def _update(
        self, state: State, grads: PyTree, loss: Array, value_fn: Callable[[Any], Array]
    ) -> tuple[Any, Any]:
        # JAX's gradient of a complex parameter is the conjugate of the way uphill.
        grads = jax.tree.map(lambda g: jnp.conj(g) if jnp.iscomplexobj(g) else g, grads)
        return optax.with_extra_args_support(self.optimizer).update(
            grads, state.opt_state, state.params, value=loss, grad=grads, value_fn=value_fn
        )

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


def _check_like(new: Any, old: Any, what: str, name: str) -> None:
    # A RowTensor stands for a dense array.
    new = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if is_rows(x) else x, new, is_leaf=is_rows
    )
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
