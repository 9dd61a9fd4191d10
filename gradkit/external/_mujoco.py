"""MuJoCo as an `Engine`."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from gradkit.external._calls import extra
from gradkit.external._layout import has_gradient, moving_leaves

_STATE = ("qpos", "qvel", "act", "time", "warmstart")
_CONTROLS = ("ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat", "eq_active")
# An inertia can be far below 1, and a step must be small beside it.
_SMALLEST_PARAMETER = 1e-3


class MujocoEngine:
    """A MuJoCo model, differentiated by central differences in float64.

    The state is a dict of `qpos`, `qvel`, `act`, `time` and the solver's `warmstart`. Gradients
    are with respect to those very numbers, so a quaternion's has four entries.

    A step's inputs are `ctrl`, or a dict with any of `ctrl`, `qfrc_applied`, `xfrc_applied`,
    `mocap_pos`, `mocap_quat`, `eq_active`, and the floating-point fields of the model and of its
    `opt`, such as `body_mass`, `dof_damping` or `gravity`. They hold for that step only.

    Args:
        model: A `mujoco.MjModel`, which is copied.
        substeps: Calls of `mj_step` in one step.
        observe: `observe(model, data)` returns the observation after a step, as a pytree of
            arrays. By default it is `data.sensordata`.
        eps: The relative step of the differences.
    """

    def __init__(
        self,
        model: Any,
        *,
        substeps: int = 1,
        observe: Callable[[Any, Any], Any] | None = None,
        eps: float = 1e-6,
    ) -> None:
        self._mj = mj = extra("mujoco", "mujoco")
        if not isinstance(model, mj.MjModel):
            raise TypeError(
                f"MujocoEngine takes a mujoco.MjModel, but got {type(model).__name__}. Make one "
                "with MjModel.from_xml_path or from_xml_string."
            )
        if not isinstance(substeps, (int, np.integer)) or substeps < 1 or not eps > 0:
            raise ValueError(f"substeps and eps must be positive, but are {substeps!r}, {eps!r}.")
        _check_supported(mj, model)
        self._model, self._substeps, self._eps = copy.copy(model), substeps, eps
        self._variants: dict[tuple[str, ...], Any] = {(): self._model}
        self._data = mj.MjData(self._model)
        self._observe = observe or (lambda model, data: data.sensordata)
        self._observes = observe is not None or model.nsensordata > 0

        # Only the whole of this vector restores a simulation bit for bit.
        self._whole = int(mj.mjtState.mjSTATE_INTEGRATION)
        self._blank = self._vector()
        self._spans = {name: self._span(name) for name in (*_STATE, *_CONTROLS)}
        mj.mj_forward(self._model, self._data)
        self.obs_like = jax.tree.map(np.array, self._observe(self._model, self._data))
        if any(x.dtype != np.float64 for x in moving_leaves(self.obs_like)):
            raise TypeError("observe must return float64, since its results are differenced.")

    def init(self) -> dict[str, np.ndarray]:
        """The model's `qpos0`, at rest."""
        return self._state(self._blank)

    def step(self, state: Any, inputs: Any) -> tuple[Any, Any]:
        """The next state and its observation. NaN in gives NaN out."""
        model, start, fields = self._loaded(state, inputs)
        if not _is_finite(start, *fields.values()):
            lost = jax.tree.map(lambda x: x * np.nan if has_gradient(x) else x, self.obs_like)
            return self._state(start * np.nan), lost
        after = self._advanced(model, start, self._observes)
        self._check_warnings()
        return self._state(after), jax.tree.map(np.array, self._observe(model, self._data))

    def step_vjp(self, state: Any, inputs: Any, d_state: Any, d_obs: Any) -> tuple[Any, Any]:
        """Takes two steps for each number in the state and the inputs."""
        model, start, fields = self._loaded(state, inputs)
        d_after = np.zeros_like(start)
        for name in _STATE:
            d_after[self._spans[name]] = d_state[name]
        observes = any(d.any() for d in moving_leaves(d_obs))
        weights = np.concatenate([d_after, *moving_leaves(d_obs if observes else None)], axis=None)
        finite = _is_finite(start, *fields.values())

        def results() -> np.ndarray:
            after = self._advanced(model, start, observes)
            if not observes:
                return after
            seen = map(np.asarray, jax.tree.leaves(self._observe(model, self._data)))
            return np.concatenate([after, *filter(has_gradient, seen)], axis=None)

        def gradient(name: str, like: Any) -> np.ndarray:
            slopes: Any = np.full(np.size(like), np.nan)
            if finite and name in fields:
                slopes = list(self._parameter_slopes(model, name, fields[name], results, weights))
            elif finite:
                slopes = list(self._slopes(start[self._spans[name]], 1.0, results, weights))
            return np.array(slopes, like.dtype).reshape(like.shape)

        # The warm start has no effect, unless the solver runs out of iterations.
        names = _STATE if finite and self._runs_out(model, start) else _STATE[:-1]
        d_state = {"warmstart": None} | {name: gradient(name, state[name]) for name in names}
        grads = {n: gradient(n, x) if has_gradient(x) else None for n, x in _named(inputs).items()}
        self._check_warnings()
        return d_state, grads if isinstance(inputs, Mapping) else grads.get("ctrl")

    def _slopes(
        self, x: np.ndarray, smallest: float, results: Callable[[], np.ndarray], weights: np.ndarray
    ) -> Iterator[float]:
        """The derivative of `weights @ results()` by each entry of `x`, which it reads."""
        for i, middle in enumerate(x.tolist()):
            step = self._eps * max(abs(middle), smallest)
            x[i] = high = middle + step
            above = results()
            x[i] = low = middle - step
            slope = (above - results()) @ weights / (high - low)
            x[i] = middle
            yield slope

    def _parameter_slopes(
        self, model: Any, name: str, x: np.ndarray, results: Any, weights: np.ndarray
    ) -> Iterator[float]:
        def with_parameter() -> np.ndarray:
            self._set(model, {name: x})
            return results()

        yield from self._slopes(x.reshape(-1), _SMALLEST_PARAMETER, with_parameter, weights)
        self._set(model, {name: x})

    def _loaded(self, state: Any, inputs: Any) -> tuple[Any, np.ndarray, dict[str, np.ndarray]]:
        """A model with the parameters among `inputs`, the state vector, and those parameters."""
        self._data.warning.number[:] = 0
        start, fields = self._blank.copy(), {}
        for name in _STATE:
            start[self._spans[name]] = state[name]
        for name, value in _named(inputs).items():
            if name in _CONTROLS:
                start[self._spans[name]] = _fitted(name, value, getattr(self._data, name)).ravel()
            else:
                fields[name] = _fitted(name, value, getattr(_holder(self._model, name), name))
        # Each set of parameters has a copy of the model, so that none leaks into another step.
        if (key := tuple(sorted(fields))) not in self._variants:
            self._variants[key] = copy.copy(self._model)
        if fields and _is_finite(*fields.values()):
            self._set(self._variants[key], fields)
        return self._variants[key], start, fields

    def _set(self, model: Any, fields: Mapping[str, np.ndarray]) -> None:
        for name, value in fields.items():
            setattr(_holder(model, name), name, value if value.ndim else float(value))
        self._mj.mj_setState(model, self._data, self._blank, self._whole)
        self._mj.mj_setConst(model, self._data)

    def _advanced(self, model: Any, start: np.ndarray, observes: bool) -> np.ndarray:
        self._mj.mj_setState(model, self._data, start, self._whole)
        self._mj.mj_step(model, self._data, self._substeps)
        after = np.empty_like(start)
        self._mj.mj_getState(model, self._data, after, self._whole)
        if observes:  # mj_step leaves sensors and positions as they were before it moved
            self._mj.mj_forward(model, self._data)
        return after

    def _runs_out(self, model: Any, start: np.ndarray) -> bool:
        self._mj.mj_setState(model, self._data, start, self._whole)
        for _ in range(self._substeps):
            self._mj.mj_step(model, self._data)
            if self._data.nefc and self._data.solver_niter.max() >= model.opt.iterations:
                return True
        return False

    def _check_warnings(self) -> None:
        """MuJoCo would go on, after resetting the simulation or dropping contacts."""
        if (counts := self._data.warning.number).any():
            name = self._mj.mjtWarning(int(counts.argmax())).name
            raise FloatingPointError(
                f"MuJoCo warned {name}, so the step is not valid. If the simulation is unstable, "
                "use a shorter timestep or smaller inputs."
            )

    def _vector(self) -> np.ndarray:
        vector = np.empty(self._mj.mj_stateSize(self._model, self._whole))
        self._mj.mj_getState(self._model, self._data, vector, self._whole)
        return vector

    def _span(self, name: str) -> slice:
        bit = int(getattr(self._mj.mjtState, f"mjSTATE_{name.upper()}"))
        first = self._mj.mj_stateSize(self._model, self._whole & (bit - 1))
        return slice(first, first + self._mj.mj_stateSize(self._model, bit))

    def _state(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        state = {name: vector[self._spans[name]].copy() for name in _STATE}
        return state | {"time": state["time"].reshape(())}


def _check_supported(mj: Any, model: Any) -> None:
    size = mj.mj_stateSize(model, int(mj.mjtState.mjSTATE_FULLPHYSICS))
    sleeps = model.opt.enableflags & int(getattr(mj.mjtEnableBit, "mjENBL_SLEEP", 0))
    if sleeps or size != 1 + model.nq + model.nv + model.na:
        raise ValueError(
            "This model has state beyond qpos, qvel and act, which MujocoEngine cannot "
            "differentiate: delays, plugin state, plasticity or sleeping bodies."
        )


def _named(inputs: Any) -> Mapping[str, np.ndarray]:
    if isinstance(inputs, (tuple, list)):
        raise TypeError("The inputs must be one array, which is ctrl, or a dict of arrays.")
    return {} if inputs is None else inputs if isinstance(inputs, Mapping) else {"ctrl": inputs}


def _holder(model: Any, name: str) -> Any:
    """The model or its options, whichever has a parameter of this name."""
    for holder in (model, model.opt):
        if np.asarray(getattr(holder, name, None)).dtype == np.float64:
            return holder
    raise ValueError(
        f"The input {name!r} is none of {', '.join(_CONTROLS)}, and no floating-point field of "
        "the model or of model.opt."
    )


def _fitted(name: str, value: Any, like: Any) -> np.ndarray:
    array, shape = np.array(value, np.float64), np.shape(like)
    if array.shape != shape and not (array.ndim == 0 and np.size(like) == 1):
        raise ValueError(f"The input {name!r} must have shape {shape}, but has {array.shape}.")
    return array.reshape(shape)


def _is_finite(*arrays: np.ndarray) -> bool:
    return all(np.isfinite(x).all() for x in arrays)
