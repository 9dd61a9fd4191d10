"""Whether a MuJoCo model's actuators can put a kink into its step."""

import numpy as np

from gradkit.external._calls import import_extra
from gradkit.external._engines._mujoco._inertia import MjData, MjModel

_AFFINE_TYPES = {
    ("actuator_gaintype", "mjtGain"): "mjGAIN_FIXED mjGAIN_AFFINE",
    ("actuator_biastype", "mjtBias"): "mjBIAS_NONE mjBIAS_AFFINE",
    ("actuator_dyntype", "mjtDyn"): "mjDYN_NONE mjDYN_INTEGRATOR mjDYN_FILTER mjDYN_FILTEREXACT",
}
_CLAMPS = "actuator_forcelimited actuator_actlimited jnt_actfrclimited tendon_actfrclimited"


def has_affine_actuators(model: MjModel) -> bool:
    """Whether all forces and activations are affine in the controls, within their ranges."""
    mj = import_extra("mujoco", "mujoco")
    for (field, enum), names in _AFFINE_TYPES.items():
        known = [int(getattr(getattr(mj, enum), name)) for name in names.split()]
        if not np.isin(getattr(model, field), known).all():
            return False
    return not (model.nplugin or any(np.any(getattr(model, name, 0)) for name in _CLAMPS.split()))


def has_clamped_force(model: MjModel, data: MjData) -> bool:
    """Whether the force of an actuator may be at a limit, where even a slight kink matters."""
    for force, limited, bounds in [
        (data.actuator_force, model.actuator_forcelimited, model.actuator_forcerange),
        (data.qfrc_actuator[model.jnt_dofadr], model.jnt_actfrclimited, model.jnt_actfrcrange),
    ]:
        if np.count_nonzero(limited):
            gaps = np.abs(bounds - force[:, None]).min(1)
            if (limited.astype(bool) & (gaps < 0.01 * (bounds[:, 1] - bounds[:, 0]))).any():
                return True
    return bool(np.count_nonzero(getattr(model, "tendon_actfrclimited", 0)))
