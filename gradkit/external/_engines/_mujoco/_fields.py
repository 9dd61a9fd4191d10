"""Change the fields of a compiled MuJoCo model, and know how far a difference may move each.

The compiler takes short cuts that hold only for the numbers that it saw: it marks nearby frames as
equal, and drops zeros from the inertia matrix. A small step would be lost in either.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gradkit.external._calls import import_extra
from gradkit.external._engines._mujoco._inertia import MjData, MjModel, with_full_inertia
from gradkit.external._engines._mujoco._jacobian import Limits

# MuJoCo takes two of these frames as equal if they are within 1e-6.
_FRAMES = frozenset("body_ipos body_iquat geom_pos geom_quat site_pos site_quat".split())
# With other values of these, the inertia matrix of a simple body is not constant and diagonal.
_COUPLING = frozenset("body_ipos body_iquat jnt_pos jnt_axis tendon_armature".split())
_UNIT = frozenset("body_quat body_iquat geom_quat site_quat cam_quat jnt_axis".split())
_INERTIAS = ("mass", "inertia", "armature")
_NOT_NEGATIVE = (
    *_INERTIAS,
    *"frictionloss damping stiffness viscosity density gravcomp adhesion".split(),
)
_FRICTIONS = frozenset("geom_friction pair_friction flex_friction o_friction".split())


def field_owner(model: MjModel, name: str) -> Any:
    """The model or its options, whichever has a floating-point field of this name; or None."""
    for owner in (model, model.opt):
        if np.asarray(getattr(owner, name, None)).dtype == np.float64:
            return owner
    return None


def mutable_copy(model: MjModel, names: Collection[str]) -> MjModel:
    """A copy of `model` in which these fields may change."""
    return copy.copy(model) if _COUPLING.isdisjoint(names) else with_full_inertia(model)


def set_parameters(
    model: MjModel, data: MjData, fields: Mapping[str, np.ndarray], original: MjModel
) -> None:
    """Sets fields of a `mutable_copy` of `original`, and recomputes what depends on them."""
    for name, value in fields.items():
        if name in _UNIT:  # as the compiler does
            if not (length := np.linalg.norm(value, axis=1, keepdims=True)).all():
                raise ValueError(f"The input {name!r} has a row of zeros, which has no direction.")
            value = value / length
        setattr(field_owner(model, name), name, value if value.ndim else float(value))
        if name in _COUPLING and model.dof_simplenum.any():
            _check_still_simple(model, original, name)
    if moves_frames := not _FRAMES.isdisjoint(fields):
        _separate_frames(model)  # an older mj_setConst reads these flags, and a newer one sets them
    import_extra("mujoco", "mujoco").mj_setConst(model, data)
    if not _COUPLING.isdisjoint(fields):
        # A simple body on sliders has a rule of its own for the softness of its constraints.
        for body in np.flatnonzero(original.body_simple == 2):
            inverse = 1 / max(model.body_mass[body], 1e-15)
            model.body_invweight0[body] = inverse, 0
            model.dof_invweight0[model.dof_bodyid == body] = inverse
    if moves_frames:
        _separate_frames(model)


def _separate_frames(model: MjModel) -> None:
    model.body_sameframe[1:] = model.geom_sameframe[:] = model.site_sameframe[:] = 0


def _check_still_simple(model: MjModel, original: MjModel, name: str) -> None:
    """Raises if a body was moved that `with_full_inertia` had to leave simple in this MuJoCo."""
    bodies = {"body": np.arange(model.nbody), "jnt": model.jnt_bodyid}.get(name.split("_")[0])
    if bodies is None:
        return
    moved = np.abs(getattr(model, name) - getattr(original, name)).max(1) > 1e-6
    if np.isin(bodies[moved], model.dof_bodyid[model.dof_simplenum > 0]).any():
        raise ValueError(
            f"This version of MuJoCo cannot vary {name!r} of a body that was compiled as simple. "
            "Move that body's centre of mass 1e-5 from its origin, and compile the model again."
        )


class TightTolerance:
    """Tightens the solver's tolerance, or from a warm start it would ignore a small change.

    The noslip solver has no warm start, and stops far from convergence, so it is left as it is.

    Args:
        converges: Whether the step itself converges. Its differences then get the iterations to do
            so too, since they must not depend on the warm start.
    """

    def __init__(self, model: MjModel, converges: bool) -> None:
        self._opt, self._converges = model.opt, converges
        self._kept = self._opt.tolerance, self._opt.iterations

    def __enter__(self) -> None:
        # Zero would have Newton's method spend all its iterations on rounding errors.
        self._opt.tolerance = min(self._kept[0], 1e-20)
        self._opt.iterations = max(self._kept[1], 100 * self._converges)

    def __exit__(self, *_: object) -> None:
        self._opt.tolerance, self._opt.iterations = self._kept


def parameter_steps(model: MjModel, name: str, x: np.ndarray, eps: float) -> np.ndarray:
    """The step of the finite differences (n,) for each entry of the field `x` (n,)."""
    if name in _FRAMES:
        return np.maximum(eps * np.abs(x), max(eps, 2e-6))
    if name == "dof_armature":  # the armature is added to the diagonal of the inertia matrix
        return eps * model.dof_M0
    # An inertia can be far below 1, and a step must be small beside it. So can any other number,
    # but a zero gives no scale, and rounding would blur the effect of so small a step.
    smallest = np.where(x == 0, 1e-3 if name.endswith(_INERTIAS) else 1.0, 1e-3)
    return eps * np.maximum(np.abs(x), smallest)


def limits(model: MjModel, name: str, x: np.ndarray) -> Limits:
    """The known limits of `x` (n,), which is a part of the state, a control or a field."""
    mj = import_extra("mujoco", "mujoco")
    bounds, start = np.full((x.size, 2), [-np.inf, np.inf]), x.copy()
    if name == "ctrl":
        limited = model.actuator_ctrllimited.astype(bool)
        bounds[limited] = model.actuator_ctrlrange[limited]
    elif name == "act":
        for i in np.flatnonzero(model.actuator_actlimited):
            bounds[model.actuator_actadr[i] :][: model.actuator_actnum[i]] = (
                model.actuator_actrange[i]
            )
    elif name == "qpos":
        limited = model.jnt_limited.astype(bool) & (model.jnt_type >= int(mj.mjtJoint.mjJNT_SLIDE))
        bounds[model.jnt_qposadr[limited]] = model.jnt_range[limited]
    elif name.endswith(_NOT_NEGATIVE):
        bounds[:, 0] = 0
    elif name in _FRICTIONS:  # MuJoCo raises a smaller one to this
        bounds[:, 0] = mj.mjMINMU
        start[(x >= 0) & (x < mj.mjMINMU)] = mj.mjMINMU
    elif name == "actuator_biasprm":  # mj_setConst reads a positive one as a damping ratio
        bounds[2 :: model.actuator_biasprm.shape[1], 1] = 0
    low, high = bounds.T
    if name in ("ctrl", "act"):  # what was clipped to a limit in float32 may lie just beyond it
        nearest = np.clip(x, low, high)
        start = np.where(x == nearest.astype(np.float32), nearest, x)
    return Limits(low, high, start)
