"""The adjoint of a MuJoCo step: the cotangents, times a Jacobian from finite differences.

Those are MuJoCo's own where they pass a check, and otherwise those of `jacobian`, entry by entry.
While a gradient is being put together, NaN marks the entries that are still missing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from gradkit._core import PyTree, Value, central, is_inexact
from gradkit.external._engines._mujoco._fields import (
    limits,
    parameter_steps,
    tight_tolerance,
)
from gradkit.external._engines._mujoco._inertia import MjModel
from gradkit.external._engines._mujoco._jacobian import jacobian
from gradkit.external._engines._mujoco._simulator import (
    STATE,
    Settings,
    Simulator,
    is_finite,
    named,
)
from gradkit.external._engines._mujoco._transitions import Transitions
from gradkit.external._layout import inexact_leaves

# The parts of the state vector that `Transitions` covers.
_QUICK = ("time", "qpos", "qvel", "act", "ctrl")
_EPS = float(np.finfo(np.float64).eps)

# From a state vector to the flat results whose differences are taken.
Results = Callable[[np.ndarray], np.ndarray]


class AdjointSimulator(Simulator):
    """A `Simulator` that can differentiate its step."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._transitions: dict[MjModel, Transitions] = {}

    def step_vjp(
        self, state: PyTree, inputs: PyTree, d_state: PyTree, d_obs: PyTree
    ) -> tuple[PyTree, PyTree]:
        """As `MujocoEngine.step_vjp`."""
        model, start, fields = self._loaded(state, inputs)
        d_seen = inexact_leaves(d_obs) if self._observes else []
        d_seen = d_seen if any(d.any() for d in d_seen) else []
        weights = np.concatenate([*(d_state[name] for name in STATE), *d_seen], axis=None)
        given = named(inputs)
        names = [*STATE, *(name for name, x in given.items() if is_inexact(x))]
        # Without a cotangent the gradient is zero even at NaN, so that a loss can mask an example.
        found: dict[str, np.ndarray | None] = {}
        if weights.any() and is_finite(start, weights, *fields.values()):
            found = self._gradients(model, start, fields, names, weights, bool(d_seen))
        default = np.nan if weights.any() else 0.0

        def shaped(name: str, like: Value) -> np.ndarray | None:
            if name not in found:
                return np.full_like(like, default) if name in names else None
            slopes = found[name]
            return slopes if slopes is None else slopes.astype(like.dtype).reshape(like.shape)

        grads = {name: shaped(name, x) for name, x in given.items()}
        d_state = {name: shaped(name, state[name]) for name in STATE}
        return d_state, grads if isinstance(inputs, Mapping) else grads.get("ctrl")

    def _gradients(
        self,
        model: MjModel,
        start: np.ndarray,
        fields: dict[str, np.ndarray],
        names: list[str],
        weights: np.ndarray,
        observes: bool,
    ) -> dict[str, np.ndarray | None]:
        """The flat gradient for each of `names`. The result is empty if the step is unstable."""
        path, runs_out = self._path(model, start)
        if not self._is_valid():
            return {}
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

        # The warm start has no effect, unless the solver runs out of iterations.
        parts = [name for name in names if name not in fields and (runs_out or name != "warmstart")]
        with tight_tolerance(model):
            gradient = np.full_like(start, np.nan)
            if not runs_out and not (observes and self._settings.observe):
                self._fill_quickly(gradient, model, path, weights, whole)
            self._fill(gradient, parts, model, start, weights, whole)
            grads = {name: gradient[self._spans[name]] for name in parts}
            grads |= {name: by_parameter(name) for name in names if name in fields}
        return {"warmstart": None, **grads} if self._is_valid() else {}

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
        parts: Sequence[str],
        model: MjModel,
        start: np.ndarray,
        weights: np.ndarray,
        results: Results,
    ) -> None:
        """Replaces each NaN in these `parts` of the gradient of `start`, entry by entry."""
        is_missing, middle = np.isnan(gradient), None
        for name in parts:
            x, entries = start[span := self._spans[name]], is_missing[span].nonzero()[0]
            if entries.size:
                middle = results(start) if middle is None else middle
                steps = self._settings.eps * np.maximum(np.abs(x), 1.0)
                bounds, clamped = limits(model, name, x), middle.size - weights.size
                found = jacobian(lambda: results(start), x, entries, middle, steps, bounds, clamped)
                gradient[span][entries] = found[:, clamped:] @ weights

    def _fill_quickly(
        self,
        gradient: np.ndarray,
        model: MjModel,
        path: list[np.ndarray],
        weights: np.ndarray,
        whole: Results,
    ) -> None:
        """Writes the parts of the gradient of `path[0]` that `Transitions` finds, if they hold."""
        eps, states, spans = self._settings.eps, self._state_indices, self._spans
        if model not in self._transitions:
            self._transitions[model] = Transitions(model, spans, eps, self._settings.threads)
        transitions, d, d_ctrl = self._transitions[model], np.zeros_like(gradient), 0.0
        d[states] = weights[: states.size]
        if not transitions.is_usable or d[spans["warmstart"]].any():
            return
        if (d_sensors := weights[states.size :]).size:
            d += transitions.pull_back(self._data, path[-1], None, d_sensors)
            self._fill(d, _QUICK, model, path[-1], weights, partial(self._results, model, 0, True))
        direction = transitions.direction(start := path[0])
        substep = partial(self._results, model, 1, False)
        for before, after in zip(path[-2::-1], path[:0:-1], strict=True):
            d_ctrl, d_after = d_ctrl + d[spans["ctrl"]], d[states]
            d = transitions.pull_back(self._data, before, after, d)
            if before is start:
                direction[np.isnan(d)] = 0
            self._fill(d, _QUICK, model, before, d_after, substep)
        d[spans["ctrl"]] += d_ctrl
        # One difference of the whole step shows a kink on the way, or that MuJoCo skipped too much.
        above, below = (whole(start + h * direction)[-weights.size :] for h in (eps, -eps))
        terms, rounding = d * direction, 100 * _EPS / eps * np.abs(weights) @ np.abs(above)
        gap = abs(central(above, below, eps) @ weights - terms.sum())
        if gap <= 1e-5 * np.abs(terms).max() + rounding:
            for name in _QUICK:
                gradient[spans[name]] = d[spans[name]]

    def _path(self, model: MjModel, start: np.ndarray) -> tuple[list[np.ndarray], bool]:
        """The state vector around each substep, and whether the solver ran out of iterations."""
        path, runs_out, data = [start], False, self._data
        self._mj.mj_setState(model, data, start, self._whole)
        for _ in range(self._settings.substeps):
            self._mj.mj_step(model, data)
            path.append(self._vector(model))
            runs_out |= bool(data.nefc and data.solver_niter.max() >= model.opt.iterations)
        return path, runs_out

    def _set(self, model: MjModel, fields: Mapping[str, np.ndarray]) -> None:
        super()._set(model, fields)
        if model in self._transitions and any(name.endswith("range") for name in fields):
            self._transitions[model].read_limits()
