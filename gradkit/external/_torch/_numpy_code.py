"""Give concrete array keywords to PyTorch code as tensors, unless it is written for arrays.

Most code that is written for an array fails on a tensor, or gives the same result. What is left
are the methods that both have with different meanings, and arithmetic that NumPy does in float64.
There the NumPy array comes first, so that the result is that of calling the code directly.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradkit._core import Value
from gradkit.external._host_function import Attributes
from gradkit.external._torch._keywords import opened
from gradkit.external._torch._tensors import Tensor, pytorch

T = TypeVar("T")

_OTHER_MEANING = "nonzero repeat sort std transpose var view".split()
_OTHER_MEANING_ON_AN_AXIS = "max min".split()
# Ties come in another order. A loop calls `unbind`, whose items are not hashed by their values.
_OTHER_DETAILS = "argsort unbind".split()
_NO_ARITHMETIC = "__get__ __len__ as_tensor asarray dim size tensor to".split()


class _Watched(NamedTuple):
    """A tensor that stands for a NumPy array, and whether their arithmetic is `alike`."""

    tensor: Tensor  # kept, so that no other object gets its id
    alike: bool


class _MayNeedArrays(BaseException):
    """Ends a run, perhaps naming a method. The user's handlers of `Exception` let it pass."""


def run_with_arrays(
    run: Callable[[Attributes], T], attributes: Attributes, place: Callable[[np.ndarray], Tensor]
) -> T:
    """`run(keywords)`, for the keywords that suit the code. `place` makes a tensor of an array."""
    watch = _watch_class()()
    watch.watched = {}

    def watched(given: Value, narrowed: np.ndarray) -> Tensor:
        tensor = place(narrowed)
        if type(given) is np.ndarray:
            alike = given.dtype == narrowed.dtype and given.dtype.kind not in "iu"
            watch.watched[id(tensor)] = _Watched(tensor, alike)
        elif isinstance(given, np.ndarray):  # such as a masked array
            raise _MayNeedArrays
        return tensor

    def copied(given: Value, narrowed: np.ndarray) -> object:
        return given.copy("K") if isinstance(given, np.ndarray) else place(narrowed)

    try:
        keywords = opened(attributes, watched)
        with watch if watch.watched else nullcontext():
            return run(keywords)
    except _MayNeedArrays as doubt:
        methods = doubt.args
    except Exception as error:
        return _run_as_given(run, attributes, error)
    try:
        found = run(opened(attributes, copied))
    except Exception:
        try:
            return run(opened(attributes, lambda _, narrowed: place(narrowed)))
        except Exception as error:
            return _run_as_given(run, attributes, error)
    for name in methods:
        warnings.warn(
            f"from_torch: the code calls .{name}() on a NumPy keyword argument, and gets NumPy's "
            "method, which differs from PyTorch's. For PyTorch's, pass a JAX array. For NumPy's "
            "without this warning, close over the array.",
            stacklevel=1,
        )
    return found


def _run_as_given(run: Callable[[Attributes], T], attributes: Attributes, first: Exception) -> T:
    """Runs the code with the arrays, after it raised `first` with tensors."""
    if isinstance(first, NotImplementedError):
        raise first  # PyTorch has no forward rule, and the caller has another way
    try:
        return run(opened(attributes))
    except Exception as second:
        if isinstance(second, NotImplementedError) or repr(second) == repr(first):
            raise
        raise RuntimeError(
            f"With tensors for the array keywords: {first!r}. "
            f"With the arrays as they were given: {second!r}."
        ) from second


@cache
def _watch_class() -> type:
    """A mode that raises `_MayNeedArrays`. `torch.compile` starts anew for each class of mode."""
    torch = pytorch()

    def call(
        mode: Any, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        sources = [mode.watched.get(id(x)) for x in args if isinstance(x, torch.Tensor)]
        if not (sources and all(sources)):  # NumPy would have made a tensor here too
            return func(*args, **(kwargs or {}))
        name, alike = getattr(func, "__name__", ""), all(source.alike for source in sources)
        if name in _OTHER_MEANING or (name in _OTHER_MEANING_ON_AN_AXIS and (args[1:] or kwargs)):
            raise _MayNeedArrays(name)
        if name in _OTHER_DETAILS or not (alike or name in _NO_ARITHMETIC):
            raise _MayNeedArrays
        result = func(*args, **(kwargs or {}))
        mode.watched[id(result)] = _Watched(result, alike)
        return result

    return type("Watch", (torch.overrides.TorchFunctionMode,), {"__torch_function__": call})
