"""`gk.load_checkpoint`."""

import os
import re
import warnings
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from gradkit._core import PyTree, constant_leaves, is_array, is_key, tree_like
from gradkit.train import _nnx
from gradkit.train._inputs import check_count, check_folder
from gradkit.train._outline import PATTERN, array_type, named_leaves, types_of
from gradkit.train._paths import is_sparse, with_settings_of
from gradkit.train._record import DamageError, listed
from gradkit.train._results import Continuation, FitResult
from gradkit.train._saved import Saved
from gradkit.train._store import Store


def load_checkpoint(
    folder: str | os.PathLike[str],
    like: PyTree = None,
    step: int | None = None,
    *,
    carry_like: PyTree = None,
) -> FitResult:
    """Reads a checkpoint of `gk.fit`, with no need for its loss, optimiser or batches.

    It reads every version of the format, unpickles nothing, and changes nothing in the folder. The
    run may still be going. The result can be passed to `gk.fit` as `resume`.

    Args:
        folder: The run's `checkpoint_dir`, or one of the folders `fit_<step>` in it.
        like: A model whose structure the parameters take. Its arrays may be abstract, as from
            `jax.eval_shape`. Its functions, constants and shardings are kept. Without it, the
            parameters come as nested dicts and lists, as the optimiser's state always does.
        step: The step of the checkpoint to read. By default it is the latest.
        carry_like: The same as `like`, for the carry, such as an Equinox model's `State`.

    Raises:
        FileNotFoundError: If the folder has no such checkpoint.
        ValueError: If the checkpoint is damaged, is of a newer format, or does not fit `like`.

    Example:
        >>> import tempfile, optax
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     loss = lambda params, target: (params["w"] - target) ** 2
        ...     options = {"checkpoint_dir": folder, "progress": False}
        ...     _ = gk.fit(loss, {"w": 0.0}, optax.sgd(0.25), [2.0, 2.0], **options)
        ...     result = gk.load_checkpoint(folder)
        >>> print(result.step, result.params["w"])
        2 1.5
    """
    check_folder("folder", folder)
    check_count("step", step, 1)
    store = Store(folder)
    own = re.fullmatch(r"fit_([1-9][0-9]*)", store.root.name)
    if own and not store.steps() and step in (None, int(own[1])):
        store, step = Store(str(store.root.parent)), int(own[1])
    while True:
        steps = store.steps()
        chosen = max(steps, default=None) if step is None else int(step)
        if chosen is None or chosen not in steps:
            wanted = "of gk.fit" if step is None else f"of step {step}"
            others = f" It has those of the steps {steps}." if steps else ""
            raise FileNotFoundError(f"{store.root} has no checkpoint {wanted}.{others}")
        try:
            return _result(Saved(store, chosen), {"params": like, "carry": carry_like})
        except ValueError:
            # A run that is still going may have removed the checkpoint while it was being read.
            if chosen in store.steps():
                raise


def _result(saved: Saved, likes: dict[str, PyTree]) -> FitResult:
    trees = {part: _nnx.as_pytree(like) for part, like in likes.items() if like is not None}
    for part, tree in trees.items():
        if differences := _differences(saved.record, part, tree):
            what = "parameters in {} do not fit like"
            what = what if part == "params" else "carry in {} does not fit carry_like"
            raise ValueError(f"The {what.format(saved)}.{listed(differences)}")
    saved.read({name: x.sharding for name, x in named_leaves(trees).items() if _is_on_a_mesh(x)})

    def rebuilt(part: str) -> PyTree:
        if part not in trees:
            return saved.nested(part)
        return _nnx.mapped(
            likes[part], lambda like: with_settings_of(like, saved.filled(part, like, False))
        )

    try:
        history = saved.history()
        steps = {"losses": history.losses(), "aux": history.aux(), "skipped": history.skipped()}
    except DamageError as error:
        warnings.warn(
            f"The weights in {saved} are whole, but its losses come as NaN and its aux as None. "
            f"{error}",
            stacklevel=3,
        )
        steps = {"losses": np.full(saved.step, np.nan, np.float32), "aux": None}
    return FitResult(
        params=rebuilt("params"),
        opt_state=saved.nested("opt_state"),
        carry=rebuilt("carry"),
        _continuation=Continuation(saved.nested("key")),
        **steps,
    )


def _is_on_a_mesh(leaf: Any) -> bool:
    sharding = None if is_key(leaf) else getattr(leaf, "sharding", None)
    return isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh)


def _differences(record: dict[str, Any], part: str, like: PyTree) -> list[str]:
    """Where the saved arrays of one part have other names or shapes than those of `like`."""
    there = {name: text for name, text in record["types"].items() if name.startswith(part)}
    pairs = zip(jax.tree.leaves(like), constant_leaves(like), strict=True)
    like = tree_like(like, [x if fixed or is_array(x) else np.asarray(x) for x, fixed in pairs])
    here, leaves = types_of({part: like}), named_leaves({part: like})
    # A stored pattern replaces that of `like`, whose number of entries may then differ.
    replaced = {
        name + suffix
        for name, node in named_leaves({part: like}, is_sparse).items()
        if is_sparse(node) and record["sparse"].get(name) == list(node.shape) and name in there
        for suffix in ("", ".values")
    }

    def form(types: dict[str, str], name: str) -> Any:
        text = types.get(name, "")
        if kind := array_type(text):
            return kind[1]
        return text if text.startswith(PATTERN) else None

    def differs(name: str) -> bool:
        # A Python number may have been saved as an array.
        if name in here and not is_array(leaves.get(name, np.zeros(0))) and form(there, name) == ():
            return False
        return name not in replaced and form(there, name) != form(here, name)

    return [
        f"{name}: {there.get(name, 'nothing')} there, {here.get(name, 'nothing')} here"
        for name in filter(differs, here | there)
    ]
