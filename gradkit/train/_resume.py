"""Bring a run to where an earlier result or a checkpoint left off."""

import warnings
import weakref
from typing import Any

import jax
import numpy as np

from gradkit._core import PyTree
from gradkit.train import _nnx
from gradkit.train._batches import Batches
from gradkit.train._history import History, aux_type_of, history_of
from gradkit.train._inputs import digest, numbers
from gradkit.train._literals import decoded
from gradkit.train._outline import named_leaves
from gradkit.train._paths import conformed, with_settings_of
from gradkit.train._record import DamageError
from gradkit.train._results import FitResult
from gradkit.train._run import batch_digest
from gradkit.train._saved import Saved
from gradkit.train._trainer import Trainer

# The key of each run that has ended, by the identity of the first array of its result.
_used_keys: dict[int, str] = {}


def values_of(result: FitResult, params: PyTree, carry: PyTree, key: Any) -> tuple[Any, ...]:
    """The params, opt_state, carry and key of a result, in the containers of those given."""
    saved = _nnx.as_pytree(result.params)
    if params is None:
        params = result.params
    else:
        params = _nnx.mapped(
            params, lambda like: with_settings_of(like, conformed(saved, like, "resume.params"))
        )
    carry = result.carry if carry is None else conformed(result.carry, carry, "resume.carry")
    own_key = result._continuation.key
    return params, result.opt_state, carry, key if own_key is None else own_key


def take_up(
    trainer: Trainer, batches: Batches, result: FitResult | None, saved: Saved | None
) -> History:
    """Readies a trainer, which holds the start of a run or the state of `result`, for its batches.

    Returns:
        The history so far.
    """
    if saved is not None and saved.step > batches.first:
        return _from_checkpoint(trainer, batches, result, saved)
    example = batches.peek()
    trainer.place(example)
    if result is None:
        return History()
    if saved is not None:
        saved.read({})
        _check_same_run(result, saved, _history(saved))
    return history_of(result, trainer.aux_type(example[0]) if example else aux_type_of(result))


def _from_checkpoint(
    trainer: Trainer, batches: Batches, result: FitResult | None, saved: Saved
) -> History:
    source = saved.record["batches"]
    if result is not None and source["first"] != result.step:
        raise ValueError(
            f"resume is at step {result.step}, but {saved} is further on, and did not start from "
            "there. It was left as it is. Use another checkpoint_dir."
        )
    states = source["states"] or []
    own = len(states) == jax.process_count() and source["first"] == batches.first
    if own and batches.jump_to(saved.step, decoded(states[jax.process_index()])):
        example = batches.peek()
    else:
        example = _skipped(batches, saved)
    trainer.place(example)

    parts = trainer.parts()
    leaves = named_leaves(parts).items()
    saved.read({name: numbers(x).sharding for name, x in leaves if getattr(x, "committed", False)})
    history = _history(saved)
    if result is not None:
        _check_same_run(result, saved, history)
    like = parts["params"]
    parts = {part: saved.filled(part, tree, settings=True) for part, tree in parts.items()}
    params = _nnx.as_model(with_settings_of(like, parts.pop("params")), trainer.model.sources)
    trainer.hold(params, **parts, step=saved.step, origin="The checkpoint's ")
    trainer.place(example)
    if example:
        history.expect(trainer.aux_type(example[0]))
    return history


def _skipped(batches: Batches, saved: Saved) -> list[PyTree]:
    """Reads past the batches that the checkpoint has had, and returns a list of the last."""
    last, first = batches.skip_to(saved.step), batches.first
    if batches.count < saved.step:
        raise ValueError(
            f"{saved} has had {saved.step - first} batches, but batches and steps give only "
            f"{batches.count - first}. To resume, pass all of the run's batches, from the first."
        )
    now, then = batch_digest(last[0]), saved.record.get("last_batch")
    if now and then and now != then and jax.process_index() == 0:
        warnings.warn(
            f"Batch {saved.step - 1} is not the one that {saved} last trained on, so this run "
            "will differ from an unbroken one. Pass batches that start from the beginning, "
            "in the same order: a new iterator, and a seeded shuffle.",
            stacklevel=5,
        )
    return last


def _history(saved: Saved) -> History:
    try:
        return saved.history()
    except DamageError as error:
        raise ValueError(
            f"The history of {saved} is damaged. {error} To go on from its weights, pass "
            "resume=gk.load_checkpoint(folder) and use another checkpoint_dir."
        ) from None


def _check_same_run(result: FitResult, saved: Saved, history: History) -> None:
    steps = min(result.step, saved.step)
    ours, theirs = (np.float64(losses[:steps]) for losses in (result.losses, history.losses()))
    if not np.array_equal(ours, theirs, equal_nan=True):
        raise ValueError(
            f"{saved} is the checkpoint of another run than resume, whose losses differ. It was "
            "left as it is. Use another checkpoint_dir."
        )


def remember_key(result: FitResult) -> None:
    key = result._continuation.key
    if key is not None and result.step:
        for array in _first_arrays(result.params, result.opt_state):
            _used_keys[id(array)] = digest(key)
            weakref.finalize(array, _used_keys.pop, id(array), None)


def warn_of_repeated_key(params: PyTree, opt_state: PyTree, key: Any) -> None:
    """Warns if a call goes on from a result by hand, with the key that has led to that result."""
    if opt_state is None or key is None:
        return
    if digest(key) in [_used_keys.get(id(array)) for array in _first_arrays(params, opt_state)]:
        warnings.warn(
            "gk.fit counts steps from 0 again, so with the same key it repeats the random numbers "
            "of the run that opt_state is from, such as its dropout masks. Pass that run's result "
            "as resume= in place of opt_state=.",
            stacklevel=3,
        )


def _first_arrays(*trees: PyTree) -> list[jax.Array]:
    arrays = ([x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)] for tree in trees)
    return [found[0] for found in arrays if found]
