"""Asking any kind of policy for its quotes in states that no env is in."""

import itertools
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from sekai.utils._acting import without_exploring


def module_actions(module: nn.Module, observation: Tensor) -> Any:
    """The actions of a module or TorchRL actor, in evaluation mode, on its own device and in its dtype."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    observation = observation.to(next((t for t in tensors if t.is_floating_point()), observation))
    with without_exploring(module):
        if not isinstance(module, TensorDictModuleBase):
            return module(observation)
        return module(TensorDict(observation=observation, batch_size=observation.shape[:1]))["action"]


def checked_quotes(quotes: Tensor, rows: int) -> Tensor:
    """[rows, 2] float64 on the host, from a pair for each row or one pair for all."""
    if quotes.shape not in ((rows, 2), (2,)):
        raise ValueError(f"the policy must return actions of shape ({rows}, 2), got {tuple(quotes.shape)}")
    if not quotes.isfinite().all():
        raise ValueError("the policy must return finite actions that depend on inventory and time alone")
    return quotes.to("cpu", torch.float64).expand(rows, 2)
