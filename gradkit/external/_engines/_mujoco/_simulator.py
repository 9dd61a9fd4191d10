"""The models and data on which one thread steps MuJoCo.

Each call restores MuJoCo's whole integration state from its arguments, so that it is pure. That is
the "state vector" here. A "packed state" is the part of it that users see: `STATE`, end to end.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod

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

STATE = ("act", "qpos", "qvel", "time", "warmstart")  # sorted, as JAX orders a dict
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
        self._datas: dict[int, tuple[MjData, np.ndarray]] = {}
        self._data, self._warnings = self._data_of(self._model)
        self._shapes = {name: getattr(self._data, name).shape for name in _CONTROLS}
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

    def first_state(self) -> tuple[np.ndarray, dict[str, slice]]:
        """The first packed state, and where each part lies in it."""
        spans, end = {}, 0
        for name in STATE:
            spans[name] = slice(end, end := end + self._blank[self._spans[name]].size)
        return self._blank[self._state_indices], spans

    def step(self, state: np.ndarray, inputs: PyTree) -> tuple[np.ndarray, PyTree]:
        """As `MujocoEngine.step`, for a packed state."""
        model, start, fields = self._loaded(state, inputs)
        if is_finite(start, *fields.values()):
            after = self._advanced(model, start, self._settings.substeps, self._observes)
            if self._is_valid():
                return after[self._state_indices], self._observe(model, self._data)
        lost = jax.tree.map(lambda x: x * np.nan if is_inexact(x) else x, self.obs_like)
        return state * np.nan, lost

    def _loaded(
        self, state: np.ndarray, inputs: PyTree
    ) -> tuple[MjModel, np.ndarray, dict[str, np.ndarray]]:
        """A model with the parameters among `inputs`, the state vector, and those parameters."""
        start, fields = self._blank.copy(), {}
        start[self._state_indices] = state
        for name, value in named(inputs).items():
            if name in _CONTROLS:
                start[self._spans[name]] = _fitted(name, value, self._shapes[name]).ravel()
            elif (owner := field_owner(self._model, name)) is not None:
                fields[name] = _fitted(name, value, np.shape(getattr(owner, name)))
            else:
                raise ValueError(
                    f"The input {name!r} is none of {', '.join(_CONTROLS)}, and no floating-point "
                    "field of the model or of model.opt."
                )
        # Each set of parameters has a copy of the model, so that none leaks into another step.
        if (key := tuple(sorted(fields))) not in self._variants:
            self._variants[key] = mutable_copy(self._model, key)
        self._data, self._warnings = self._data_of(self._variants[key])
        self._warnings.fill(0)
        if fields and is_finite(*fields.values()):
            self._set(self._variants[key], fields)
        return self._variants[key], start, fields

    def _set(self, model: MjModel, fields: Mapping[str, np.ndarray]) -> None:
        self._mj.mj_setState(model, self._data, self._blank, self._whole)
        set_parameters(model, self._data, fields, self._model)

    def _data_of(self, model: MjModel) -> tuple[MjData, np.ndarray]:
        """Data and its counts of warnings, shared by models whose inertia matrices are alike."""
        if (size := model.nC) not in self._datas:
            self._datas[size] = (data := self._mj.MjData(model)), data.warning.number
        return self._datas[size]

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
        if not np.count_nonzero(self._warnings):
            return True
        names = [self._mj.mjtWarning(int(i)).name for i in np.flatnonzero(self._warnings)]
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
        vector = np.empty(self._blank.size)
        self._mj.mj_getState(model, self._data, vector, self._whole)
        return vector

    def _span(self, name: str) -> slice:
        bit = int(getattr(self._mj.mjtState, f"mjSTATE_{name.upper()}"))
        first = self._mj.mj_stateSize(self._model, self._whole & (bit - 1))
        return slice(first, first + self._mj.mj_stateSize(self._model, bit))


def named(inputs: PyTree) -> Mapping[str, np.ndarray]:
    """The inputs of a step, by name."""
    if isinstance(inputs, np.ndarray):
        return {"ctrl": inputs}
    if isinstance(inputs, (tuple, list)):
        raise TypeError("The inputs must be one array, which is ctrl, or a dict of arrays.")
    return {} if inputs is None else inputs if isinstance(inputs, Mapping) else {"ctrl": inputs}


def _fitted(name: str, value: Value, shape: tuple[int, ...]) -> np.ndarray:
    array = np.array(value, np.float64, order="C")
    if array.shape != shape and not (array.ndim == 0 and prod(shape) == 1):
        raise ValueError(f"The input {name!r} must have shape {shape}, but has {array.shape}.")
    return array.reshape(shape)


def is_finite(*arrays: np.ndarray) -> bool:
    """Whether no array holds an infinity or a NaN."""
    return all(np.count_nonzero(np.isfinite(x)) == x.size for x in arrays)
