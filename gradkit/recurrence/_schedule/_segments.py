"""Choose how many steps of a scan lie between two of the carries that `gk.Snapshots` may store.

Those steps are differentiated as one ordinary loop, which stores what it needs of each of them.
That costs memory, and is done only where it buys speed.
"""

from gradkit._jaxpr import Scan, inline, kinds, nbytes
from gradkit.recurrence._schedule import _cost
from gradkit.recurrence._schedule._backend import NAMED, Method
from gradkit.recurrence._schedule._step_graph import StepGraph

_LONGEST = 32
# Steps that fit in this many bytes together take less time than the schedule spends on each.
_SMALL = 2**16


def segment_length(loop: Scan, target: _cost.Target, method: Method) -> int:
    """The number of steps in a segment, whatever the loop's length. It is a power of two."""
    step, model = StepGraph(loop, inline(loop.body, keep_rules=False)), target.model
    made = (var for eqn in step.eqns if eqn not in kinds.VIEWS for var in eqn.outvars)
    per_step = nbytes(filter(step.varies, [*step.carry, *made]))
    if not isinstance(per_step, int) or any(eqn in kinds.LOOPS for eqn in step.eqns):
        return 1  # the size is symbolic, or an inner loop stores more than can be seen here
    products = filter(None, (_cost.weight_product(step, eqn) for eqn in step.eqns))
    wishes = [model.full_rows // product.rows for product in products if model.gains(product)]
    for_splitting = min(max(wishes, default=1), _cost.ALLOWANCE // max(per_step, 1))
    if method in NAMED:
        for_splitting = max(2, _cost.ALLOWANCE // max(per_step, 1))
    length = min(max(1, for_splitting, _SMALL // max(per_step, 1)), _LONGEST)
    return 1 << (length.bit_length() - 1)
