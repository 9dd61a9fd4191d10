"""Gradients through code outside JAX: NumPy, PyTorch and simulators."""

from gradkit.external._function import function
from gradkit.external._protocols import Engine, ReplayEngine
from gradkit.external._scene import Scene
from gradkit.external._state import State, assert_sceneless, sceneless
from gradkit.external._strict import strict

__all__ = [
    "Engine",
    "ReplayEngine",
    "Scene",
    "State",
    "assert_sceneless",
    "function",
    "sceneless",
    "strict",
]
