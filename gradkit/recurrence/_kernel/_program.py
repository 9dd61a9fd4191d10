"""Build the program for a stage: its step, with the statements that bring values in and out."""

from collections.abc import Hashable, Mapping, Sequence

from jax.extend.core import JaxprEqn, Var

from gradkit._jaxpr import Atom, aval_of
from gradkit.recurrence._kernel._ir import Access, Program, Role, Tensor
from gradkit.recurrence._kernel._lower import Lowerer, Planes, plane_dtype, require_entries
from gradkit.recurrence._kernel._tape import Tape, View


def stage_program(
    eqns: Sequence[JaxprEqn],
    carry: Sequence[tuple[Var, Atom]],
    inputs: Mapping[Role, Sequence[Var]],
    outputs: Mapping[Role, Sequence[Atom]],
) -> Program:
    """The program that runs `eqns` at each step. It raises `UnsupportedError` if there is none.

    Args:
        eqns: The step.
        carry: For each carry, its variable and its next value. The key of its tensors is its place.
        inputs: The other variables that the step reads. Each is the key of its tensor.
        outputs: The values that the step stacks. The key of each one's tensor is its place.
    """
    before, step, after = Tape(), Tape(), Tape()
    env = {var: _outside(var, role, var) for role, group in inputs.items() for var in group}
    for place, (var, _) in enumerate(carry):
        first, last = (_outside(var, role, place) for role in (Role.FIRST, Role.LAST))
        env[var] = tuple(View.of(Tensor(x.shape, x.dtype, Role.STATE)) for x in first)
        _write(before, env[var], first)
        _write(after, last, env[var])
    lowerer = Lowerer(step)
    lowerer.run(eqns, env)
    for role, atoms in outputs.items():
        for place, (atom, value) in enumerate(zip(atoms, lowerer.read(env, atoms), strict=True)):
            _write(step, _outside(atom, role, place), value)
    # A carry may become another, as in a swap, so those values are set aside before any is written.
    values = lowerer.read(env, [new for _, new in carry])
    values = [tuple(step.copy(x) if _is_state(x) else x for x in planes) for planes in values]
    for (var, _), value in zip(carry, values, strict=True):
        _write(step, env[var], value)
    program = Program(before.statements, step.statements, after.statements)
    written = (statement.out.tensor for statement in program.statements())
    return program.needed_for(tensor for tensor in written if not tensor.is_private)


def _outside(atom: Atom, role: Role, key: Hashable) -> Planes:
    """The planes of an operand or a result. Those of a complex one are interleaved."""
    aval = aval_of(atom)
    dtype = plane_dtype(aval)
    require_entries(aval)
    if dtype == aval.dtype:
        return (View.of(Tensor(aval.shape, dtype, role, key)),)
    both = View.of(Tensor((*aval.shape, 2), dtype, role, key))
    return both.at(aval.ndim, 0), both.at(aval.ndim, 1)


def _write(tape: Tape, targets: Planes, values: Planes) -> None:
    for target, value in zip(targets, values, strict=True):
        tape.write(target, value)


def _is_state(value: View) -> bool:
    return isinstance(value.source, Access) and value.source.tensor.role is Role.STATE
