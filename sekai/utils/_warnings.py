"""Warnings that point at the user's own line."""

import inspect
import warnings


def warn(message: str) -> None:
    """A UserWarning, attributed to the nearest caller outside sekai."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "sekai":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
