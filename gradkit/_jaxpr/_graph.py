"""A jaxpr seen as a graph: who makes and who reads each variable."""

from collections import defaultdict
from collections.abc import Container, Iterable

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from gradkit._core import Aval, Value
from gradkit._jaxpr._compat import kinds
from gradkit._jaxpr._evaluate import Apply, Atom, bind, read, run


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """The distinct variables among `atoms`, in order, without the literals."""
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal)))


def aval_of(atom: Atom) -> Aval:
    """The shape and dtype of a variable or literal."""
    return atom.aval


def nbytes(atoms: Iterable[Atom]) -> int:
    """The memory that these variables take together."""
    return sum(aval.size * aval.dtype.itemsize for aval in map(aval_of, atoms))


class Graph:
    """The live equations of a program, indexed both ways."""

    def __init__(self, program: ClosedJaxpr) -> None:
        jaxpr = program.jaxpr
        self.inputs: list[Var] = list(jaxpr.invars)
        self.outputs: list[Atom] = list(jaxpr.outvars)
        self.constants: dict[Var, Value] = dict(zip(jaxpr.constvars, program.consts, strict=True))
        self.effects = [eqn for eqn in jaxpr.eqns if eqn.effects]
        self._position = {eqn: i for i, eqn in enumerate(jaxpr.eqns)}
        self._producer = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self.eqns = self.needed(self.outputs, also=self.effects)
        self.readers: dict[Var, list[JaxprEqn]] = defaultdict(list)
        for eqn in self.eqns:
            for var in variables(eqn.invars):
                self.readers[var].append(eqn)

    def producer(self, atom: Atom) -> JaxprEqn | None:
        """The equation that makes `atom`; None for inputs, constants and literals."""
        return None if isinstance(atom, Literal) else self._producer.get(atom)

    def is_zeros(self, atom: Atom) -> bool:
        """Whether `atom` is a literal zero, perhaps broadcast or cast."""
        while (eqn := self.producer(atom)) is not None:
            if eqn not in kinds.KEEP_ZEROS:
                return False
            atom = eqn.invars[0]
        return isinstance(atom, Literal) and not aval_of(atom).shape and bool(atom.val == 0)

    def needed(
        self, roots: Iterable[Atom], given: Container[Var] = (), also: Iterable[JaxprEqn] = ()
    ) -> list[JaxprEqn]:
        """The equations that lead from `given` to `roots` and to `also`, in program order."""
        found = set(also)
        pending = variables([*roots, *(atom for eqn in found for atom in eqn.invars)])
        while pending:
            var = pending.pop()
            eqn = self._producer.get(var)
            if eqn is not None and eqn not in found and var not in given:
                found.add(eqn)
                pending += variables(eqn.invars)
        return sorted(found, key=self._position.__getitem__)

    def sources(
        self, roots: Iterable[Atom], given: Container[Var], also: Iterable[JaxprEqn] = ()
    ) -> list[Var]:
        """The members of `given` that computing `roots` and `also` reads."""
        roots = list(roots)
        reads = [atom for eqn in self.needed(roots, given, also) for atom in eqn.invars]
        return [var for var in variables([*reads, *roots]) if var in given]

    def compute(
        self,
        roots: Iterable[Atom],
        env: dict[Var, Value],
        apply: Apply = bind,
        also: Iterable[JaxprEqn] = (),
    ) -> list[Value]:
        """The values of `roots`. Runs only what `env` lacks, and adds that to `env`."""
        roots = list(roots)
        run(self.needed(roots, env, also), env, apply)
        return read(env, roots)
