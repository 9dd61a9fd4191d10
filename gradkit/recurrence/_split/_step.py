"""A loop's body as a graph, and what is known about the primitives in it."""

from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from gradkit._jaxpr import Atom, Graph, Loop, variables

# These only present the same numbers differently, so XLA folds them into their readers.
VIEWS = frozenset({"broadcast_in_dim", "iota", "reshape", "squeeze", "transpose"})

# Cheaper to compute again than to store and load. All are continuous in their float
# inputs, so a last bit that differs the second time cannot flip a branch.
CHEAP = VIEWS | frozenset(
    "abs add add_any concatenate conj convert_element_type copy div integer_pow logistic max min"
    " mul neg one_minus_square pad rev select_n slice split square stop_gradient sub tanh".split()
)

# Pure, and the same under `vmap` as one step at a time. Anything else stays in a loop.
_MOVABLE = CHEAP | frozenset(
    "acos acosh and argmax argmin asin asinh atan atan2 atanh cbrt ceil clamp complex cos cosh"
    " cummax cummin cumlogsumexp cumprod cumsum digamma dot_general dynamic_slice"
    " dynamic_update_slice eq erf erf_inv erfc exp exp2 expm1 floor gather ge gt imag is_finite le"
    " lgamma log log1p lt name ne nextafter not or pow real reduce_and reduce_max reduce_min"
    " reduce_or reduce_precision reduce_prod reduce_sum rem round rsqrt scatter-add"
    " shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt stack tan tile"
    " unstack xor bitcast_convert_type".split()
)
_RANDOM = frozenset("random_bits random_fold_in random_split random_unwrap random_wrap".split())


def is_movable(eqn: JaxprEqn) -> bool:
    """Whether `eqn` may run for many steps at once."""
    if eqn.primitive.name in _RANDOM:
        # Generators other than threefry give other numbers under `vmap`.
        return any(str(aval_of(atom).dtype) == "key<fry>" for atom in (*eqn.invars, *eqn.outvars))
    return eqn.primitive.name in _MOVABLE


def aval_of(atom: Atom) -> Any:
    """The shape and dtype of a variable or literal."""
    return atom.aval


def is_array(atom: Atom) -> bool:
    """False for references and tokens, which can be neither stacked nor reordered."""
    return isinstance(atom.aval, jax.core.ShapedArray)


class Step(Graph):
    """The graph of one step, with each input's role.

    Attributes:
        varying: Variables that can differ from step to step.
        fixed: The other variables, less the views: what to compute once, before the loop.
    """

    def __init__(self, loop: Loop, body: ClosedJaxpr) -> None:
        super().__init__(body)
        self.consts, self.carry, self.xs = loop.inputs(self.inputs)
        self.next_carry, self.ys = loop.outputs(self.outputs)
        self.varying = {*self.carry, *self.xs}
        self.fixed = {*self.consts, *self.constants}
        for eqn in self.eqns:
            stateful = eqn.effects or not all(map(is_array, eqn.outvars))
            if stateful or any(map(self.varies, eqn.invars)):
                self.varying.update(eqn.outvars)
            elif eqn.primitive.name not in VIEWS and not self.is_blank(eqn.outvars[0]):
                self.fixed.update(eqn.outvars)

    def varies(self, atom: Atom) -> bool:
        """Whether `atom` can differ from step to step."""
        return not isinstance(atom, Literal) and atom in self.varying

    def varying_inputs(self, eqn: JaxprEqn) -> list[Var]:
        """The operands of `eqn` that can differ from step to step."""
        return [var for var in variables(eqn.invars) if var in self.varying]

    def is_blank(self, atom: Atom) -> bool:
        """Whether `atom` is plainly all zeros."""
        while (eqn := self.producer(atom)) is not None:
            if eqn.primitive.name not in {"broadcast_in_dim", "convert_element_type", "pvary"}:
                return False
            atom = eqn.invars[0]
        return isinstance(atom, Literal) and not aval_of(atom).shape and bool(atom.val == 0)

    def environment(self, consts: list[Any]) -> dict[Var, Any]:
        """Values for the variables that no equation makes and no step changes."""
        return self.constants | dict(zip(self.consts, consts, strict=True))
