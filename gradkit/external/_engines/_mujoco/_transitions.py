"""The gradient of a step from MuJoCo's own finite differences, wherever those are right.

`mjd_transitionFD` is about four times as fast as differences from Python, because it skips the
stages that an entry cannot affect. Centred, it would hide a kink or a jump. So unless a step is
known to be smooth, it is called once with a step forward and once with a step backward, at the same
total cost, and the entries on which the two disagree are left to `jacobian`. It works in the
tangent space of `qpos`, for one `mj_step`.

A few calls of NumPy take as long as a step of a small model. So cheap tests clear the usual
entries, and only the rest get a closer look.
"""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from gradkit.external._calls import import_extra
from gradkit.external._check import random_like
from gradkit.external._engines._mujoco._actuators import ForceLimits, has_affine_actuators
from gradkit.external._engines._mujoco._fields import limits
from gradkit.external._engines._mujoco._inertia import MjData, MjModel
from gradkit.external._engines._mujoco._jacobian import sides_disagree
from gradkit.external._engines._mujoco._threads import Threads

# `q[_COLUMNS] * _SIGNS` is the matrix (4, 3) that multiplies a quaternion q by a pure one.
_COLUMNS = np.array([[1, 2, 3], [0, 3, 2], [3, 0, 1], [2, 1, 0]])
_SIGNS = np.array([[-1, -1, -1], [1, -1, 1], [1, 1, -1], [-1, 1, 1]])
# MuJoCo's step is absolute, and is lost to rounding beside a number larger than this.
_LARGEST = 100.0

# A free step has no contact and no active constraint. A smooth one is free, has no kink from its
# actuators, and is affine in the controls.
Kind = Literal["constrained", "free", "smooth"]


class Transitions:
    """Pulls cotangents back through the steps of one model.

    Args:
        data: Data for the model, which each call overwrites.
        spans: Where each part lies in MuJoCo's state vector.
    """

    def __init__(
        self, model: MjModel, data: MjData, spans: Mapping[str, slice], eps: float, threads: Threads
    ) -> None:
        self._mj = mj = import_extra("mujoco", "mujoco")
        self._model, self._spans, self._eps, self._threads = model, spans, eps, threads
        self._whole = int(mj.mjtState.mjSTATE_INTEGRATION)
        self._size, self._nu, self._opt = 2 * model.nv + model.na, model.nu, model.opt
        bits = mj.mjtDisableBit
        self._constraint_flags = int(bits.mjDSBL_CONSTRAINT) | int(bits.mjDSBL_CONTACT)
        self._datas = data, mj.MjData(model)
        self._warnings = [each.warning.number for each in self._datas]
        # A free joint has its quaternion after three coordinates, and a ball joint has only that.
        turning = model.jnt_type <= int(mj.mjtJoint.mjJNT_BALL)
        offsets = 3 * (model.jnt_type == int(mj.mjtJoint.mjJNT_FREE))
        self._quaternions = spans["qpos"].start + (model.jnt_qposadr + offsets)[turning, None]
        self._quaternions = self._quaternions + np.arange(4)
        self._rotations = (model.jnt_dofadr + offsets)[turning, None] + np.arange(3)
        # For each coordinate of the tangent space and each control, its entry in the state vector.
        entries = np.r_[tuple(spans[name] for name in ("qpos", "qvel", "act", "ctrl"))]
        self._entries = entries[~np.isin(entries, self._quaternions[:, 0])]
        self._state_entries = self._entries[: self._size]
        self._direction = np.zeros(mj.mj_stateSize(model, self._whole))
        moved = np.r_[spans["time"], entries]
        self._direction[moved] = random_like(np.random.default_rng(0), self._direction[moved])
        self._bounds = np.full((2, self._direction.size), [[-np.inf], [np.inf]])
        self.read_limits()

        kinds, integrator = mj.mjtIntegrator, model.opt.integrator
        # An implicit step would reuse a matrix that depends on the controls through such a gain.
        fixed_gains = (model.actuator_gaintype == int(mj.mjtGain.mjGAIN_FIXED)).all()
        self._is_implicit = integrator in (kinds.mjINT_IMPLICIT, kinds.mjINT_IMPLICITFAST)
        is_supported = integrator == kinds.mjINT_EULER or (self._is_implicit and fixed_gains)
        # MuJoCo's differences leave out a control beyond its range, even if nothing clamps it.
        is_clamped = not model.opt.disableflags & int(bits.mjDSBL_CLAMPCTRL)
        keeps_ranges = is_clamped or not model.actuator_ctrllimited.any()
        self.is_usable = bool(model.nv and is_supported and keeps_ranges)
        self._is_affine = has_affine_actuators(model)

    def kind_of_step(self) -> Kind:
        """The kind of the step that was last taken on the data."""
        data = self._datas[0]
        if data.nefc or data.ncon:
            return "constrained"
        return "smooth" if self._is_affine and not self._force_limits.may_clamp(data) else "free"

    def pull_back(
        self, state: np.ndarray, after: np.ndarray, weights: np.ndarray, kind: Kind
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradient of a state vector, which is NaN for the entries that need other differences.

        Args:
            after: The state vector after one `mj_step`, whose cotangent is `weights`.
            kind: That of the step. Unless it is constrained, the differences look for no
                constraint: one that began within them would be a jump, and no slope.

        Returns:
            The gradient, and an arbitrary direction in which to check it, across no limit or kink.
        """
        turned, flags = weights[self._state_entries], self._opt.disableflags
        if self._rotations.size:
            basis = after[self._quaternions][:, _COLUMNS] * _SIGNS / 2
            turned[self._rotations] = (weights[self._quaternions][:, None] @ basis)[:, 0]
        try:
            self._opt.disableflags = flags | self._constraint_flags * (kind != "constrained")
            if kind == "smooth":
                found = self._through_smooth_step(state, turned)
            else:
                found = self._from_both_sides(state, after[self._state_entries], turned)
        finally:
            self._opt.disableflags = flags
        gradient, near = self._in_state_vector(state, found)
        gradient[self._spans["time"]] = weights[self._spans["time"]]
        direction = np.where(np.isnan(gradient), 0.0, self._direction)
        for i in near:
            direction[i] = 0
        return gradient, direction

    def from_sensors(self, state: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """As the gradient of `pull_back`, where `weights` belongs to the sensors at `state`."""
        return self._in_state_vector(state, self._from_both_sides(state, None, weights))[0]

    def read_limits(self) -> None:
        """Notes the ranges of the state, the controls and the forces, which inputs may change."""
        for name in ("qpos", "act", "ctrl"):
            span = self._spans[name]
            self._bounds[:, span] = limits(self._model, name, self._direction[span])[:2]
        self._force_limits = ForceLimits(self._model)
        sizes = np.maximum(np.nan_to_num(np.abs(self._bounds), posinf=0), 1)
        self._margins = (2 * self._eps + 1e-7) * sizes  # a step, and the rounding to float32
        inner = (self._bounds + [[2], [-2]] * self._margins)[:, self._entries]
        low, high = inner.clip(-_LARGEST, _LARGEST)
        self._usual_centre, self._usual_radius = (high + low) / 2, (high - low) / 2

    def _in_state_vector(
        self, state: np.ndarray, found: np.ndarray
    ) -> tuple[np.ndarray, list[int]]:
        """A gradient from the tangent space, and the entries that are within a step of a limit."""
        gradient, x = np.zeros(state.size), state[self._entries]
        gradient[self._entries] = found
        if self._rotations.size:
            q = state[self._quaternions]
            basis = 2 * q[:, _COLUMNS] * _SIGNS / np.maximum((q**2).sum(1), 1e-30)[:, None, None]
            gradient[self._quaternions] = (basis @ found[self._rotations][..., None])[..., 0]
        if not np.count_nonzero(np.abs(x - self._usual_centre) >= self._usual_radius):
            return gradient, []
        gradient[self._entries[np.abs(x) > _LARGEST]] = np.nan
        near = (np.abs(state - self._bounds) <= self._margins).nonzero()[1].tolist()
        # MuJoCo keeps a control's differences within its range, but takes no other care at a limit.
        # Its one side would hide the jump of an implicit step, where a force reaches its limit too.
        may_jump = self._is_implicit and self._force_limits.may_clamp(self._datas[0])
        for i in near:
            is_control = self._spans["ctrl"].start <= i < self._spans["ctrl"].stop
            if may_jump or not (
                is_control and self._bounds[0, i] <= state[i] <= self._bounds[1, i]
            ):
                gradient[i] = np.nan
        return gradient, near

    def _through_smooth_step(self, state: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """As `_from_both_sides`, for a step that has no kink and is affine in the controls."""
        mj, model, data, size = self._mj, self._model, self._datas[0], self._size
        by_state, by_ctrl = np.empty((size, size)), np.empty((size, self._nu))
        mj.mj_setState(model, data, state, self._whole)
        mj.mjd_transitionFD(model, data, self._eps, True, by_state, None, None, None)
        if self._nu:  # one side is as exact as two
            mj.mjd_transitionFD(model, data, self._eps, False, None, by_ctrl, None, None)
        if self._has_warned():
            return np.full(self._entries.size, np.nan)
        return np.concatenate([weights @ by_state, weights @ by_ctrl])

    def _from_both_sides(
        self, state: np.ndarray, after: np.ndarray | None, weights: np.ndarray
    ) -> np.ndarray:
        """The gradient by the tangent space and the controls, of `after` or else of the sensors."""
        mj, model, data = self._mj, self._model, self._datas[0]
        by_state = np.empty((2, weights.size, self._size))
        by_ctrl = np.empty((2, weights.size, self._nu))

        def side(i: int) -> None:
            wanted = [by_state[i], by_ctrl[i] if self._nu else None]
            matrices = [None, None, *wanted] if after is None else [*wanted, None, None]
            mj.mj_setState(model, self._datas[i], state, self._whole)
            mj.mjd_transitionFD(model, self._datas[i], (self._eps, -self._eps)[i], False, *matrices)

        self._threads.for_each("sides", side, 2)
        if self._has_warned():
            return np.full(self._entries.size, np.nan)
        sides = np.concatenate([weights @ by_state, weights @ by_ctrl], 1)
        found, gaps = (sides[0] + sides[1]) / 2, np.abs(sides[0] - sides[1])
        # A step mostly copies the state, which would hide a kink in what it changes.
        change = found.copy()
        if after is not None:
            change[: self._size] -= weights
        if not (suspects := (gaps > 1e-4 * np.abs(change)).nonzero()[0]).size:
            return found
        middle = data.sensordata if after is None else after
        up, down = np.concatenate([by_state, by_ctrl], 2)[..., suspects].swapaxes(1, 2)
        found[suspects[self._have_kinks(suspects, up, down, middle)]] = np.nan
        return found

    def _has_warned(self) -> bool:
        """Whether MuJoCo warned. That is forgotten, since the simulation takes no such step."""
        if has_warned := any(map(np.count_nonzero, self._warnings)):
            self._warnings[0][:] = self._warnings[1][:] = 0
        return has_warned

    def _have_kinks(
        self, columns: np.ndarray, up: np.ndarray, down: np.ndarray, middle: np.ndarray
    ) -> np.ndarray:
        """For n columns of the Jacobian, whether their one-sided quotients (n, m) disagree."""
        kinks = np.asarray(sides_disagree(up, down, middle, self._eps).any(1))
        model, data = self._model, self._datas[0]
        is_position = columns < model.nv
        # A contact's force is so curved in the positions that the sides always differ a little.
        if data.nefc and (kinks & is_position).any() and not self._force_limits.may_clamp(data):
            kinks &= ~is_position | (np.abs(up - down).max(1) > 0.02 * np.abs(up).max(1))
        return kinks
