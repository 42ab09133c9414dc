"""Any market as a tensor env."""

from typing import Any

import torch
from torch import Tensor

from sekai._engine.batch import Batch
from sekai._engine.front import Front
from sekai._engine.programs import Settings
from sekai._engine.world import World
from sekai.dynamics import Dynamics
from sekai.tensor._env import TensorEnv
from sekai.utils import _checks as check


class DynamicsTensorEnv(Front, TensorEnv):
    """Runs `dynamics` in `num_envs` envs.

    Args:
        device: where the state, the price history and every result live.
        dtype: `torch.float32` or `torch.float64`.
        compile: build the step, and the restart where that pays, on their first use.
        info: whether to compute and return "info".
        autoreset: restart finished rows in the same step. Otherwise they wait for `reset(mask=...)`.
        env_offset: the index of the first env, so that several processes can hold slices of one batch.
        differentiable: keep the graph from actions to rewards and to the state.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        num_envs: int,
        *,
        device: torch.device | str | int = "cpu",
        dtype: torch.dtype = torch.float32,
        compile: bool = False,
        info: bool = True,
        autoreset: bool = True,
        env_offset: int = 0,
        differentiable: bool = False,
    ) -> None:
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"dtype must be torch.float32 or torch.float64, got {dtype!r}")
        settings = Settings(
            info=check.flag("info", info),
            compile=check.flag("compile", compile),
            differentiable=check.flag("differentiable", differentiable),
            env_offset=check.count("env_offset", env_offset, at_least=0, at_most=2**62),
        )
        count = check.count("num_envs", num_envs, at_most=check.MAX_ENVS)
        batch = Batch(World(dynamics, count, _usable(device), dtype), settings)
        super().__init__(batch, check.flag("autoreset", autoreset))
        self._take_spaces(dynamics)

    @property
    def dynamics(self) -> Dynamics:
        return self._batch.world.original

    def _adopt(self, dynamics: Dynamics, changed: str) -> None:
        self._batch.adopt(dynamics, changed)
        self._take_spaces(dynamics)

    def _current(self) -> tuple[Any, Any]:
        return self._batch.current()

    def _settings(self) -> Any:
        return self._batch.plain_markets()

    def _shared(self, values: Tensor, *, action: bool = False) -> Tensor:
        return values.to(self.device, self.dtype if values.is_floating_point() else values.dtype, copy=True)

    def _argument(self, name: str, values: Any) -> Tensor:
        tensor = values if isinstance(values, Tensor) else super()._argument(name, values)
        return tensor.to(self.device, self.dtype)


def _usable(device: Any) -> torch.device:
    """The device with its index filled in, as tensors on it report it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from None
