"""Whether a MuJoCo model's actuators can put a kink into its step."""

import numpy as np

from gradkit.external._calls import import_extra
from gradkit.external._engines._mujoco._inertia import MjData, MjModel

_AFFINE_TYPES = {
    ("actuator_gaintype", "mjtGain"): "mjGAIN_FIXED mjGAIN_AFFINE",
    ("actuator_biastype", "mjtBias"): "mjBIAS_NONE mjBIAS_AFFINE",
    ("actuator_dyntype", "mjtDyn"): "mjDYN_NONE mjDYN_INTEGRATOR mjDYN_FILTER mjDYN_FILTEREXACT",
}


def has_affine_actuators(model: MjModel) -> bool:
    """Whether activations, and forces that are not clamped, are affine in the controls."""
    mj = import_extra("mujoco", "mujoco")
    for (field, enum), names in _AFFINE_TYPES.items():
        known = [int(getattr(getattr(mj, enum), name)) for name in names.split()]
        if not np.isin(getattr(model, field), known).all():
            return False
    return not (model.nplugin or model.actuator_actlimited.any())


class ForceLimits:
    """The limits of the actuators' forces in a model, as they are when this is made."""

    def __init__(self, model: MjModel) -> None:
        # The forces on tendons are not at hand, nor the sizes of those with several components.
        limited = model.actuator_forcelimited
        has_vectors = getattr(model, "nout", limited.size) != limited.size and limited.any()
        self._is_unknown = bool(has_vectors or np.any(getattr(model, "tendon_actfrclimited", 0)))
        self._ranges = []
        for field, entries, limited, bounds in [
            ("actuator_force", None, model.actuator_forcelimited, model.actuator_forcerange),
            ("qfrc_actuator", model.jnt_dofadr, model.jnt_actfrclimited, model.jnt_actfrcrange),
        ]:
            if (rows := np.flatnonzero(limited)).size:
                low, high = bounds[rows].T
                rows = rows if entries is None else entries[rows]
                self._ranges.append((field, rows, (high + low) / 2, 0.49 * (high - low)))

    def may_clamp(self, data: MjData) -> bool:
        """Whether a force in `data` may be at a limit, where even a slight kink matters."""
        for field, rows, centre, radius in self._ranges:
            if np.count_nonzero(np.abs(getattr(data, field)[rows] - centre) >= radius):
                return True
        return self._is_unknown
