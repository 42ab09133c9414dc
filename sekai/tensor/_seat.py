"""One agent's view of an env that has several, for a policy that was written for one."""

from typing import Any

from torch import Tensor

from sekai.tensor._env import TensorEnv


class Seat:
    """What a policy is given as its `env`: the masks and random actions [N, ...] of agent number `agent`.

    Anything else is that of the whole `env`.
    """

    _kind = "tensor"

    def __init__(self, env: TensorEnv, agent: int) -> None:
        self.env, self.agent = env, agent

    @property
    def unwrapped(self) -> "Seat":
        return Seat(self.env.unwrapped, self.agent)

    def action_mask(self) -> Tensor:
        """[N, k] bool."""
        return self.env.action_mask()[:, self.agent]

    def sample_action(self) -> Tensor:
        """[N, ...] uniform among the allowed actions."""
        return self.env.sample_action()[:, self.agent]

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):  # as while it is being copied
            raise AttributeError(name)
        return getattr(self.env, name)
