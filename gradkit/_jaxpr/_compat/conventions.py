"""Meaning that rides on JAX's name scopes, class names and closures.

JAX promises none of this. So it all stands here, and each function has a test in
tests/jaxpr/test_conventions.py that fails when JAX changes what it relies on.
"""

import copy
import gc
import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, Literal, NamedTuple

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from gradkit._core import Aval
from gradkit._jaxpr._compat.versions import Params

Rule = Callable[..., Any]


# Name scopes


class Scope(Enum):
    """A name scope with which gradkit marks equations.

    A scope stays on an equation and on its derivatives through every transform, and costs nothing
    when the program runs.
    """

    # The inside of a function whose derivative comes from a rule, not from its equations.
    RULED = "gradkit_ruled"
    # The body of the `custom_vjp` that carries an op.
    CARRIER = "gradkit_carrier"
    # A cast or a scale on the way from one step's gradient to the sum over all steps.
    ACCUMULATION = "gradkit_accumulation"
    # Taking one segment's rows from xs. No two segments share a row.
    SEGMENT = "gradkit_segment"
    # With a number: the equation of a loss that an equation of its gradient comes from.
    SITE = "gradkit_site"
    # With a part's number and a step: the loop goes on from that step.
    FROM_STEP = "gradkit_from"
    # With a stride and a last start: each iteration of the loop runs a block of steps.
    BLOCKS = "gradkit_blocks"
    # A loop that arranges the steps of another, or a copy of a carry that is kept to do so.
    SCHEDULE = "gradkit_schedule"

    def enter(self, *numbers: int) -> AbstractContextManager[None]:
        """Marks the equations that are traced inside. `numbers` must not be negative."""
        return jax.named_scope("_".join([self.value, *map(str, numbers)]))

    def count(self, eqn: JaxprEqn) -> int:
        """How many scopes of this kind enclose an equation."""
        return _scopes(eqn).count(self.value)

    def is_on(self, eqn: JaxprEqn) -> bool:
        """Whether an equation has this mark."""
        return self.value in _scopes(eqn)

    def numbers(self, eqn: JaxprEqn) -> list[tuple[int, ...]]:
        """The numbers of each scope of this kind on an equation. A derivative may repeat one."""
        found = re.findall(rf"{self.value}((?:_\d+)+)", _scopes(eqn))
        return [tuple(map(int, numbers.split("_")[1:])) for numbers in found]


def count_transforms(
    eqns: Sequence[JaxprEqn], transform: Literal["vmap", "jvp", "transpose"]
) -> int:
    """How many times a transform was applied to these equations, all together."""
    return sum(_scopes(eqn).count(f"{transform}(") for eqn in eqns)


def runs_backward(path: Sequence[JaxprEqn]) -> bool:
    """Whether the last of nested equations is transposed, and not recomputed by a checkpoint."""
    scopes = "/".join(map(_scopes, path))
    return scopes.rfind("transpose(") > scopes.rfind("rematted_computation")


def has_scope(eqn: JaxprEqn, name: str) -> bool:
    """Whether an equation lies in a scope that another library has given this name."""
    return name in _scopes(eqn)


def _scopes(eqn: JaxprEqn) -> str:
    return str(eqn.source_info.name_stack)


# Class names

_OBSERVABLE_EFFECTS = frozenset(
    {"DebugEffect", "IOEffect", "OrderedDebugEffect", "OrderedIOEffect"}
)
_PLAIN_EFFECTS = _OBSERVABLE_EFFECTS | {"NamedAxisEffect"}


def is_reference(aval: Aval) -> bool:
    """Whether a type is that of a `jax.Ref`."""
    return type(aval).__name__ == "AbstractRef"


def has_plain_effects(eqn: JaxprEqn) -> bool:
    """Whether an equation's effects, if any, need no rewriting, as checkify and references do."""
    return all(type(effect).__name__ in _PLAIN_EFFECTS for effect in eqn.effects)


def is_observable(effect: object) -> bool:
    """Whether an effect is that of a print, or of another call to the host."""
    return type(effect).__name__ in _OBSERVABLE_EFFECTS


def collective_axes(program: ClosedJaxpr) -> frozenset[Hashable]:
    """The names of the axes over which a program calls functions such as `lax.psum`."""
    effects: Any = program.effects
    return frozenset(each.name for each in effects if type(each).__name__ == "NamedAxisEffect")


def is_threefry_key(aval: Aval) -> bool:
    """Whether a type is that of keys of the one generator that `vmap` leaves unchanged."""
    return str(getattr(aval, "dtype", "")) == "key<fry>"


# Messages


def refuses_while_loop(error: Exception) -> bool:
    """Whether an error is JAX's refusal of reverse mode through a while loop."""
    return isinstance(error, ValueError) and "does not work for lax.while_loop" in str(error)


# hijax. From jax 0.11, one primitive applies an object of a class in `jax.experimental.hijax`'s
# hierarchy. The flags jax_remat3, jax_custom_vjp3 and jax_custom_jvp3 put such objects in the
# place of older primitives, under whose names and parameters they are presented here.

_OLDER_NAMES = {
    "CheckpointName": "name",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "remat2",
}


def is_hijax(eqn: JaxprEqn) -> bool:
    """Whether an equation applies a hijax primitive."""
    return eqn.primitive.name == "call_hi_primitive"


def name_of(eqn: JaxprEqn) -> str:
    """The name of an equation's primitive, for a message. To test for a primitive, use `kinds`."""
    if not is_hijax(eqn):
        return eqn.primitive.name
    name = type(eqn.params["_prim"]).__name__
    return _OLDER_NAMES.get(name, name)


def params_of(eqn: JaxprEqn) -> Params:
    """An equation's parameters. A hijax primitive's get the names that the older primitive has."""
    if not is_hijax(eqn):
        return eqn.params
    held, name = eqn.params["_prim"], name_of(eqn)
    if name not in ("custom_jvp_call", "custom_vjp_call"):
        return held.params
    count = len(jax.tree.leaves(held.in_avals[: 1 + (name == "custom_vjp_call")]))
    own = {"num_consts": count}
    # Under a checkpoint, a `custom_vjp` has further operands, which only its rules read.
    if len(held.traced.jaxpr.in_avals) == len(eqn.invars):
        own["call_jaxpr"] = held.traced.jaxpr
    return held.params | own


# The rules of `custom_jvp` and `custom_vjp` calls, which JAX keeps inside wrappers of its own.


def map_rules(eqn: JaxprEqn, wrap: Callable[[Rule], Rule]) -> JaxprEqn:
    """A `custom_jvp` or `custom_vjp` equation with `wrap(rule)` in the place of each rule."""
    if is_hijax(eqn):
        held = copy.copy(eqn.params["_prim"])
        rules = {key: wrap(held.params[key]) for key in {"jvp_rule", "fwd", "bwd"} & {*held.params}}
        vars(held).update(rules, params=held.params | rules)
        return eqn.replace(params={"_prim": held})
    params = dict(eqn.params)
    for key in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd"):
        rule = params.get(key)
        # JAX tells a rule that accumulates in place by its type, which a wrapper would hide.
        if rule is not None and "Accums" not in type(rule.f).__name__:
            params[key] = linear_util.wrap_init(wrap(rule.call_wrapped), debug_info=rule.debug_info)
    return eqn.replace(params=params)


def wrapped_functions(eqn: JaxprEqn) -> Iterator[object]:
    """Everything inside the closures and wrappers that JAX has put round an equation's rules."""
    pending, seen = list(params_of(eqn).values()), {}
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # keeps the object alive, so that its id is not used again
        yield value
        if isinstance(value, FunctionType):
            pending += value.__closure__ or () if is_jax_function(value) else ()
        elif not isinstance(value, (ClosedJaxpr, Jaxpr)) and isinstance(
            value, (CellType, MethodType, partial, tuple, linear_util.WrappedFun)
        ):
            pending += gc.get_referents(value)


def partial_jvps(rule: FunctionType) -> tuple[Rule, ...] | None:
    """The rules that `custom_jvp.defjvps` was given, if `rule` is the one it made of them."""
    return inspect.getclosurevars(rule).nonlocals.get("jvps") if is_jax_function(rule) else None


def is_jax_function(function: object) -> bool:
    """Whether a function was written in JAX. `functools.wraps` would change its `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("jax.")


class BatchRecord(NamedTuple):
    """What JAX keeps of one `vmap` over a `custom_jvp` or `custom_vjp` call.

    Attributes:
        in_axes: The mapped axis of each of the last operands.
        out_axes: Gives the mapped axis of each of the last results. It may trace the rule.
    """

    size: int
    name: Hashable
    in_axes: Sequence[int | None]
    out_axes: Callable[[], Sequence[int | None]]


def batch_records(eqn: JaxprEqn) -> list[BatchRecord]:
    """The `vmap`s that a `custom_jvp` or `custom_vjp` call went through, outermost first."""
    if is_hijax(eqn):
        return list(_hijax_batch_records(eqn.params["_prim"]))
    is_jvp = name_of(eqn) == "custom_jvp_call"
    rule = eqn.params["jvp_jaxpr_fun" if is_jvp else "fwd_jaxpr_thunk"]

    def out_axes(store: Any) -> Sequence[int | None]:
        rule.call_wrapped(*[False] * (len(eqn.invars) - eqn.params["num_consts"]))
        return store.val

    wrapper, records = "batch_custom_jvp_subtrace" if is_jvp else "batch_subtrace", []
    for fun in _nested_wrappers(rule):
        for (transform, args), store in zip(fun.transforms, fun.stores, strict=True):
            # From jax 0.12 the function itself is found too, with its axes in a tuple.
            if getattr(transform, "__name__", None) == wrapper and (
                is_jvp or isinstance(args[-1], list)
            ):
                axis, dims = args[1:]
                in_axes = dims if is_jvp else dims[::2]  # a fwd rule gets a flag after each operand
                records.append(BatchRecord(axis.size, axis.name, in_axes, partial(out_axes, store)))
    return records


def _nested_wrappers(fun: object) -> Iterator[Any]:
    """`fun` and the wrapped functions that it calls, outermost first."""
    queue, seen = [fun], set()
    for value in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, linear_util.WrappedFun):
            yield value
            queue.append(value.f)
        elif is_jax_function(value):
            queue += _closure(value).values()


def _hijax_batch_records(held: Any) -> Iterator[BatchRecord]:
    """Each `vmap` makes a new object, whose rule closes over the axes and the object before."""
    while "self" in (outer := _closure(held.params.get("jvp_rule") or held.params["fwd"])):
        if "jvp" in outer:
            inner = _closure(outer["jvp"])
            axis = _closure(inner["map_zero"])["axis_data"]
            in_axes, out_axes = inner["in_axes"][0], inner["out_axes"][0]
        else:
            inner = _closure(outer["vmap_fwd"])
            axis, in_axes, out_axes = inner["axis_data"], outer["dims"], inner["out_dims"]
        in_axes = held.in_tree.flatten_up_to(in_axes)
        yield BatchRecord(
            axis.size, axis.name, in_axes, partial(held.out_tree.flatten_up_to, out_axes)
        )
        held = outer["self"]


def _closure(function: Any) -> dict[str, Any]:
    """The variables that a function closes over, by name."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value
            found[name] = cell.cell_contents
    return found
