"""Layers that end episodes or record them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._engine.layer import Layer, Store
from sekai._engine.state import Frame
from sekai._layers.observations import Counter
from sekai.utils import _checks as check

NO_LIMIT = 2**62


def is_cut_short(steps: Any, limit: Any, terminated: Any) -> Any:
    """[N] bool, for tensors or arrays: where a time limit truncates the episodes that have taken `steps`."""
    return (steps >= limit) & ~terminated


class Limit(Counter):
    """Truncates an episode on its step number `horizon`, unless that step terminates it."""

    varying = ("horizon",)
    _unused_in_graphs = ("_asked",)

    def __init__(self, max_episode_steps: int) -> None:
        self.max_episode_steps = max_episode_steps

    @property
    def max_episode_steps(self) -> int:
        """As it was given. `horizon` is the same, unless that would not fit in a tensor."""
        return self._asked

    @max_episode_steps.setter
    def max_episode_steps(self, limit: int) -> None:
        self._asked = check.count("max_episode_steps", limit)
        self.horizon = min(self._asked, NO_LIMIT)

    def step(self, own: Tensor, shared: None, frame: Frame, counted: Tensor) -> tuple[Tensor, None, Frame]:
        cut = is_cut_short(own + 1, self.horizon, frame.terminated)
        return own + 1, None, frame._replace(truncated=frame.truncated | cut)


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

    def __init__(self, deque_size: int, dtype: torch.dtype) -> None:
        self.deque_size = check.count("deque_size", deque_size, at_most=check.MAX_RECORDED_EPISODES)
        self._dtype = dtype

    def start(self, shared: Any, frame: Frame, counted: Tensor) -> tuple[Totals, Any, Frame]:
        length = torch.zeros_like(counted, dtype=torch.int64)
        return Totals(length.double(), length), shared, frame

    def step(self, own: Totals, shared: Any, frame: Frame, counted: Tensor) -> tuple[Totals, Any, Frame]:
        own = Totals(own.episode_return + frame.reward.detach(), own.episode_length + 1)
        return (
            own,
            shared,
            frame._replace(episodes=(*frame.episodes, (*own, frame.terminated, frame.truncated))),
        )


class Record(Totalling):
    """For the device: it shows the totals in `info["episode"]`, and keeps those of the last `deque_size`."""

    def __init__(self, deque_size: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(deque_size, dtype)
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
