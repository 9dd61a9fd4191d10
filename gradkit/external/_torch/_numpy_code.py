"""Give concrete array keywords to PyTorch code as tensors, unless it is written for arrays.

Most code that is written for an array fails on a tensor, or gives the same result. What is left
are the methods that both have with different meanings, and numbers that need float64. There the
NumPy array comes first, so that the result is that of calling the code directly.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

import numpy as np

from gradkit._core import Value
from gradkit.external._host_function import Attributes
from gradkit.external._torch._keywords import opened
from gradkit.external._torch._tensors import Tensor, pytorch

T = TypeVar("T")

# A loop over a tensor calls `unbind`. Its items, unlike NumPy's, are not hashed by their values.
_OTHER_MEANING = "max min nonzero repeat sort std transpose unbind var view".split()


class _MayNeedArrays(BaseException):
    """Ends a run. It is no `Exception`, so that the user's own handlers let it pass."""


def run_with_arrays(
    run: Callable[[Attributes], T], attributes: Attributes, place: Callable[[np.ndarray], Tensor]
) -> T:
    """`run(keywords)`, for the keywords that suit the code. `place` makes a tensor of an array."""
    from_numpy = []

    def watched(given: Value, narrowed: np.ndarray) -> Tensor:
        tensor = place(narrowed)
        if isinstance(given, np.ndarray):
            if _loses_digits(given, narrowed):
                raise _MayNeedArrays
            from_numpy.append(tensor)
        return tensor

    def copied(given: Value, narrowed: np.ndarray) -> object:
        return given.copy("K") if isinstance(given, np.ndarray) else place(narrowed)

    try:
        try:
            keywords = opened(attributes, watched)
            with _watching(from_numpy) if from_numpy else nullcontext():
                return run(keywords)
        except _MayNeedArrays:
            pass
        with suppress(Exception):
            return run(opened(attributes, copied))
        return run(opened(attributes, lambda _, narrowed: place(narrowed)))
    except NotImplementedError:  # PyTorch has no forward rule, and the caller has another way
        raise
    except Exception as first:
        try:
            return run(opened(attributes))
        except Exception as second:
            if isinstance(second, NotImplementedError) or repr(second) == repr(first):
                raise
            raise RuntimeError(
                f"With tensors for the array keywords: {first!r}. "
                f"With the arrays as they were given: {second!r}."
            ) from second


def _loses_digits(given: np.ndarray, narrowed: np.ndarray) -> bool:
    """Whether rounding blurs the differences between the entries, as it does for timestamps."""
    if given.dtype == narrowed.dtype or not (finite := np.isfinite(given)).any():
        return False
    given, narrowed = given[finite], narrowed[finite]
    spread = np.abs(given - given[0]).max()
    return bool(0 < 1e-4 * spread < np.abs(given - narrowed).max())


def _watching(tensors: Sequence[Tensor]) -> AbstractContextManager[object]:
    """Raises `_MayNeedArrays` if such a method is called on `tensors`, or on a result of theirs."""
    torch, watched = pytorch(), {id(x): x for x in tensors}
    methods = [getattr(torch.Tensor, name) for name in _OTHER_MEANING]

    def call(
        _: object, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = [x for x in args if isinstance(x, torch.Tensor)]
        follows = bool(operands) and all(id(x) in watched for x in operands)
        if follows and func in methods:
            raise _MayNeedArrays
        result = func(*args, **(kwargs or {}))
        if follows:
            watched[id(result)] = result
        return result

    return type("Watch", (torch.overrides.TorchFunctionMode,), {"__torch_function__": call})()
