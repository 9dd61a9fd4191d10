"""A loop's step as a graph, and which of its equations may be moved or run again."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from gradkit._core import Leaves, is_inexact
from gradkit._jaxpr import Atom, Graph, Scan, aval_of, is_threefry_key, kinds, nested, variables


def holds_state(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is or holds an operation that gives another result each time it runs."""
    return any(path[-1] in kinds.STATEFUL for path in nested([eqn]))


def may_hold_state(eqn: JaxprEqn) -> bool:
    """Whether the result of `eqn` may depend on more than its operands, for all gradkit knows."""
    return any(path[-1] not in kinds.PURE for path in nested([eqn]))


def can_recompute(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is cheap and continuous.

    XLA may round an operand's last bit differently the second time. A cast that loses bits would
    turn that into a whole step of the narrower type.
    """
    if eqn not in kinds.CAST:
        return eqn in kinds.CHEAP
    old, new = (aval_of(atom).dtype for atom in (*eqn.invars, *eqn.outvars))
    if not jnp.issubdtype(old, jnp.inexact) or old == new:
        return True
    return jnp.issubdtype(new, jnp.inexact) and new.itemsize > old.itemsize


def is_plain_product(eqn: JaxprEqn) -> bool:
    """Whether a `dot_general` has floating-point operands, and leaves the algorithm to XLA."""
    precision = eqn.params["precision"]
    floating = all(is_inexact(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    return floating and (precision is None or isinstance(precision, tuple))


def is_movable(eqn: JaxprEqn) -> bool:
    """Whether `eqn` may run for many steps at once."""
    if eqn in kinds.RANDOM:
        # Generators other than threefry give other numbers under `vmap`.
        return any(is_threefry_key(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    return eqn in kinds.VECTORISABLE


def is_array(atom: Atom) -> bool:
    """False for references and tokens, which can be neither stacked nor reordered."""
    return isinstance(atom.aval, jax.core.ShapedArray)


class StepGraph(Graph):
    """The graph of one step, with each input's role.

    Equations that are `stateful` run at each step, even if none of their operands varies.

    Attributes:
        varying: Variables that can differ from step to step.
        invariant: The variables to compute once, before the loop. These are all the others, except
            for views and zeros, which cost nothing where they are used.
    """

    def __init__(
        self, loop: Scan, body: ClosedJaxpr, stateful: Callable[[JaxprEqn], bool] = may_hold_state
    ) -> None:
        super().__init__(body)
        self.consts, self.carry, self.xs = loop.inputs(self.inputs)
        self.next_carry, self.ys = loop.outputs(self.outputs)
        self.varying = {*self.carry, *self.xs}
        self.invariant = {*self.consts, *self.constants}
        for eqn in self.eqns:
            ordered = eqn.effects or not all(map(is_array, eqn.outvars))
            if ordered or any(map(self.varies, eqn.invars)) or stateful(eqn):
                self.varying.update(eqn.outvars)
            elif eqn not in kinds.VIEWS and not self.is_zeros(eqn.outvars[0]):
                self.invariant.update(eqn.outvars)

    def varies(self, atom: Atom) -> bool:
        """Whether `atom` can differ from step to step."""
        return not isinstance(atom, Literal) and atom in self.varying

    def varying_inputs(self, eqn: JaxprEqn) -> list[Var]:
        """The operands of `eqn` that can differ from step to step."""
        return [var for var in variables(eqn.invars) if var in self.varying]

    def weight_side(self, product: JaxprEqn) -> int:
        """Which operand of a product with a weight is that weight: 0 or 1."""
        return int(self.varies(product.invars[0]))

    def environment(self, consts: Leaves) -> dict[Var, Array]:
        """Values for the variables that no equation makes and no step changes."""
        return self.constants | dict(zip(self.consts, consts, strict=True))
