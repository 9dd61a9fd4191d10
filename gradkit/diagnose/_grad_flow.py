"""`gk.grad_flow`: add a zero at each tap, and take the gradient with respect to those zeros."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from gradkit._core import Value, merge, select
from gradkit._jaxpr import (
    Scan,
    control_flow,
    pointing_to_reverse_mode,
    sites,
    trace,
    user_loops,
)
from gradkit.diagnose._arguments import Arguments, loss_of
from gradkit.diagnose._flow import Flow
from gradkit.diagnose._probes import Probe, Prober, find_probes, lengths
from gradkit.diagnose._tap import is_dropped, marking_dropped_taps, tap_p


def grad_flow(loss: Callable[..., Any], *, carries: bool | None = None) -> Callable[..., Flow]:
    """Makes a function that gives the gradient of a loss at each `gk.tap` in it.

    The gradient at a tap inside loops has one leading axis for each loop, outermost first, and
    ordered as a scan's ys are. A name that is tapped several times gets one more axis before
    those, in the order of the calls. The axis for a `gk.while_loop` is as long as the most
    iterations that the loop takes. The loss runs once more to count them, which `jit` cannot do.

    Args:
        loss: A function that returns a scalar, or a tuple that begins with one.
        carries: Whether to also give the gradient of the carry that enters each step of each loop,
            under a name such as "carry at model.py:12". That needs no tap, so it works on a
            library's loops. By default they are given if the loss has no tap.

    Returns:
        A function that takes the arguments of `loss` and returns a `Flow`. It works under `jit`.

    Warns:
        UserWarning: For each tap that is out of reach, and so is not in the result.

    Example:
        >>> def loss(w, xs):
        ...     return gk.scan(lambda h, x: (gk.tap(w * h + x, "h"), None), 0.0, xs)[0]
        >>> print(gk.grad_flow(loss)(0.5, jnp.ones(4))["h"])
        [0.125 0.25  0.5   1.   ]
    """
    if not callable(loss):
        raise TypeError(f"grad_flow takes a function, but got {loss!r}.")

    @functools.wraps(loss, updated=())
    def flow(*args: Any, **kwargs: Any) -> Flow:
        arguments = Arguments(loss, args, floats=[0])
        perturbed = arguments.belong_to([0])
        point, fixed = (
            select(arguments.values, perturbed),
            select(arguments.values, perturbed, False),
        )

        def value(*point: Any) -> list[Value]:
            return [loss_of(loss(*arguments.filled(merge(perturbed, point, fixed)), **kwargs))]

        with marking_dropped_taps(True):
            program = trace(value, map(jax.typeof, point))
        if program.out_avals[0].shape:
            raise TypeError(f"The loss must be a scalar, but is {program.out_avals[0]}.")
        for sentence in _missed(program):
            warnings.warn(f"grad_flow: {sentence}", stacklevel=2)
        untapped = not any(site.path[-1].primitive is tap_p for site in sites(program.jaxpr.eqns))
        probes = find_probes(program, untapped if carries is None else carries)
        counts = lengths(program, point, probes)

        def probed(point: list[Value], zeros: list[Value]) -> Any:
            return Prober(dict(zip(probes, zeros, strict=True))).run(program, point)[0]

        zeros = [
            jnp.zeros(
                [*(counts[path] for path in probe.loops()), *probe.aval.shape], probe.aval.dtype
            )
            for probe in probes
        ]
        with pointing_to_reverse_mode():
            total, (grads, found) = jax.value_and_grad(probed, (0, 1))(point, zeros)
        cotangents, depths = _gathered(probes, found)
        grads = arguments.filled(merge(perturbed, grads, [None] * len(fixed)), others=False)
        return Flow(cotangents, depths, total, grads[0] if args else None)

    return flow


def _missed(program: ClosedJaxpr) -> list[str]:
    """One sentence, with its remedy, for each line with a tap that cannot be read."""
    sentences = []
    for site in sites(program.jaxpr.eqns):
        eqn = site.path[-1]
        if eqn.primitive is not tap_p or not (site.barriers or is_dropped(site.path)):
            continue
        place = (
            f"{site.obstacle()}. Tap what goes into that call or comes out of it."
            if site.barriers
            else "a function that the loss itself differentiates. Tap a value outside it, or in "
            "place of gk.tbptt use gk.scan(truncate=)."
        )
        name = eqn.params["name"]
        sentences.append(f"the tap {name!r} at {site.line()}, is not read: it is inside {place}")
    return list(dict.fromkeys(sentences))


def _steps(probe: Probe, counts: Sequence[int]) -> list[tuple[np.ndarray, bool]]:
    """For each of the user's loops, the step of each row of a probe's zeros, and its `reverse`."""
    nodes = (control_flow(path[-1]) for path in probe.loops())
    flags = [isinstance(node, Scan) and node.reverse for node in nodes]
    triples = zip(np.indices(counts), counts, flags, strict=True)
    done, result = [count - 1 - i if reverse else i for i, count, reverse in triples], []
    for loop in user_loops(probe.path):
        size = len(loop.pieces)
        result.append((loop.step(done[:size]), flags[0]))
        done, flags = done[size:], flags[size:]
    return result


def _gathered(probes: list[Probe], found: list[Value]) -> tuple[dict[str, Any], dict[str, int]]:
    """The cotangents by name, and how many leading axes each has for calls and loops."""
    parts: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    trees: dict[str, Any] = {}
    for probe, cotangent in zip(probes, found, strict=True):
        name, tree = probe.name, probe.tree
        if trees.setdefault(name, tree) != tree:
            raise ValueError(f"The taps named {name!r} hold both {trees[name]} and {tree}.")
        parts[name][probe.leaf][probe.call].append((probe, cotangent))
    cotangents, depths = {}, {}
    for name, leaves in parts.items():
        stacks: list[Value] = [None] * trees[name].num_leaves
        for leaf, calls in leaves.items():
            each = [_by_step(name, pieces) for pieces in calls.values()]
            _require_alike(name, [x.shape for x in each])
            stacks[leaf] = jnp.stack(each) if len(each) > 1 else each[0]
            depths[name] = (len(each) > 1) + len(user_loops(next(iter(calls.values()))[0][0].path))
        cotangents[name] = jax.tree.unflatten(trees[name], stacks)
    return cotangents, depths


def _by_step(name: str, pieces: list[tuple[Probe, Any]]) -> Any:
    """Joins the cotangents of one call. Where sliding windows repeat a step, they add."""
    first, cotangent = pieces[0]
    if len(pieces) == 1 and len(user_loops(first.path)) == len(first.loops()):
        return cotangent
    shapes = [probe.aval.shape for probe, _ in pieces]
    _require_alike(name, shapes)
    steps = [_steps(probe, x.shape[: len(probe.loops())]) for probe, x in pieces]
    sizes = np.max([[step.max(initial=-1) + 1 for step, _ in each] for each in steps], axis=0)
    total = jnp.zeros((*sizes.astype(int), *shapes[0]), cotangent.dtype)
    for each, (_, x) in zip(steps, pieces, strict=True):
        pairs = zip(each, sizes, strict=True)
        total = total.at[tuple(n - 1 - i if reverse else i for (i, reverse), n in pairs)].add(x)
    return total


def _require_alike(name: str, shapes: list[tuple[int, ...]]) -> None:
    if len(set(shapes)) > 1:
        listed = " and ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(
            f"The taps named {name!r} give the shapes {listed}, which cannot be stacked. Give "
            "each its own name."
        )
