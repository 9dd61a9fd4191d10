"""The table of ops by name."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, TypeVar

Entry = TypeVar("Entry")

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

_ops: dict[str, Any] = {}
_origins: dict[str, str] = {}


def registered() -> Mapping[str, Any]:
    """A read-only, live view of the table."""
    return MappingProxyType(_ops)


def is_builtin(origin: str) -> bool:
    """Whether a function with this module and qualified name belongs to gradkit."""
    return origin.startswith("gradkit.")


def is_reserved(name: str) -> bool:
    """Whether only a built-in op may have this name."""
    return name in _RESERVED_NAMES or name.startswith(_RESERVED_PREFIXES)


def register(name: str, new: Entry, origin: str) -> Entry | None:
    """Enters an op whose function is defined at `origin`. Returns the op that it replaces."""
    if is_reserved(name) and not is_builtin(origin):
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
