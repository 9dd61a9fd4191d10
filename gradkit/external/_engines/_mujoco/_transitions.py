"""The gradient of a step from MuJoCo's own finite differences, wherever those are right.

`mjd_transitionFD` is about four times as fast as differences from Python, because it skips the
stages that an entry cannot affect. Centred, it would hide a kink or a jump. So it is called once
with a step forward and once with a step backward, at the same total cost, and the entries on which
the two disagree are left to `jacobian`. It works in the tangent space of `qpos`, for one `mj_step`.
"""

from collections.abc import Mapping

import numpy as np

from gradkit.external._calls import import_extra
from gradkit.external._check import random_like
from gradkit.external._engines._mujoco._fields import limits
from gradkit.external._engines._mujoco._inertia import MjData, MjModel
from gradkit.external._engines._mujoco._jacobian import sides_disagree
from gradkit.external._engines._mujoco._threads import Threads

# `q[_COLUMNS] * _SIGNS` is the matrix (4, 3) that multiplies a quaternion q by a pure one.
_COLUMNS = np.array([[1, 2, 3], [0, 3, 2], [3, 0, 1], [2, 1, 0]])
_SIGNS = np.array([[-1, -1, -1], [1, -1, 1], [1, 1, -1], [-1, 1, 1]])
# MuJoCo's step is absolute, and is lost to rounding beside a number larger than this.
_LARGEST = 100.0


class Transitions:
    """Pulls cotangents back through the steps of one model.

    Args:
        spans: Where each part lies in MuJoCo's state vector.
    """

    def __init__(
        self, model: MjModel, spans: Mapping[str, slice], eps: float, threads: Threads
    ) -> None:
        self._mj = mj = import_extra("mujoco", "mujoco")
        self._model, self._spans, self._eps, self._threads = model, spans, eps, threads
        self._whole = int(mj.mjtState.mjSTATE_INTEGRATION)
        self._size = 2 * model.nv + model.na
        self._spare: MjData = None
        # A free joint has its quaternion after three coordinates, and a ball joint has only that.
        turning = model.jnt_type <= int(mj.mjtJoint.mjJNT_BALL)
        offsets = 3 * (model.jnt_type == int(mj.mjtJoint.mjJNT_FREE))
        self._quaternions = spans["qpos"].start + (model.jnt_qposadr + offsets)[turning, None]
        self._quaternions = self._quaternions + np.arange(4)
        self._rotations = (model.jnt_dofadr + offsets)[turning, None] + np.arange(3)
        # For each coordinate of the tangent space and each control, its entry in the state vector.
        entries = np.r_[tuple(spans[name] for name in ("qpos", "qvel", "act", "ctrl"))]
        self._entries = entries[~np.isin(entries, self._quaternions[:, 0])]
        self._direction = np.zeros(mj.mj_stateSize(model, self._whole))
        moved = np.r_[spans["time"], entries]
        self._direction[moved] = random_like(np.random.default_rng(0), self._direction[moved])
        self._bounds = np.full((2, self._direction.size), np.inf)
        self.read_limits()

        kinds, integrator = mj.mjtIntegrator, model.opt.integrator
        # An implicit step would reuse a matrix that depends on the controls through such a gain.
        fixed_gains = (model.actuator_gaintype == int(mj.mjtGain.mjGAIN_FIXED)).all()
        is_implicit = integrator in (kinds.mjINT_IMPLICIT, kinds.mjINT_IMPLICITFAST)
        is_supported = integrator == kinds.mjINT_EULER or (is_implicit and fixed_gains)
        self.is_usable = bool(model.nv and is_supported)

    def pull_back(
        self, data: MjData, state: np.ndarray, after: np.ndarray | None, weights: np.ndarray
    ) -> np.ndarray:
        """The gradient of a state vector, which is NaN for the entries that need other differences.

        Args:
            after: The state vector after one `mj_step`, whose cotangent is `weights`. If it is
                None, `weights` is the cotangent of the sensors at `state`.
        """
        gradient, entries = np.zeros_like(state), self._entries[: self._size]
        if after is None:
            found = self._in_tangent_space(data, state, None, weights)
        else:
            gradient[self._spans["time"]], turned = weights[self._spans["time"]], weights[entries]
            if self._rotations.size:
                basis = after[self._quaternions][:, _COLUMNS] * _SIGNS / 2
                turned[self._rotations] = np.einsum("ni,nij->nj", weights[self._quaternions], basis)
            found = self._in_tangent_space(data, state, after[entries], turned)
        gradient[self._entries] = found
        if self._rotations.size:
            q = state[self._quaternions]
            basis = 2 * q[:, _COLUMNS] * _SIGNS / np.maximum((q**2).sum(1), 1e-30)[:, None, None]
            gradient[self._quaternions] = np.einsum("nij,nj->ni", basis, found[self._rotations])
        # MuJoCo keeps a control's differences within its range, but takes no other care at a limit.
        for i in self._near_limits(state):
            low, high = self._bounds[:, i]
            is_control = self._spans["ctrl"].start <= i < self._spans["ctrl"].stop
            gradient[i] = gradient[i] if is_control and low <= state[i] <= high else np.nan
        return gradient

    def direction(self, state: np.ndarray) -> np.ndarray:
        """An arbitrary direction among the entries that `pull_back` covers, across no limit."""
        direction = self._direction.copy()
        direction[self._near_limits(state)] = 0
        return direction

    def read_limits(self) -> None:
        """Notes the ranges of the positions, activations and controls, which inputs may change."""
        for name in ("qpos", "act", "ctrl"):
            span = self._spans[name]
            self._bounds[:, span] = limits(self._model, name, self._direction[span])[:2]
        sizes = np.maximum(np.nan_to_num(np.abs(self._bounds), posinf=0), 1)
        self._margins = (2 * self._eps + 1e-7) * sizes  # a step, and the rounding to float32

    def _in_tangent_space(
        self, data: MjData, state: np.ndarray, after: np.ndarray | None, weights: np.ndarray
    ) -> np.ndarray:
        mj, model = self._mj, self._model
        by_state = np.empty((2, weights.size, self._size))
        by_ctrl = np.empty((2, weights.size, model.nu))
        self._spare = self._spare or mj.MjData(model)

        def side(i: int) -> None:
            own, wanted = (data, self._spare)[i], [by_state[i], by_ctrl[i] if model.nu else None]
            matrices = [None, None, *wanted] if after is None else [*wanted, None, None]
            mj.mj_setState(model, own, state, self._whole)
            mj.mjd_transitionFD(model, own, (self._eps, -self._eps)[i], False, *matrices)

        self._threads.for_each("sides", side, 2)
        counts = data.warning.number, self._spare.warning.number
        if counts[0].any() or counts[1].any():  # from a step that the simulation does not take
            counts[0][:] = counts[1][:] = 0
            return np.full(self._entries.size, np.nan)
        up, down = np.concatenate([by_state, by_ctrl], 2)
        middle = data.sensordata if after is None else after
        doubtful = np.asarray(sides_disagree(up.T, down.T, middle, self._eps).any(1))
        # A contact's force is so curved in the positions that the sides always differ a little.
        if doubtful[: model.nv].any() and data.nefc and not self._has_clamped_force(data):
            gaps, sizes = (np.abs(x[:, : model.nv]).max(0) for x in (up - down, up))
            doubtful[: model.nv] &= gaps > 0.02 * sizes
        doubtful |= np.abs(state[self._entries]) > _LARGEST
        return np.where(doubtful, np.nan, weights @ (up + down) / 2)

    def _has_clamped_force(self, data: MjData) -> bool:
        """Whether the force of an actuator may be at a limit, where even a slight kink matters."""
        model = self._model
        for force, limited, bounds in [
            (data.actuator_force, model.actuator_forcelimited, model.actuator_forcerange),
            (data.qfrc_actuator[model.jnt_dofadr], model.jnt_actfrclimited, model.jnt_actfrcrange),
        ]:
            gaps = np.abs(bounds - force[:, None]).min(1)
            if (limited.astype(bool) & (gaps < 0.01 * (bounds[:, 1] - bounds[:, 0]))).any():
                return True
        return bool(np.any(getattr(model, "tendon_actfrclimited", False)))

    def _near_limits(self, state: np.ndarray) -> np.ndarray:
        """The indices of the entries that are within a step of a limit."""
        return (np.abs(state - self._bounds) <= self._margins).nonzero()[1]
