"""Call an engine directly, on flat lists of arrays, in order to test it."""

import jax
import numpy as np

from gradkit._core import PyTree, Value, is_inexact
from gradkit.external._calls import checked_tuple
from gradkit.external._driver import Driver
from gradkit.external._layout import Layout

STEPS = 3

HostLeaves = list[np.ndarray]


class Probe:
    """An engine's step and its derivatives, as functions of flat lists of NumPy arrays.

    The arguments of a step are the leaves of the state and then those of the inputs. Its results
    are the leaves of the next state and then those of the observation.

    Attributes:
        count: The number of leaves in the state.
        start: The arguments of the first step. Every later step gets the same inputs.
        repeats: The number of calls in a short rollout. It is 1 for a `ReplayEngine`, which takes
            all its steps in one call.
    """

    def __init__(self, driver: Driver, inputs: PyTree) -> None:
        self.driver, self.count, self._obs = driver, len(driver.first), driver.obs
        self.repeats = 1 if driver.replays else STEPS
        if driver.replays:
            one, length = driver.inputs.narrowed(), min(STEPS, driver.max_steps)
            leaves = one.read(inputs, "The caller of check_engine")
            inputs = one.build([np.stack([x] * length) for x in leaves])
            self._obs = self._obs and self._obs.stacked(length)
        self._inputs = Layout.of(inputs, "inputs")
        self.start: HostLeaves = [*driver.first, *jax.tree.leaves(inputs)]
        self.argument_names = [*driver.state.names, *self._inputs.names]

    @property
    def obs(self) -> Layout:
        assert self._obs is not None, "known after the first call"
        return self._obs

    @property
    def result_names(self) -> list[str]:
        return [*self.driver.state.names, *self.obs.names]

    def forward(self, args: HostLeaves) -> HostLeaves:
        """The results of one call, checked as a scene would, but in the engine's own dtypes."""
        source, parts = self._call("", ["state", "obs"], args)
        self._obs = self._obs or Layout.of(parts[1], "obs", source)
        pairs = zip([self.driver.state, self.obs], parts, strict=True)
        return [x for layout, part in pairs for x in layout.narrowed().read(part, source, layout)]

    def vjp(self, args: HostLeaves, douts: HostLeaves) -> list[Value]:
        """A gradient for each argument; None where the engine says that there is none."""
        found = self._call("_vjp", ["d_state", "d_inputs"], args, *self._trees(douts, self.obs))
        return self._derivatives(*found, self._inputs, "gradient")

    def jvp(self, args: HostLeaves, tangents: HostLeaves) -> list[Value]:
        """A tangent for each result, or None where the engine says that there is none."""
        found = self._call("_jvp", ["t_state", "t_obs"], args, *self._trees(tangents, self._inputs))
        return self._derivatives(*found, self.obs, "tangent")

    def together(self, rows: list[HostLeaves], douts: list[HostLeaves]) -> list[HostLeaves]:
        """For each example, its results and its gradients, from two calls of a `batched` engine."""
        driver, found = self.driver, []
        state, inputs, obs = (x.stacked(len(rows)) for x in (driver.state, self._inputs, self.obs))

        def stacked(rows: list[HostLeaves], second: Layout) -> tuple[PyTree, PyTree]:
            leaves = map(np.stack, zip(*rows, strict=True))
            return state.take(leaves), second.take(leaves)

        outs = driver.run(method := driver.method, *stacked(rows, inputs))
        for layout, part in zip((state, obs), outs, strict=True):
            found += layout.narrowed().read(part, driver.source(method), layout)
        grads = driver.run(method := f"{method}_vjp", *stacked(rows, inputs), *stacked(douts, obs))
        for layout, part in zip((state, inputs), grads, strict=True):
            found += layout.flatten_derivative(part, driver.source(method))
        return [[x if x is None else np.array(x[i]) for x in found] for i in range(len(rows))]

    def rollout(self, args: HostLeaves, calls: int) -> tuple[list[HostLeaves], HostLeaves]:
        """The arguments of each of several calls, and the results of the last."""
        path, outs = [args], self.forward(args)
        while len(path) < calls:
            path.append([*outs[: self.count], *args[self.count :]])
            outs = self.forward(path[-1])
        return path, outs

    def _trees(self, leaves: HostLeaves, second: Layout) -> tuple[PyTree, PyTree]:
        copies = map(np.array, leaves)
        return self.driver.state.take(copies), second.take(copies)

    def _call(
        self, suffix: str, names: list[str], args: HostLeaves, *more: PyTree
    ) -> tuple[str, PyTree]:
        method = self.driver.method + suffix
        result = self.driver.call(method, *self._trees(args, self._inputs), *more)
        source = self.driver.source(method)
        return source, checked_tuple(result, names, source)

    def _derivatives(self, source: str, parts: PyTree, second: Layout, kind: str) -> list[Value]:
        found: list[Value] = []
        for layout, part in zip([self.driver.state, second], parts, strict=True):
            layout.narrowed().read_gradient(part, source, kind)
            pairs = zip(
                layout.flatten_derivative(part, source, kind), layout.is_inexact, strict=True
            )
            found += [np.array(x) if inexact and x is not None else None for x, inexact in pairs]
        return found


def random_like(rng: np.random.Generator, like: np.ndarray) -> np.ndarray:
    """A random direction like `like`, with no entry near zero. It is zero for integers."""
    if not is_inexact(like):
        return np.zeros_like(like)
    parts = rng.uniform(0.5, 1, (2, *like.shape)) * rng.choice([-1, 1], (2, *like.shape))
    return np.array(parts[0] + 1j * parts[1] if like.dtype.kind == "c" else parts[0], like.dtype)
