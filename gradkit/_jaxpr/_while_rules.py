"""Define primitives that stand for while loops, and borrow the rules of JAX's own for them.

`compound` defines a primitive that is only a function of JAX's primitives, kept whole until it is
lowered so that it can have rules of its own. The other functions apply one of the rules of JAX's
while loop to a `While`, and give the result as a `While` again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.extend.core.primitives import while_p
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from gradkit._core import Aval, Leaves, Value
from gradkit._jaxpr._compat import kinds
from gradkit._jaxpr._compat.checkify import Checkable
from gradkit._jaxpr._compat.conventions import has_plain_effects, refuses_while_loop
from gradkit._jaxpr._compat.versions import is_tracing
from gradkit._jaxpr._control_flow import While
from gradkit._jaxpr._evaluate import trace
from gradkit._jaxpr._loop_rules import Halves, Params, run_compiled, runs_op_by_op, unknowns
from gradkit._jaxpr._meshes import sharded_like_batch
from gradkit._jaxpr._partial import closure, inputs_read, restricted
from gradkit._jaxpr._primitive import Dims, MappedAxis, Rule, batch_first, declare_own
from gradkit._jaxpr._remat3 import with_older_checkpoints

_UNCHECKED = (
    "gk.while_loop, or the gradient of a gk.scan with gk.Snapshots, in this version of JAX. Check "
    "the loop's body by itself, or use gk.find_nan."
)


def compound(
    name: str,
    expand: Callable[..., Leaves],
    *,
    out_avals: Callable[..., Sequence[Aval]],
    jvp: Rule,
    batch: Rule,
    options: Sequence[str] = (),
    transpose: Rule | None = None,
    prune: Rule | None = None,
    halves: Callable[..., Halves | None] | None = None,
) -> Checkable:
    """A primitive that means `expand(*operands, **params)`. The rules are those of `define`.

    Its effects are those of the programs among its parameters.

    Args:
        options: The parameters that the rules take, and `expand` does not.
        batch: It is called even if no operand is mapped, since a body may use the axis's name.
        halves: For a primitive with the parameters of a while loop, `halves(avals, unknown)` cuts
            it for partial evaluation, or returns None to leave it whole.
    """
    primitive = Checkable(name, expand, options, _UNCHECKED)

    def rule(function: Rule) -> Rule:
        def call(*args: Any, **params: Any) -> Any:
            plain, own = primitive.separate(params)
            return function(*args, **plain, **own)

        return call

    def plain(*args: Value, **params: Any) -> Leaves:
        return expand(*args, **primitive.separate(params)[0])

    def impl(*args: Value, **params: Any) -> Leaves:
        if is_tracing() or runs_op_by_op():
            return plain(*args, **params)
        return run_compiled(primitive, params, args)

    def abstract_eval(*avals: Aval, **params: Any) -> tuple[Sequence[Aval], Any]:
        effects = frozenset().union(*(program.effects for program in _programs(params)))
        return out_avals(*avals, **params), effects

    def is_high(*_: Aval, **params: Any) -> bool:
        return any(program.jaxpr.is_high for program in _programs(params))

    def partial_eval(staging: Any, *tracers: Any, **params: Any) -> Leaves:
        assert halves is not None
        unknown = unknowns(tracers)
        cut = rule(halves)([x.aval for x in tracers], unknown, **params) if any(unknown) else None
        if cut is None:
            return staging.default_process_primitive(primitive, tracers, params)
        return cut.stage(staging, tracers)

    primitive.def_impl(impl)
    primitive.def_effectful_abstract_eval(rule(abstract_eval))
    vars(primitive).update(is_high=is_high, to_lojax=plain)
    mlir.register_lowering(primitive, mlir.lower_fun(plain, True))
    ad.primitive_jvps[primitive] = rule(jvp)
    batching.fancy_primitive_batchers[primitive] = rule(batch)
    if transpose is not None:
        ad.primitive_transposes[primitive] = rule(transpose)
    if prune is not None:
        pe.dce_rules[primitive] = lambda *args: prune(args[0], args[-1])
    if halves is not None:
        pe.custom_partial_eval_rules[primitive] = partial_eval
        pe.partial_eval_jaxpr_custom_rules[primitive] = partial(_for_checkpoint, primitive)
    declare_own(primitive, composite=halves is None)
    return primitive


def _programs(params: Params) -> list[ClosedJaxpr]:
    return [value for value in params.values() if isinstance(value, ClosedJaxpr)]


def _for_checkpoint(
    primitive: Checkable, policy: Any, unknown: Any, instantiated: Any, eqn: JaxprEqn
) -> Any:
    params, options = primitive.separate(eqn.params)
    rule: Any = pe.partial_eval_jaxpr_custom_rules[while_p]
    known, _, *rest = rule(
        policy, unknown, instantiated, eqn.replace(primitive=while_p, params=params)
    )
    return known and as_own(known, primitive, options), eqn, *rest


def as_own(eqn: JaxprEqn, primitive: Checkable, options: Params) -> JaxprEqn:
    """An equation with another primitive, which takes these further parameters."""
    params = primitive.with_plain_loop(eqn.params | options, [atom.aval for atom in eqn.invars])
    return eqn.replace(primitive=primitive, params=params)


def can_be_own(eqn: JaxprEqn) -> bool:
    """Whether an equation is JAX's while loop, and needs none of the passes that know only that.

    Those rewrite references, `checkify.check` and hijax types away.
    """
    arrays = all(isinstance(atom.aval, jax.core.ShapedArray) for atom in eqn.invars)
    return eqn in kinds.LAX_WHILE and arrays and has_plain_effects(eqn)


@contextmanager
def pointing_to_reverse_mode() -> Iterator[None]:
    """Adds gradkit's remedy to JAX's refusal of reverse mode through a while loop."""
    try:
        yield
    except ValueError as error:
        if not refuses_while_loop(error) or "gk.reverse_mode" in str(error):
            raise
        raise ValueError(
            f"{error} Or wrap the function that is differentiated in gk.reverse_mode, which gives "
            "each of its while loops a reverse mode, with no change to its code."
        ) from error


def plain_while(*args: Value, **params: Any) -> Leaves:
    """Binds JAX's while loop. Unlike `lax.while_loop`, it takes a test with one flag per row."""
    return while_p.bind(*args, **params)


def while_jvp(loop: While, primals: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
    """JAX's jvp rule, which binds one loop on the primals and the tangents together."""
    params = loop.params | {"body_jaxpr": with_older_checkpoints(loop.body)}
    return ad.primitive_jvps[while_p](primals, tangents, **params)


def vmapped(loop: While, axis: MappedAxis, avals: Sequence[Aval], dims: Dims) -> tuple[While, Dims]:
    """The loop under `vmap`, and the axis that it maps in each carry. The consts keep theirs."""
    carry_dims: list[int | None] = []

    def rule(*args: Value) -> Leaves:
        outs, carry_dims[:] = batching.fancy_primitive_batchers[while_p](
            axis, args, dims, **loop.params
        )
        return outs

    (eqn,) = (eqn for eqn in trace(rule, avals).jaxpr.eqns if eqn in kinds.LAX_WHILE)
    return While.of(eqn.params), carry_dims


def with_dims(values: Leaves, old: Dims, new: Dims, axis: MappedAxis) -> list[Value]:
    """The values with their mapped axes moved, or added by a broadcast."""

    def moved(x: Value, source: int | None, target: int | None) -> Value:
        if source == target:
            return x
        (x,) = batch_first([x], [source], axis.size)
        x = x if source is not None else sharded_like_batch(x, axis)
        assert target is not None
        return jax.numpy.moveaxis(x, 0, target)

    return list(map(moved, values, old, new))


def without_dead_carries(loop: While, needed: Sequence[bool]) -> tuple[While, list[bool]]:
    """The loop less what the `needed` carries do not depend on, and which operands it keeps."""
    first, count = loop.num_test_consts, loop.num_body_consts
    tested = inputs_read(loop.test, [True])
    wanted = [a or b for a, b in zip(needed, tested[first:], strict=True)]
    live = closure(lambda live: inputs_read(loop.body, live)[count:], wanted)
    consts = inputs_read(loop.body, live)[:count]
    kept = [*tested[:first], *consts, *live]
    if all(kept):
        return loop, kept
    test = restricted(loop.test, [*tested[:first], *live], [True])
    body = restricted(loop.body, [*consts, *live], live)
    return While(test, body, sum(tested[:first]), sum(consts)), kept
