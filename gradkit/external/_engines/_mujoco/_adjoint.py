"""The adjoint of a MuJoCo step: the cotangents, times a Jacobian from finite differences.

Those are MuJoCo's own where they pass a check, and otherwise those of `jacobian`, entry by entry.
While a gradient is being put together, NaN marks the entries that are still missing.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from gradkit._core import PyTree, central, is_inexact
from gradkit.external._differences import Flags
from gradkit.external._engines._mujoco._fields import (
    TightTolerance,
    limits,
    parameter_steps,
)
from gradkit.external._engines._mujoco._inertia import MjModel
from gradkit.external._engines._mujoco._jacobian import ROUNDING, jacobian
from gradkit.external._engines._mujoco._simulator import (
    STATE,
    Settings,
    Simulator,
    is_finite,
    named,
)
from gradkit.external._engines._mujoco._transitions import Kind, Transitions
from gradkit.external._layout import inexact_leaves

# From a state vector to the flat results whose differences are taken.
Results = Callable[[np.ndarray], np.ndarray]


class _Path(NamedTuple):
    """What happens in the substeps of one step.

    Attributes:
        vectors: The state vector before each substep, and after the last.
        kinds: The kind of each substep.
        runs_out: Whether the solver ever ran out of iterations.
    """

    vectors: list[np.ndarray]
    kinds: list[Kind]
    runs_out: bool


class AdjointSimulator(Simulator):
    """A `Simulator` that can differentiate its step."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._transitions: dict[MjModel, Transitions] = {}

    def step_vjp(
        self,
        state: np.ndarray,
        inputs: PyTree,
        d_state: np.ndarray,
        d_obs: PyTree,
        wanted: Flags = None,
    ) -> tuple[np.ndarray, PyTree]:
        """As `MujocoEngine.step_vjp`, for a packed state.

        Args:
            wanted: For each leaf of `inputs`, whether its gradient is read.
        """
        model, start, fields = self._loaded(state, inputs)
        d_seen = inexact_leaves(d_obs) if self._observes else []
        observes = any(map(np.count_nonzero, d_seen))
        weights = np.concatenate([d_state, *d_seen], axis=None) if observes else d_state
        given = named(inputs)
        names = [name for name, x in given.items() if any(map(is_inexact, jax.tree.leaves(x)))]
        if wanted and not all(wanted):
            flags = named(jax.tree.unflatten(jax.tree.structure(inputs), wanted))
            names = [name for name in names if any(jax.tree.leaves(flags[name]))]
        # Without a cotangent the gradient is zero even at NaN, so that a loss can mask an example.
        found, has_cotangent = None, np.count_nonzero(weights)
        if has_cotangent and is_finite(start, weights, *fields.values()):
            found = self._gradients(model, start, fields, names, weights, observes)
        if found is None:
            fill = np.nan if has_cotangent else 0.0
            found = np.full_like(start, fill), {n: np.full(x.size, fill) for n, x in fields.items()}
        gradient, by_field = found
        grads = copy.copy(given) if isinstance(given, dict) else {}  # keeps the type of the dict
        for name, x in given.items():
            grads[name] = None
            if name in names:
                slopes = by_field[name] if name in fields else gradient[self._spans[name]]
                grads[name] = _shaped(slopes, x)
        return gradient[self._state_indices], grads if given is inputs else grads.get("ctrl")

    def _gradients(
        self,
        model: MjModel,
        start: np.ndarray,
        fields: dict[str, np.ndarray],
        names: list[str],
        weights: np.ndarray,
        observes: bool,
    ) -> tuple[np.ndarray, dict[str, np.ndarray]] | None:
        """The gradients of the state vector and of each field, or None if the step is unstable.

        Of the inputs, only those in `names` are sure to have their gradient.
        """
        if model not in self._transitions:
            eps, threads = self._settings.eps, self._settings.threads
            self._transitions[model] = Transitions(model, self._data, self._spans, eps, threads)
        path = self._path(model, start)
        if not self._is_valid():
            return None
        whole = partial(self._results, model, self._settings.substeps, observes)

        def by_parameter(name: str) -> np.ndarray:
            def with_parameter() -> np.ndarray:
                self._set(model, {name: fields[name]})
                return whole(start)

            if not (x := fields[name].reshape(-1)).size:
                return x
            steps = parameter_steps(model, name, x, self._settings.eps)
            bounds = limits(model, name, x)
            found = jacobian(with_parameter, x, np.arange(x.size), whole(start), steps, bounds)
            self._set(model, {name: fields[name]})
            return found[:, -weights.size :] @ weights

        with TightTolerance(model, converges=not path.runs_out):
            gradient = None
            if not path.runs_out and not (observes and self._settings.observe):
                gradient = self._quick_gradient(model, path, weights, observes)
                if gradient is None and set(path.kinds) != {"constrained"}:
                    # A constraint may be about to begin.
                    wary = path._replace(kinds=["constrained"] * len(path.kinds))
                    gradient = self._quick_gradient(model, wary, weights, observes)
            missing = [name for name in names if name not in fields and name != "ctrl"]
            if gradient is None:
                gradient = np.zeros_like(start)
                # The warm start has no effect, unless the solver runs out of iterations.
                missing = [name for name in STATE if path.runs_out or name != "warmstart"]
                missing += [name for name in names if name not in fields]
            for name in missing:
                gradient[self._spans[name]] = np.nan
            self._fill(gradient, model, start, weights, whole)
            by_field = {name: by_parameter(name) for name in names if name in fields}
        return (gradient, by_field) if self._is_valid() else None

    def _results(
        self, model: MjModel, substeps: int, observes: bool, start: np.ndarray
    ) -> np.ndarray:
        """Some quantities that limits clamp, the next state and the observation, in one vector."""
        after, data = self._advanced(model, start, substeps, observes), self._data
        seen = inexact_leaves(self._observe(model, data)) if observes else []
        # The first three show which side of a limit is the inside, and have no cotangent.
        parts = [data.act, data.actuator_force, data.qfrc_actuator, after[self._state_indices]]
        return np.concatenate(parts + seen, axis=None)

    def _fill(
        self,
        gradient: np.ndarray,
        model: MjModel,
        start: np.ndarray,
        weights: np.ndarray,
        results: Results,
    ) -> None:
        """Replaces each NaN in the gradient of `start`, entry by entry."""
        if not np.count_nonzero(is_missing := np.isnan(gradient)):
            return
        middle = results(start)
        for name, span in self._spans.items():
            x, entries = start[span], is_missing[span].nonzero()[0]
            if entries.size:
                steps = self._settings.eps * np.maximum(np.abs(x), 1.0)
                bounds, clamped = limits(model, name, x), middle.size - weights.size
                found = jacobian(lambda: results(start), x, entries, middle, steps, bounds, clamped)
                gradient[span][entries] = found[:, clamped:] @ weights

    def _quick_gradient(
        self, model: MjModel, path: _Path, weights: np.ndarray, observes: bool
    ) -> np.ndarray | None:
        """The gradient of the state vector from `Transitions`, or None if that does not hold.

        It is zero for the warm start, and for the inputs other than `ctrl`.
        """
        settings, states, spans = self._settings, self._state_indices, self._spans
        transitions = self._transitions[model]
        vectors, d = path.vectors, np.zeros(self._blank.size)
        d[states] = weights[: states.size]
        if not transitions.is_usable or np.count_nonzero(d[spans["warmstart"]]):
            return None
        if observes:
            d += transitions.from_sensors(vectors[-1], weights[states.size :])
            self._fill(d, model, vectors[-1], weights, partial(self._results, model, 0, True))
        substep, d_ctrl = partial(self._results, model, 1, False), np.zeros(self._shapes["ctrl"])
        for i in reversed(range(settings.substeps)):
            d_ctrl, d_after = d_ctrl + d[spans["ctrl"]], d[states]
            d, direction = transitions.pull_back(vectors[i], vectors[i + 1], d, path.kinds[i])
            self._fill(d, model, vectors[i], d_after, substep)
        d[spans["ctrl"]] += d_ctrl
        return d if self._holds(model, vectors[0], d, direction, weights, observes) else None

    def _holds(
        self,
        model: MjModel,
        start: np.ndarray,
        gradient: np.ndarray,
        direction: np.ndarray,
        weights: np.ndarray,
        observes: bool,
    ) -> bool:
        """Whether a gradient agrees with one difference of the whole step along `direction`.

        That shows a kink on the way, or that MuJoCo's differences skipped too much.
        """
        eps, sides = self._settings.eps, []
        for moved in (start + (shift := eps * direction), start - shift):
            after = self._advanced(model, moved, self._settings.substeps, observes)
            after = after[self._state_indices]
            sides.append(np.concatenate([after, self._data.sensordata]) if observes else after)
        gap = abs(central(sides[0], sides[1], eps) @ weights - gradient @ direction)
        allowed = 1e-5 * np.abs(gradient * direction).max()
        return gap <= allowed or gap <= allowed + ROUNDING / eps * np.abs(weights) @ np.abs(
            sides[0]
        )

    def _path(self, model: MjModel, start: np.ndarray) -> _Path:
        vectors, kinds, runs_out, data = [start], [], False, self._data
        self._mj.mj_setState(model, data, start, self._whole)
        for _ in range(self._settings.substeps):
            self._mj.mj_step(model, data)
            vectors.append(self._vector(model))
            kinds.append(self._transitions[model].kind_of_step())
            runs_out |= bool(data.nefc and data.solver_niter.max() >= model.opt.iterations)
        return _Path(vectors, kinds, runs_out)

    def _set(self, model: MjModel, fields: Mapping[str, np.ndarray]) -> None:
        super()._set(model, fields)
        if model in self._transitions and any(name.endswith("range") for name in fields):
            self._transitions[model].read_limits()


def _shaped(slopes: np.ndarray, like: PyTree) -> PyTree:
    """A flat gradient in the form of its input."""
    if isinstance(like, (list, tuple)):
        rows = list(map(_shaped, np.split(slopes, len(like)), like))
        leaves = jax.tree.leaves(rows, lambda row: row is None)
        return jax.tree.unflatten(jax.tree.structure(like), leaves)
    like = np.asarray(like)
    return slopes.astype(like.dtype).reshape(like.shape) if is_inexact(like) else None
