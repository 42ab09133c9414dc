"""An entry of the registry."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sekai.utils import _checks

EntryPoint = Callable[..., Any] | str

_ID = re.compile(r"(?:(?P<namespace>[\w.-]+)/)?(?P<name>[\w.-]+?)(?:-v(?P<version>\d+))?")


@dataclass(frozen=True)
class EnvSpec:
    """An env's recipe. The id is `[namespace/]name[-vN]`; entry points are callables or "module:Name"."""

    id: str
    entry_point: EntryPoint
    reward_threshold: float | None = None
    nondeterministic: bool = False
    max_episode_steps: int | None = None
    kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    additional_wrappers: tuple[Any, ...] = ()
    vector_entry_point: EntryPoint | None = None
    tensor_entry_point: EntryPoint | None = None
    description: str = ""

    def __post_init__(self) -> None:
        self._id_parts()
        if not isinstance(self.description, str):
            raise ValueError(f"description must be text, got {self.description!r:.80}")
        clean: dict[str, Any] = {
            "nondeterministic": _checks.flag("nondeterministic", self.nondeterministic),
            "kwargs": dict(self.kwargs or {}),
            "additional_wrappers": tuple(self.additional_wrappers or ()),
        }
        if self.reward_threshold is not None:
            clean["reward_threshold"] = _checks.real("reward_threshold", self.reward_threshold)
        if self.max_episode_steps is not None:
            clean["max_episode_steps"] = _checks.count("max_episode_steps", self.max_episode_steps)
        for name, value in clean.items():
            object.__setattr__(self, name, value)

    @property
    def namespace(self) -> str | None:
        """The part of the id before the slash, if it has one."""
        return self._id_parts()["namespace"]

    @property
    def name(self) -> str:
        """The id without its namespace and version."""
        return self._id_parts()["name"]

    @property
    def version(self) -> int | None:
        """The number in the id's `-vN` suffix, if it has one."""
        version = self._id_parts()["version"]
        return None if version is None else int(version)

    def _id_parts(self) -> re.Match[str]:
        match = _ID.fullmatch(self.id) if isinstance(self.id, str) else None
        if match is None:
            raise ValueError(f"id must have the form [namespace/]name[-vN], got {self.id!r}")
        return match


# The registry, by id. It is here so that a `ProcVecEnv` can hand it to its workers.
REGISTERED: dict[str, EnvSpec] = {}
