"""Add one step's cotangent to a sum over steps, touching only the entries that the step read.

The cotangent of `xs[i]` comes as an array of xs's size that is zero elsewhere. Adding that at each
step would take time quadratic in the length.
"""

from jax import Array, lax
from jax.extend.core import Var

from gradkit._core import Value
from gradkit._jaxpr import Atom, Graph, aval_of, bind, kinds
from gradkit.recurrence._schedule._accumulators import SCATTERS, widen


def add_in_place(graph: Graph, env: dict[Var, Value], total: Array, term: Atom) -> Array:
    """`total` plus the value of `term`, which may be of a narrower float. `env` gains entries."""

    def value(atom: Atom) -> Array:
        (x,) = graph.compute([atom], env)
        return x if aval_of(atom).dtype == total.dtype else widen(x)

    pending = [term]
    while pending:
        atom = pending.pop()
        eqn = graph.producer(atom)
        if eqn is None or len(graph.readers[eqn.outvars[0]]) > 1:
            total = total + value(atom)
        elif eqn in kinds.ADDS and all(aval_of(x).shape == total.shape for x in eqn.invars):
            pending += eqn.invars
        elif eqn not in SCATTERS or not graph.is_zeros(eqn.invars[0]):
            total = total + value(atom)
        elif eqn in kinds.DYNAMIC_UPDATE_SLICE:
            update, corner = value(eqn.invars[1]), graph.compute(eqn.invars[2:], env)
            rows = lax.dynamic_slice(total, corner, update.shape, allow_negative_indices=False)
            (total,) = bind(eqn, [total, rows + update, *corner])
        elif aval_of(atom).dtype == total.dtype:
            (total,) = bind(eqn, [total, *graph.compute(eqn.invars[1:], env)])
        else:
            (indices,), params = graph.compute(eqn.invars[1:2], env), eqn.params
            numbers, mode = params["dimension_numbers"], params["mode"]
            total = lax.scatter_add(total, indices, value(eqn.invars[2]), numbers, mode=mode)
    return total
