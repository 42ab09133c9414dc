"""Any market as a tensor env."""

from typing import Any

import torch
from torch import Tensor

from sekai._engine.backends import Settings
from sekai._engine.front import Front
from sekai._engine.runner import Runner
from sekai.dynamics import Dynamics
from sekai.tensor._env import TensorEnv
from sekai.utils import _checks as check


class DynamicsTensorEnv(Front, TensorEnv):
    """Runs `dynamics` in `num_envs` envs.

    Args:
        device: where the state, the price history and every result live.
        dtype: `torch.float32` or `torch.float64`.
        compile: on the CPU, False runs plain torch in place of the kernel. Where there can be no kernel, as
            on a GPU, True uses `torch.compile`.
        info: whether to compute and return "info".
        autoreset: restart finished envs in the same step. Otherwise they wait for `reset(mask=...)`.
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
        compile: bool | None = None,
        info: bool = True,
        autoreset: bool = True,
        env_offset: int = 0,
        differentiable: bool = False,
    ) -> None:
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"dtype must be torch.float32 or torch.float64, got {dtype!r}")
        settings = Settings(
            compile=None if compile is None else check.flag("compile", compile),
            device=_usable(device),
            dtype=dtype,
            info=check.flag("info", info),
            differentiable=check.flag("differentiable", differentiable),
            env_offset=check.count("env_offset", env_offset, at_least=0, at_most=2**62),
        )
        runner = Runner(dynamics, check.count("num_envs", num_envs, at_most=check.MAX_ENVS), settings)
        super().__init__(runner, check.flag("autoreset", autoreset))
        self._take_spaces(dynamics)

    def _shared(self, values: Tensor, *, action: bool = False) -> Tensor:
        return values.to(self.device, self.dtype if values.is_floating_point() else values.dtype, copy=True)

    def _argument(self, name: str, values: object) -> Tensor:
        tensor = values if isinstance(values, Tensor) else super()._argument(name, values)
        return tensor.to(self.device, self.dtype)


def _usable(device: Any) -> torch.device:
    """The device with its index filled in, as tensors on it report it."""
    if str(device).partition(":")[0] == "mps":
        raise ValueError('device "mps" cannot be used: it has no float64, in which equity and prices add up')
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from None
