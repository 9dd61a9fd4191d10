"""Let `checkify` put its float and index checks inside a primitive that stands for a loop.

checkify has no public way to add a rule, and passes over a primitive that it does not know. Before
jax 0.11, it takes a primitive with a `call_jaxpr` parameter for a call: it adds its checks to that
program, and binds the primitive with the checked function. So the loop's equation offers the plain
loop under that name. Later versions do not, and there a scan that checkify traces is a plain scan
from the start. The checkify tests in tests/recurrence/test_jax_tools.py fail if either changes.
"""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
from jax.experimental import checkify
from jax.extend import linear_util
from jax.extend.core import Primitive

from gradkit._core import Aval, Leaves
from gradkit._jaxpr._evaluate import trace

_ENTERS_CALLS = jax.__version_info__ < (0, 11)


def needs_plain_scan() -> bool:
    """Whether checkify is tracing this call, and could not enter the loop's primitive later."""
    if _ENTERS_CALLS:
        return False
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != checkify.checkify.__module__:
        frame = frame.f_back
    return frame is not None


class _PlainLoop:
    """Stands for the jaxpr of a plain loop, which is traced only if checkify reads it."""

    def __init__(
        self, plain: Callable[..., Leaves], params: dict[str, Any], avals: Sequence[Aval]
    ) -> None:
        self._plain, self._params, self._avals = plain, params, tuple(avals)

    @cached_property
    def _jaxpr(self) -> Any:
        return trace(partial(self._plain, **self._params), self._avals).jaxpr

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in dir(jax.extend.core.Jaxpr):
            raise AttributeError(name)
        return getattr(self._jaxpr, name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _PlainLoop):
            return False
        return (other._params, other._avals) == (self._params, self._avals)

    def __hash__(self) -> int:
        return hash(self._avals)

    def __repr__(self) -> str:
        return "loop"


class Checkable(Primitive):
    """A primitive that checkify can enter.

    Args:
        plain: `plain(*operands, **params)` does the same with JAX's own primitives.
        options: The names of the parameters that `plain` does not take.
        unchecked: Ends the warning for a version of JAX in which checkify cannot enter it.
    """

    multiple_results = True

    def __init__(
        self, name: str, plain: Callable[..., Leaves], options: Sequence[str], unchecked: str
    ) -> None:
        super().__init__(name)
        self._plain, self._options, self._unchecked = plain, tuple(options), unchecked

    def separate(self, params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters of the plain loop that means the same, and the options."""
        extra = (*self._options, "call_jaxpr")
        plain = {name: value for name, value in params.items() if name not in extra}
        return plain, {name: params[name] for name in self._options}

    def with_plain_loop(self, params: dict[str, Any], avals: Sequence[Aval]) -> dict[str, Any]:
        """An equation's parameters, with what checkify needs to enter it."""
        if not _ENTERS_CALLS:
            return params
        return params | {"call_jaxpr": _PlainLoop(self._plain, self.separate(params)[0], avals)}

    def bind(self, *args: Any, **params: Any) -> Any:
        if "subfuns" in params:
            return params["subfuns"][0].call_wrapped(*args)
        if args and isinstance(args[0], linear_util.WrappedFun):
            return args[0].call_wrapped(*args[1:])
        if not _ENTERS_CALLS and _called_by_checkify():
            warnings.warn(
                f"checkify's float and index checks cannot look inside {self._unchecked}",
                stacklevel=2,
            )
        # A pass may have changed the step since the plain loop was noted.
        return super().bind(*args, **self.with_plain_loop(params, list(map(jax.typeof, args))))


def _called_by_checkify() -> bool:
    frame: Any = inspect.currentframe()
    return frame.f_back.f_back.f_globals.get("__name__") == checkify.checkify.__module__
