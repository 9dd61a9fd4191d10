"""Change or drop equations at any depth, without tracing the program again.

This reaches into any equation that holds its programs as parameters, `shard_map` included, and it
keeps calls as they are. It suits only changes that leave every type as it was.
"""

from collections.abc import Callable
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from gradkit._jaxpr._compat import kinds
from gradkit._jaxpr._compat.conventions import is_observable
from gradkit._jaxpr._control_flow import bodies
from gradkit._jaxpr._graph import variables
from gradkit._jaxpr._partial import pruned

# Gives the equation to put in the place of one, or None to drop it.
Edit = Callable[[JaxprEqn], JaxprEqn | None]


def edited(
    program: ClosedJaxpr, edit: Edit, enters: Callable[[JaxprEqn], bool] = lambda _: True
) -> ClosedJaxpr:
    """The program with `edit` applied to each equation, after those inside it.

    An equation for which `enters` is False is left whole. What does not change is not copied, so
    JAX's caches still know it.
    """
    done: dict[int, Any] = {}

    def in_value(value: Any) -> Any:
        if isinstance(value, (ClosedJaxpr, Jaxpr)):
            if id(value) not in done:
                done[id(value)] = in_program(value)
            return done[id(value)]
        if not isinstance(value, tuple):
            return value
        items = list(map(in_value, value))
        return value if _same(items, value) else getattr(value, "_make", tuple)(items)

    def in_program(old: Any) -> Any:
        jaxpr = getattr(old, "jaxpr", old)
        eqns = [new for new in map(in_equation, jaxpr.eqns) if new is not None]
        if _same(eqns, jaxpr.eqns):
            return old
        new = jaxpr.replace(eqns=eqns, effects=_remaining(jaxpr.effects, eqns))
        return new if jaxpr is old else old.replace(jaxpr=new)

    def in_equation(eqn: JaxprEqn) -> JaxprEqn | None:
        if not enters(eqn):
            return eqn
        params = {name: in_value(value) for name, value in eqn.params.items()}
        if not _same(params.values(), eqn.params.values()):
            eqn = eqn.replace(params=params)
            eqn = eqn.replace(effects=_remaining(eqn.effects, bodies(eqn)))
        return edit(eqn)

    return in_value(program)


def _same(new: Any, old: Any) -> bool:
    return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))


def _remaining(effects: Any, parts: Any) -> Any:
    """`effects`, less those of the callbacks that none of `parts` calls any longer."""
    left = {effect for part in parts for effect in part.effects}
    return frozenset(each for each in effects if each in left or not is_observable(each))


def has_side_effects(program: ClosedJaxpr) -> bool:
    """Whether a program prints, or calls the host for its effect."""
    return any(map(is_observable, program.effects))


def without_side_effects(program: ClosedJaxpr) -> ClosedJaxpr:
    """The program less the prints and other callbacks whose results it does not use."""
    if not has_side_effects(program):
        return program

    def silenced(eqn: JaxprEqn) -> JaxprEqn | None:
        if eqn not in kinds.CALLBACKS or not eqn.effects:
            return eqn
        return None if not used.intersection(eqn.outvars) else eqn

    used = _variables_read(program)
    return pruned(edited(program, silenced))


def _variables_read(program: ClosedJaxpr) -> set[object]:
    eqns = program.jaxpr.eqns
    atoms = [*program.jaxpr.outvars, *(atom for eqn in eqns for atom in eqn.invars)]
    inner = (_variables_read(body) for eqn in eqns for body in bodies(eqn))
    return set[object](variables(atoms)).union(*inner)
