"""The cost model: what is worth moving out of a loop, and how many steps to run at once.

A product with a few rows is limited by the time to read its weight, and not by arithmetic. Running
it for a block of steps reads the weight once for all of them, but its operands must be stacked.
"""

import math
from dataclasses import dataclass
from typing import Self

from jax.extend.core import JaxprEqn

from gradkit._jaxpr import Lowering, aval_of, kinds
from gradkit.recurrence._schedule._step_graph import StepGraph

# The bytes that splitting may always use.
ALLOWANCE = 12 * 2**20
# Without gradients, a block that memory limits to fewer steps than this gains nothing.
LEAST_BLOCK = 4


@dataclass(frozen=True)
class Product:
    """The sizes of a step's product with a weight, or of one that adds to a weight's gradient.

    Attributes:
        weight: The number of entries in the weight, all of which each step reads or writes.
        rows: How many times one step uses each entry.
        stacked: The extra entries that each step stores and loads again if the product moves.
    """

    weight: int
    rows: int
    stacked: int = 0


@dataclass(frozen=True)
class CostModel:
    """The thresholds for moving a product out of a loop, on one kind of machine.

    Attributes:
        least_weight: The number of entries in the smallest weight that repays moving its product.
        full_rows: The number of rows at which a product runs at the machine's full rate.
        stacking_cost: What stacking an entry costs, relative to reading an entry of a weight.
    """

    least_weight: int
    full_rows: int
    stacking_cost: float = 0

    def gains(self, product: Product) -> bool:
        """Whether `product` is faster for many steps at once."""
        return self.objection(product) is None

    def objection(self, product: Product) -> str | None:
        """The reason that moving `product` gains nothing, or None."""
        if product.weight < max(self.least_weight, self.stacking_cost * product.stacked):
            return "its weight is too small to repay stacking its operands"
        if not 0 < product.rows <= self.full_rows // 2:
            return "it has enough rows to run at full speed"
        return None


CPU = CostModel(least_weight=2048, full_rows=512, stacking_cost=3)
# Here each product costs a kernel launch however small it is, and large ones need more rows.
ACCELERATOR = CostModel(least_weight=1, full_rows=8192)


# For each of JAX's names for a platform, the kind of machine.
PLATFORMS = {"cpu": "cpu", "gpu": "gpu", "cuda": "gpu", "rocm": "gpu", "tpu": "tpu"}


@dataclass(frozen=True)
class Target:
    """Where a program will run.

    Attributes:
        platform: "cpu", "gpu" or "tpu". None stands for any other, or for several accelerators.
        partitioned: Whether XLA may spread the program over several devices. It cannot shard a
            call to a kernel, and would gather the batch for it.
        exported: Whether the program is for `jax.export`, and so must run without gradkit.
    """

    platform: str | None
    partitioned: bool = False
    exported: bool = False

    @classmethod
    def of(cls, lowering: Lowering) -> Self:
        """The target of a program that is being lowered."""
        machines = set(map(PLATFORMS.get, lowering.platforms))
        platform = machines.pop() if len(machines) == 1 else None
        return cls(platform, lowering.partitioned, lowering.for_export)

    @property
    def is_local_cpu(self) -> bool:
        """Whether the program runs on one CPU device of this process, and so may call kernels."""
        return self.platform == "cpu" and not self.partitioned and not self.exported

    @property
    def model(self) -> CostModel:
        """The thresholds for this platform."""
        return CPU if self.platform == "cpu" else ACCELERATOR


def operation_count(eqn: JaxprEqn) -> int:
    """Roughly the work of `eqn`: a product's multiplications, or else its result's entries."""
    entries = sum(aval_of(var).size for var in eqn.outvars)
    if eqn not in kinds.DOT:
        return entries
    return entries * _depth(eqn)


def _depth(product: JaxprEqn) -> int:
    """The number of terms in each entry of a `dot_general`."""
    (contracted, _), _ = product.params["dimension_numbers"]
    return math.prod(aval_of(product.invars[0]).shape[axis] for axis in contracted)


def weight_product(step: StepGraph, eqn: JaxprEqn) -> Product | None:
    """The sizes of a `dot_general` of a varying value with a weight. None for other equations."""
    if eqn not in kinds.DOT or sum(map(step.varies, eqn.invars)) != 1:
        return None
    side = int(step.varies(eqn.invars[1]))
    contracted, batch = eqn.params["dimension_numbers"]
    shape = aval_of(eqn.invars[side]).shape
    rows = math.prod(
        n for axis, n in enumerate(shape) if axis not in (*contracted[side], *batch[side])
    )
    return Product(
        aval_of(eqn.invars[1 - side]).size, rows, math.prod(shape) + aval_of(eqn.outvars[0]).size
    )


def accumulated_product(eqn: JaxprEqn) -> Product:
    """The sizes of a product or scatter whose result is added to an accumulator."""
    weight = aval_of(eqn.outvars[0]).size
    if eqn in kinds.DOT:
        return Product(weight, _depth(eqn))
    update = eqn.invars[2 if eqn in kinds.SCATTER_ADD else 1]
    # Scattering an entry costs about what 1,000 rows of a product spend on one, and a pass over
    # the table what 16 rows do.
    return Product(weight, 16 + 1000 * aval_of(update).size // max(weight, 1))


def divisor_near(length: int, wanted: int, affordable: int) -> int:
    """A block size near `wanted` and at most `affordable`, which divides `length` if possible.

    Steps that are left over need a second copy of the program, which is slow to compile.
    """
    best = min(length, wanted, affordable)
    if best < 2:
        return 1
    near = range(max(2, (best + 1) // 2), min(length, 2 * wanted, affordable) + 1)
    divisors = [size for size in near if length % size == 0]
    # Failing that, the last block is nearly as long as the others, if those can spare some steps.
    even = -(-length // -(-length // best)) if best >= 2 * LEAST_BLOCK else best
    return min(divisors, key=lambda size: abs(math.log(size / best)), default=even)
