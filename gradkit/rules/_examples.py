"""Run a rule of `gk.override` on single examples, for a call that a `vmap` has batched.

By the time `override` sees the call, its operands are whole batches, each mapped along any axis
or none. For a `custom_jvp` or `custom_vjp` function those axes are on record, and the rule is
mapped over them. For JAX's elementwise functions they are not. There the operands are lined up
with the result, which is all that an elementwise rule needs, and any other rule gets a warning.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal

from gradkit._core import Leaves, Value, is_inexact, tree_like
from gradkit._jaxpr import (
    Path,
    Vmap,
    bind,
    count_transforms,
    follow_axes,
    inline,
    line_of,
    nested,
    trace,
    vmaps_of,
)
from gradkit.rules._rules import FlatRule

Warn = Callable[[str], None]


def by_example(
    path: Path, name: str, rule: FlatRule, inputs: Leaves, outs: Leaves, douts: Leaves
) -> list[Value]:
    """The cotangents of the call that ends `path`, from a `rule` that takes one example."""
    if not (depth := count_transforms(path, "vmap")):
        return rule(inputs, outs, douts)

    def warn(cause: str) -> None:
        warnings.warn(
            f"override: {name} is called under a vmap at {line_of(path)}, and {cause}, so "
            "its gradient may be wrong. Apply override inside that vmap, or call the function "
            "through an op and override the op.",
            stacklevel=2,
        )

    inputs, outs = list(map(jnp.asarray, inputs)), list(map(jnp.asarray, outs))
    if (vmaps := vmaps_of(path[-1])) is None:
        return _lined_up(path, depth, rule, warn, inputs, outs, douts)
    vmaps = [v._replace(in_axes=v.in_axes[-len(inputs) :]) for v in vmaps]
    attempts = [_mapped(rule, vmaps)]
    # A rule may be written for the whole batch, which is sound while the arrays agree on its axis.
    if vmaps and all(len({*v.in_axes, *v.out_axes} - {None}) == 1 for v in vmaps):
        attempts.append(rule)
    index, cotangents = _first_that_fits(attempts, inputs, outs, douts)
    shared = (
        i is None and dout is not None and is_inexact(dout)
        for v in vmaps
        for i, dout in zip(v.out_axes, douts, strict=True)
    )
    if index == 0 and any(shared):
        warn("the examples share one of its results, whose dout the rule gets only as their mean")
    return cotangents


def _first_that_fits(rules: Sequence[FlatRule], *args: Leaves) -> tuple[int, list[Value]]:
    """The index and result of the first rule that takes these shapes, or the first one's error."""
    errors = []
    for index, rule in enumerate(rules):
        try:
            return index, rule(*args)
        except Exception as error:  # a user's rule can refuse a shape in any way
            errors.append(error)
    raise errors[0]


def _mapped(rule: FlatRule, vmaps: Sequence[Vmap]) -> FlatRule:
    """`rule` over whole batches. An input that the examples share gets their sum."""
    if not vmaps:
        return rule
    inner, (in_axes, out_axes, size, name) = _mapped(rule, vmaps[1:]), vmaps[0]

    def batched(inputs: Leaves, outs: Leaves, douts: Leaves) -> list[Value]:
        douts = [
            d / size if i is None and d is not None and is_inexact(d) else d
            for d, i in zip(douts, out_axes, strict=True)
        ]
        over = jax.vmap(inner, (in_axes, out_axes, out_axes), axis_name=name, axis_size=size)
        return [
            d if d is None else d.sum(0) if i is None else jnp.moveaxis(d, 0, i)
            for d, i in zip(over(list(inputs), list(outs), douts), in_axes, strict=True)
        ]

    return batched


def _lined_up(
    path: Path, depth: int, rule: FlatRule, warn: Warn, inputs: Leaves, outs: Leaves, douts: Leaves
) -> list[Value]:
    """The cotangents of a call under `depth` vmaps whose axes are not on record."""
    eqn = path[-1]
    program = trace(lambda *args: bind(eqn, args), [atom.aval for atom in eqn.invars])
    labels = [[(i, axis) for axis in range(x.ndim)] for i, x in enumerate(program.in_avals)]
    result, *others = follow_axes(program, labels)
    places = [
        [next((j for j, own in enumerate(result.sources) if label in own), None) for label in axes]
        for axes in labels[-len(inputs) :]
    ]
    lost = (j is None and n != 1 for x, own in zip(inputs, places) for n, j in zip(x.shape, own))  # noqa: B905
    if others or any(lost):
        warn("the rule gets the whole batch, along axes that cannot be told")
        return rule(inputs, outs, douts)

    shape = outs[0].shape
    moves = [partial(_placed, own, len(shape)) for own in places]
    placed = [move(x) for move, x in zip(moves, inputs, strict=True)]
    # Where operands differ in their axes, JAX has put the batch first. A rule that does not sum
    # over the batch for an operand that the examples share fits only without those axes.
    attempts = [partial(_over_leading, rule, n) for n in range(min(depth, len(shape)) + 1)]
    count, cotangents = _first_that_fits(attempts, placed, outs, douts)
    free = [j for j in range(count, len(shape)) if not result.sources[j] & result.mixed]
    if count < depth and _depends_on_batch(attempts[count], free, placed, outs, douts):
        warn("its rule, which is not elementwise as far as its trace shows, gets the whole batch")
    return [
        d if d is None else jax.linear_transpose(move, x)(d)[0]
        for d, move, x in zip(cotangents, moves, inputs, strict=True)
    ]


def _placed(places: Sequence[int | None], rank: int, x: Value) -> Any:
    """`x` with axis i at `places[i]`, so that it broadcasts against an array of `rank` axes."""
    if x.ndim <= rank and all(j in (None, i + rank - x.ndim) for i, j in enumerate(places)):
        return x
    sizes = {j: n for j, n in zip(places, x.shape, strict=True) if j is not None}
    order = sorted(range(x.ndim), key=lambda i: places[i] or 0)
    return x.transpose(order).reshape([sizes.get(j, 1) for j in range(rank)])


def _over_leading(
    rule: FlatRule, count: int, inputs: Leaves, outs: Leaves, douts: Leaves
) -> list[Value]:
    """Maps `rule` over the first `count` axes of the result, against which `inputs` broadcast."""
    if not count:
        return rule(inputs, outs, douts)
    shape, trimmed = outs[0].shape, []
    full = [(1,) * (len(shape) - x.ndim) + x.shape for x in inputs]
    for x, sizes in zip(inputs, full, strict=True):
        first = next((j for j in range(count, len(shape)) if sizes[j] != 1), len(shape))
        trimmed.append(x.reshape([*(n for n in sizes[:count] if n != 1), *sizes[first:]]))
    vmaps = [
        Vmap([None if own[j] == 1 else 0 for own in full], [0], shape[j]) for j in range(count)
    ]
    pairs = zip(_mapped(rule, vmaps)(trimmed, outs, douts), inputs, strict=True)
    return [d if d is None else d.reshape(x.shape) for d, x in pairs]


def _depends_on_batch(rule: FlatRule, axes: Sequence[int], *args: Leaves) -> bool:
    """Whether the rule would do otherwise on examples, were one of the result's `axes` mapped."""
    leaves = jax.tree.leaves(args)
    rank = args[1][0].ndim
    labels = [range(rank - x.ndim, rank) for x in leaves]

    def traced(without: int | None) -> tuple[ClosedJaxpr, Any]:
        types = [
            jax.ShapeDtypeStruct([n for n, j in zip(x.shape, own) if j != without], x.dtype)  # noqa: B905
            for x, own in zip(leaves, labels, strict=True)
        ]
        return jax.make_jaxpr(lambda xs: rule(*xs), return_shape=True)(tree_like(args, types))

    try:
        whole, shapes = traced(None)
    except jax.errors.JAXTypeError:  # it reads the values, so nothing is known about it
        return True
    given = [x for x in shapes if x is not None]
    results = list(zip(given, follow_axes(whole, labels), strict=True))
    for axis in axes:
        at = axis - rank
        mixes = any(
            axis in found.mixed or found.sources[at] - {axis}
            for x, found in results
            if x.ndim >= -at and x.shape[at] != 1
        )
        # If the rule refuses an example of that shape, this is not the axis.
        with suppress(Exception):
            if _numbers(traced(axis)[0]) != _numbers(whole) or mixes:
                return True
    return False


def _numbers(program: ClosedJaxpr) -> set[str]:
    """The literals of a program, among which is any size that it computes with."""
    paths = nested(inline(program, keep_rules=False).jaxpr.eqns)
    return {str(x.val) for path in paths for x in path[-1].invars if isinstance(x, Literal)}
