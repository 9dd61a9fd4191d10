"""`gk.fit`."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from operator import length_hint
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from gradkit._jaxpr import select
from gradkit.train._history import History
from gradkit.train._results import FitResult, NonFiniteError
from gradkit.train._step import State, TrainStep, loss_arguments


def fit(
    loss_fn: Callable[..., Any],
    params: Any,
    optimizer: optax.GradientTransformation,
    batches: Iterable[Any],
    *,
    carry: Any = None,
    key: Array | None = None,
    has_aux: bool = False,
    returns_grads: bool = False,
    steps: int | None = None,
    opt_state: Any = None,
    progress: bool = True,
) -> FitResult:
    """Takes one jitted optimiser step per batch. The arrays that you pass stay usable.

    Args:
        loss_fn: `loss_fn(params, batch)` returns a scalar.
        params: A pytree of floating-point or complex arrays.
        optimizer: Any optax optimiser. It also gets `value`, `grad` and `value_fn`.
        batches: Any iterable of pytrees of arrays, read once.
        carry: State that runs from batch to batch, with no gradient through it. The loss is then
            `loss_fn(params, carry, batch)` and returns `(loss, carry)`.
        key: If given, `loss_fn` gets `fold_in(key, step)` as its last argument.
        has_aux: Whether `loss_fn` returns `(loss, aux)`, or `(loss, (carry, aux))`.
        returns_grads: Whether `loss_fn` returns `(its usual result, grads)` itself.
        steps: The most steps to take.
        opt_state: The optimiser's state from an earlier result, to go on from there.
        progress: Whether to show a progress bar.

    Raises:
        NonFiniteError: At the first loss or gradient with a NaN or an infinity.

    Example:
        >>> import optax
        >>> def loss(w, target):
        ...     return (w - target) ** 2
        >>> result = gk.fit(loss, 0.0, optax.sgd(0.25), [2.0, 2.0, 2.0], progress=False)
        >>> print(result.params, result.losses)
        1.75 [4.   1.   0.25]
    """
    _check_arguments(optimizer, batches, steps)
    params = _copy(params, "params")
    if not returns_grads:
        _check_differentiable(params)
    # The copy also parts buffers that the optimiser shares, which could not be donated twice.
    opt_state = _copy(optimizer.init(params) if opt_state is None else opt_state, "opt_state")
    state = State(params, opt_state, _copy(carry, "carry"), jnp.uint32(0), jnp.bool(True))
    train_step = TrainStep(loss_fn, optimizer, has_aux, returns_grads)
    compiled = jax.jit(train_step, donate_argnums=0)

    with _progress_bar(batches, steps, progress) as bar:
        history = History(bar)
        for batch in islice(batches, steps):
            # JAX reads a NumPy array later and in place, by when a loader may have reused it.
            batch = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)
            state, report = compiled(state, batch, key)
            history.add(batch, report)
            if history.failure is not None:
                break
        history.finish()

    if history.failure is not None:
        raise _non_finite(state, history, train_step, key)
    losses = history.losses()
    if not len(losses) and steps != 0:
        warnings.warn("gk.fit took no step: batches is empty or already used up.", stacklevel=2)
    return FitResult(
        params=state.params,
        opt_state=state.opt_state,
        carry=state.carry,
        losses=losses,
        aux=history.aux(),
    )


def _check_arguments(optimizer: Any, batches: Any, steps: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax optimiser such as optax.adam(1e-3), but is {optimizer!r}."
        )
    iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not iterable or isinstance(batches, (Mapping, str)):
        raise TypeError(
            f"batches must yield one batch per step, but is a {type(batches).__name__}. "
            "To train on a single batch, pass itertools.repeat(batch) and steps."
        )
    if steps is not None and not isinstance(steps, (int, np.integer)):
        raise TypeError(f"steps must be an integer or None, but is {steps!r}.")
    if steps is not None and steps < 0:
        raise ValueError(f"steps must be at least 0, but is {steps}.")


def _copy(tree: Any, name: str) -> Any:
    def copy(path: Any, leaf: Any) -> Array:
        if not isinstance(leaf, (Array, np.ndarray, np.generic, int, float, complex)):
            raise TypeError(
                f"{name}{keystr(path)} must be an array, but is {leaf!r}. Close over such parts "
                "in loss_fn; equinox.partition and flax.nnx.split set them apart."
            )
        # A weak type would turn strong after one step, and the step would be compiled again.
        array = jnp.array(leaf)
        return array.astype(array.dtype) if jax.typeof(array).weak_type else array

    return jax.tree.map_with_path(copy, tree)


def _check_differentiable(params: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            raise TypeError(
                f"params{keystr(path)} has dtype {leaf.dtype}, which has no gradient. "
                "Make it a float, or close over it in loss_fn."
            )


def _progress_bar(batches: Any, steps: int | None, show: bool) -> Any:
    with warnings.catch_warnings():
        # Without ipywidgets tqdm warns, and then draws a bar of text, which does as well.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm
    limits = [n for n in (length_hint(batches), steps) if n]
    return tqdm(total=min(limits, default=None), disable=not show, unit="step")


def _non_finite(
    state: State, history: History, train_step: TrainStep, key: Array | None
) -> NonFiniteError:
    assert history.failure is not None
    (batch, report), step = history.failure, int(state.step)
    faults = select(train_step.checked, report.finite, False)
    if not report.finite[0]:
        cause = f"the loss is {report.loss}"
    else:
        others = f" and of {len(faults) - 1} more" if len(faults) > 1 else ""
        cause = f"the loss is finite, but {faults[0]}{others} is not"
    error = NonFiniteError(
        f"Training stopped at step {step}: {cause}. This error holds the params, opt_state, "
        "carry, batch and key that went into that step. To find the line that is at fault, call "
        f"gk.find_nan(loss_fn, *error.inputs{', returns_grads=True' * train_step.returns_grads})."
    )
    error.step, error.batch, error.losses = step, batch, history.losses()
    error.params, error.opt_state, error.carry = state.params, state.opt_state, state.carry
    error.key = None if key is None else jax.random.fold_in(key, step)
    error.inputs = (error.params, *loss_arguments(error.carry, batch, error.key))
    return error
