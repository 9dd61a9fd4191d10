"""MuJoCo as an `Engine`. Each call borrows a `Simulator`, so that several can run at once."""

import copy
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Literal

import jax
import numpy as np

from gradkit._core import PyTree
from gradkit.external._calls import import_extra
from gradkit.external._differences import Flags
from gradkit.external._engines._mujoco._adjoint import AdjointSimulator
from gradkit.external._engines._mujoco._inertia import MjData, MjModel
from gradkit.external._engines._mujoco._simulator import Settings
from gradkit.external._engines._mujoco._threads import Threads
from gradkit.external._layout import Layout, inexact_leaves


class MujocoEngine:
    """An `Engine` for a MuJoCo model, differentiated by central differences in float64.

    The state is a dict of `qpos` (nq,), `qvel` (nv,), `act` (na,), `time` () and the solver's
    `warmstart` (nv,). Gradients are with respect to those numbers as they are stored, so the
    gradient of a quaternion has four entries. At a limit, such as the end of a control's range or
    a friction of zero, the gradient is the one-sided slope from inside the range.

    A step's inputs are one array `ctrl` (nu,), or a dict with any of `ctrl`, `qfrc_applied`,
    `xfrc_applied`, `mocap_pos`, `mocap_quat`, `eq_active`, and the floating-point fields of the
    model and of its `opt`, such as `body_mass`, `dof_damping` or `gravity`. Each has its shape in
    MuJoCo, and holds for that step only.

    Args:
        model: A `mujoco.MjModel`, which is copied.
        substeps: The number of calls of `mj_step` in one step.
        observe: `observe(model, data)` returns the observation after a step, as a pytree of
            arrays. By default it is `data.sensordata`.
        eps: The step of the finite differences, relative to the size of each large number.
        threads: The most threads that share the examples of a `vmap`, by default one for each core.
            The results do not depend on it.
        unstable: What a step does if MuJoCo finds the simulation unstable. With "nan", that example
            gets NaN for its state, its observation and its gradient, and the others go on.
    """

    def __init__(
        self,
        model: MjModel,
        *,
        substeps: int = 1,
        observe: Callable[[MjModel, MjData], PyTree] | None = None,
        eps: float = 1e-6,
        threads: int | None = None,
        unstable: Literal["raise", "nan"] = "raise",
    ) -> None:
        mj = import_extra("mujoco", "mujoco")
        if not isinstance(model, mj.MjModel):
            raise TypeError(
                f"MujocoEngine takes a mujoco.MjModel, but got {type(model).__name__}. Make one "
                "with MjModel.from_xml_path or from_xml_string."
            )
        if not isinstance(substeps, (int, np.integer)) or substeps < 1 or not eps > 0:
            raise ValueError(f"substeps and eps must be positive, but are {substeps!r}, {eps!r}.")
        _check_supported(mj, model)
        if unstable not in ("raise", "nan"):
            raise ValueError(f'unstable must be "raise" or "nan", but is {unstable!r}.')
        if threads is not None and (not isinstance(threads, (int, np.integer)) or threads < 1):
            raise ValueError(f"threads must be a positive integer or None, but is {threads!r}.")
        # A user's code, such as an `observe` that renders, may need to stay on one thread.
        self._runs_on_any_thread = type(self) is MujocoEngine and observe is None
        observe = observe and _one_at_a_time(observe)
        self._settings = Settings(
            copy.copy(model), substeps, observe, eps, unstable == "nan", Threads(threads)
        )
        self._idle = [AdjointSimulator(self._settings)]
        self.obs_like = self._idle[0].obs_like
        self._first, self._spans = self._idle[0].first_state()
        if any(x.dtype != np.float64 for x in inexact_leaves(self.obs_like)):
            raise TypeError("observe must return float64, since its results are differenced.")

    def init(self) -> dict[str, np.ndarray]:
        """Returns the first state: the model's `qpos0`, at rest."""
        return self._unpacked(self._first.copy())

    def step(self, state: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """Returns the next state and its observation. Both are NaN if an argument is not finite."""
        after, obs = self._run_packed("step", (self._packed(state), inputs))
        return self._unpacked(after), obs

    def step_vjp(
        self, state: PyTree, inputs: PyTree, d_state: PyTree, d_obs: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Returns the gradients of `state` and `inputs`, at up to two steps for each number."""
        d_state = {name: 0.0 if d is None else d for name, d in d_state.items()}
        args = self._packed(state), inputs, self._packed(d_state), d_obs
        d_vector, d_inputs = self._run_packed("step_vjp", args)
        d_before: dict[str, np.ndarray | None] = {**self._unpacked(d_vector)}
        if not np.count_nonzero(d_vector[self._spans["warmstart"]]):
            d_before["warmstart"] = None
        return d_before, d_inputs

    def _packed(self, state: PyTree) -> np.ndarray:
        vector = np.empty_like(self._first)
        for name, span in self._spans.items():
            vector[span] = state[name]
        return vector

    def _unpacked(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        state = {name: vector[span] for name, span in self._spans.items()}
        state["time"] = state["time"].reshape(())
        return state

    # A `Scene` calls the methods below.

    def _packs_state(self, layout: Layout) -> bool:
        """Whether `_run_packed` does all that the public methods do, for a state of this layout."""
        is_own = self._is_own("step") and self._is_own("step_vjp")
        return is_own and layout == Layout.of(self._unpacked(self._first), "state")

    def _run_packed(self, method: str, args: Sequence[PyTree], wanted: Flags = None) -> PyTree:
        """`step` or `step_vjp`, with the parts of each state end to end in one vector."""
        try:
            simulator = self._idle.pop()
        except IndexError:
            simulator = AdjointSimulator(self._settings)
        try:
            if method == "step":
                return simulator.step(*args)
            state, inputs, d_state, d_obs = args
            return simulator.step_vjp(state, inputs, d_state, d_obs, wanted and wanted[1:])
        finally:
            self._idle.append(simulator)

    def _for_each(self, method: str, fn: Callable[[int], None], count: int) -> None:
        """Runs `fn(i)`, which calls `method`, for each example of a batch."""
        if count > 1 and self._is_own(method):
            return self._settings.threads.for_each(method, fn, count)
        for i in range(count):  # a subclass's method need not be safe on several threads
            fn(i)

    def _is_own(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is getattr(MujocoEngine, method, 0)


def _one_at_a_time(observe: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`observe`, with its results copied before the next call, since it may reuse a buffer."""
    lock = threading.Lock()

    def locked(model: MjModel, data: MjData) -> PyTree:
        with lock:
            return jax.tree.map(np.array, observe(model, data))

    return locked


def _check_supported(mj: ModuleType, model: MjModel) -> None:
    size = mj.mj_stateSize(model, int(mj.mjtState.mjSTATE_FULLPHYSICS))
    sleeps = model.opt.enableflags & int(getattr(mj.mjtEnableBit, "mjENBL_SLEEP", 0))
    if sleeps or size != 1 + model.nq + model.nv + model.na:
        raise ValueError(
            "This model has state beyond qpos, qvel and act, which MujocoEngine cannot "
            "differentiate: delays, plugin state, plasticity or sleeping bodies."
        )
