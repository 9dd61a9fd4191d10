"""`gk.op` and the ops that it makes."""

import copy
import functools
import inspect
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self, SupportsIndex, TypeVar, overload

import jax

from gradkit._jaxpr import is_tracing
from gradkit.rules._call import call
from gradkit.rules._closures import holds_tracer
from gradkit.rules._definition import Definition
from gradkit.rules._registry import is_builtin, is_reserved, register, registered

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Op:
    """A function with its own derivative rules.

    Make one with `gk.op`, give it a backward rule with `def_bprop`, and call it as you would call
    the function.
    """

    _is_copy = False

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.fn, updated=())
        self._definition = definition
        self._signature = inspect.signature(definition.fn)
        self._called = False

    @property
    def name(self) -> str:
        """The op's name in `gk.registry()` and in errors."""
        return self._definition.name

    @property
    def bprop(self) -> Callable[..., Any] | None:
        """The op's backward rule, or None if it has none yet."""
        return self._definition.bprop

    @property
    def surrogate(self) -> bool:
        """Whether the backward rule is something other than the true derivative."""
        return self._definition.surrogate

    @property
    def linear(self) -> bool:
        """Whether the op is declared to be linear in its inputs, with `gk.op(linear=True)`."""
        return self._definition.linear

    def __repr__(self) -> str:
        return f"<op {self.name}{self._signature}>"

    # `__reduce_ex__` is for pickle. Left to it, `copy` would hand back the op itself.
    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        vars(new).update(vars(self))
        return new

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        new = memo[id(self)] = object.__new__(type(self))
        vars(new).update(copy.deepcopy(vars(self), memo), _is_copy=True)
        return new

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles an op by its name where a module holds it, as a function is pickled."""
        if is_builtin(_origin(self._definition.fn)) and registry().get(self.name) is self:
            return _registered, (self.name,)
        name, module = getattr(self, "__qualname__", ""), self.__module__
        # cloudpickle sends whatever `__main__` holds by value, to processes that lack it.
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is self:
            return name
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _is_copy=True)
        # Another process may have pickled its own definition of an op that this one has too.
        own, local = self._definition, registry().get(self.name)
        if local and replace(own, owner=local._definition.owner) == local._definition:
            self._definition = local._definition

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"Op {self.name!r}: {error}.") from None
        bound.apply_defaults()
        inputs: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            kind = self._signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                inputs.update((f"{name}[{i}]", item) for i, item in enumerate(value))
            elif kind < inspect.Parameter.VAR_POSITIONAL:
                inputs[name] = value
        for name, value in bound.kwargs.items():
            if holds_tracer(value, depth=0):
                choice = "" if is_reserved(self.name) else "positional, or "
                raise TypeError(
                    f"Op {self.name!r}: the keyword-only argument {name} is a static attribute, "
                    f"but got a traced value. Make it {choice}static in the enclosing jit."
                )
        if "saved" in bound.kwargs and self._definition.forward is not None:
            raise TypeError(
                f"Op {self.name!r} has a def_forward, so its rules get the keyword saved from "
                "that. Give the attribute saved another name."
            )
        if self._definition.check is not None:
            self._definition.check(*bound.args)
        self._called = True
        return call(self._definition, inputs, bound.kwargs)

    @overload
    def def_bprop(self, rule: Rule, *, surrogate: bool = False) -> Rule: ...
    @overload
    def def_bprop(self, *, surrogate: bool = False) -> Callable[[Rule], Rule]: ...
    def def_bprop(self, rule: Any = None, *, surrogate: bool = False) -> Any:
        """Sets the backward rule. Use it as a decorator, bare or with `surrogate`.

        Args:
            rule: Called as `rule(*inputs, out, dout, **attributes)`. Returns a tuple with one
                entry per input, shaped like it; None means zero, at any depth. If the op has a
                `def_forward`, a rule with the keyword `saved` also gets what that saved.
            surrogate: True if the rule is not the function's true derivative.

        Returns:
            `rule`, unchanged.
        """
        if rule is None:
            return functools.partial(self.def_bprop, surrogate=surrogate)
        if surrogate and self.linear:
            raise ValueError(
                f"Op {self.name!r} has linear=True, so its bprop is its transpose, and cannot be a "
                "surrogate. Its with_bprop returns a new op that may have one."
            )
        self._redefine(bprop=_checked(rule, "def_bprop"), surrogate=bool(surrogate))
        return rule

    def def_jvp(self, rule: Rule) -> Rule:
        """Sets the forward rule, for `jax.jvp` and `jax.jacfwd`. Reverse mode keeps the bprop.

        Args:
            rule: Called as `rule(inputs, tangents, out, **attributes)`, with one entry per
                input in the first two. Returns the tangent of `out`. It may take `saved`, as the
                backward rule may.

        Returns:
            `rule`, unchanged.
        """
        self._redefine(jvp=_checked(rule, "def_jvp"))
        return rule

    def def_forward(self, rule: Rule) -> Rule:
        """Sets the function that runs in place of the op's own when a derivative is wanted.

        It saves values from the forward pass for the rules. Only the inputs, results and saved
        values that the rules read are stored. A second derivative differentiates the saved values
        too, by the op's rules where they are computed from `out`, and by JAX's elsewhere.

        Args:
            rule: Called as `rule(*inputs, **attributes)`. Returns `(out, saved)`, where `out` is
                the function's result and `saved` is any pytree of arrays.

        Returns:
            `rule`, unchanged.

        Example:
            >>> @gk.op
            ... def ramp(x):
            ...     return jnp.maximum(x, 0)
            >>> @ramp.def_forward
            ... def ramp_forward(x):
            ...     return jnp.maximum(x, 0), x > 0
            >>> @ramp.def_bprop
            ... def ramp_bprop(x, out, dout, *, saved):
            ...     return (jnp.where(saved, dout, 0),)
            >>> print(jax.grad(ramp)(2.0))
            1.0
        """
        if self.linear:
            raise ValueError(
                f"Op {self.name!r} has linear=True, so its bprop also runs without a forward pass, "
                "and cannot be given saved values."
            )
        self._redefine(forward=_checked(rule, "def_forward"))
        return rule

    def with_bprop(self, rule: Callable[..., Any], *, surrogate: bool = True) -> "Op":
        """Returns a new op with the same function and another backward rule.

        The new op has no forward rule and is not registered. The original is unchanged. If it
        has a `def_forward`, the new rule may take `saved`.

        Args:
            rule: The backward rule, in the form that `def_bprop` takes.
            surrogate: False if the rule is the function's true derivative.

        Example:
            >>> def leak(x, out, dout):
            ...     return (jnp.where(x > 0, dout, dout / 2),)
            >>> leaky = gk.nn.relu.with_bprop(leak)
            >>> print(leaky(-2.0), jax.grad(leaky)(-2.0), jax.grad(gk.nn.relu)(-2.0))
            0.0 0.5 0.0
        """
        definition = self._definition.with_bprop(_checked(rule, "with_bprop"), bool(surrogate))
        return Op(replace(definition, owner=uuid.uuid4()))

    def _redefine(self, **changes: Any) -> None:
        old = self._definition
        builtin = is_builtin(_origin(old.fn)) and registry().get(self.name) is self
        if builtin and not is_builtin(_origin(next(filter(callable, changes.values())))):
            raise ValueError(
                f"The rules of the built-in op {self.name!r} cannot be changed in place, since "
                "other code relies on them. Use its with_bprop, which returns a new op whose "
                "rules you may set."
            )
        if self._is_copy:  # with rules of its own, it is another op
            changes["owner"], self._is_copy = uuid.uuid4(), False
        self._definition = replace(old, **changes)
        self._forget_traces()

    def _forget_traces(self) -> None:
        """Makes jitted functions that hold this op's rules trace again."""
        # An op defined inside a traced function is defined anew by each trace. Clearing then
        # would have two such functions compile each other again forever.
        if self._called and not is_tracing():
            jax.clear_caches()
            self._called = False


@overload
def op(fn: Callable[..., Any], *, name: str | None = None, linear: bool = False) -> Op: ...
@overload
def op(*, name: str | None = None, linear: bool = False) -> Callable[[Callable[..., Any]], Op]: ...
def op(fn: Any = None, *, name: str | None = None, linear: bool = False) -> Any:
    """Makes a function an op: JAX differentiates it by the rules that you give it.

    Args:
        fn: Its positional arguments are arrays or pytrees, which may be whole models with
            functions and strings in them. Its keyword-only arguments are static attributes, which
            the rules receive too.
        name: The name in `gk.registry()`; by default the function's own. Defining the same
            function again replaces the entry. Any other clash is an error.
        linear: Declares that `fn` is linear in all its floating-point inputs together. The op is
            then its own forward rule and its bprop is its transpose, so it can be the operator of
            a linear solver, or be applied to tangents in a `jax.custom_jvp` rule.

    Example:
        >>> @gk.op
        ... def binarize(x, *, threshold=0.0):
        ...     return jnp.where(x > threshold, 1.0, -1.0)
        >>> @binarize.def_bprop(surrogate=True)
        ... def binarize_bprop(x, out, dout, *, threshold):
        ...     return (dout * (jnp.abs(x - threshold) <= 1),)
        >>> print(jax.grad(lambda x: binarize(x).sum())(jnp.array([-2.0, 0.5])))
        [0. 1.]
    """
    if fn is None:
        return functools.partial(op, name=name, linear=linear)
    if not callable(fn):
        raise TypeError(f"gk.op takes a function, but got {fn!r}. Name it with gk.op(name=...).")
    name = getattr(fn, "__name__", None) if name is None else name
    if not isinstance(name, str) or not name:
        raise TypeError(f"The op made from {fn!r} needs a name: use gk.op(fn, name='...').")
    new = Op(Definition(name, fn, linear=bool(linear)))
    if (old := register(name, new, _origin(fn))) is not None:
        old._forget_traces()
    return new


def registry() -> Mapping[str, Op]:
    """Returns a read-only mapping from name to op, for the built-in ops and yours.

    The mapping is live: an op that is defined later appears in it.

    Example:
        >>> gk.registry()["nn.relu"] is gk.nn.relu
        True
    """
    return registered()


def checked_by(check: Callable[..., None]) -> Callable[[Op], Op]:
    """Has a built-in op show `check` its inputs before they are converted or traced."""

    def decorate(target: Op) -> Op:
        target._definition = replace(target._definition, check=check)
        return target

    return decorate


def transposes_jvp(target: Op) -> Op:
    """Has reverse mode transpose a built-in op's jvp, which sees None for a zero tangent.

    Unlike running the bprop, that computes no gradient that is not asked for, and under `vmap`
    none for each member of the batch.
    """
    target._definition = replace(target._definition, transposes_jvp=True)
    return target


def with_jvp(target: Op, rule: Callable[..., Any]) -> Op:
    """An unregistered twin of a built-in op, with a forward rule."""
    return Op(replace(target._definition, jvp=rule))


def _registered(name: str) -> Op:
    """A built-in op. Pickles name this function."""
    return registry()[name]


def _origin(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return f"{getattr(fn, '__module__', None)}.{getattr(fn, '__qualname__', type(fn).__qualname__)}"


def _checked(rule: Any, method: str) -> Any:
    if not callable(rule):
        raise TypeError(f"{method} takes a function, but got {rule!r}.")
    return rule
