"""Wrappers that report each episode's totals."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from sekai.core import ResetResult, StepResult, VecResetResult, VecStepResult, Wrapper
from sekai.utils import _checks as check
from sekai.vector import VecWrapper
from sekai.vector._base import Options, Seeds
from sekai.wrappers._layered import live_rows


class EpisodeStats(NamedTuple):
    """One finished episode."""

    episode_return: float
    episode_length: int
    terminated: bool
    truncated: bool


class _Queues:
    """`return_queue` and `length_queue` hold the last episodes, and `episode_count` counts them all."""

    def _make_queues(self, deque_size: int) -> None:
        size = check.count("deque_size", deque_size, at_most=10**7)
        self.return_queue: deque[float] = deque(maxlen=size)
        self.length_queue: deque[int] = deque(maxlen=size)
        self.episode_count = 0

    def _finish(self, total: Any, length: Any, terminated: Any, truncated: Any) -> EpisodeStats:
        stats = EpisodeStats(float(total), int(length), bool(terminated), bool(truncated))
        self.return_queue.append(stats.episode_return)
        self.length_queue.append(stats.episode_length)
        self.episode_count += 1
        return stats


class RecordEpisodeStatistics(_Queues, Wrapper):
    """Puts an `EpisodeStats` in the last step's `info["episode"]`."""

    def __init__(self, env: Any, deque_size: int = 100) -> None:
        super().__init__(env)
        self._make_queues(deque_size)
        self._total, self._length = 0.0, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        result = self.env.reset(seed=seed, options=options)
        self._total, self._length = 0.0, 0
        return result

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._total, self._length = self._total + float(reward), self._length + 1
        if terminated or truncated:
            info = {**info, "episode": self._finish(self._total, self._length, terminated, truncated)}
        return StepResult(observation, reward, terminated, truncated, info)


class VecRecordEpisodeStatistics(_Queues, VecWrapper):
    """`RecordEpisodeStatistics` for a vector env."""

    def __init__(self, venv: Any, deque_size: int = 100) -> None:
        super().__init__(venv)
        self._make_queues(deque_size)
        self._clear()

    def reset(self, *, seed: Seeds = None, options: Options = None) -> VecResetResult:
        result = self.venv.reset(seed=seed, options=options)
        self._clear()
        return result

    def step(self, actions: Any) -> VecStepResult:
        result = self.venv.step(actions)
        live = live_rows(self, self._resting)
        self._totals += result.rewards
        self._lengths += live
        for row in np.flatnonzero(result.dones & live).tolist():
            info = result.infos[row]
            info["episode"] = self._finish(
                self._totals[row], self._lengths[row], result.terminated[row], result.truncated[row]
            )
            if "final_info" in info:
                info["final_info"]["episode"] = info["episode"]
            self._totals[row], self._lengths[row], self._resting[row] = 0, 0, "final_info" not in info
        return result

    def _clear(self) -> None:
        self._totals, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, dtype=np.int64)
        self._resting = np.zeros(self.num_envs, dtype=bool)
