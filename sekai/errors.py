"""The errors that sekai raises for misuse of an environment. A bad parameter is a plain ValueError."""

import reprlib
from collections.abc import Iterable
from typing import Any

__all__ = [
    "EnvAlreadyRegistered",
    "EnvNotFound",
    "InvalidAction",
    "InvalidObservation",
    "LookAheadError",
    "ResetRequired",
    "SekaiError",
    "SpaceMismatch",
    "VecEnvClosed",
    "VecEnvWorkerError",
]

_abridged = reprlib.Repr()
_abridged.maxlevel = 2
_abridged.maxother = 100


def _brief(value: object) -> str:
    """One short line, however large the value."""
    return " ".join(_abridged.repr(value).split())[:200]


def _rebuild(cls: type["SekaiError"], args: tuple[Any, ...]) -> "SekaiError":
    return cls.__new__(cls, *args)


class SekaiError(Exception):
    """The base of sekai's own errors."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would pass the finished message to a constructor that expects its parts.
        return _rebuild, (type(self), self.args), self.__dict__


class InvalidAction(SekaiError):
    """An action that the environment cannot take; `reason` says why."""

    def __init__(self, action: Any, space: Any, reason: str | None = None) -> None:
        self.action, self.space, self.reason = action, space, reason
        message = f"Invalid action {_brief(action)} for {space}"
        super().__init__(f"{message}: {reason}" if reason else message)


class InvalidObservation(SekaiError):
    """An observation outside the observation space."""

    def __init__(self, obs: Any, space: Any) -> None:
        self.obs, self.space = obs, space
        super().__init__(f"Observation {_brief(obs)} is not in {space}")


class ResetRequired(SekaiError):
    """A step before the first reset, or after the end of the episode."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(message or "No episode is running: call reset() before step()")


class EnvNotFound(SekaiError):
    """An id that is not registered; `suggestions` holds similar ones that are."""

    def __init__(self, id: str, suggestions: Iterable[str] = ()) -> None:
        self.id, self.suggestions = id, tuple(suggestions)
        hint = f" Did you mean {' or '.join(map(repr, self.suggestions))}?" if self.suggestions else ""
        super().__init__(f"No environment is registered as {id!r}.{hint}")


class EnvAlreadyRegistered(SekaiError):
    """An id that is taken."""

    def __init__(self, id: str) -> None:
        self.id = id
        super().__init__(f"{id!r} is already registered; deregister it first to replace it")


class SpaceMismatch(SekaiError):
    """Spaces that have to agree and do not."""


class LookAheadError(SekaiError):
    """A value that depends on data from after its own time."""


class VecEnvClosed(SekaiError):
    """Use of a vector env after `close`."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(message or "This vector env is closed")


class VecEnvWorkerError(SekaiError):
    """A worker process of a vector env failed."""
