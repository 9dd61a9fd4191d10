"""What a simulator offers to a `Scene`."""

from typing import Any, Protocol


class Engine(Protocol):
    """A simulator that can be put in any state, and gives the adjoint of one step.

    Arguments and results are pytrees of NumPy arrays. Each call is a pure function of its
    arguments: JAX repeats, drops and reorders calls, so whatever a step depends on must be in
    `state` or `inputs`. No method may call JAX. An engine need not inherit from this class.

    It may also have:

    - `step_jvp(state, inputs, t_state, t_inputs)`, which returns the tangents `(t_state, t_obs)`,
      for forward mode.
    - `obs_like`, a pytree with the shapes and dtypes of `obs`, in place of a trial step.
    - `close()`, which `Scene.close` calls.
    """

    def init(self) -> Any:
        """The first state. Every later one has its structure, shapes and dtypes."""

    def step(self, state: Any, inputs: Any) -> tuple[Any, Any]:
        """The next state, and an observation, which may be None."""

    def step_vjp(self, state: Any, inputs: Any, d_state: Any, d_obs: Any) -> tuple[Any, Any]:
        """The gradients of `state` and `inputs`, given those of the results of `step` on them.

        None means zero, at any depth. Integer leaves have no gradient.
        """


class ReplayEngine(Protocol):
    """A simulator that can differentiate only a whole rollout from reset.

    Each `Scene.step` runs all steps since the reset again, so a closed loop of T steps costs
    O(T^2). `Scene.rollout` takes an open loop in one call. As with an `Engine`, calls are pure,
    and it may have `obs_like`, for one step, and `close()`.

    Attributes:
        max_steps: The most steps after a reset.
        inputs_like: A pytree with the shapes and dtypes of one step's inputs.
    """

    max_steps: int
    inputs_like: Any

    def init(self) -> Any:
        """The part of the first state that can be set and read, or None."""

    def rollout(self, state: Any, inputs: Any) -> tuple[Any, Any]:
        """Resets to `state` and takes T steps. Returns the last state and the observations.

        Each leaf of `inputs` and of the observations is (T, ...), with 1 <= T <= `max_steps`.
        """

    def rollout_vjp(self, state: Any, inputs: Any, d_state: Any, d_obs: Any) -> tuple[Any, Any]:
        """The gradients of `state` and `inputs`, given those of the results of `rollout`."""
