"""Apply an update only if it brings no new NaN or infinity.

A parameter may hold such entries on purpose, as a mask of -inf does, so an entry is at fault only
if the update changed it. Of the optimiser's state, the statistics that it keeps for each parameter
are watched: once Adam's second moment is infinite, that parameter silently never moves again. The
rest is not, since line searches and schedules use infinity for "none yet".
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import GetAttrKey, keystr

from gradkit._core import PyTree, tree_like
from gradkit.sparse import RowTensor
from gradkit.sparse import _put_rows as put_rows
from gradkit.sparse import _take_rows as take_rows

# Both hold a copy of the gradient at a trial point, which may be rejected for not being finite.
_LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)

Trained = tuple[Any, Any]  # (params, opt_state)
Update = Callable[[], tuple[PyTree, Trained]]
Check = tuple[int, Array | bool]  # a parameter's position, and which of its entries are fine


def watched(old: Trained) -> dict[int, tuple[str, int]]:
    """By position among the leaves: the name of each watched one, and its parameter's position.

    A statistic is known by having its parameter's shape, and a path that ends in its parameter's.
    """
    params = jax.tree.leaves_with_path(old[0])
    found = {i: ("params" + keystr(path), i) for i, (path, _) in enumerate(params)}
    positions = {(keystr(path), x.shape): i for i, (path, x) in enumerate(params)}
    position = len(params)
    for path, node in jax.tree.leaves_with_path(old[1], lambda x: isinstance(x, _LINE_SEARCHES)):
        # A scalar setting of `inject_hyperparams` would pass for a scalar parameter's statistic.
        if not isinstance(node, _LINE_SEARCHES) and GetAttrKey("hyperparams") not in path:
            ends = [(keystr(path[start:]), node.shape) for start in range(len(path) + 1)]
            if owners := [positions[end] for end in ends if end in positions]:
                found[position] = "opt_state" + keystr(path), owners[0]
        position += len(jax.tree.leaves(node))
    return found


def has_rows(grads: PyTree) -> bool:
    return any(isinstance(node, RowTensor) for node in _nodes(grads))


def _all_finite(array: Array) -> Array:
    """Whether an array has no NaN or infinity, in the way that is quickest on each platform."""

    def by_product(x: Array) -> Array:
        # XLA's reductions are several times slower on a CPU than its matrix-vector product.
        zeros = jax.lax.optimization_barrier(jnp.zeros(x.shape[-1], x.dtype))
        return (x.reshape(math.prod(x.shape[:-1]), len(zeros)) @ zeros).sum() == 0

    def by_reduction(x: Array) -> Array:
        return jnp.isfinite(x).all()

    is_matrix = jnp.ndim(array) > 1 and array.dtype in (jnp.float32, jnp.float64)
    if is_matrix and jax.typeof(array).sharding.mesh.empty:
        return jax.lax.platform_dependent(array, cpu=by_product, default=by_reduction)
    return by_reduction(array)


def still_fine(new: Trained, old: Trained) -> Array:
    """For each watched leaf, whether `new` has no NaN or infinity that `old` did not have."""
    return _passed(_checks(jax.tree.leaves(new), jax.tree.leaves(old), watched(old)))


def unguarded(new: Trained, old: Trained, grads: PyTree) -> tuple[Trained, Array, Array]:
    """As `applied`, but it always applies the update, and checks the gradients alone."""
    fine = jnp.array([_all_finite(grad) for grad in jax.tree.leaves(grads)], bool)
    # XLA drops this choice. It only gives each leaf the dtype that it has in a guarded step.
    return jax.tree.map(lambda a, b: jnp.where(True, a, b), new, old), fine, jnp.array(True)


def applied(
    allowed: Array, new: Trained, old: Trained, grads: PyTree, passes: bool
) -> tuple[Trained, Array, Array]:
    """Applies an update if it is fine.

    Args:
        allowed: Whether the run and this step's loss are fine.
        new: The state after the update.
        old: The state to keep unless all is fine.
        grads: The gradients that the update is from.
        passes: Whether the optimiser may get a gradient that is not finite.

    Returns:
        The state to go on with, whether each gradient and then each watched leaf is fine, and
        whether the update was applied.
    """
    before: list[Check] = [(i, jnp.isfinite(grad)) for i, grad in enumerate(jax.tree.leaves(grads))]
    after = _checks(jax.tree.leaves(new), jax.tree.leaves(old), watched(old))
    if passes or list(map(jnp.shape, _nodes(grads))) != list(map(jnp.shape, _nodes(old[0]))):
        fine = jnp.concatenate([_passed(before), _passed(after)])
    else:
        fine = _passed(before + after)
    accepted = allowed & fine[len(before) * passes :].all()
    return jax.tree.map(lambda a, b: jnp.where(accepted, a, b), new, old), fine, accepted


def applied_by_rows(
    allowed: Array, update: Update, old: Trained, grads: PyTree, passes: bool
) -> tuple[Trained, Array, Array]:
    """As `applied`, for row gradients. `update` returns the updates, and the state after them.

    It chooses by branches, since `jnp.where` would read and write every row of every table.
    """
    places, wholes, grads = watched(old), jax.tree.leaves(old), _nodes(grads)
    ids = {
        i: grads[owner].indices
        for i, (_, owner) in places.items()
        if isinstance(grads[owner], RowTensor)
    }
    # Read before the branch, or XLA would copy each table to keep its old rows.
    old_rows = {i: take_rows(wholes[i], ids[i]) for i in ids}

    def attempt() -> tuple[Trained, Array]:
        try:
            updates, new = update()
        except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
            if str(error).startswith("lazy "):
                raise
            raise TypeError(
                "The gradients hold a RowTensor, which only gk.sparse.lazy(optimizer) can apply. "
                "Clipping and weight decay go inside it: lazy(optax.chain(...)). The optimiser "
                f"failed with: {error}"
            ) from error
        leaves = jax.tree.leaves(jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), new, old))
        updates = _nodes(updates)
        tables = {i for i in ids if isinstance(updates[places[i][1]], RowTensor)}
        after = [take_rows(x, ids[i]) if i in tables else x for i, x in enumerate(leaves)]
        before = [old_rows[i] if i in tables else x for i, x in enumerate(wholes)]
        fine = _passed(_checks(after, before, places))

        def undone(_: Array, changed: dict[int, Array]) -> dict[int, Array]:
            return {i: put_rows(table, ids[i], old_rows[i]) for i, table in changed.items()}

        # A loop of no or one iteration works in place, where a second branch would copy.
        times = jnp.where(fine.all(), 0, 1)
        kept = jax.lax.fori_loop(0, times, undone, {i: leaves[i] for i in tables})
        for i in set(range(len(leaves))) - tables:
            kept[i] = jnp.where(fine.all(), leaves[i], wholes[i])
        return tree_like(old, [kept[i] for i in range(len(leaves))]), fine

    finite = jnp.stack(
        [jnp.isfinite(g.values if isinstance(g, RowTensor) else g).all() for g in grads]
    )
    allowed &= passes | finite.all()
    new, fine = jax.lax.cond(allowed, attempt, lambda: (old, jnp.ones(len(places), bool)))
    return new, jnp.concatenate([finite, fine]), allowed & fine.all()


def _nodes(tree: PyTree) -> list[Any]:
    return jax.tree.leaves(tree, lambda x: isinstance(x, RowTensor))


def _checks(new: list[Array], old: list[Array], places: dict[int, tuple[str, int]]) -> list[Check]:
    def fine(i: int, owner: int) -> Array | bool:
        if not jnp.issubdtype(jnp.result_type(new[i]), jnp.inexact):
            return True
        good = jnp.isfinite(new[i]) | (new[i] == old[i]) | jnp.isnan(old[i])
        # A statistic such as an average of the weights takes over a mask's infinities.
        return good if i == owner else good | ~jnp.isfinite(old[owner])

    return [(owner, fine(i, owner)) for i, (_, owner) in places.items()]


def _passed(checks: list[Check]) -> Array:
    """(checks,), which is False at the first check that each parameter fails.

    A parameter's checks share one reduction, since each reduction is a pass over memory.
    """
    failed: dict[int, Array] = {}
    for number, (owner, fine) in reversed(list(enumerate(checks))):
        failed[owner] = jnp.where(fine, failed.get(owner, len(checks)), jnp.int32(number))
    first = {owner: numbers.min(initial=len(checks)) for owner, numbers in failed.items()}
    return jnp.array([first[owner] != number for number, (owner, _) in enumerate(checks)], bool)
