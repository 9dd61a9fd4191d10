"""Call the user's host code, and say whose fault a failure is."""

import importlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any


def called(source: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`. Only text leaves a compiled program, so an error's says it all."""
    try:
        return fn(*args, **kwargs)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        where = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
        raise RuntimeError(f"{source} raised {type(error).__name__}: {error}{where}") from error


def entries(result: Any, names: Sequence[str], source: str) -> Sequence[Any]:
    """`result`, which must be a tuple with an entry for each of `names`."""
    many = isinstance(result, (tuple, list))
    if many and len(result) == len(names):
        return result
    got = f"{len(result)} entries" if many else "None" if result is None else "no tuple"
    expected = f"({', '.join(names)}{',' if len(names) == 1 else ''})"
    raise TypeError(f"{source} must return the tuple {expected}, but returned {got}.")


def trial_error(error: Exception, remedy: str) -> RuntimeError:
    """For a failure in the call that finds out shapes."""
    return RuntimeError(
        f"{error}\nThis was a trial call on made-up numbers, to learn the shapes of the results. "
        f"To do without it, {remedy}."
    )


def extra(module: str, name: str) -> Any:
    """Imports a package that comes with one of gradkit's extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(
            f"This needs {module}, which is not installed. It comes with gradkit's extra [{name}].",
            name=module,
        ) from None
