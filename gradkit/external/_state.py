"""A scene's state."""

from typing import Any

import jax
from jax.tree_util import GetAttrKey

from gradkit.external._tags import Identity, asserted, tagged


@jax.tree_util.register_pytree_with_keys_class
class State:
    """Everything that a scene needs to go on. `Scene.reset` and `Scene.step` make one.

    It is an immutable pytree, so it can be a carry or be stepped from many times. It belongs to
    the scene that made it.
    """

    __slots__ = ("_hidden", "_scene", "_value")

    def __init__(self, scene: Identity | None, value: Any, hidden: Any) -> None:
        self._scene, self._value, self._hidden = scene, value, hidden

    @property
    def value(self) -> Any:
        """The engine's state, as a pytree of JAX arrays."""
        return tagged(self._value, self._scene)

    def __repr__(self) -> str:
        return f"State({self._value!r}, of {self._scene or 'no scene'})"

    def tree_flatten_with_keys(self) -> tuple[Any, Identity | None]:
        parts = (GetAttrKey("value"), self._value), (GetAttrKey("_hidden"), self._hidden)
        return parts, self._scene

    @classmethod
    def tree_unflatten(cls, scene: Identity | None, parts: Any) -> "State":
        return cls(scene, *parts)


def parts_of(state: Any, scene: Identity) -> tuple[Any, Any]:
    """The value and the hidden part of a state, which must be `scene`'s."""
    if not isinstance(state, State):
        raise TypeError(
            f"Expected a State from scene.reset or scene.step, but got {type(state).__name__}. "
            "To start from a value of your own, use scene.reset(value)."
        )
    if state._scene is not scene:
        raise ValueError(
            f"A state cannot move to another scene. This one belongs to "
            f"{state._scene or 'no scene, after external.sceneless'}, and was given to {scene}. "
            "To start from its value, use scene.reset(external.sceneless(state.value))."
        )
    return state._value, state._hidden


def _is_state(node: Any) -> bool:
    return isinstance(node, State)


def sceneless(x: Any) -> Any:
    """`x`, which `strict` now lets mix with values from any scene. The gradient is kept.

    To stop the gradient too, as Genesis' `sceneless` does, add `jax.lax.stop_gradient`.

    Args:
        x: Any pytree. A `State` in it keeps its value, but can no longer be stepped.
    """

    def freed(node: Any) -> Any:
        return State(None, node._value, node._hidden) if _is_state(node) else node

    return tagged(jax.tree.map(freed, x, is_leaf=_is_state), None)


def assert_sceneless(x: Any) -> Any:
    """Returns `x`. Under `strict`, it is an error if any leaf was computed from a scene."""
    asserted(
        jax.tree.map(lambda node: node.value if _is_state(node) else node, x, is_leaf=_is_state)
    )
    return x
