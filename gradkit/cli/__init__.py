"""The `gradkit` command."""

from gradkit.cli._main import main

__all__ = ["main"]
