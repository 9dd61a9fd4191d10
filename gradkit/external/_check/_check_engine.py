"""`external.check_engine`: tests that an engine is a pure function with the right derivatives."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradkit._core import PyTree, Value, as_arrays, is_inexact, owner_thread
from gradkit.external._check._first_adjoint import AdjointError
from gradkit.external._check._probe import STEPS, Probe, random_like
from gradkit.external._check._rollout import disagreements
from gradkit.external._driver import Driver, is_factory
from gradkit.external._layout import Layout


def check_engine(engine: Any, inputs: PyTree = None, *, runtime: str = "default") -> None:
    """Tests an engine, and raises unless it behaves as a `Scene` needs it to.

    It takes a few steps from the engine's first state, and makes these checks:

    - Threads: a first call from another thread works, and gives the same result as on this one.
    - Determinism: a repeated call gives the same result.
    - Restoring a state: a step and its adjoint do not depend on the calls that ran before them.
    - A repeated adjoint: gradients do not accumulate from one call to the next.
    - A batch: if the engine is `batched`, each example gets what it would get alone.
    - Finite differences: they agree with the adjoint, for each leaf of the state and the inputs.
    - Forward mode: `step_jvp`, if the engine has one, agrees with the adjoint.

    Args:
        engine: An `Engine` or a `ReplayEngine`, or a class or function that makes one. An engine
            that is made here is closed afterwards.
        inputs: The inputs of one step, as a pytree of arrays. Choose typical values that are not
            zeros and are away from any kink.
        runtime: The name of the thread that calls the engine, as for `Scene`.

    Raises:
        AssertionError: If a check fails. It names each such check, and the leaf. An engine's own
            exception, or a wrong shape or dtype, is raised as it would be by a `Scene`.
    """
    inputs = as_arrays(inputs, "check_engine: inputs")
    layout = Layout.of(inputs, "inputs")
    inputs = layout.build(layout.trial_values(jax.tree.leaves(inputs)))
    driver = Driver(engine, owner_thread(runtime))
    try:
        probe = Probe(driver, inputs)
        failures = list(_threads(probe, bound=is_factory(engine)))
        failures = failures or driver.owner.run(lambda: list(_purity(probe)))
        if driver.batched:
            failures = failures or driver.owner.run(lambda: list(_batches(probe)))
        # Differences mean nothing for an engine that is not a function.
        failures = failures or driver.owner.run(lambda: list(_derivatives(probe)))
    except RuntimeError as error:
        if not isinstance(error.__cause__, AdjointError):
            raise
        failures = [f"Finite differences: {error.__cause__}"]
    finally:
        if is_factory(engine):
            driver.close()
    if failures:
        raise AssertionError("\n- ".join([f"Engine {driver.name} fails its checks.", *failures]))


def _threads(probe: Probe, bound: bool) -> Iterator[str]:
    """Yields the failures of the check on threads.

    An engine that a factory made is `bound` to its owner thread, and is called only there.
    """
    advice = "Give Scene a function that makes the engine, so that it lives on one thread."
    try:
        there = probe.driver.owner.run(probe.forward, probe.start)
    except RuntimeError as error:
        if bound:
            raise
        probe.forward(probe.start)
        yield f"A first call from another thread: {error}. It works on this thread. {advice}"
        return
    if bound or all(map(_same, probe.forward(probe.start), there)):
        return
    if all(map(_same, probe.driver.owner.run(probe.forward, probe.start), there)):
        yield f"A first call from another thread: the result depends on the thread. {advice}"


def _purity(probe: Probe) -> Iterator[str]:
    """Yields a failure for each way in which a call depends on the calls before it."""
    start, rng = probe.start, np.random.default_rng(0)
    first = probe.forward(start)
    results, grads = probe.result_names, [f"the gradient of {x}" for x in probe.argument_names]
    if changed := _changed(results, probe.forward(start), first):
        yield (
            f"Determinism: {changed} when the call was repeated. Keep all that a step depends on, "
            "seeds too, in the state."
        )
        return
    douts = [random_like(rng, x) for x in first]
    gradient = probe.vjp(start, douts)
    if piled_up := _changed(grads, probe.vjp(start, douts), gradient):
        yield (
            f"A repeated adjoint: {piled_up} when the call was repeated. Clear the gradients and "
            "the tape each time."
        )
    probe.rollout(start, STEPS)
    if changed := _changed(results, probe.forward(start), first):
        yield (
            f"Restoring a state: {changed} after other steps had run. Restore everything from the "
            "state that is passed in."
        )
    probe.rollout(start, STEPS)
    if not piled_up and (changed := _changed(grads, probe.vjp(start, douts), gradient)):
        yield (
            f"Restoring a state: {changed} after other steps had run. The adjoint must use its "
            "arguments, not what the last step left behind."
        )


def _batches(probe: Probe) -> Iterator[str]:
    """Yields a failure if an example's results or gradients depend on the rest of its batch."""
    rng, count, rows = np.random.default_rng(3), probe.count, []
    for args in probe.rollout(probe.start, STEPS)[0]:  # other states, and slightly other inputs
        nearby = (np.array(x + x * random_like(rng, x) / 16, x.dtype) for x in args[count:])
        rows.append([*args[:count], *nearby])
    alone = list(map(probe.forward, rows))
    douts = [[random_like(rng, x) for x in outs] for outs in alone]
    names = [*probe.result_names, *(f"the gradient of {x}" for x in probe.argument_names)]
    for got, row, outs, dout in zip(probe.together(rows, douts), rows, alone, douts, strict=True):
        want = [*outs, *probe.vjp(row, dout)]
        given = [None if b is None else a for a, b in zip(got, want, strict=True)]
        if changed := _changed(names, given, want):
            yield f"A batch: {changed} when other examples were added. They must not affect it."
            return


def _derivatives(probe: Probe) -> Iterator[str]:
    """Yields the failures of the checks by finite differences and by forward mode."""
    yield from (f"Finite differences: {text}." for text in disagreements(probe))
    if not probe.driver.has_jvp:
        return
    path, outs = probe.rollout(probe.start, STEPS)
    rng = np.random.default_rng(2)
    tangents, douts = ([random_like(rng, x) for x in xs] for xs in (path[-1], outs))
    forward = _products(probe.jvp(path[-1], tangents), douts)
    backward = _products(probe.vjp(path[-1], douts), tangents)
    if not abs(forward.sum() - backward.sum()) <= 1e-4 * np.linalg.norm(backward):
        yield (
            f"Forward mode: step_jvp gives {forward.sum():.6g} along a random direction, but "
            f"step_vjp gives {backward.sum():.6g}."
        )


def _products(derivatives: list[Value], weights: list[np.ndarray]) -> np.ndarray:
    pairs = zip(derivatives, weights, strict=True)
    return np.concatenate([0.0, *((d * w).real for d, w in pairs if d is not None)], axis=None)


def _changed(names: list[str], got: list[Value], want: list[Value]) -> str:
    """A phrase that names the leaves that differ. It is empty if none does."""
    found = [name for name, a, b in zip(names, got, want, strict=True) if not _same(a, b)]
    return f"{', '.join(found)} changed" if found else ""


def _same(a: Value, b: Value) -> bool:
    """Whether two leaves are equal, up to the order in which parallel kernels add."""
    if a is None or b is None or not is_inexact(b):
        return np.array_equal(a, b)
    size = np.abs(b[np.isfinite(b)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=32 * float(jnp.finfo(b.dtype).eps) * size, equal_nan=True)
