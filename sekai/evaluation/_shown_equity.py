"""Keeping the equity that a policy is shown in a long pass within the range that it had in training."""

from typing import NamedTuple

import torch
from torch import Tensor

from sekai._engine.layer import Layer
from sekai._engine.state import Frame


class Stretch(NamedTuple):
    """The part of a pass that stands for one episode; each [N]."""

    steps: Tensor  # taken in it
    first_log_equity: Tensor


class RestartedEquity(Layer):
    """Shows the log equity of Market-v0 as starting from 0 again every `episode_length` steps."""

    varying = ("episode_length",)

    def __init__(self, episode_length: int) -> None:
        self.episode_length = episode_length

    def start(self, shared: None, frame: Frame, counted: Tensor) -> tuple[Stretch, None, Frame]:
        log_equity = frame.observation["account"][:, 0]
        return Stretch(torch.zeros_like(log_equity, dtype=torch.int64), log_equity), None, frame

    def step(self, own: Stretch, shared: None, frame: Frame, counted: Tensor) -> tuple[Stretch, None, Frame]:
        is_over, log_equity = own.steps + 1 >= self.episode_length, frame.observation["account"][:, 0]
        steps = torch.where(is_over, 0, own.steps + 1)
        return Stretch(steps, torch.where(is_over, log_equity, own.first_log_equity)), None, frame

    def view(self, own: Stretch, shared: None, frame: Frame) -> Frame:
        account = frame.observation["account"]
        account = torch.cat([account[:, :1] - own.first_log_equity[:, None], account[:, 1:]], 1)
        return frame._replace(observation={**frame.observation, "account": account})
