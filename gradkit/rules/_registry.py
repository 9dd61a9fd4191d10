"""The table of ops by name."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradkit.rules._op import Op

# Held for built-in ops, so that a new one can never clash with a user's.
_RESERVED_PREFIXES = ("analog.", "external.", "gradkit.", "nn.", "sparse.", "surrogate.")
_RESERVED_NAMES = frozenset(
    {
        "MakeSparseTensor",
        "SparseTensorGetDenseShape",
        "SparseTensorGetIndices",
        "SparseTensorGetValues",
        "SparseToDense",
    }
)

_ops: dict[str, "Op"] = {}
_origins: dict[str, str] = {}


def registry() -> Mapping[str, "Op"]:
    """A read-only, live mapping from name to op, for the built-in ops and yours.

    Example:
        >>> gk.registry()["nn.relu"] is gk.nn.relu
        True
    """
    return MappingProxyType(_ops)


def is_builtin(origin: str) -> bool:
    """Whether a function with this module and qualified name belongs to gradkit."""
    return origin.startswith("gradkit.")


def register(new: "Op", origin: str) -> "Op | None":
    """Enters an op whose function is defined at `origin`. Returns the op that it replaces."""
    name = new.name
    if (name in _RESERVED_NAMES or name.startswith(_RESERVED_PREFIXES)) and not is_builtin(origin):
        raise ValueError(
            f"The op name {name!r} is reserved for gradkit's built-in ops. Choose another with "
            "@gk.op(name=...), or get a variant of a built-in op from its with_bprop."
        )
    if _origins.setdefault(name, origin) != origin:
        raise ValueError(
            f"An op named {name!r} is already registered by {_origins[name]}, so {origin} cannot "
            "have that name. Choose another with @gk.op(name=...)."
        )
    old, _ops[name] = _ops.get(name), new
    return old
