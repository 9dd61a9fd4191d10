"""Turn the operation that made a NaN into a report in the user's terms."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from gradkit._core import Line, is_library_file
from gradkit._jaxpr import (
    Path,
    Scan,
    bodies,
    calling_lines,
    carries_its_step,
    computes_first_output,
    control_flow,
    has_own_rule,
    is_inner_level,
    is_plumbing,
    is_user_loop,
    kinds,
    library_call,
    name_of,
    nested,
    runs_backward,
    same_location,
    user_lines,
    user_loops,
)
from gradkit.diagnose._arguments import Arguments
from gradkit.diagnose._nan._follow import Follower, Visit
from gradkit.diagnose._nan._hints import hint
from gradkit.diagnose._nan._report import NanReport, show
from gradkit.diagnose._nan._sites import Gradient, is_entered
from gradkit.rules import _rules_of


@dataclass(frozen=True)
class Birth:
    """What a search finds.

    Attributes:
        number: That of the operation in the run, or of the argument if `visit` is None.
        element: The flat index among all elements of the results.
    """

    number: int
    visit: Visit | None
    element: int
    reaches: str


def explain(
    birth: Birth, arguments: Arguments, start: Line, forward: Follower, gradient: Gradient | None
) -> NanReport:
    """The report on a birth in the loss's program, or else in that of its `gradient`."""
    if birth.number < len(arguments.values):
        return _in_argument(birth, arguments, start)
    visit = birth.visit
    if visit is None:
        raise RuntimeError(
            f"A value in {birth.reaches} is not finite, but no line can be blamed: it is a "
            "constant that the function returns as it is, or the function is not pure."
        )
    index, value = _element(visit.results, birth.element)
    counts = _forward_counts(visit)
    backward, origin, path, paths = runs_backward(visit.path), visit, visit.path, [visit.path]
    own_loop = False
    if gradient is not None:
        site, inner, counts = _placed(visit, gradient, counts)
        if twin := _replayed(site, inner):
            replayed = min(i for i, eqn in enumerate(reversed(inner)) if carries_its_step(eqn))
            site, inner = twin, () if name_of(twin[-1]) == name_of(inner[-1]) else inner[-1:]
            backward = runs_backward(visit.path[len(visit.path) - replayed :])
        own_loop = bool(site) and _has_rule(site) and _in_loop_of_rule(visit.path, len(inner))
        path, paths = (*site, *inner), [_with_own_lines(inner, site), site]
        before = site and forward.visit(site, counts)
        backward = backward or not _repeats(visit, inner, before or None)
        if backward and before and not _has_rule(site) and not is_entered(site[-1]):
            origin = before
    elif birth.reaches != "the loss":
        backward = backward or not computes_first_output(forward.program, visit.path[-1])

    own = _describe(visit, index)
    operation, operands = name_of(origin.path[-1]), _operands(origin, index)
    function = library_call(path if origin is visit else origin.path)
    event = f"{own} = {show(value)}"
    if origin is not visit:
        event = f"the derivative of {_describe(origin, index)}, which takes {event}"
    event += f", inside {function}" if function and function != operation else ""
    lines, steps = user_lines(*paths) or [start], _steps(path, counts)
    library = _library_line(paths)
    dropped = not backward and birth.reaches != "the loss"
    advice = hint(operation, function, operands, value, backward, dropped, in_loop=bool(steps))
    return NanReport(
        file=lines[0].file,
        line=lines[0].number,
        source=lines[0].text,
        library_file=library.file if library else None,
        library_line=library.number if library else None,
        library_source=library.text if library else None,
        phase="backward" if backward else "forward",
        operation=operation,
        steps=steps,
        index=index,
        value=value.item(),
        operands=operands,
        reaches=birth.reaches,
        hint=advice or _on_constants(visit, index),
        _calls=tuple(map(str, lines)),
        _library_call=str(library or ""),
        _event=event,
        _own_loop=own_loop,
    )


def _library_line(paths: list[Path]) -> Line | None:
    """The innermost line of the libraries that the user's line called, if it called any."""
    inside = takewhile(lambda line: is_library_file(line.file), calling_lines(*paths))
    return min(inside, key=lambda line: is_plumbing(line.file), default=None)


def _in_argument(birth: Birth, arguments: Arguments, start: Line) -> NanReport:
    array = np.asarray(arguments.values[birth.number])
    index, value = _element([array], birth.element)
    return NanReport(
        file=start.file,
        line=start.number,
        source=start.text,
        phase="forward",
        operation="argument",
        argument=arguments.leaves[birth.number].name,
        index=index,
        value=value.item(),
        reaches=birth.reaches,
        hint=f"{np.count_nonzero(~np.isfinite(array))} of its {array.size} elements are not "
        "finite. Mend them where they are made. If they are padding, replace them before any "
        "arithmetic, as gk.scan(mask=) does: masking the result leaves them in the gradient.",
        _calls=(str(start),),
    )


def _element(results: list[np.ndarray], flat: int) -> tuple[tuple[int, ...], Any]:
    for result in results:
        if flat < result.size:
            index = tuple(map(int, np.unravel_index(flat, result.shape)))
            return index, result[index]
        flat -= result.size
    raise RuntimeError("The function gave different values when it ran again. It must be pure.")


def _loops(path: Path) -> list[int]:
    """The depths of the user's loops around the last equation."""
    return [i for i, eqn in enumerate(path[:-1]) if is_user_loop(eqn)]


def _forward_counts(visit: Visit) -> list[int]:
    """The iteration of each of `_loops`. A backward loop has that of the loop that it undoes."""
    depths = [i for i, eqn in enumerate(visit.path[:-1]) if eqn in kinds.LOOPS]
    counts = dict(zip(depths, visit.counts, strict=True))
    for depth in depths:
        loop = control_flow(visit.path[depth])
        if isinstance(loop, Scan) and runs_backward(visit.path[: depth + 1]):
            counts[depth] = loop.length - 1 - counts[depth]
    return [counts[depth] for depth in _loops(visit.path)]


def _placed(visit: Visit, gradient: Gradient, counts: list[int]) -> tuple[Path, Path, list[int]]:
    """The equation of the loss behind a visit, the path on from it, and all loops' counts."""
    sites = list(map(gradient.site, visit.path))
    depth = max(range(len(sites)), key=lambda i: len(sites[i] or ()))
    site, loops = sites[depth] or (), dict(zip(_loops(visit.path), counts, strict=True))
    outer = {sites[i]: count for i, count in loops.items() if i < depth}
    outer |= {gradient.path(number): step for number, step in visit.steps.items()}
    # JAX moves what is the same at every step out of its loop.
    counts = [outer.get(site[: i + 1], 0) for i in _loops(site)]
    counts += [count for i, count in loops.items() if i >= depth]
    if site and name_of(site[-1]) == name_of(visit.path[depth]):
        return site, visit.path[depth + 1 :], counts
    return site, visit.path[depth:], counts


def _replayed(site: Path, inner: Path) -> Path | None:
    """The equation inside a checkpointed loop of the loss that the loop's rule differentiates.

    The rule runs the same program again, so its equations keep their locations.
    """
    if not site or not any(map(carries_its_step, inner)):
        return None
    depth = len(_loops((*site, *inner)))
    twins = [
        path
        for path in nested(site[-1:], site[:-1])
        if same_location(path[-1], inner[-1]) and len(_loops(path)) == depth
    ]
    if len(twins) > 1:  # a function that is traced once may be called from several lines
        lines = user_lines(inner)[:1]
        twins = [path for path in twins if user_lines(path)[:1] == lines]
    if len(twins) > 1:  # an operator may broadcast and cast its operands first
        twins = [path for path in twins if path[-1] not in kinds.DATA_MOVEMENT | kinds.CAST]
    return twins[0] if len(twins) == 1 else None


def _with_own_lines(inner: Path, site: Path) -> Path:
    """JAX's own derivatives only repeat the location of their site."""
    repeated = inner and site and same_location(inner[0], site[-1])
    return inner[1:] if repeated else inner


def _repeats(visit: Visit, inner: Path, before: Visit | None) -> bool:
    """Whether the loss itself computes what the gradient's program does at `visit`."""
    if before is None:
        return False
    if not _has_rule(before.path) and not bodies(before.path[-1]):
        same = [
            a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=0, equal_nan=True)
            for a, b in zip(visit.operands, before.operands, strict=False)
        ]
        return not inner and all(same)
    return not all(np.isfinite(y).all() for y in before.results if y.dtype.kind not in "biu")


def _has_rule(site: Path) -> bool:
    return has_own_rule(site[-1]) or _rules_of(site[-1]) is not None


def _steps(path: Path, counts: list[int]) -> tuple[int, ...]:
    steps: list[int] = []
    for loop in user_loops(path[:-1]):
        step, counts = int(loop.step(counts[: len(loop.pieces)])), counts[len(loop.pieces) :]
        if steps and isinstance(scan := control_flow(loop.pieces[0]), Scan):
            step += steps.pop() * scan.length if is_inner_level(loop.pieces[0]) else 0
        steps.append(step)
    return tuple(steps)


def _in_loop_of_rule(path: Path, count: int) -> bool:
    """Whether the last `count` equations hold a while loop that only the backward pass runs."""
    return any(
        path[i] in kinds.WHILE and not carries_its_step(path[i]) and runs_backward(path[: i + 1])
        for i in range(len(path) - count, len(path))
    )


def _operands(visit: Visit, index: tuple[int, ...]) -> tuple[Any, ...]:
    shape = visit.results[0].shape
    inside = len(index) == len(shape) and all(i < n for i, n in zip(index, shape, strict=True))
    if visit.path[-1] in kinds.ARITHMETIC and inside:
        return tuple(np.broadcast_to(x, shape)[index].item() for x in visit.operands)
    return tuple(visit.operands)


def _describe(visit: Visit, index: tuple[int, ...]) -> str:
    eqn, operands = visit.path[-1], list(map(show, _operands(visit, index)))
    exponent = [str(eqn.params["y"])] if eqn in kinds.INTEGER_POW else []
    name = eqn.params.get("host", name_of(eqn))  # outside code has a name of its own
    return f"{name}({', '.join([*operands, *exponent])})"


def _on_constants(visit: Visit, index: tuple[int, ...]) -> str:
    """An operation is blamed for a non-finite operand only if that is a constant."""
    operands = [np.asarray(x) for x in _operands(visit, index)]
    if all(np.isfinite(x).all() for x in operands if x.dtype.kind not in "biu"):
        return ""
    return "An operand is a non-finite constant: a literal, or an array that is closed over."
