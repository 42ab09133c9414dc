"""Layers that end episodes or record them."""

from typing import NamedTuple

import torch
from torch import Tensor

from sekai._engine.stack import Frame, Layer
from sekai._layers.observations import Counter
from sekai.utils import _checks as check


class Limit(Counter):
    """Truncates an episode on its step number `horizon`, unless that step terminates it."""

    horizon: int

    def __init__(self, max_episode_steps: int) -> None:
        self.horizon = check.count("max_episode_steps", max_episode_steps, at_most=2**62)

    def step(self, own: Tensor, pooled: None, frame: Frame, counted: Tensor) -> tuple[Tensor, None, Frame]:
        cut = (own + 1 >= self.horizon) & ~frame.terminated
        return own + 1, None, frame._replace(truncated=frame.truncated | cut)


class Totals(NamedTuple):
    """Of each env's episode so far; each [N]."""

    episode_return: Tensor
    episode_length: Tensor


class Finished(NamedTuple):
    """The last episodes, in a ring [size + 1] whose extra place takes what is not to be kept."""

    returns: Tensor
    lengths: Tensor
    episodes: Tensor  # [] how many have finished in all


class Record(Layer):
    """Shows each episode's totals in `info["episode"]`, and keeps those of the last `deque_size`."""

    def __init__(self, deque_size: int, dtype: torch.dtype) -> None:
        self.deque_size, self._dtype = check.count("deque_size", deque_size, at_most=10**7), dtype

    def nothing_finished(self, device: torch.device) -> Finished:
        """The first `pooled`."""
        lengths = torch.zeros(self.deque_size + 1, dtype=torch.int64, device=device)
        return Finished(lengths.to(self._dtype), lengths, lengths.new_zeros(()))

    def start(self, pooled: Finished, frame: Frame, counted: Tensor) -> tuple[Totals, Finished, Frame]:
        length = torch.zeros_like(counted, dtype=torch.int64)
        return Totals(length.to(self._dtype), length), pooled, frame

    def step(
        self, own: Totals, pooled: Finished, frame: Frame, counted: Tensor
    ) -> tuple[Totals, Finished, Frame]:
        own = Totals(own.episode_return + frame.reward.detach(), own.episode_length + 1)
        ended = (frame.terminated | frame.truncated) & counted
        number = pooled.episodes + ended.cumsum(0)
        kept = ended & (number > number[-1] - self.deque_size)
        place = torch.where(kept, (number - 1) % self.deque_size, self.deque_size)
        returns = pooled.returns.scatter(0, place, torch.where(kept, own.episode_return, 0.0))
        lengths = pooled.lengths.scatter(0, place, torch.where(kept, own.episode_length, 0))
        return own, Finished(returns, lengths, number[-1].clone()), frame

    def view(self, own: Totals, pooled: Finished, frame: Frame) -> Frame:
        running = own.episode_length < 0
        episode = {
            "episode_return": own.episode_return,
            "episode_length": own.episode_length,
            "terminated": running if frame.terminated is None else frame.terminated,
            "truncated": running if frame.truncated is None else frame.truncated,
        }
        return frame._replace(info={**(frame.info or {}), "episode": episode})
