"""Plain Python values as JSON, such that each comes back with its own type."""

import base64
from typing import Any

import numpy as np


def encoded(value: Any) -> Any:
    """The JSON form of a value. It raises TypeError for a kind that would need a pickle."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return list(map(encoded, value))
    if type(value) is tuple:
        return {"tuple": encoded(list(value))}
    if type(value) is dict:
        return {"dict": [encoded(list(item)) for item in value.items()]}
    if type(value) is complex:
        return {"complex": [value.real, value.imag]}
    if type(value) is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return {"array": encoded([value.tobytes(), value.dtype.str, list(value.shape)])}
    raise TypeError(f"it holds a {type(value).__name__}")


def decoded(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(decoded, data))
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    return _DECODERS[kind](decoded(content))


_DECODERS: dict[str, Any] = {
    "tuple": tuple,
    "dict": dict,
    "complex": lambda parts: complex(*parts),
    "bytes": base64.b64decode,
    "array": lambda parts: np.frombuffer(parts[0], parts[1]).reshape(parts[2]).copy(),
}
