"""One agent's view of an env that has several, for a policy that was written for one."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from sekai.tensor._env import TensorEnv


class Seat:
    """What a policy is given as its `env`: the masks and random actions [N, ...] of its own agent.

    `agents` [N] is that agent's number in each env. Anything else is that of the whole `env`.
    """

    _kind = "tensor"

    def __init__(self, env: TensorEnv, agents: Tensor) -> None:
        self.env, self.agents = env, agents

    @property
    def unwrapped(self) -> "Seat":
        return Seat(self.env.unwrapped, self.agents)

    def own(self, values: Tensor) -> Tensor:
        """[N, ...] the agent's part of `values` [N, agents, ...]."""
        return values[torch.arange(len(self.agents), device=self.agents.device), self.agents]

    def own_observation(self, observation: Tensor | TensorDictBase) -> Tensor | TensorDictBase:
        """The same of a whole observation."""
        return self.own(observation) if isinstance(observation, Tensor) else observation.apply(self.own)

    def action_mask(self) -> Tensor:
        """[N, k] bool."""
        return self.own(self.env.action_mask())

    def sample_action(self) -> Tensor:
        """[N, ...] uniform among the allowed actions."""
        return self.own(self.env.sample_action())

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):  # as while it is being copied
            raise AttributeError(name)
        return getattr(self.env, name)
