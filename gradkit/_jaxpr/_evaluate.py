"""Trace a function to a program, and run a program one equation at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from gradkit._core import Aval, Leaves, PyTree, Value, merge, select, tree_like
from gradkit._jaxpr._compat.versions import bind_arguments

Atom = Var | Literal
# Gives the results of an equation on these operands.
Apply = Callable[[JaxprEqn, Leaves], Leaves]
# An equation, after those that it is nested in.
Path = tuple[JaxprEqn, ...]


def trace(fn: Callable[..., Leaves], avals: Iterable[Aval]) -> ClosedJaxpr:
    """Traces a function from arrays to a flat sequence of arrays."""
    # The wrapper keeps JAX from caching the trace: passes learn things as a side effect of it.
    return jax.make_jaxpr(lambda *args: list(fn(*args)))(*avals)


def traced_call(fn: Callable[[], PyTree]) -> tuple[ClosedJaxpr, Callable[[Leaves], PyTree]]:
    """The program of a call, and a function that builds its result from the program's outputs.

    The arguments are in `fn`'s closure, so whatever is not an array stays as it is.
    """
    seen: list[Any] = []

    def arrays() -> list[Value]:
        leaves = jax.tree.leaves(result := fn())
        flags = [isinstance(leaf, jax.Array) for leaf in leaves]
        seen[:] = jax.tree.map(lambda _: 0, result), flags, select(leaves, flags, False)
        return select(leaves, flags)

    program = trace(arrays, [])
    like, flags, others = seen
    return program, lambda outs: tree_like(like, merge(flags, outs, others))


def constants_as_inputs(program: ClosedJaxpr) -> ClosedJaxpr:
    """The same program, taking `program.consts` as its first inputs. They may be tracers."""
    count = len(program.consts)
    return trace(
        lambda *args: evaluate(program, args[count:], consts=args[:count]),
        [*map(jax.typeof, program.consts), *program.in_avals],
    )


@contextmanager
def located(eqn: JaxprEqn) -> Iterator[None]:
    """Gives what is traced here the source location and the scopes of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
        yield


def from_caller(eqn: JaxprEqn) -> JaxprEqn:
    """The equation, with the stack of the present call. Its own ends where its trace began."""
    stack = source_info_util.current().traceback
    return eqn.replace(source_info=eqn.source_info.replace(traceback=stack))


def bind(eqn: JaxprEqn, args: Leaves) -> list[Value]:
    """Applies an equation to new arguments, keeping the user's source location."""
    functions, params = bind_arguments(eqn)
    with located(eqn), eqn.ctx.manager:
        out = eqn.primitive.bind(*functions, *args, **params)
    return list(out) if eqn.primitive.multiple_results else [out]


def read(env: Mapping[Var, Value], atoms: Iterable[Atom]) -> list[Value]:
    """Looks up variables, and unwraps literals."""
    return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]


def run(eqns: Iterable[JaxprEqn], env: dict[Var, Value], apply: Apply) -> None:
    """Runs equations in order, adding their results to `env`."""
    for eqn in eqns:
        env.update(zip(eqn.outvars, apply(eqn, read(env, eqn.invars)), strict=True))


def evaluate(
    program: ClosedJaxpr, args: Leaves, apply: Apply = bind, consts: Sequence[Value] | None = None
) -> list[Value]:
    """Runs a program, handing each equation and its arguments to `apply`.

    It does not look inside the equations. A pass that must do so is an `Interpreter`.
    """
    jaxpr, consts = program.jaxpr, program.consts if consts is None else consts
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    run(jaxpr.eqns, env, apply)
    return read(env, jaxpr.outvars)
