"""The two interfaces through which a `Scene` drives a simulator."""

from typing import Protocol

from gradkit._core import PyTree


class Engine(Protocol):
    """The interface of a simulator that can be put in any state and can differentiate one step.

    Arguments and results are pytrees of NumPy arrays. Each method must be a pure function of its
    arguments: JAX repeats, drops and reorders calls, so whatever a step depends on must be in
    `state` or `inputs`. No method may call JAX. An engine need not inherit from this class.

    An engine without an adjoint sets `step_vjp = "differences"` in its class. The gradient of a
    step then costs two steps for each number of the state and the inputs that it is taken by.

    An engine may also have:

    - `step_jvp(state, inputs, t_state, t_inputs)`, which returns the tangents `(t_state, t_obs)` of
      the results of `step`. Forward mode needs it.
    - `obs_like`, a pytree with the shapes and dtypes of the observation. Without it, the scene
      finds them by a trial step.
    - `batched = True`, if `step` and its derivatives take a whole batch, so that `vmap` calls each
      once. All their arrays then have one more axis in front, of length 1 outside `vmap`. `init`
      and `obs_like` still describe one example.
    - `close()`, which `Scene.close` calls.
    """

    def init(self) -> PyTree:
        """Returns the first state. Every later one must have its structure, shapes and dtypes."""

    def step(self, state: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """Returns `(next_state, obs)`. The observation `obs` is any pytree, or None."""

    def step_vjp(
        self, state: PyTree, inputs: PyTree, d_state: PyTree, d_obs: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Returns the gradients of `state` and `inputs` for the step `step(state, inputs)`.

        `d_state` and `d_obs` are the cotangents of the next state and of the observation. In the
        result, None stands for zeros, for a leaf or for a whole subtree. Integer leaves have no
        gradient.
        """


class ReplayEngine(Protocol):
    """The interface of a simulator that can differentiate only a whole rollout from its reset.

    Each `Scene.step` runs all steps since the reset again, so a closed loop of T steps costs
    O(T^2). If all inputs are known beforehand, `Scene.rollout` takes the T steps in one call. As
    with an `Engine`, every method must be pure, `rollout_vjp` may be "differences", and `obs_like`
    (for one step), `batched` and `close()` are optional. A batch's axis comes before that of time.

    Attributes:
        max_steps: The largest number of steps that can follow a reset.
        inputs_like: A pytree with the shapes and dtypes of one step's inputs.
    """

    max_steps: int
    inputs_like: PyTree

    def init(self) -> PyTree:
        """Returns the part of the first state that can be set and read, or None."""

    def rollout(self, state: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """Resets to `state` and takes T steps. Returns the last state and the observations.

        Each leaf of `inputs` and of the observations is (T, ...), with 1 <= T <= `max_steps`.
        """

    def rollout_vjp(
        self, state: PyTree, inputs: PyTree, d_state: PyTree, d_obs: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Returns the gradients of `state` and `inputs` for the call `rollout(state, inputs)`.

        `d_state` is the cotangent of the last state, and `d_obs` that of the observations.
        """
