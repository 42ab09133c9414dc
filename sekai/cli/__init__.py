"""The `sekai` command."""

from sekai.cli._main import main

__all__ = ["main"]
