"""The return and the length of each episode."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai._engine.layer import Layer, Store
from sekai._engine.state import Frame
from sekai.core import VecStepResult
from sekai.tensor._env import TensorEnv
from sekai.tensor._wrapper import TensorWrapper
from sekai.utils import _checks as check
from sekai.vector import VecEnv
from sekai.wrappers._layered import Layered, LayeredVecWrapper, LayeredWrapper


class Totals(NamedTuple):
    """Of each env's episode so far; each [N]."""

    episode_return: Tensor  # float64, or a long episode would lose its small rewards
    episode_length: Tensor


class Finished(NamedTuple):
    """The last episodes, in a ring [size + 1] whose extra place takes what is not to be kept."""

    returns: Tensor
    lengths: Tensor
    episodes: Tensor  # [] how many have finished in all


class Totalling(Layer):
    """Adds up each episode. It reports (return, length, terminated, truncated) in `Frame.episodes`."""

    reads_reward = True

    def __init__(self, deque_size: int) -> None:
        self.deque_size = check.count("deque_size", deque_size, at_most=check.MAX_RECORDED_EPISODES)

    def start(self, shared: Any, frame: Frame, counted: Tensor) -> tuple[Totals, Any, Frame]:
        length = torch.zeros_like(counted, dtype=torch.int64)
        return Totals(length.double(), length), shared, frame

    def step(self, own: Totals, shared: Any, frame: Frame, counted: Tensor) -> tuple[Totals, Any, Frame]:
        own = Totals(own.episode_return + frame.reward.detach(), own.episode_length + 1)
        report = (*own, frame.terminated, frame.truncated)
        return own, shared, frame._replace(episodes=(*frame.episodes, report))


class Record(Totalling):
    """For the device: it shows the totals in `info["episode"]`, and keeps those of the last `deque_size`."""

    def __init__(self, deque_size: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(deque_size)
        self._dtype = dtype
        lengths = torch.zeros(self.deque_size + 1, dtype=torch.int64, device=device)
        self.store = Store(Finished(lengths.to(dtype), lengths, lengths.new_zeros(())))

    def step(self, own: Totals, shared: Any, frame: Frame, counted: Tensor) -> tuple[Totals, Any, Frame]:
        own = super().step(own, shared, frame, counted)[0]
        ended = (frame.terminated | frame.truncated) & counted
        number = shared.episodes + ended.cumsum(0)
        kept = ended & (number > number[-1] - self.deque_size)
        place = torch.where(kept, (number - 1) % self.deque_size, self.deque_size)
        returns = shared.returns.scatter(0, place, torch.where(kept, own.episode_return.to(self._dtype), 0.0))
        lengths = shared.lengths.scatter(0, place, torch.where(kept, own.episode_length, 0))
        return own, Finished(returns, lengths, number[-1].clone()), frame

    def view(self, own: Totals, shared: Finished, frame: Frame) -> Frame:
        running = own.episode_length < 0
        episode = {
            "episode_return": own.episode_return.to(self._dtype),
            "episode_length": own.episode_length,
            "terminated": running if frame.terminated is None else frame.terminated,
            "truncated": running if frame.truncated is None else frame.truncated,
        }
        return frame._replace(info={**(frame.info or {}), "episode": episode})


class EpisodeStats(NamedTuple):
    """One finished episode."""

    episode_return: float
    episode_length: int
    terminated: bool
    truncated: bool

    def __getitem__(self, key: Any) -> Any:
        """Also by "r" and "l", as Stable-Baselines3 and Gymnasium name the return and the length."""
        return tuple.__getitem__(self, {"r": 0, "l": 1}[key] if isinstance(key, str) else key)


class _Records(Layered):
    """`return_queue` and `length_queue` hold the last episodes, and `episode_count` counts them all."""

    return_queue: deque[float]
    length_queue: deque[int]
    episode_count: int
    _records = True

    def __init__(self, env: Any, deque_size: int = 100) -> None:
        super().__init__(env)
        layer = Totalling(deque_size)
        self.return_queue = deque(maxlen=layer.deque_size)
        self.length_queue = deque(maxlen=layer.deque_size)
        self.episode_count = 0
        self._add(layer)

    def _finish(self, total: float, length: int, terminated: bool, truncated: bool) -> EpisodeStats:
        stats = EpisodeStats(float(total), int(length), bool(terminated), bool(truncated))
        self.return_queue.append(stats.episode_return)
        self.length_queue.append(stats.episode_length)
        self.episode_count += 1
        return stats


class RecordEpisodeStatistics(_Records, LayeredWrapper):
    """Puts an `EpisodeStats` in the last step's `info["episode"]`."""


class VecRecordEpisodeStatistics(_Records, LayeredVecWrapper):
    """`RecordEpisodeStatistics` for a vector env."""

    def __init__(self, venv: VecEnv, deque_size: int = 100) -> None:
        super().__init__(venv, deque_size)

    def _finish_envs(
        self, result: VecStepResult, totals: np.ndarray, lengths: np.ndarray, ended: np.ndarray
    ) -> None:
        for i in np.flatnonzero(ended).tolist():
            info = result.infos[i]
            info["episode"] = self._finish(totals[i], lengths[i], result.terminated[i], result.truncated[i])
            if "final_info" in info:
                info["final_info"]["episode"] = info["episode"]


class TensorRecordEpisodeStatistics(TensorWrapper):
    """Puts "episode_return", "episode_length", "terminated" and "truncated" [N] in `info["episode"]`.

    They are running totals, and final where "done" is set. They are there even with `info=False`.
    """

    def __init__(self, env: TensorEnv, deque_size: int = 100) -> None:
        super().__init__(env)
        self._add(Record(deque_size, env.dtype, env.device))

    @property
    def episode_count(self) -> int:
        """How many episodes have finished. Like the two queues, this reads from the device."""
        return int(self._layer.store.value.episodes)

    @property
    def return_queue(self) -> Tensor:
        """The returns of the last `deque_size` episodes, oldest first."""
        return self._oldest_first(self._layer.store.value.returns)

    @property
    def length_queue(self) -> Tensor:
        """Their lengths."""
        return self._oldest_first(self._layer.store.value.lengths)

    def _oldest_first(self, ring: Tensor) -> Tensor:
        size, count = len(ring) - 1, self.episode_count
        return ring[torch.arange(max(count - size, 0), count, device=ring.device) % size]
