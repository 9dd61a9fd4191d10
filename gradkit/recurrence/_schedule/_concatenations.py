"""Cut a product with a concatenation into one product for each part.

Many cells compute `concatenate([x, h]) @ w`. As one product it depends on the carry `h`, and stays
in the loop. As `x @ w[:n] + h @ w[n:]`, its first half can leave. The backward pass has the
transposed form, `split(d @ w.T)`, which is cut in the same way.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise
from operator import add

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from gradkit._core import Leaves, wide_dtype
from gradkit._jaxpr import Scan, aval_of, bind, kinds, nbytes, trace
from gradkit.recurrence._schedule._cost import CostModel, weight_product
from gradkit.recurrence._schedule._stages import Cycles, Node
from gradkit.recurrence._schedule._step_graph import (
    StepGraph,
    is_plain_product,
)


def separate_products(loop: Scan, step: StepGraph, model: CostModel, budget: int) -> StepGraph:
    """The same step, with each product cut of which a part could then leave the loop.

    The pieces of the weights are copies, which must fit in `budget` bytes.
    """
    cycles = Cycles(step, range(loop.num_carry), step.outputs)
    joined: dict[JaxprEqn, JaxprEqn] = {}  # product -> the concatenation that it reads
    cut: dict[JaxprEqn, JaxprEqn] = {}  # split -> the product that it reads
    for eqn in cycles.eqns:
        product = weight_product(step, eqn)
        if not (product and model.gains(product) and cycles.needs_loop(eqn)):
            continue
        size = nbytes([eqn.invars[step.weight_side(eqn)]])
        if size > budget:
            continue
        if join := _join_before(step, cycles, eqn):
            joined[eqn] = join
        elif split := _split_after(step, cycles, eqn):
            cut[split] = eqn
        else:
            continue
        budget -= size
    if not joined and not cut:
        return step

    def apply(env: dict[Var, Array], eqn: JaxprEqn, args: Sequence[Array]) -> Leaves:
        if eqn in joined:
            return _sum_of_parts(step, eqn, args, step.compute(joined[eqn].invars, env))
        if eqn in cut:
            return _one_per_piece(step, cut[eqn], step.compute(cut[eqn].invars, env), eqn)
        return bind(eqn, args)

    return rewritten(loop, step, apply)


def merge_concatenations(loop: Scan, step: StepGraph) -> StepGraph:
    """The same step, with one equation for each set of equal concatenations.

    The gradient of `split(x @ w + h @ u)` joins the same pieces once for each product. A loop that
    reads one copy would otherwise stack the pieces as well, for the other.
    """
    firsts: dict[tuple[object, ...], JaxprEqn] = {}
    repeats: dict[JaxprEqn, JaxprEqn] = {}
    for eqn in step.eqns:
        if eqn in kinds.CONCATENATE:
            first = firsts.setdefault((eqn.params["dimension"], *map(id, eqn.invars)), eqn)
            repeats |= {} if first is eqn else {eqn: first}

    def apply(env: dict[Var, Array], eqn: JaxprEqn, args: Sequence[Array]) -> Leaves:
        return step.compute(repeats[eqn].outvars, env) if eqn in repeats else bind(eqn, args)

    return rewritten(loop, step, apply) if repeats else step


def rewritten(loop: Scan, step: StepGraph, apply: Callable[..., Leaves]) -> StepGraph:
    """The step with `apply(env, eqn, args)` for each equation. `env` has the values so far."""

    def run(*args: Array) -> Leaves:
        env = step.constants | dict(zip(step.inputs, args, strict=True))
        return step.compute(step.outputs, env, partial(apply, env), also=step.effects)

    return StepGraph(loop, trace(run, [var.aval for var in step.inputs]))


def _join_before(step: StepGraph, cycles: Cycles, product: JaxprEqn) -> JaxprEqn | None:
    """A concatenation along the contracted axis, of which some part is off the product's cycle."""
    side = 1 - step.weight_side(product)
    join = step.producer(product.invars[side])
    if join is None or join not in kinds.CONCATENATE or not is_plain_product(product):
        return None
    if tuple(product.params["dimension_numbers"][0][side]) != (join.params["dimension"],):
        return None
    producers = map(cycles.producer.get, step.varying_inputs(join))
    groups = {None if node is None else cycles.group[node] for node in producers}
    return join if groups - {cycles.group[product]} else None


def _split_after(step: StepGraph, cycles: Cycles, product: JaxprEqn) -> JaxprEqn | None:
    """A split along the weight's free axis, of which some piece is off the product's cycle."""
    (out,) = product.outvars
    readers = step.readers[out]
    if len(readers) != 1 or readers[0] not in kinds.SPLIT or len(_free_axes(step, product)) != 1:
        return None
    if readers[0].params["axis"] != (aval_of(out).ndim - 1) * step.weight_side(product):
        return None
    for piece in readers[0].outvars:
        carries = [index for index, atom in enumerate(step.next_carry) if atom is piece]
        uses: list[Node] = [*step.readers[piece], *carries]
        if all(cycles.group[use] != cycles.group[product] for use in uses):
            return readers[0]
    return None


def _free_axes(step: StepGraph, product: JaxprEqn) -> set[int]:
    """The weight's axes that are not contracted. Empty if the product has batch axes."""
    side = step.weight_side(product)
    contracted, (batch, _) = product.params["dimension_numbers"]
    free = set(range(aval_of(product.invars[side]).ndim)) - set(contracted[side])
    return set() if batch else free


def _with_pieces(
    step: StepGraph,
    product: JaxprEqn,
    weight: Array,
    axis: int,
    parts: Sequence[Array],
    sizes: Sequence[int],
) -> Leaves:
    """The product of each part with its own piece of the weight."""
    order = 1 if step.weight_side(product) else -1
    pieces = [
        lax.slice_in_dim(weight, a, b, axis=axis) for a, b in pairwise([0, *accumulate(sizes)])
    ]
    return [bind(product, pair[::order])[0] for pair in zip(parts, pieces, strict=True)]


def _sum_of_parts(
    step: StepGraph, product: JaxprEqn, args: Sequence[Array], parts: Leaves
) -> Leaves:
    side = step.weight_side(product)
    contracted = product.params["dimension_numbers"][0]
    sizes = [part.shape[contracted[1 - side][0]] for part in parts]
    # The whole product rounds once, so the parts must not round to a narrow type on their own.
    dtype = aval_of(product.outvars[0]).dtype
    if wide_dtype(dtype) != dtype:
        unrounded = {"preferred_element_type": jnp.dtype(wide_dtype(dtype))}
        product = product.replace(params=product.params | unrounded)
    first, *rest = _with_pieces(step, product, args[side], contracted[side][0], parts, sizes)
    return [reduce(add, rest, first).astype(dtype)]


def _one_per_piece(step: StepGraph, product: JaxprEqn, args: Leaves, split: JaxprEqn) -> Leaves:
    side, sizes = step.weight_side(product), [int(size) for size in split.params["sizes"]]
    parts = [args[1 - side]] * len(sizes)
    (axis,) = _free_axes(step, product)
    return _with_pieces(step, product, args[side], axis, parts, sizes)
