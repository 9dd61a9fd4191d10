"""`gk.replace_scans`: trace a function, and run it again with `gk.scan` for each `lax.scan`."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from gradkit._core import Carry, Leaves, PyTree, Value, is_inexact, merge, select
from gradkit._jaxpr import (
    Opaque,
    Path,
    Rewriter,
    Scan,
    Site,
    Solve,
    bind,
    control_flow,
    count_transforms,
    kinds,
    located,
    name_of,
    nested,
    traced_call,
    unchanged_carries,
)
from gradkit.recurrence import _options
from gradkit.recurrence._found import ScanInfo, lax_scans
from gradkit.recurrence._scan import scan as gradkit_scan
from gradkit.recurrence._schedule import NAMED, Method

Settings = dict[str, Any]


def replace_scans(
    fn: Callable[..., Any],
    *,
    where: Callable[[ScanInfo], bool] | None = None,
    truncate: _options.Truncate = None,
    checkpoint: _options.Checkpoint = None,
    method: Method = "auto",
) -> Callable[..., Any]:
    """Runs every `lax.scan` in a function as a `gk.scan`, which is faster under `grad`.

    This gives `gk.scan`'s speed and options to loops in code that you do not own, such as Flax's
    `RNN`. A scan inside a function that has a rule of its own, such as a `custom_vjp`, is left as
    it is. Each call traces `fn` again, so wrap it in `jax.jit`.

    Args:
        fn: Any function that JAX can trace. Its arguments need not be arrays.
        where: `where(loop)` says whether to replace a scan, and to give it the options. `loop` is
            a `gk.recurrence.ScanInfo`, and `gk.recurrence.explain` lists them. By default all scans
            are replaced, and the options go to those that are inside no other scan. A scan with no
            floating-point carry, such as `lax.map`, is then passed over for `truncate`.
        truncate: As in `gk.scan`.
        checkpoint: As in `gk.scan`.
        method: As in `gk.scan`, for every scan that is replaced. Without `where`, "kernel",
            "parallel" and "newton" are for the scans that have no other inside them.

    Returns:
        A function with the same arguments and values as `fn`.

    Raises:
        ValueError: When the result is called, if an option has no loop to apply to.

    Example:
        >>> def last(xs):
        ...     return jax.lax.scan(lambda h, x: (h / 2 + x, None), 0.0, xs)[0]
        >>> print(jax.grad(gk.replace_scans(last, truncate=2))(jnp.ones(4)))
        [0.  0.  0.5 1. ]
    """
    if not callable(fn):
        raise TypeError(f"replace_scans takes a function, but got {fn!r}.")
    if not (where is None or callable(where)):
        raise TypeError(f"where must be a function of a loop's description, but is {where!r}.")
    checked = {
        "truncate": _options.checked_truncate(truncate),
        "checkpoint": _options.checked_checkpoint(checkpoint),
        "method": None if _options.checked_method(method) == "auto" else method,
    }
    options = {name: value for name, value in checked.items() if value is not None}

    @functools.wraps(fn, updated=())
    def replaced(*args: Any, **kwargs: Any) -> Any:
        with jax.disable_jit(False):
            program, rebuild = traced_call(lambda: fn(*args, **kwargs))
        chosen = _choose(list(lax_scans(program)), where, options)
        return rebuild(_ScanReplacer(chosen).run(program, []))

    return replaced


def _choose(
    scans: Sequence[Site], where: Callable[[ScanInfo], bool] | None, options: Settings
) -> dict[Path, Settings]:
    """The scans to replace, and the options for each."""
    chosen, sentences = {}, []
    for site in scans:
        if where is not None and not _holds(where, site.path):
            continue
        own = {key: value for key, value in options.items() if where or _gets(key, value, site)}
        if site.barriers:
            if own or where:
                sentences.append(f"The scan at {site.line()} is inside {site.obstacle()}.")
        elif closed := next(filter(_is_closed, site.path), None):
            sentence = (
                f"The scan at {site.line()} is inside {name_of(closed)}, which replace_scans "
                f"cannot enter. Apply it to the function that you give to {name_of(closed)}."
            )
            if own:
                raise NotImplementedError(sentence)
            sentences.append(sentence)
        elif own and count_transforms(site.path, "jvp"):
            raise ValueError(
                f"replace_scans cannot give {' or '.join(own)} to the scan at {site.line()}, which "
                "is part of a derivative that the function itself takes. Apply replace_scans to "
                "the function that is differentiated there, as in jax.grad(gk.replace_scans(fn))."
            )
        else:
            chosen[site.path] = own
    unused = [name for name in options if not any(name in own for own in chosen.values())]
    if unused or (where is not None and not chosen):
        found = "; ".join(dict.fromkeys(str(ScanInfo.of(site.path)) for site in scans))
        raise ValueError(
            f"replace_scans found no lax.scan for {' or '.join(unused or ['where'])} to apply to. "
            + (f"The function's scans are: {found}." if found else "The function has none.")
            + "".join(f" {sentence}" for sentence in sentences)
        )
    for sentence in dict.fromkeys(sentences):
        warnings.warn(f"replace_scans leaves a loop as it is. {sentence}", stacklevel=3)
    return chosen


def _holds(where: Callable[[ScanInfo], bool], path: Path) -> bool:
    answer = where(ScanInfo.of(path))
    if not isinstance(answer, (bool, np.bool_)):
        raise TypeError(f"where must return True or False, but returned {answer!r}.")
    return bool(answer)


def _gets(option: str, value: object, site: Site) -> bool:
    """Whether a scan gets an option by default."""
    if option != "method":
        return _is_outermost(option, site)
    inside = (path[-1] for path in nested([site.path[-1]]) if len(path) > 1)
    return value not in NAMED or not any(eqn in kinds.SCANS for eqn in inside)


def _is_outermost(option: str, site: Site) -> bool:
    """Whether a scan gets an option by default. Only a recurrence can be truncated."""

    def counts(eqn: JaxprEqn) -> bool:
        if eqn not in kinds.LAX_SCAN | kinds.GRADKIT_SCAN:
            return False
        scan = Scan.of(eqn.params)
        carry = select(scan.outputs(eqn.outvars)[0], unchanged_carries(scan), False)
        return option != "truncate" or any(is_inexact(var.aval) for var in carry)

    return counts(site.path[-1]) and not any(map(counts, site.path[:-1]))


def _is_closed(eqn: JaxprEqn) -> bool:
    return isinstance(control_flow(eqn), (Opaque, Solve))


class _ScanReplacer(Rewriter):
    name = "replace_scans"

    def __init__(self, chosen: dict[Path, Settings]) -> None:
        self._chosen = chosen
        self._entered = {path[:depth] for path in chosen for depth in range(1, len(path) + 1)}

    def equation(self, args: list[Value]) -> Leaves:
        return super().equation(args) if self.path in self._entered else bind(self.eqn, args)

    def scan(self, scan: Scan, args: list[Value]) -> Leaves:
        if self.path not in self._chosen:
            return super().scan(scan, args)
        consts, init, xs = scan.inputs(args)
        # A library may keep its weights in the carry, where truncation would cut them off.
        same = unchanged_carries(scan)
        weights, init = select(init, same), select(init, same, False)

        def step(carry: Carry, x: PyTree) -> tuple[Carry, PyTree]:
            inputs = [*consts, *merge(same, weights, carry), *x]
            carry, y = scan.outputs(self.run(scan.body, inputs))
            return select(carry, same, False), y

        settings = self._chosen[self.path]
        with located(self.eqn):
            carry, ys = gradkit_scan(
                step, init, xs, scan.length, scan.reverse, scan.unroll, **settings
            )
        return [*merge(same, weights, carry), *ys]
