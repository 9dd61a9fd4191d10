"""Turn the equations of a step into statements.

A value is a tuple of planes: one view if it is real, and its two parts if it is complex. A short
inner loop is unrolled. All branches of a `cond` are computed, and one is selected, which is safe
because no statement can trap or has an effect.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from gradkit._core import Aval
from gradkit._jaxpr import (
    Atom,
    Call,
    Cond,
    Scan,
    Solve,
    aval_of,
    control_flow,
    joins_constants,
    kinds,
    name_of,
    trace,
    variables,
)
from gradkit.recurrence._kernel._expansions import expansion
from gradkit.recurrence._kernel._ir import Constant, Index, Iota, UnsupportedError
from gradkit.recurrence._kernel._moves import move_for, selected, stacked
from gradkit.recurrence._kernel._tape import Tape, View

Planes = tuple[View, ...]

_FLOATS = frozenset(map(np.dtype, ["float32", "float64", "complex64", "complex128"]))
# These act on each plane of a complex array alone.
_BY_PLANE = kinds.ADDS | kinds.NEG | kinds.REDUCE_SUM | kinds.SUB
_LONGEST_INNER_LOOP = 32


def can_lower(eqn: JaxprEqn) -> bool:
    """Whether a kernel can hold this equation."""
    try:
        Lowerer(Tape()).run([eqn], {var: _ones(var) for var in variables(eqn.invars)})
    except UnsupportedError:
        return False
    return True


def plane_dtype(aval: Aval) -> np.dtype:
    """The dtype of an array's planes. It raises for an array that no kernel can hold."""
    dtype = aval.dtype
    if not isinstance(dtype, np.dtype) or not (dtype.kind in "biu" or dtype in _FLOATS):
        raise UnsupportedError(f"it has values of type {dtype}")
    if not isinstance(aval.size, int) or aval.size >= 2**31:
        raise UnsupportedError(f"it has an array of shape {aval.shape}")
    return np.zeros((), dtype).real.dtype


def require_entries(aval: Aval) -> None:
    """Refuses an empty array. One is allowed only as a piece to be joined, as in `jnp.roll`."""
    if not aval.size:
        raise UnsupportedError(f"it has an empty array of shape {aval.shape}")


def _ones(var: Var) -> Planes:
    return (View.full(1, plane_dtype(aval_of(var)), aval_of(var).shape),) * _count(var)


def _count(atom: Atom) -> int:
    """The number of an array's planes."""
    return 2 if jnp.issubdtype(aval_of(atom).dtype, jnp.complexfloating) else 1


def _constant(value: object, atom: Atom) -> Planes:
    aval = aval_of(atom)
    dtype = plane_dtype(aval)
    if aval.shape:
        raise UnsupportedError("it has a constant array inside a loop, a branch or an equation")
    number = np.asarray(value).astype(aval.dtype)
    return tuple(View.full(part, dtype) for part in (number.real, number.imag)[: _count(atom)])


class Lowerer:
    """Records the statements for equations on a tape."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        # For the result of a product that is then transposed, the order of its axes afterwards.
        self._orders: dict[Atom, Sequence[int]] = {}
        # For each sum or product with a constant, its two operands.
        self._with_constant: dict[tuple[str, View], tuple[View, np.floating]] = {}

    def run(self, eqns: Sequence[JaxprEqn], env: dict[Var, Planes]) -> None:
        """Lowers `eqns`, and adds their results to `env`."""
        transposes = (eqn for eqn in eqns if eqn in kinds.TRANSPOSE)
        self._orders.update(
            (var, eqn.params["permutation"]) for eqn in transposes for var in variables(eqn.invars)
        )
        for eqn in eqns:
            if eqn.effects:
                raise UnsupportedError(f"its {name_of(eqn)} has a side effect")
            results = list(map(_ones, eqn.outvars))  # which refuses the types that do not fit
            if eqn not in kinds.EMPTY and any(aval_of(var).size for var in eqn.outvars):
                if eqn not in kinds.CONCATENATE | kinds.PAD:
                    for atom in eqn.invars:
                        require_entries(aval_of(atom))
                results = self._equation(eqn, self.read(env, eqn.invars))
            env.update(zip(eqn.outvars, results, strict=True))

    def read(self, env: dict[Var, Planes], atoms: Sequence[Atom]) -> list[Planes]:
        """Looks up variables, and lowers literals."""
        return [_constant(x.val, x) if isinstance(x, Literal) else env[x] for x in atoms]

    def _call(self, program: ClosedJaxpr, args: Sequence[Planes]) -> list[Planes]:
        jaxpr = program.jaxpr
        consts = map(_constant, program.consts, jaxpr.constvars)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        # XLA joins no constants across a branch or the iterations of a loop.
        Lowerer(self._tape).run(jaxpr.eqns, env)
        return self.read(env, jaxpr.outvars)

    def _equation(self, eqn: JaxprEqn, args: list[Planes]) -> list[Planes]:
        if move := move_for(eqn):
            return self._by_plane(eqn, args, lambda views: move(self._tape, eqn, views))
        if (flow := control_flow(eqn)) is not None:
            return self._control_flow(eqn, flow, args)
        if any(_count(atom) == 2 for atom in (*eqn.invars, *eqn.outvars)):
            if (planes := self._complex(eqn, args)) is not None:
                return planes
        elif (view := self._real(eqn, [view for (view,) in args])) is not None:
            return [(view,)]
        if (expanded := expansion(eqn)) is None:
            of = " of complex numbers" if 2 in map(_count, eqn.invars) else ""
            raise UnsupportedError(f"it has no rule for {name_of(eqn)}{of}")
        return self._call(trace(expanded, map(aval_of, eqn.invars)), args)

    def _by_plane(
        self, eqn: JaxprEqn, args: list[Planes], lower: Callable[[list[View]], list[View]]
    ) -> list[Planes]:
        """Lowers each plane alone. A real operand, such as an index, goes with both."""
        count = max(map(_count, eqn.outvars))
        planes = [lower([arg[-1 if plane else 0] for arg in args]) for plane in range(count)]
        pairs = zip(eqn.outvars, zip(*planes, strict=True), strict=True)
        return [views[: _count(var)] for var, views in pairs]

    def _complex(self, eqn: JaxprEqn, args: list[Planes]) -> list[Planes] | None:
        """The results of an equation on complex numbers, if they need no expansion."""
        if eqn in _BY_PLANE:
            return self._by_plane(eqn, args, lambda views: [self._plane(eqn, views)])
        if eqn in kinds.COMPLEX:
            shape = aval_of(eqn.outvars[0]).shape
            return [tuple(view.placed(shape, range(len(view.shape))) for (view,) in args)]
        if eqn in kinds.REAL | kinds.IMAG:
            return [(args[0][eqn in kinds.IMAG],)]
        return None

    def _plane(self, eqn: JaxprEqn, args: list[View]) -> View:
        view = self._real(eqn, args)
        assert view is not None
        return view

    def _real(self, eqn: JaxprEqn, args: list[View]) -> View | None:
        """The result of an equation on real numbers, if it is one statement."""
        tape, aval = self._tape, aval_of(eqn.outvars[0])
        dtype = plane_dtype(aval)
        if isinstance(eqn.params.get("accuracy"), lax.Tolerance):
            raise UnsupportedError(f"its {name_of(eqn)} asks for a set accuracy")
        if eqn in kinds.CAST:
            return self._cast(args[0], dtype)
        if eqn in kinds.BITCAST and args[0].dtype.itemsize == dtype.itemsize:
            return tape.map("bitcast", args[0], dtype=dtype)
        if eqn in kinds.ADDS | kinds.DIV | kinds.MUL | kinds.SUB:
            op = "add" if eqn in kinds.ADDS else name_of(eqn)
            return self._arithmetic(op, *(self._cast(x, dtype) for x in args))
        if eqn in kinds.PLATFORM_INDEX:
            return View.full(_default_branch(eqn.params["platforms"]), dtype)
        if eqn in kinds.ROUND:
            return tape.map("rint" if eqn.params["rounding_method"] else "round", *args)
        if eqn in kinds.IOTA:
            counter = View(aval.shape, Iota(Index.of(eqn.params["dimension"])))
            return self._cast(counter.placed(aval.shape, range(aval.ndim)), dtype)
        if eqn in kinds.COMPARISONS:
            return tape.map(name_of(eqn), *args, dtype=dtype)
        if eqn in kinds.SCALAR_OPERATIONS:
            return tape.map(name_of(eqn), *(self._cast(x, dtype) for x in args))
        if eqn in kinds.PLAIN_REDUCTIONS:
            combine = name_of(eqn).removeprefix("reduce_")
            combine = {"sum": "add", "prod": "mul"}.get(combine, combine)
            return tape.reduce(combine, eqn.params["axes"], "copy", *args)
        if eqn in kinds.DOT and dtype.kind != "b":
            return self._product(eqn, [self._cast(x, dtype) for x in args])
        return None

    def _arithmetic(self, op: str, x: View, y: View) -> View:
        """An operation, with constants c and d treated as XLA treats them, so that it rounds alike.

        x / c becomes x * (1 / c). Before jax 0.12, (x * c) * d becomes x * (c * d), and so do sums.
        """
        if op in ("add", "mul") and isinstance(x.source, Constant):
            x, y = y, x
        whole = x.shape == np.broadcast_shapes(x.shape, y.shape)
        if not (x.dtype.kind == "f" and isinstance(y.source, Constant) and whole):
            return self._tape.map(op, x, y)
        number = x.dtype.type(y.source.value)
        with np.errstate(all="ignore"):
            if op == "sub":
                op, number = "add", -number
            elif op == "div" and _is_normal(1 / number):
                op, number = "mul", 1 / number
            if earlier := self._with_constant.get((op, x)):
                joined = number + earlier[1] if op == "add" else number * earlier[1]
                x, number = (earlier[0], joined) if _is_normal(joined) else (x, number)
        result = self._tape.map(op, x, View.full(number, x.dtype))
        if op != "div" and joins_constants():
            self._with_constant[op, result] = x, number
        return result

    def _cast(self, value: View, dtype: np.dtype) -> View:
        return value if value.dtype == dtype else self._tape.map("convert", value, dtype=dtype)

    def _product(self, eqn: JaxprEqn, args: list[View]) -> View:
        """A `dot_general`, stored in the order in which a transpose that follows wants it."""
        if not isinstance(eqn.params["precision"], tuple | None):
            raise UnsupportedError("a product in it asks for a set algorithm")
        (contracted, batch), shape = eqn.params["dimension_numbers"], aval_of(eqn.outvars[0]).shape
        order = list(self._orders.get(eqn.outvars[0], range(len(shape))))
        loops = [*(shape[a] for a in order), *(args[0].shape[a] for a in contracted[0])]
        summed, free = range(len(shape), len(loops)), iter(range(len(batch[0]), len(shape)))
        operands = []
        for value, own_summed, own_batch in zip(args, contracted, batch, strict=True):
            places = dict(zip(own_summed, summed, strict=True))
            places.update((axis, order.index(i)) for i, axis in enumerate(own_batch))
            axes = [places[a] if a in places else order.index(next(free)) for a in _axes(value)]
            operands.append(value.placed(loops, axes))
        return self._tape.reduce("add", summed, "mul", *operands).placed(shape, order)

    def _control_flow(self, eqn: JaxprEqn, flow: object, args: list[Planes]) -> list[Planes]:
        if isinstance(flow, Call) and not flow.has_shardings:
            return self._call(flow.body, args)
        if isinstance(flow, Solve):
            return self._call(flow.solver, flow.solver_inputs(args))
        if isinstance(flow, Cond) and flow.platforms is not None:
            return self._call(flow.branches[_default_branch(flow.platforms)], args[1:])
        if isinstance(flow, Cond):
            results = zip(*(self._call(branch, args[1:]) for branch in flow.branches), strict=True)
            return [
                tuple(selected(self._tape, args[0][0], views) for views in zip(*cases, strict=True))
                for cases in results
            ]
        if eqn in kinds.LAX_SCAN and isinstance(flow, Scan):
            if not 0 < flow.length <= _LONGEST_INNER_LOOP:
                raise UnsupportedError(f"it has an inner loop of {flow.length} steps")
            return self._unrolled(flow, args)
        what = "an inner loop" if eqn in kinds.LOOPS else f"no rule for {name_of(eqn)}"
        raise UnsupportedError(f"it has {what}")

    def _unrolled(self, loop: Scan, args: list[Planes]) -> list[Planes]:
        consts, carry, xs = loop.inputs(args)
        direction, rows = -1 if loop.reverse else 1, []
        for position in range(loop.length)[::direction]:
            x = [tuple(view.at(0, position) for view in planes) for planes in xs]
            carry, y = loop.outputs(self._call(loop.body, [*consts, *carry, *x]))
            rows.append(y)
        ys = [
            tuple(stacked(self._tape, views, 0) for views in zip(*steps, strict=True))
            for steps in zip(*rows[::direction], strict=True)
        ]
        return [*carry, *ys]


def _is_normal(number: np.floating) -> bool:
    return bool(np.finfo(number.dtype).tiny <= abs(number) < np.inf)


def _axes(value: View) -> range:
    return range(len(value.shape))


def _default_branch(platforms: Sequence[Sequence[str] | None]) -> int:
    """The branch of `lax.platform_dependent` that XLA takes everywhere, as in `jnp.diagonal`."""
    if any(name != "mosaic" for names in platforms for name in names or ()) or all(platforms):
        raise UnsupportedError("it has a branch that depends on the platform")
    return list(platforms).index(None)
