"""`external.check_engine`."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradkit.external._calls import entries
from gradkit.external._differences import Slope, slope
from gradkit.external._driver import Driver, is_factory
from gradkit.external._layout import Layout, has_gradient
from gradkit.external._threads import owner_of

_STEPS = 3


def check_engine(engine: Any, inputs: Any = None, *, runtime: str = "default") -> None:
    """Raises unless an engine keeps the promises that a `Scene` relies on.

    It takes a few steps from the first state, and checks:

    - a first call from another thread: it works there, and gives what it gives on this one;
    - determinism: the same call gives the same result;
    - restoring a state: so it does after other calls, and its adjoint depends on none of them;
    - a repeated adjoint: gradients do not pile up;
    - finite differences: they agree with the adjoint, for each leaf of the state and the inputs.

    Args:
        engine: As for `Scene`. An engine that is made here is closed afterwards.
        inputs: One step's. Choose typical ones, not zeros, and away from any kink.
        runtime: As for `Scene`.

    Raises:
        AssertionError: Names each check that failed, and the leaf. An engine's own exception, or
            a wrong shape or dtype, is raised as it would be by a `Scene`.
    """
    inputs = jax.tree.map(lambda x: np.array(jnp.asarray(x)), inputs)
    driver = Driver(engine, owner_of(runtime))
    try:
        probe = _Probe(driver, inputs)
        failures = list(_threads(probe, bound=is_factory(engine)))
        failures = failures or driver.owner.run(lambda: list(_purity(probe)))
        # Differences mean nothing for an engine that is not a function.
        failures = failures or driver.owner.run(lambda: list(_gradients(probe)))
    finally:
        if is_factory(engine):
            driver.close()
    if failures:
        raise AssertionError("\n- ".join([f"Engine {driver.name} fails its checks.", *failures]))


class _Probe:
    """Calls an engine of either kind on flat lists: the state's leaves, then the others.

    A `ReplayEngine`'s one call is of several steps. An `Engine` is called `repeats` times for that.
    """

    def __init__(self, driver: Driver, inputs: Any) -> None:
        self.driver, self.state, self.count = driver, driver.state, len(driver.first)
        self.repeats = 1 if driver.replays else _STEPS
        if driver.replays:
            one = driver.inputs.narrowed()
            leaves = one.read(inputs, "The caller of check_engine")
            length = min(_STEPS, driver.max_steps)
            inputs = one.build([np.stack([x] * length) for x in leaves])
        self.inputs = Layout.of(inputs, "inputs", "check_engine")
        self.start = [*driver.first, *jax.tree.leaves(inputs)]
        self.obs = (
            driver.obs if driver.obs is None or not driver.replays else driver.obs.stacked(length)
        )

    def _trees(self, leaves: list[np.ndarray], second: Layout) -> tuple[Any, Any]:
        copies = (x.copy() for x in leaves)
        return self.state.take(copies), second.take(copies)

    def forward(self, args: list[np.ndarray]) -> list[np.ndarray]:
        method = self.driver.method
        source, result = (
            self.driver.source(method),
            self.driver.call(method, *self._trees(args, self.inputs)),
        )
        state, obs = entries(result, ["state", "obs"], source)
        self.obs = self.obs or Layout.of(obs, "obs", source)
        return _read(self.state, state, source) + _read(self.obs, obs, source)

    def backward(self, args: list[np.ndarray], douts: list[np.ndarray]) -> list[Any]:
        """A gradient for each of `args`; None where the engine says that there is none."""
        assert self.obs is not None
        method = f"{self.driver.method}_vjp"
        trees = (*self._trees(args, self.inputs), *self._trees(douts, self.obs))
        source = self.driver.source(method)
        grads = entries(self.driver.call(method, *trees), ["d_state", "d_inputs"], source)
        found: list[Any] = []
        for layout, grad in zip([self.state, self.inputs], grads, strict=True):
            layout.narrowed().read_gradient(grad, source)
            pairs = zip(layout.spread(grad, source), layout.moving, strict=True)
            found += [np.array(x) if moves and x is not None else None for x, moves in pairs]
        return found

    def next_args(self, args: list[np.ndarray], outs: list[np.ndarray]) -> list[np.ndarray]:
        return [*outs[: self.count], *args[self.count :]]

    def names(self, second: Layout | None) -> list[str]:
        assert second is not None
        return [*self.state.names, *second.names]


def _read(layout: Layout, result: Any, source: str) -> list[np.ndarray]:
    """Checks a result as a scene would, but keeps its digits."""
    return layout.narrowed().read(result, source, layout)


def _threads(probe: _Probe, bound: bool) -> Iterator[str]:
    """An engine from a factory is `bound` to its thread, and is never called on this one."""
    advice = "Give Scene a function that makes the engine, so that it lives on one thread."
    try:
        there = probe.driver.owner.run(probe.forward, probe.start)
    except RuntimeError as error:
        if bound:
            raise
        probe.forward(probe.start)
        yield f"A first call from another thread: {error}. It works on this thread. {advice}"
        return
    if bound or not _differing(probe.forward(probe.start), there):
        return
    if not _differing(probe.driver.owner.run(probe.forward, probe.start), there):
        yield f"A first call from another thread: the result depends on the thread. {advice}"


def _purity(probe: _Probe) -> Iterator[str]:
    def differences(check: str, a: Any, b: Any, names: list[str], meaning: str) -> Iterator[str]:
        if places := _differing(a, b):
            yield f"{check}: {', '.join(names[i] for i in places)} changed {meaning}."

    start, rng = probe.start, np.random.default_rng(0)
    first = probe.forward(start)
    outputs, grads = (
        probe.names(probe.obs),
        [f"the gradient of {x}" for x in probe.names(probe.inputs)],
    )
    meaning = "when a call was repeated. Keep all that a step depends on, seeds too, in the state"
    yield from differences("Determinism", probe.forward(start), first, outputs, meaning)

    douts = [_random(rng, x) for x in first]
    probe.forward(start)
    gradient = probe.backward(start, douts)
    meaning = "when the call was repeated. Clear the gradients and the tape each time"
    again = probe.backward(start, douts)
    yield from differences("A repeated adjoint", again, gradient, grads, meaning)

    def wander() -> None:
        args = start
        for _ in range(_STEPS):
            args = probe.next_args(args, probe.forward(args))

    wander()
    meaning = "after other steps had run. Restore everything from the state that is passed in"
    yield from differences("Restoring a state", probe.forward(start), first, outputs, meaning)
    if not _differing(again, gradient):
        wander()
        meaning = "after other steps had run. The adjoint must use its arguments, not the last step"
        later = probe.backward(start, douts)
        yield from differences("Restoring a state", later, gradient, grads, meaning)


def _gradients(probe: _Probe) -> Iterator[str]:
    """Over several steps, so that a gradient lost through a part that has none shows too."""
    start, rng = probe.start, np.random.default_rng(1)
    if not probe.driver.replays:  # a first state is often a special point, such as rest
        for _ in range(2):
            start = probe.next_args(start, probe.forward(start))
    path, outs = _path(probe, start)
    names = probe.names(probe.inputs)
    if not all(np.isfinite(x).all() for x in outs[-1]):
        yield "Finite differences: the results are not finite. Choose other inputs."
        return
    douts = [_random(rng, x) for x in outs[-1]]
    # A part of the state whose gradient is None is declared to have none.
    exempt = [x is None for x in probe.backward(path[-1], douts)[: probe.count]]
    eps = max((float(jnp.finfo(x.dtype).eps) for x in outs[-1] if has_gradient(x)), default=0)
    wrong: dict[str, str] = {}
    for which, output in enumerate(probe.names(probe.obs)):
        if not has_gradient(douts[which]) or exempt[which : which + 1] == [True]:
            continue
        seed = [x if i == which else np.zeros_like(x) for i, x in enumerate(douts)]
        for i, gradient in enumerate(_pulled_back(probe, path, seed)):
            x = start[i]
            if (
                names[i] in wrong
                or not has_gradient(x)
                or not x.size
                or exempt[i : i + 1] == [True]
            ):
                continue
            terms = _terms(probe, start, i, which, seed[which])
            direction = _random(rng, x).astype(np.result_type(x.dtype, np.float64))
            if verdict := _verdict(slope(terms, x, gradient, direction, eps), eps):
                wrong[names[i]] = f"the derivative of {output} by {names[i]} {verdict}"
    yield from (f"Finite differences: {text}." for text in wrong.values())


def _path(probe: _Probe, args: list[np.ndarray]) -> tuple[list[Any], list[Any]]:
    """The arguments and the results of each call in a short rollout."""
    path, outs = [], []
    for _ in range(probe.repeats):
        path.append(args)
        outs.append(probe.forward(args))
        args = probe.next_args(args, outs[-1])
    return path, outs


def _pulled_back(probe: _Probe, path: list[Any], douts: list[np.ndarray]) -> list[np.ndarray]:
    """The gradients of a rollout's first arguments. Every step has the same inputs."""
    count, totals = probe.count, [0.0 * x for x in path[0][probe.count :]]
    for args in reversed(path):
        found = probe.backward(args, douts)
        grads = [np.zeros_like(x) if d is None else d for d, x in zip(found, args, strict=True)]
        douts = [*grads[:count], *map(np.zeros_like, douts[count:])]
        totals = [total + grad for total, grad in zip(totals, grads[count:], strict=True)]
    return [*douts[:count], *totals]


def _terms(
    probe: _Probe, args: list[np.ndarray], i: int, which: int, weights: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """One of a rollout's last results, weighted, as a function of one of its first arguments."""

    def terms(x: np.ndarray) -> np.ndarray:
        try:
            with np.errstate(all="ignore"):
                out = _path(probe, [*args[:i], np.asarray(x), *args[i + 1 :]])[1][-1][which]
        except RuntimeError:  # a long step may leave what the engine accepts
            return np.array(np.nan)
        return (out.astype(np.result_type(out.dtype, np.float64)) * weights).real

    return terms


def _verdict(found: Slope | None, eps: float) -> str | None:
    if found is None:
        return "cannot be measured, since the engine fails near this point"
    size = max(abs(found.measured), found.size)
    tolerance = 1e-4 if eps < 1e-10 else 1e-3
    # Written so that a NaN fails.
    if not abs(found.measured - found.predicted) <= tolerance * size + 4 * found.doubt:
        return (
            f"is {found.measured:.6g} along a random direction, but the adjoint gives "
            f"{found.predicted:.6g}"
        )
    if found.doubt > max(0.1 * size, 1000 * found.rounding):
        return "cannot be measured, since the engine is noisy or not smooth near this point"
    return None


def _random(rng: np.random.Generator, like: np.ndarray) -> np.ndarray:
    """Entries of either sign, none near zero; or zeros, for an array without a gradient."""
    if not has_gradient(like):
        return np.zeros_like(like)
    parts = rng.uniform(0.5, 1, (2, *like.shape)) * rng.choice([-1, 1], (2, *like.shape))
    return np.array(parts[0] + 1j * parts[1] if like.dtype.kind == "c" else parts[0], like.dtype)


def _differing(got: list[Any], want: list[Any]) -> list[int]:
    return [i for i, pair in enumerate(zip(got, want, strict=True)) if not _same(*pair)]


def _same(a: Any, b: Any) -> bool:
    """Equal, up to the rounding of sums that parallel kernels add in any order."""
    if a is None or b is None or not has_gradient(b):
        return np.array_equal(a, b)
    size = np.abs(b[np.isfinite(b)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=32 * float(jnp.finfo(b.dtype).eps) * size, equal_nan=True)
