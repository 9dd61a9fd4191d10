"""The cost model of an accelerator, on which a small step takes as long as its kernel launches.

XLA fuses elementwise arithmetic across the steps of a chunk, which is a run of steps that are
unrolled, but it launches a kernel for each product, reduction or scatter. Times are microseconds.
The constants are round figures for an H100, and have not been fitted to any timing.
"""

import math
from collections.abc import Iterable, Sequence

from jax.extend.core import JaxprEqn

from gradkit._jaxpr import Atom, kinds, nbytes, nested
from gradkit.recurrence._schedule._cost import ALLOWANCE, operation_count
from gradkit.recurrence._schedule._step_graph import is_array

LAUNCH = 4.0
BYTES_PER_MICROSECOND = 2.5e6
_MULTIPLICATIONS_PER_MICROSECOND = 1e8
# The `unroll` of the `lax.scan` that a plan has to beat.
USUAL_CHUNK = 8
# In a block of so many steps, what is launched once per block hardly counts.
LONG_BLOCK = 256

_FUSED = kinds.CHEAP | kinds.DATA_MOVEMENT | kinds.ELEMENTWISE | kinds.GATHER | kinds.KEY_WRAPS
_FUSED_PER_KERNEL = 100
# With more equations than this in a chunk, its steps get no more than the usual unrolling.
_CHUNK_EQUATIONS, _LONGEST_CHUNK = 1200, 20
# A step with so many equations, or that takes so long, is not worth compiling several times.
_MOST_EQUATIONS, _SLOWEST = 2000, 1000


def needs_launch(eqn: JaxprEqn) -> bool:
    """Whether XLA gives `eqn` a kernel of its own, and does not fuse it with its neighbours."""
    return eqn not in _FUSED


def launches(eqns: Sequence[JaxprEqn]) -> float:
    """Roughly the launches that these equations add to a program."""
    own = sum(map(needs_launch, eqns))
    # Such a kernel also parts the arithmetic before it from the arithmetic after it.
    return 1.5 * own + (len(eqns) - own) / _FUSED_PER_KERNEL


def step_time(eqns: Sequence[JaxprEqn], stacks: int, chunk: int) -> float:
    """The time that launches take in one step of a loop that writes so many `stacks`."""
    return LAUNCH * (launches(eqns) + (stacks + 3) / chunk)


def chunk_size(eqns: Sequence[JaxprEqn], length: int, row_bytes: int, unroll: int) -> int:
    """How many of `length` steps to unroll, if each reads and writes `row_bytes` of stacks.

    The size divides `length` if possible, since steps that are left over lengthen the program.
    """
    inside = [path[-1] for path in nested(eqns)]
    # A loop of gradkit's in the step is unrolled itself, and may be a checkpoint's segment.
    nests = any(eqn in kinds.GRADKIT_SCAN | kinds.GRADKIT_WHILE for eqn in inside)
    if unroll != 1 or nests or len(inside) > _MOST_EQUATIONS or _busy_time(inside) > _SLOWEST:
        return min(unroll, length)
    if length < 2 * USUAL_CHUNK:
        return length
    room = min(_CHUNK_EQUATIONS // max(len(inside), 1), 2 * ALLOWANCE // max(row_bytes, 1))
    # XLA's time to compile anything else, such as a stencil, grows steeply with the chunk.
    longest = _LONGEST_CHUNK if all(eqn in kinds.ELEMENTWISE | kinds.VIEWS for eqn in inside) else 0
    most = min(max(min(room, longest), USUAL_CHUNK + 2), length // 2)
    sizes = range(USUAL_CHUNK, most + 1)
    return min(sizes, key=lambda size: math.ceil(length / size) * (1.5 if length % size else 1))


def known_bytes(atoms: Iterable[Atom]) -> int:
    """The size of these values, less those that are no arrays or have symbolic shapes."""
    return _known_sum(nbytes([atom]) for atom in atoms if is_array(atom))


def _known_sum(numbers: Iterable[object]) -> int:
    return sum(number for number in numbers if isinstance(number, int))


def _busy_time(eqns: Sequence[JaxprEqn]) -> float:
    """The time for the arithmetic of the products, and for the memory traffic of the rest."""
    products = _known_sum(operation_count(eqn) for eqn in eqns if eqn in kinds.DOT)
    unfused = (x for eqn in eqns if needs_launch(eqn) for x in (*eqn.invars, *eqn.outvars))
    traffic = known_bytes(unfused) / BYTES_PER_MICROSECOND
    return products / _MULTIPLICATIONS_PER_MICROSECOND + traffic
