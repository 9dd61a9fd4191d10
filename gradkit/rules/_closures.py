"""Turn traced values that a function closes over into arguments.

JAX calls a rule late, when the trace that such a value belongs to may have ended.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import jax
import jax.numpy as jnp

from gradkit._core import Aval, Leaves, Value, is_inexact, tree_like
from gradkit._jaxpr import constants_as_inputs, evaluate
from gradkit.rules._attach import captured_error, with_rules
from gradkit.rules._rules import FlatFunction, FlatRule, Rules
from gradkit.rules._saved import Saver, Unflatten

# The ops whose rules are being traced. A rule may call its own op, which must not start that again.
_OPENING: ContextVar[tuple[Hashable, ...]] = ContextVar("opening", default=())


def holds_tracer(value: Any, depth: int = 4) -> bool:
    """Whether a traced value is among `value`'s leaves, or in the closures of its functions."""
    return any(
        isinstance(leaf, jax.core.Tracer)
        or (depth > 0 and holds_tracer(list(_held(leaf)), depth - 1))
        for leaf in _leaves(value)
    )


def _leaves(value: Any) -> list[Any]:
    try:
        return jax.tree.leaves(value, _is_partial)
    except (TypeError, ValueError):  # a dict whose keys cannot be sorted
        return []


def _is_partial(value: Any) -> bool:
    return isinstance(value, partial)


def partial_functions(tree: Any) -> list[Any]:
    """The function of each `jax.tree_util.Partial` in a pytree, whose leaves do not include it."""
    found = filter(_is_partial, _leaves(tree))
    return [[x.func, partial_functions((x.args, x.keywords))] for x in found]


def _held(value: Any) -> Iterator[Any]:
    if isinstance(value, partial):
        yield value.func, value.args, value.keywords
    elif isinstance(value, MethodType):
        yield value.__func__, value.__self__, getattr(value.__self__, "__dict__", None)
    elif isinstance(value, FunctionType):
        yield value.__defaults__, value.__kwdefaults__
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                yield cell.cell_contents
    elif callable(value):
        yield getattr(value, "__wrapped__", None)


def open_closure(fn: Callable[..., Any], *example: Any) -> tuple[Callable[..., Any], list[Any]]:
    """Returns `(opened, captured)`, where `opened(captured, *args)` is `fn(*args)`."""
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(*example)
    opened, captured = constants_as_inputs(program), list(program.consts)
    return lambda *args: tree_like(shapes, evaluate(opened, jax.tree.leaves(args))), captured


def is_being_opened(owner: Hashable) -> bool:
    """Whether this is a call that one of the op's own rules makes, while it is being opened."""
    return owner in _OPENING.get()


def closure_guard(name: str, count: int) -> Rules:
    """Rules that refuse a derivative in the `count` values that the op `name` closes over."""

    def refuse(*_: Any) -> list[Value]:
        raise captured_error(name)

    return Rules(name, count, refuse, None)


@contextmanager
def _opening(rules: Rules) -> Iterator[None]:
    token = _OPENING.set((*_OPENING.get(), rules.owner))
    try:
        yield
    finally:
        _OPENING.reset(token)


def open_function(
    function: FlatFunction, rules: Rules, inputs: Leaves
) -> tuple[FlatFunction, list[Value], list[Aval]]:
    """An op's function and inputs, with what it closes over added, and the types of its results."""
    count = len(inputs)
    opened, frozen = open_closure(function, *inputs)
    outs = jax.eval_shape(opened, frozen, *inputs)
    guard = closure_guard(rules.name, len(frozen))
    inputs = [*inputs, *(with_rules(lambda *values: list(values), guard, frozen) if frozen else ())]
    end = len(inputs)
    return lambda *inputs: opened(inputs[count:end], *inputs[:count]), inputs, outs


def open_saver(
    saver: Saver, rules: Rules, inputs: Leaves
) -> tuple[Saver, list[Value], list[Aval], Unflatten]:
    """`open_function` for `def_forward`. It gives the types and structure of the saved values."""
    count, found = len(inputs), []

    def arrays(*inputs: Value) -> tuple[Leaves, Leaves]:
        outs, saved, unflatten = saver(*inputs)
        found.append((list(map(jax.typeof, saved)), unflatten))
        return outs, saved

    with _opening(rules):
        opened, captured = open_closure(arrays, *inputs)
    (types, unflatten), end = found[0], count + len(captured)

    def run(*inputs: Value) -> Any:
        return *opened(inputs[count:end], *inputs[:count]), unflatten

    return run, [*inputs, *captured], types, unflatten


def open_rules(
    rules: Rules, inputs: Leaves, outs: Sequence[Aval], has_jvp: bool, saved: Sequence[Aval] = ()
) -> tuple[Rules, list[Value]]:
    """The rules of a call with further inputs, and those inputs with what the rules close over.

    Args:
        inputs: The inputs that `rules` take, and then any others, which get no cotangent.
        outs, saved: The types of the results, and of the saved values that follow them.
    """
    count, leaves, extended = rules.num_inputs, inputs[: rules.num_inputs], list(inputs)

    def open_rule(rule: FlatRule, backward: bool) -> FlatRule:
        opened, captured = open_closure(rule, leaves, [*outs, *saved], outs if backward else leaves)
        own = slice(len(extended), len(extended) + len(captured))
        extended.extend(captured)

        def run(inputs: Leaves, outs: Leaves, tangents: Leaves) -> list[Value]:
            like = outs if backward else inputs[:count]
            # Keys and integers have no tangent, and the traced rule does not read their place.
            given = [
                x if not is_inexact(x) else jnp.zeros_like(x) if t is None else t
                for t, x in zip(tangents, like, strict=False)
            ]
            result = opened(inputs[own], inputs[:count], outs, given)
            return [*result, *[None] * (len(inputs) - count)] if backward else result

        return run

    with _opening(rules):
        jvp = open_rule(rules.jvp, backward=False) if has_jvp else rules.jvp
        bprop = rules.bprop and open_rule(rules.bprop, backward=True)
    return replace(rules, num_inputs=len(extended), jvp=jvp, bprop=bprop, only_for=None), extended


def with_further_inputs(rules: Rules, total: int) -> Rules:
    """The same rules for a call with `total` inputs, of which they use only the first."""
    count, own_jvp, own_bprop = rules.num_inputs, rules.jvp, rules.bprop

    def jvp(inputs: Leaves, outs: Leaves, tangents: Leaves) -> list[Value]:
        return own_jvp(inputs[:count], outs, tangents[:count])

    def bprop(inputs: Leaves, outs: Leaves, douts: Leaves) -> list[Value]:
        assert own_bprop is not None
        return [*own_bprop(inputs[:count], outs, douts), *[None] * (len(inputs) - count)]

    return replace(rules, num_inputs=total, jvp=jvp, bprop=own_bprop and bprop)
