"""Where to keep snapshots, so that a loop is reversed with the least recomputation.

This is binomial checkpointing, also known as Revolve. With s snapshots, and no step recomputed more
than r times, the longest loop that can be reversed has reach(s, r) = C(s + r, s) steps. The best
place for the second snapshot leaves reach(s, r - 1) steps or fewer before it, and reach(s - 1, r)
or fewer after it. Both parts are then reversed in the same way, the later one first.

That needs the length. A while loop's is known only once it has run, so its forward sweep keeps the
snapshots such that the stretch after the j-th has at most reach(n - j, r) steps. When it needs a
new one, it gives up the latest whose loss keeps that true, and raises r if there is none.

Everything here is computed as the program runs, so the program does not grow with the length.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LONGEST = np.iinfo(np.int32).max
# Only two snapshots and more than half a million steps need a larger r. The schedule is then valid
# but not the best.
_MOST_REPEATS = 1024


class Schedule(NamedTuple):
    """Which carries are stored.

    Attributes:
        end: The number of steps that have run, and have not been undone.
        top: The index of the latest snapshot in `positions` and `slots`, or -1.
        positions: The step that each snapshot enters, in rising order.
        slots: The row of the stacks that holds each snapshot. Those after `top` are free.
    """

    end: Array
    top: Array
    positions: Array
    slots: Array

    @classmethod
    def empty(cls, snapshots: int) -> "Schedule":
        """The schedule before the first step."""
        slots = jnp.arange(snapshots, dtype=jnp.int32)
        return cls(jnp.int32(0), jnp.int32(-1), jnp.zeros_like(slots), slots)

    def until(self, end: Array) -> "Schedule":
        """The schedule for the steps before `end`. It may come from a `vmap` with longer rows."""
        taken = jnp.arange(len(self.slots), dtype=jnp.int32) <= self.top
        top = jnp.sum(taken & (self.positions < end), dtype=jnp.int32) - 1
        return self._replace(end=end, top=top)


def entry(array: Array, index: Array) -> Array:
    """`array[index]`, without the arithmetic that a negative index would need."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def with_entry(array: Array, index: Array, value: Array) -> Array:
    """`array.at[index].set(value)`, likewise."""
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def _reach(snapshots: int) -> np.ndarray:
    """The table of reach(s, r) for s up to `snapshots`, and as many r as any length needs."""
    repeats = range(1, _MOST_REPEATS if snapshots > 1 else 2)
    most = next((r for r in repeats if math.comb(snapshots + r, r) >= LONGEST), repeats[-1])
    table = np.ones((snapshots + 1, most + 1), np.int64)
    for s in range(1, snapshots + 1):
        table[s] = np.minimum(np.cumsum(table[s - 1]), LONGEST)
    return table.astype(np.int32)


def stride(steps: Array, free: Array, snapshots: int) -> Array:
    """How far to go from a snapshot to the next, when two or more `steps` are to be reversed.

    `free` counts the snapshots that those steps may use, the one that they start from included.
    """
    table = jnp.asarray(_reach(snapshots))
    own, fewer = entry(table, free), entry(table, free - 1)
    # The rows rise, so this is the lesser of reach(s, r - 1) and steps - reach(s - 1, r - 1).
    repeats = jnp.sum(own < steps, dtype=jnp.int32) - 1
    best = jnp.minimum(entry(own, repeats), steps - entry(fewer, repeats))
    return jnp.where(free == 1, steps - 1, best)


def place_offline(schedule: Schedule, length: int) -> tuple[Schedule, Array]:
    """Adds a snapshot at `schedule.end`, and gives the step at which the next one is due."""
    snapshots, top = len(schedule.slots), schedule.top + 1
    # The sweep runs the last step too, as if one more came after it.
    due = schedule.end + stride(length + 1 - schedule.end, snapshots - top, snapshots)
    positions = with_entry(schedule.positions, top, schedule.end)
    return schedule._replace(top=top, positions=positions), due


def place_online(schedule: Schedule, repeats: Array) -> tuple[Schedule, Array, Array]:
    """`place_offline` for an unknown length. Also takes and gives r, which starts at 0."""
    end, top, positions, slots = schedule
    snapshots = len(slots)
    if snapshots == 1:
        return schedule._replace(top=top + 1), jnp.int32(LONGEST), repeats
    full, index = top == snapshots - 1, jnp.arange(snapshots, dtype=jnp.int32)
    table = jnp.asarray(_reach(snapshots)[:1:-1].T)
    # Entry j is the length of the stretch after snapshot j, if snapshot j + 1 is given up.
    merged = jnp.append(positions[2:], end) - positions[:-1]
    repeats += jnp.int32(full & (merged > entry(table, repeats)).all())
    lost = jnp.where(merged <= entry(table, repeats), index[1:], 1).max()

    def closed_up(array: Array, last: Array) -> Array:
        return jnp.where(full & (index >= lost), jnp.append(array[1:], last), array)

    top = jnp.minimum(top + 1, snapshots - 1)
    positions = jnp.where(index == top, end, closed_up(positions, end))
    schedule = Schedule(end, top, positions, closed_up(slots, entry(slots, lost)))
    return schedule, end + 1 + repeats, repeats
