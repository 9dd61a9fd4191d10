"""The back end that runs a stage as a loop in XLA. It can run any stage, on any platform.

`_stage` is the loop, and `_chunks` is its form for accelerators. On a CPU, `_weights` lays the
weights out so that the loop's products are faster, and `_pieces` reads a cell's gates so that XLA
vectorises them. `_block_products` runs the products that have left the loop. `_kernels` calls the
native kernels for both kinds of product.
"""

from gradkit.recurrence._backends.xla._block_products import BlockProducts
from gradkit.recurrence._backends.xla._stage import XlaBackend

__all__ = ["BlockProducts", "XlaBackend"]
