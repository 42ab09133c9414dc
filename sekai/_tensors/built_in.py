"""Telling sekai's own classes from a user's. It imports no torch, as `sekai.core` needs it."""

from typing import Any


def is_built_in(definition: Any) -> bool:
    """Whether a class or function is sekai's own. A user's subclass of one of sekai's classes is not."""
    return str(getattr(definition, "__module__", "")).startswith("sekai.")
