"""The models and data on which one thread steps MuJoCo.

Each call restores MuJoCo's whole integration state from its arguments, so that it is pure.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import numpy as np

from gradkit._core import PyTree, Value, is_inexact
from gradkit.external._calls import import_extra
from gradkit.external._engines._mujoco._fields import (
    field_owner,
    mutable_copy,
    set_parameters,
)
from gradkit.external._engines._mujoco._inertia import MjData, MjModel
from gradkit.external._engines._mujoco._threads import Threads

STATE = ("qpos", "qvel", "act", "time", "warmstart")
_CONTROLS = ("ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat", "eq_active")
_UNSTABLE = (
    "mjWARN_BADQPOS",
    "mjWARN_BADQVEL",
    "mjWARN_BADQACC",
    "mjWARN_BADCTRL",
    "mjWARN_INERTIA",
)


@dataclass(frozen=True)
class Settings:
    """What the simulators of one `MujocoEngine` share.

    Attributes:
        model: The model, which is only read.
        observe: Returns an observation that nothing else refers to. None stands for the sensors.
        gives_nan: Whether an unstable step gives NaN, in place of an error.
    """

    model: MjModel
    substeps: int
    observe: Callable[[MjModel, MjData], PyTree] | None
    eps: float
    gives_nan: bool
    threads: Threads


class Simulator:
    """Does the work of a `MujocoEngine`, for one call at a time."""

    def __init__(self, settings: Settings) -> None:
        self._mj = mj = import_extra("mujoco", "mujoco")
        self._settings, self._model = settings, settings.model
        self._variants: dict[tuple[str, ...], MjModel] = {}
        self._datas: dict[int, MjData] = {}
        self._data = self._data_of(self._model)
        self._observe = settings.observe or (lambda model, data: data.sensordata.copy())
        self._observes = settings.observe is not None or self._model.nsensordata > 0

        # Only the whole of this vector restores a simulation bit for bit.
        self._whole = int(mj.mjtState.mjSTATE_INTEGRATION)
        self._blank = np.empty(mj.mj_stateSize(self._model, self._whole))
        mj.mj_getState(self._model, self._data, self._blank, self._whole)
        self._spans = {name: self._span(name) for name in (*STATE, *_CONTROLS)}
        self._state_indices = np.r_[tuple(self._spans[name] for name in STATE)]
        mj.mj_forward(self._model, self._data)
        self.obs_like = self._observe(self._model, self._data)

    def init(self) -> dict[str, np.ndarray]:
        """As `MujocoEngine.init`."""
        return self._state(self._blank)

    def step(self, state: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """As `MujocoEngine.step`."""
        model, start, fields = self._loaded(state, inputs)
        if is_finite(start, *fields.values()):
            after = self._advanced(model, start, self._settings.substeps, self._observes)
            if self._is_valid():
                return self._state(after), self._observe(model, self._data)
        lost = jax.tree.map(lambda x: x * np.nan if is_inexact(x) else x, self.obs_like)
        return self._state(start * np.nan), lost

    def _loaded(
        self, state: PyTree, inputs: PyTree
    ) -> tuple[MjModel, np.ndarray, dict[str, np.ndarray]]:
        """A model with the parameters among `inputs`, the state vector, and those parameters."""
        start, fields = self._blank.copy(), {}
        for name in STATE:
            start[self._spans[name]] = state[name]
        for name, value in named(inputs).items():
            if name in _CONTROLS:
                start[self._spans[name]] = _fitted(name, value, getattr(self._data, name)).ravel()
            elif (owner := field_owner(self._model, name)) is not None:
                fields[name] = _fitted(name, value, getattr(owner, name))
            else:
                raise ValueError(
                    f"The input {name!r} is none of {', '.join(_CONTROLS)}, and no floating-point "
                    "field of the model or of model.opt."
                )
        # Each set of parameters has a copy of the model, so that none leaks into another step.
        if (key := tuple(sorted(fields))) not in self._variants:
            self._variants[key] = mutable_copy(self._model, key)
        self._data = self._data_of(self._variants[key])
        self._data.warning.number[:] = 0
        if fields and is_finite(*fields.values()):
            self._set(self._variants[key], fields)
        return self._variants[key], start, fields

    def _set(self, model: MjModel, fields: Mapping[str, np.ndarray]) -> None:
        self._mj.mj_setState(model, self._data, self._blank, self._whole)
        set_parameters(model, self._data, fields, self._model)

    def _data_of(self, model: MjModel) -> MjData:
        """Models whose inertia matrices have as many entries can share their data."""
        if model.nC not in self._datas:
            self._datas[model.nC] = self._mj.MjData(model)
        return self._datas[model.nC]

    def _advanced(
        self, model: MjModel, start: np.ndarray, substeps: int, observes: bool
    ) -> np.ndarray:
        self._mj.mj_setState(model, self._data, start, self._whole)
        self._mj.mj_step(model, self._data, substeps)
        after = self._vector(model)
        if observes:  # mj_step leaves sensors and positions as they were before it moved
            self._mj.mj_forward(model, self._data)
        return after

    def _is_valid(self) -> bool:
        """Whether MuJoCo gave no warning. After one, it resets the state or drops contacts."""
        if not (counts := self._data.warning.number).any():
            return True
        names = [self._mj.mjtWarning(int(i)).name for i in np.flatnonzero(counts)]
        is_unstable = any(name in _UNSTABLE for name in names)
        if is_unstable and self._settings.gives_nan:
            return False
        advice = (
            " The simulation is unstable: use a shorter timestep or smaller inputs. To get NaN for "
            'this example and go on with the others, pass unstable="nan" to MujocoEngine.'
        )
        raise FloatingPointError(
            f"MuJoCo warned {', '.join(names)}, so the step is not valid.{advice * is_unstable}"
        )

    def _vector(self, model: MjModel) -> np.ndarray:
        vector = np.empty_like(self._blank)
        self._mj.mj_getState(model, self._data, vector, self._whole)
        return vector

    def _span(self, name: str) -> slice:
        bit = int(getattr(self._mj.mjtState, f"mjSTATE_{name.upper()}"))
        first = self._mj.mj_stateSize(self._model, self._whole & (bit - 1))
        return slice(first, first + self._mj.mj_stateSize(self._model, bit))

    def _state(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        state = {name: vector[self._spans[name]].copy() for name in STATE}
        return state | {"time": state["time"].reshape(())}


def named(inputs: PyTree) -> Mapping[str, np.ndarray]:
    """The inputs of a step, by name."""
    if isinstance(inputs, (tuple, list)):
        raise TypeError("The inputs must be one array, which is ctrl, or a dict of arrays.")
    return {} if inputs is None else inputs if isinstance(inputs, Mapping) else {"ctrl": inputs}


def _fitted(name: str, value: Value, like: Value) -> np.ndarray:
    array, shape = np.array(value, np.float64, order="C"), np.shape(like)
    if array.shape != shape and not (array.ndim == 0 and np.size(like) == 1):
        raise ValueError(f"The input {name!r} must have shape {shape}, but has {array.shape}.")
    return array.reshape(shape)


def is_finite(*arrays: np.ndarray) -> bool:
    """Whether no array holds an infinity or a NaN."""
    return all(np.isfinite(x).all() for x in arrays)
