"""What `reset` and `step` return."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class ResetResult(NamedTuple):
    """The start of an episode."""

    observation: Any
    info: dict[str, Any]

    @property
    def done(self) -> bool:
        """Always False, so that `while not result.done` can start from a reset."""
        return False


class StepResult(NamedTuple):
    """One transition. `terminated` is a true end; `truncated` is a cut, to be bootstrapped past."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]

    @property
    def done(self) -> bool:
        """Whether the episode is over, for either reason."""
        return bool(self.terminated or self.truncated)


class VecResetResult(NamedTuple):
    """The start of `n` episodes: batched observations and one info dict each."""

    observations: Any
    infos: Sequence[dict[str, Any]]

    @property
    def dones(self) -> np.ndarray:
        """All False, shape `(n,)`."""
        return np.zeros(len(self.infos), dtype=bool)


class VecStepResult(NamedTuple):
    """One transition of `n` sub-envs. The rewards are floats `(n,)` and the flags are bools `(n,)`."""

    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: Sequence[dict[str, Any]]

    @property
    def dones(self) -> np.ndarray:
        """Which episodes are over, for either reason; shape `(n,)`."""
        return np.logical_or(self.terminated, self.truncated)


class MAResetResult(NamedTuple):
    """The start of an episode with several agents. Both fields are dicts by agent."""

    observations: dict[str, Any]
    info: dict[str, dict[str, Any]]

    @property
    def all_done(self) -> bool:
        """Always False, so that `while not result.all_done` can start from a reset."""
        return False

    @property
    def any_done(self) -> bool:
        """Always False."""
        return False


class MAStepResult(NamedTuple):
    """One transition of several agents. Every field is a dict by agent."""

    observations: dict[str, Any]
    rewards: dict[str, float]
    terminated: dict[str, bool]
    truncated: dict[str, bool]
    info: dict[str, dict[str, Any]]

    @property
    def all_done(self) -> bool:
        """Whether the episode is over for every agent in the result; False if there is none."""
        agents = self.terminated.keys() | self.truncated.keys()
        return bool(agents) and all(self.terminated.get(a) or self.truncated.get(a) for a in agents)

    @property
    def any_done(self) -> bool:
        """Whether the episode is over for some agent, for either reason."""
        return any(self.terminated.values()) or any(self.truncated.values())
