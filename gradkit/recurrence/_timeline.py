"""Convert between a step's number, in the order the steps run, and its position in an array."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradkit._core import Carry, PyTree
from gradkit.recurrence._loop import loop
from gradkit.recurrence._schedule import Method
from gradkit.recurrence._traced import Step


@dataclass(frozen=True)
class Timeline:
    """A stretch of steps, run in either direction."""

    length: int
    reverse: bool
    unroll: int | bool = 1
    split: bool = True
    method: Method = "auto"
    checked: bool = True  # whether a method that the loop cannot use is an error

    def of(self, length: int) -> "Timeline":
        """A stretch of another length, run in the same way."""
        return replace(self, length=length)

    def outer(self, count: int) -> "Timeline":
        """A loop over `count` stretches. The method is for the loops inside it."""
        return Timeline(count, self.reverse, split=self.split, method="sequential")

    def run(
        self, body: Step, carry: Carry, xs: PyTree, snapshots: int | None = None
    ) -> tuple[Carry, PyTree]:
        """Scans `body` over the stretch. Reverse mode stores every step, or only `snapshots`."""
        options = self.reverse, self.unroll, self.split, self.method, snapshots, self.checked
        return loop(body, carry, xs, self.length, *options)

    def order(self) -> Array:
        """The number of the step at each position, with shape (length,)."""
        positions = jnp.arange(self.length)
        return self.length - 1 - positions if self.reverse else positions

    def take(self, stacks: PyTree, first: Array | int, count: int) -> PyTree:
        """The rows of `count` steps from step `first`, which may be traced."""
        start = self.length - first - count if self.reverse else first
        if isinstance(start, int):
            return jax.tree.map(lambda x: lax.slice_in_dim(x, start, start + count), stacks)
        return jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, start, count, allow_negative_indices=False),
            stacks,
        )

    def join(self, *stacks: PyTree) -> PyTree:
        """Joins the rows of stretches that ran one after another."""
        ordered = stacks[::-1] if self.reverse else stacks
        return jax.tree.map(lambda *parts: lax.concatenate(parts, 0), *ordered)
