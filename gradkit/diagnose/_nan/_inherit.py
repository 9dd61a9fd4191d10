"""Which operands' labels reach each element of a primitive's results."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gradkit._core import Leaves, Value, is_inexact
from gradkit._jaxpr import bind, bind_concrete, is_tracing, kinds
from gradkit.diagnose._nan._labels import CLEAN, Labelled, namespace

# These pick one of their operands' elements, and the others have no part in the result.
_PICKS = kinds.CLAMP | kinds.MAX_MIN | kinds.REDUCE_MAX_MIN
_MOST_PROBES = 32
# Where a NaN goes in these depends on where it is, and on no other operand's values.
_FIXED_ROUTES = (
    kinds.ARITHMETIC | kinds.DATA_MOVEMENT | kinds.NUMERIC_REDUCTIONS | kinds.PRODUCTS
) - (kinds.SELECT | kinds.DYNAMIC_SLICE | kinds.DYNAMIC_UPDATE_SLICE)


def may_drop(eqn: JaxprEqn) -> bool:
    """Whether an operation may pass a fault on in one run, and mask it in another."""
    return eqn not in _FIXED_ROUTES


def _namespace(args: Sequence[Labelled]) -> Any:
    return namespace(*(x for arg in args for x in (arg.value, arg.labels)))


def _bind(eqn: JaxprEqn, args: Leaves) -> list[Value]:
    return (bind if is_tracing() else bind_concrete)(eqn, args)


def moved(eqn: JaxprEqn, args: Sequence[Labelled], **params: Any) -> list[Array]:
    """The primitive itself, applied to labels in place of the numbers."""
    operands = [arg.filled().labels if is_inexact(arg.value) else arg.value for arg in args]
    return _bind(eqn.replace(params=eqn.params | params), operands)


def inherited(eqn: JaxprEqn, args: Sequence[Labelled], outs: Leaves) -> list[Value]:
    """For each result, the least label that reaches each element. It may need broadcasting."""
    params, xp = eqn.params, namespace(*outs)
    if all(arg.labels is None for arg in args):
        return [CLEAN] * len(outs)
    if eqn in _PICKS:
        # The -inf that a maximum passes over has no part in it.
        out = xp.expand_dims(outs[0], params["axes"]) if eqn in kinds.REDUCTIONS else outs[0]
        args = [_only(arg, (arg.value == out) | xp.isnan(arg.value)) for arg in args]
    labels = [arg.labels for arg in args if arg.labels is not None]
    if eqn in kinds.DATA_MOVEMENT | kinds.SCATTER_SET:
        return moved(eqn, args)
    if eqn in kinds.GATHER:
        return moved(eqn, args, fill_value=CLEAN)
    if eqn in kinds.ARITHMETIC:
        return [reduce(xp.minimum, labels)]
    if eqn in kinds.NUMERIC_REDUCTIONS:
        return [xp.min(labels[0], tuple(params["axes"]), initial=CLEAN)]
    if eqn in kinds.CUMULATIVE - kinds.CUMULATIVE_MAX_MIN:
        return [lax.cummin(labels[0], params["axis"], params["reverse"])]
    if eqn in kinds.DOT:
        return [_product(args, params["dimension_numbers"], outs[0].ndim)]
    if eqn in kinds.SCATTER_ADD:
        into, indices, updates = args[0].filled().labels, args[1].value, args[2].filled().labels
        numbers, mode = params["dimension_numbers"], params["mode"]
        return [lax.scatter_min(into, indices, updates, numbers, mode=mode)]
    if eqn in kinds.MATRIX_FUNCTIONS:
        least = reduce(jnp.minimum, [jnp.min(x, (-2, -1), initial=CLEAN) for x in labels])
        return [jnp.expand_dims(least, range(least.ndim, out.ndim)) for out in outs]
    if eqn.effects:
        return [_least(labels)] * len(outs)
    return _probed(eqn, args, outs)


def _only(arg: Labelled, where: Array) -> Labelled:
    if arg.labels is None:
        return arg
    return Labelled(arg.value, namespace(where, arg.labels).where(where, arg.labels, CLEAN))


def _least(labels: Leaves) -> Array:
    xp = namespace(*labels)
    return reduce(xp.minimum, [xp.min(x, initial=CLEAN) for x in labels])


def _product(args: Sequence[Labelled], numbers: Any, ndim: int) -> Array:
    """An element of a product reads a whole row and a whole column."""
    (summed, batch), sides, start = numbers, [], len(numbers[1][0])
    xp = _namespace(args)
    for side, arg in enumerate(args):
        free = [i for i in range(jnp.ndim(arg.value)) if i not in (*summed[side], *batch[side])]
        if arg.labels is not None:
            ordered = xp.transpose(arg.labels, (*batch[side], *free, *summed[side]))
            kept = [*range(len(batch[side])), *range(start, start + len(free))]
            least = xp.min(ordered, tuple(range(len(kept), ordered.ndim)), initial=CLEAN)
            sides.append(xp.expand_dims(least, [i for i in range(ndim) if i not in kept]))
        start += len(free)
    return reduce(xp.minimum, sides)


def _probed(eqn: JaxprEqn, args: Sequence[Labelled], outs: Leaves) -> list[Value]:
    """For any other primitive: mend all operands, and put their faults back one label at a time."""
    labels, xp = [arg.labels for arg in args if arg.labels is not None], namespace(*outs)

    def faulty(results: Leaves) -> list[Array]:
        return [~xp.isfinite(y) if is_inexact(y) else xp.zeros(y.shape, bool) for y in results]

    def mended(arg: Labelled, limit: Value) -> Value:
        if arg.labels is None:
            return arg.value
        value = xp.asarray(arg.value, jax.typeof(arg.value).dtype)
        return xp.where((arg.labels < limit) | (arg.labels == CLEAN), value, xp.ones_like(value))

    def probe(state: Any) -> Any:
        count, newest, limit, found, waiting = state
        results = _bind(eqn, [mended(arg, limit) for arg in args])
        now = [a & b for a, b in zip(waiting, faulty(results), strict=True)]
        found = [xp.where(a, newest, b) for a, b in zip(now, found, strict=True)]
        waiting = [a & ~b for a, b in zip(waiting, now, strict=True)]
        newest = _least([xp.where(x < limit, CLEAN, x) for x in labels])
        return count + 1, newest, xp.minimum(newest, CLEAN - 1) + 1, found, waiting

    def unfinished(state: Any) -> Array:
        return (state[0] < _MOST_PROBES) & xp.stack([x.any() for x in state[-1]]).any()

    state = (0, CLEAN, np.uint32(0), [xp.full(y.shape, CLEAN) for y in outs], faulty(outs))
    if xp is jnp:
        state = lax.while_loop(unfinished, probe, state)
    while xp is np and unfinished(state):
        state = probe(state)
    _, newest, _, found, waiting = state
    return [xp.where(a, newest, b) for a, b in zip(waiting, found, strict=True)]
