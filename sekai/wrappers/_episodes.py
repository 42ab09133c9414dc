"""Wrappers that cap the length of episodes, or report their totals."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from sekai._layers.episodes import Limit, Totalling
from sekai.core import Env, VecStepResult
from sekai.wrappers._layered import LayeredVecWrapper, LayeredWrapper


class TimeLimit(LayeredWrapper):
    """Truncates an episode at its `max_episode_steps`-th step, unless that step terminates it."""

    _layer: Limit

    def __init__(self, env: Env, max_episode_steps: int) -> None:
        super().__init__(env)
        self._use(Limit(max_episode_steps))

    @property
    def max_episode_steps(self) -> int:
        """The limit. A new one applies to the running episode too."""
        return self._layer.max_episode_steps

    @max_episode_steps.setter
    def max_episode_steps(self, limit: int) -> None:
        self._route.runner.set_limit(self._layer, limit)

    @property
    def elapsed_steps(self) -> int:
        """The steps taken in this episode."""
        steps = self._route.runner.own_state
        return 0 if steps is None else int(steps)

    @elapsed_steps.setter
    def elapsed_steps(self, steps: int) -> None:
        self._route.runner.own_state = torch.tensor([int(steps)], device="cpu")


class EpisodeStats(NamedTuple):
    """One finished episode."""

    episode_return: float
    episode_length: int
    terminated: bool
    truncated: bool

    def __getitem__(self, key: Any) -> Any:
        """Also by "r" and "l", as Stable-Baselines3 and Gymnasium name the return and the length."""
        return tuple.__getitem__(self, {"r": 0, "l": 1}[key] if isinstance(key, str) else key)


class _Records:
    """`return_queue` and `length_queue` hold the last episodes, and `episode_count` counts them all."""

    return_queue: deque[float]
    length_queue: deque[int]
    episode_count: int
    _records = True

    def _totalling(self, deque_size: int) -> Totalling:
        layer = Totalling(deque_size, torch.float64)
        self.return_queue = deque(maxlen=layer.deque_size)
        self.length_queue = deque(maxlen=layer.deque_size)
        self.episode_count = 0
        return layer

    def _require_started(self: Any) -> None:
        """Put around a running episode, it counts from there."""
        self._route = self._over_a_relay()
        self._start_relay(None, ())

    def _finish(self, total: Any, length: Any, terminated: Any, truncated: Any) -> EpisodeStats:
        stats = EpisodeStats(float(total), int(length), bool(terminated), bool(truncated))
        self.return_queue.append(stats.episode_return)
        self.length_queue.append(stats.episode_length)
        self.episode_count += 1
        return stats


class RecordEpisodeStatistics(_Records, LayeredWrapper):
    """Puts an `EpisodeStats` in the last step's `info["episode"]`."""

    def __init__(self, env: Any, deque_size: int = 100) -> None:
        super().__init__(env)
        self._use(self._totalling(deque_size))


class VecRecordEpisodeStatistics(_Records, LayeredVecWrapper):
    """`RecordEpisodeStatistics` for a vector env."""

    def __init__(self, venv: Any, deque_size: int = 100) -> None:
        super().__init__(venv)
        self._use(self._totalling(deque_size))

    def _finish_rows(self, result: VecStepResult, totals: Any, lengths: Any, ended: np.ndarray) -> None:
        for row in np.flatnonzero(ended).tolist():
            info = result.infos[row]
            info["episode"] = self._finish(
                totals[row], lengths[row], result.terminated[row], result.truncated[row]
            )
            if "final_info" in info:
                info["final_info"]["episode"] = info["episode"]
