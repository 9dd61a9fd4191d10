"""The options of `gk.scan`, and their checks."""

import operator
from dataclasses import dataclass
from typing import Literal, SupportsIndex, cast, get_args

import jax
import jax.numpy as jnp
from jax import Array, export
from jax.tree_util import keystr
from jax.typing import ArrayLike

from gradkit._core import PyTree, Value
from gradkit.recurrence._schedule import Method


def positive_integer(name: str, value: object, expected: str = "an integer") -> int:
    """`value` as a Python integer of at least 1."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be known when tracing. Make it static in the enclosing jit.")
    try:
        number = operator.index(cast(SupportsIndex, value))
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be {expected}, but is {value!r}.")
    if number < 1:
        raise ValueError(f"{name} must be at least 1, but is {number}.")
    return number


@dataclass(frozen=True)
class Last:
    """A value for `truncate` in `gk.scan` that differentiates only the last `rho` steps.

    The outputs of earlier steps are constants, and so is the carry that those steps leave. With a
    mask, the last `rho` real steps of each row are differentiated.

    Attributes:
        rho: The number of steps, at least 1. It cannot be traced.
    """

    rho: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "rho", positive_integer("Last's rho", self.rho))


@dataclass(frozen=True)
class Sliding:
    """A value for `truncate` in `gk.scan` that backpropagates through overlapping windows.

    The outputs are taken in groups of `k1`. The gradient of a group goes back through the `k2`
    steps that end with it. This is BPTT(k2; k1) of Williams and Peng (1990). The final carry
    belongs to the last group. Each window runs separately, so the time grows by a factor k2 / k1.

    Attributes:
        k1: The number of outputs in a group, at least 1. It cannot be traced.
        k2: The number of steps in a window, at least `k1`. It cannot be traced.
    """

    k1: int
    k2: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "k1", positive_integer("Sliding's k1", self.k1))
        object.__setattr__(self, "k2", positive_integer("Sliding's k2", self.k2))
        if self.k2 < self.k1:
            raise ValueError(
                f"Sliding's k2 must be at least k1, but k2 is {self.k2} and k1 is {self.k1}: "
                "the window has to hold the outputs that it serves."
            )


@dataclass(frozen=True)
class Snapshots:
    """A value for `checkpoint` that stores at most `n` carries, however long the loop is.

    The backward pass recomputes the other carries from those, in the order that needs the fewest
    steps, which is known as binomial checkpointing or Revolve. The gradient is exact. With 16
    snapshots, a step runs on average 3 more times in a loop of 1,000 steps, and 8 more times in
    one of a million.

    Attributes:
        n: The number of carries, at least 1. The first carry is one of them. It cannot be traced.
    """

    n: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", positive_integer("Snapshots' n", self.n))


Truncate = int | Last | Sliding | None
Checkpoint = int | Literal["auto"] | Snapshots | None


def checked_truncate(truncate: object) -> Truncate:
    """`truncate`, with any kind of integer as a Python one."""
    if truncate is None or isinstance(truncate, (Last, Sliding)):
        return truncate
    return positive_integer("truncate", truncate, "an integer, gk.Last(rho) or gk.Sliding(k1, k2)")


def checked_checkpoint(checkpoint: object) -> Checkpoint:
    """`checkpoint`, with any kind of integer as a Python one."""
    expected = "a number of steps, 'auto' or gk.Snapshots(n)"
    if isinstance(checkpoint, Snapshots):
        return checkpoint
    if isinstance(checkpoint, str) and checkpoint != "auto":
        raise ValueError(f"checkpoint must be {expected}, but is {checkpoint!r}.")
    if checkpoint is None or isinstance(checkpoint, str):
        return "auto" if checkpoint else None
    return positive_integer("checkpoint", checkpoint, expected)


def checked_method(method: object) -> Method:
    """`method`, if it is one of the ways to run a loop."""
    if not isinstance(method, str) or method not in get_args(Method):
        names = '"auto", "sequential", "kernel", "parallel" or "newton"'
        raise ValueError(f"method must be {names}, but is {method!r}.")
    return cast(Method, str(method))


def count_steps(xs: PyTree, length: int | None) -> int:
    """The leading size that all leaves of `xs`, and `length`, agree on."""
    sizes: dict[str, Value] = {}  # an integer, or a symbolic dimension
    if length is not None:
        sizes["length"] = length if export.is_symbolic_dim(length) else operator.index(length)
    for path, leaf in jax.tree.leaves_with_path(xs):
        if not jnp.ndim(leaf):
            raise ValueError(f"xs{keystr(path)} is a scalar, but needs a leading axis of steps.")
        sizes[f"xs{keystr(path)}"] = jnp.shape(leaf)[0]
    if not sizes:
        raise ValueError("The number of steps is unknown: xs holds no array, and length is None.")
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{size} from {name}" for name, size in sizes.items())
        raise ValueError(f"The number of steps is in doubt: {listed}.")
    return next(iter(sizes.values()))


def check_concrete_length(option: str, length: int) -> None:
    """Refuses a symbolic number of steps for an `option` that cuts the sequence into pieces."""
    if export.is_symbolic_dim(length):
        raise ValueError(
            f"{option} needs a fixed number of steps, but the number is the symbolic dimension "
            f"{length}. Export with a fixed length; the other dimensions may stay symbolic."
        )


def checked_flags(name: str, flags: ArrayLike | None, length: int) -> Array | None:
    """`mask` or `reset` as a boolean array of shape (T,) or (T, B)."""
    if flags is None:
        return None
    flags = jnp.asarray(flags)
    if flags.dtype != bool:
        raise TypeError(
            f"{name} must be boolean, but has dtype {flags.dtype}. Compare it, as in {name} != 0."
        )
    if flags.ndim not in (1, 2) or flags.shape[0] != length:
        raise ValueError(
            f"{name} must have shape ({length},) or ({length}, batch), with time first, "
            f"but has shape {flags.shape}."
        )
    return flags


def checked_scales(scales: ArrayLike | None, length: int) -> Array | None:
    """`param_scales` as a real array of shape (T,)."""
    if scales is None:
        return None
    scales = jnp.asarray(scales)
    if jnp.iscomplexobj(scales):
        raise TypeError(f"param_scales must be real, but has dtype {scales.dtype}.")
    if scales.shape != (length,):
        raise ValueError(
            f"param_scales must have shape ({length},), one per step, but has shape {scales.shape}."
        )
    return scales
