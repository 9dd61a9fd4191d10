"""Define a primitive that means what JAX's scan means, and stays itself under every transform.

Its equations have the parameters of a scan, and some options of their own. Most of its rules call
the rule of JAX's scan, trace what that does, and swap each scan in the result for this primitive
again. Partial evaluation, transposition and lowering come from whoever defines the primitive, as
functions of a `Scan` that need not know how JAX calls its rules.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn
from jax.extend.core.primitives import scan_p
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from gradkit._core import Aval, Carry, Leaves, PyTree, Value, merge, select, tree_like
from gradkit._jaxpr._compat.checkify import Checkable, needs_plain_scan
from gradkit._jaxpr._compat.conventions import has_plain_effects
from gradkit._jaxpr._compat.versions import uses_scan3
from gradkit._jaxpr._control_flow import Scan, plain_scan
from gradkit._jaxpr._evaluate import Apply, bind, evaluate, from_caller, trace
from gradkit._jaxpr._loop_rules import (
    Derived,
    Halves,
    Params,
    TracedJvp,
    run_compiled,
    runs_op_by_op,
    unknowns,
)
from gradkit._jaxpr._primitive import (
    Dims,
    Lowering,
    MappedAxis,
    declare_own,
    is_linear_input,
    is_zero,
    register_lowering,
    type_of,
)
from gradkit._jaxpr._remat3 import with_older_checkpoints
from gradkit._jaxpr._scan3 import scan_as_while_loop

T = TypeVar("T")
_UNCHECKED = (
    "this gk.scan, because the jitted function that holds it was traced before checkify was "
    "applied. Call jax.clear_caches() first, or apply checkify to a function that is not yet "
    "jitted."
)


class ScanLike:
    """A new primitive with the meaning of JAX's scan, and all its rules.

    Args:
        name: The primitive's name.
        options: The names of the parameters that it has and JAX's scan has not.
        lower: `lower(loop, lowering, **options)` returns a function from the list of the loop's
            inputs to that of its outputs, or None to run JAX's scan.
        partial_eval: `partial_eval(loop, avals, unknown, **options)` returns the `Halves` of a loop
            whose inputs have these types, and are `unknown` where flagged.
        transpose: `transpose(loop, linear, nonzero, *args)` returns the cotangents of the `linear`
            inputs. `args` are the other inputs, and then the cotangents that are `nonzero`.
        differentiated: Options that replace an equation's own once it is differentiated.
    """

    def __init__(
        self,
        name: str,
        options: Sequence[str],
        *,
        lower: Callable[..., Callable[[Leaves], Leaves] | None],
        partial_eval: Callable[..., Halves],
        transpose: Callable[..., Leaves],
        differentiated: Params,
    ) -> None:
        self.primitive = primitive = Checkable(name, scan_p.bind, options, _UNCHECKED)
        self._lowered, self._halves, self._transposed = lower, partial_eval, transpose
        self._derive, self._differentiated = Derived("jaxpr"), differentiated

        def rule(method: Callable[..., T]) -> Callable[..., T]:
            return lambda *args, **params: method(*primitive.separate(params), *args)

        primitive.def_impl(rule(self._impl))
        primitive.def_effectful_abstract_eval(rule(self._abstract_eval))
        ad.primitive_jvps[primitive] = rule(self._jvp)
        ad.primitive_transposes[primitive] = rule(self._transpose)
        batching.fancy_primitive_batchers[primitive] = rule(self._batch)
        pe.custom_partial_eval_rules[primitive] = rule(self._partial_eval)
        pe.partial_eval_jaxpr_custom_rules[primitive] = self._partial_eval_for_checkpoint
        pe.dce_rules[primitive] = self._eliminate_dead_code
        vars(primitive).update(is_high=rule(self._is_high), to_lojax=rule(self._to_lojax))
        register_lowering(primitive, rule(self._lower))
        declare_own(primitive)

    def scan(
        self,
        step: Callable[[Carry, PyTree], tuple[Carry, PyTree]],
        init: Carry,
        xs: PyTree,
        length: int | None,
        reverse: bool,
        unroll: int,
        options: Params,
        check: Callable[[Scan], Params] | None = None,
    ) -> tuple[Carry, PyTree]:
        """`lax.scan`, with this primitive in place of JAX's wherever that is possible.

        `check` is shown the loop once it is traced, and may raise. It returns further options.
        """
        if uses_scan3():
            return scan_as_while_loop(step, init, xs, length, reverse)
        run = partial(plain_scan, step, init, xs, length, reverse, unroll)
        if jax.config.values["jax_disable_jit"] or needs_plain_scan():
            return run()
        program, shapes = jax.make_jaxpr(run, return_shape=True)()
        for eqn in program.jaxpr.eqns:
            if check and eqn.primitive is scan_p:
                options = options | check(Scan.of(eqn.params))
        apply = self._swapping(options, lambda eqn, args: bind(from_caller(eqn), args))
        return tree_like(shapes, evaluate(program, [], apply))

    def _swapping(self, options: Params, apply: Apply = bind) -> Apply:
        """An `apply` for `evaluate` that swaps each scan for this primitive."""
        return lambda eqn, args: apply(self._from_scan(eqn, options), args)

    def _from_scan(self, eqn: JaxprEqn, options: Params) -> JaxprEqn:
        avals = [atom.aval for atom in eqn.invars]
        arrays = all(isinstance(aval, jax.core.ShapedArray) for aval in avals)
        if eqn.primitive is not scan_p or not arrays:
            return eqn
        # checkify and references are rewritten away by passes that know only JAX's own scan.
        if not has_plain_effects(eqn):
            return eqn
        params = self.primitive.with_plain_loop(eqn.params | options, avals)
        return eqn.replace(primitive=self.primitive, params=params)

    def _to_scan(self, eqn: JaxprEqn) -> tuple[JaxprEqn, Params]:
        params, options = self.primitive.separate(eqn.params)
        return eqn.replace(primitive=scan_p, params=params), options

    def _lower(self, params: Params, options: Params, lowering: Lowering, *args: Value) -> Leaves:
        own = self._lowered(Scan.of(params), lowering, **options)
        return scan_p.bind(*args, **params) if own is None else own(args)

    def _is_high(self, params: Params, options: Params, *avals: Aval) -> bool:
        """Whether the step has hijax primitives, which JAX expands before it lowers a program."""
        return scan_p.is_high(*avals, **params)

    def _to_lojax(self, params: Params, options: Params, *args: Value) -> Leaves:
        expand = partial(vars(scan_p)["to_lojax"], **params)
        program = self._derive(params, args, "to_lojax", lambda: trace(expand, map(type_of, args)))
        return evaluate(program, args, self._swapping(options))

    def _impl(self, params: Params, options: Params, *args: Value) -> Leaves:
        if runs_op_by_op():
            return scan_p.bind(*args, **params)
        return run_compiled(self.primitive, params | options, args)

    def _abstract_eval(self, params: Params, options: Params, *avals: Aval) -> Any:
        return scan_p.abstract_eval(*avals, **params)

    def _jvp(
        self, params: Params, options: Params, primals: Leaves, tangents: Leaves
    ) -> tuple[Leaves, Leaves]:
        def make() -> TracedJvp:
            own = params | {"jaxpr": with_older_checkpoints(params["jaxpr"])}
            return TracedJvp.of_rule(partial(ad.primitive_jvps[scan_p], **own), primals, tangents)

        what = ("jvp", *map(is_zero, tangents))
        jvp = self._derive(params, [*primals, *tangents], what, make)
        return jvp.run(primals, tangents, self._swapping(options | self._differentiated))

    def _partial_eval(
        self, params: Params, options: Params, staging: Any, *tracers: Any
    ) -> list[Value]:
        unknown = unknowns(tracers)
        halves = self._derive(
            params | options,
            tracers,
            ("partial_eval", unknown),
            lambda: self._halves(Scan.of(params), list(map(type_of, tracers)), unknown, **options),
        )
        return halves.stage(staging, tracers, partial(self._swapping, halves.options))

    def _transpose(
        self, params: Params, options: Params, cotangents: Leaves, *args: Value
    ) -> list[Value]:
        linear = tuple(map(is_linear_input, args))
        nonzero = tuple(not is_zero(cotangent) for cotangent in cotangents)
        given = [*select(args, linear, False), *select(cotangents, nonzero)]
        backward = partial(self._transposed, Scan.of(params), linear, nonzero)
        program = self._derive(
            params,
            given,
            ("transpose", linear, nonzero),
            lambda: trace(backward, map(type_of, given)),
        )
        return merge(linear, evaluate(program, given, self._swapping(options)), [None] * len(args))

    def _batch(
        self,
        params: Params,
        options: Params,
        axis: MappedAxis,
        args: Leaves,
        dims: Dims,
    ) -> tuple[list[Value], Dims]:
        scan_rule = batching.fancy_primitive_batchers[scan_p]
        out_dims: list[int | None] = []

        def rule(*args: Value) -> Leaves:
            outs, out_dims[:] = scan_rule(axis, args, dims, **params)
            return outs

        program = trace(rule, map(type_of, args))
        return evaluate(program, args, self._swapping(options)), out_dims

    def _eliminate_dead_code(self, *arguments: Any) -> Any:
        *flags, eqn = arguments  # JAX's versions pass different numbers of flags
        scan, options = self._to_scan(eqn)
        rule: Any = pe.dce_rules[scan_p]
        used, pruned = rule(*flags, scan)
        return used, pruned and self._from_scan(pruned, options)

    def _partial_eval_for_checkpoint(
        self, policy: Any, unknown: Sequence[bool], instantiated: Sequence[bool], eqn: JaxprEqn
    ) -> Any:
        scan, options = self._to_scan(eqn)
        rule: Any = pe.partial_eval_jaxpr_custom_rules[scan_p]
        known, staged, *rest = rule(policy, unknown, instantiated, scan)
        if known.primitive is scan_p:
            known = self._from_scan(known, options)
        else:  # older versions of JAX wrap it in a call
            call = known.params["call_jaxpr"]
            call = trace(lambda *args: evaluate(call, args, self._swapping(options)), call.in_avals)
            known = known.replace(params=known.params | {"call_jaxpr": call})
        return known, self._from_scan(staged, options), *rest
