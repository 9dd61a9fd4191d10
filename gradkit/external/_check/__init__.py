"""Checks of an engine: `check_engine`, and the check that adapters make of their first adjoint."""

from gradkit.external._check._check_engine import check_engine
from gradkit.external._check._first_adjoint import AdjointError, FirstAdjointCheck
from gradkit.external._check._probe import random_like

__all__ = ["AdjointError", "FirstAdjointCheck", "check_engine", "random_like"]
