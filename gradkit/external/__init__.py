"""Gradients through code outside JAX: NumPy, PyTorch and simulators."""

from gradkit.external._check import check_engine
from gradkit.external._function import function
from gradkit.external._genesis import GenesisEngine
from gradkit.external._mujoco import MujocoEngine
from gradkit.external._protocols import Engine, ReplayEngine
from gradkit.external._quadrants import QuadrantsEngine
from gradkit.external._scene import Scene
from gradkit.external._state import State, assert_sceneless, sceneless
from gradkit.external._strict import strict
from gradkit.external._torch import from_torch
from gradkit.external._warp import WarpEngine

__all__ = [
    "Engine",
    "GenesisEngine",
    "MujocoEngine",
    "QuadrantsEngine",
    "ReplayEngine",
    "Scene",
    "State",
    "WarpEngine",
    "assert_sceneless",
    "check_engine",
    "from_torch",
    "function",
    "sceneless",
    "strict",
]
