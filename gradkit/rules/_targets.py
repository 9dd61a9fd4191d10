"""Recognise, in a traced program, the calls of a function that `gk.override` is given."""

import gc
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CellType, FunctionType, MethodType
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from gradkit._jaxpr import CUSTOM_CALLS, closed, trace
from gradkit.rules._attach import rules_of
from gradkit.rules._op import Op
from gradkit.rules._registry import registry

_JAX = Path(jax.__file__).parent
# JAX's library of array functions, as against its transforms.
_LIBRARY = frozenset({"image", "nn", "numpy", "random", "random.py", "scipy", "third_party"})
# These only pass a call on.
_GO_BETWEENS = frozenset({"array_methods.py", "ufunc_api.py", "vectorize.py", "around"})


@dataclass(frozen=True)
class Target:
    """A function whose rule is to be replaced.

    Attributes:
        owner: Stands for the function; for an op, as in the rules of its calls.
        is_call: Whether an equation is a call of it, for a function that is no op.
    """

    name: str
    owner: Hashable
    is_call: Callable[[JaxprEqn], bool] = lambda eqn: False

    def matches(self, eqn: JaxprEqn) -> bool:
        """Whether `eqn` is a call of the function."""
        rules = rules_of(eqn)
        owner = eqn if rules is None else rules.owner
        if not isinstance(owner, JaxprEqn):
            return owner is self.owner
        return self.is_call(owner) and not _is_for_jax_itself(owner, self.name)


def target_of(function: Any) -> Target:
    """The target for an op, its registered name, or one of the JAX functions that can be found."""
    if isinstance(function, str):
        if function not in registry():
            raise ValueError(
                f"No op is registered as {function!r}. "
                f"The names are: {', '.join(sorted(registry()))}."
            )
        function = registry()[function]
    if isinstance(function, Op):
        return Target(function.name, function._definition.owner)
    name = getattr(function, "__name__", repr(function))
    if isinstance(function, (jax.custom_jvp, jax.custom_vjp)):
        return Target(name, function, partial(_is_custom_call, function))
    sample = _only_equation(function)
    if sample is None:
        raise TypeError(
            f"{name} cannot be overridden, since it leaves no mark in a traced program. A target "
            "is an op or its name, a custom_jvp or custom_vjp function, or an elementwise function "
            "that is one primitive, such as jnp.floor. Wrap a function of your own in gk.op."
        )
    key = _signature(sample)
    return Target(
        name, key, lambda eqn: eqn.primitive is sample.primitive and _signature(eqn) == key
    )


def label(eqn: JaxprEqn) -> str | None:
    """The name under which an equation could be a target, if any."""
    if (rules := rules_of(eqn)) is not None:
        return rules.name
    if _is_for_jax_itself(eqn, ""):
        return None
    if eqn.primitive.name in CUSTOM_CALLS:
        return _source(eqn).partition(" at ")[0]
    if eqn.primitive.name == "jit":
        return eqn.params["name"] if str(_JAX) in _source(eqn) else None
    return None if eqn.primitive.name.startswith("gradkit_") else eqn.primitive.name


def _only_equation(function: Any) -> JaxprEqn | None:
    """The one elementwise equation that a function of one or two arrays traces to."""
    x = jax.ShapeDtypeStruct((2, 3), jnp.float32)
    for count in (1, 2):
        try:
            jaxpr = trace(lambda *args: [function(*args)], [x] * count).jaxpr
        except (TypeError, ValueError):
            continue
        if len(jaxpr.eqns) != 1 or list(jaxpr.eqns[0].invars) != list(jaxpr.invars):
            return None
        (eqn,), shape = jaxpr.eqns, getattr(jaxpr.outvars[0].aval, "shape", None)
        # Anyone else's jit is known only by its source line, which several functions can share.
        named = eqn.primitive.name != "jit" or str(_JAX) in _source(eqn)
        return eqn if named and shape == x.shape else None
    return None


def _signature(eqn: JaxprEqn) -> Hashable:
    if eqn.primitive.name in ("jit", *CUSTOM_CALLS):
        return eqn.primitive.name, _source(eqn)
    return eqn.primitive.name, str(sorted(eqn.params.items()))


def _source(eqn: JaxprEqn) -> str:
    """ "name at file:line" of the function that a call equation holds."""
    body = eqn.params["jaxpr" if eqn.primitive.name == "jit" else "call_jaxpr"]
    return closed(body).jaxpr.debug_info.func_src_info or ""


def _is_custom_call(function: Any, eqn: JaxprEqn) -> bool:
    is_jvp = isinstance(function, jax.custom_jvp)
    if eqn.primitive.name != ("custom_jvp_call" if is_jvp else "custom_vjp_call"):
        return False
    code = getattr(inspect.unwrap(function.fun), "__code__", None)
    if code is not None and not _source(eqn).endswith(f"{code.co_filename}:{code.co_firstlineno}"):
        return False
    # A factory makes many functions from one line of source, so the rule has to decide.
    return _holds(list(eqn.params.values()), function.jvp if is_jvp else function.bwd)


def _holds(roots: list[Any], rule: Any) -> bool:
    """Whether `rule` is inside the closures and wrappers that JAX has put round it."""
    seen: dict[int, Any] = {}
    while roots:
        value = roots.pop()
        if value is rule:
            return True
        if id(value) in seen or isinstance(value, (type, ClosedJaxpr, Jaxpr, jax.Array)):
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType):
            is_ours = value.__code__.co_filename.startswith(str(_JAX))
            roots += value.__closure__ or () if is_ours else ()
        elif (
            isinstance(value, (CellType, MethodType, partial, tuple))
            or type(value).__name__ == "WrappedFun"
        ):
            roots += gc.get_referents(value)
    return False


def _is_for_jax_itself(eqn: JaxprEqn, name: str) -> bool:
    """Whether another of JAX's array functions made the call, as `median` calls `floor`."""
    traceback: Any = eqn.source_info.traceback
    for frame in getattr(traceback, "frames", []):
        path = Path(frame.file_name)
        if not path.is_relative_to(_JAX):
            if path.name == "contextlib.py":
                continue
            return False
        passes_on = frame.function_name == name or {frame.function_name, path.name} & _GO_BETWEENS
        if not passes_on and not _LIBRARY.isdisjoint(path.relative_to(_JAX).parts):
            return True
    return False
