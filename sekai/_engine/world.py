"""The mutable state of a market's batch. Every wrapper around an env sees the same one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._engine.streams import Seed, reseeded, unseeded_streams
from sekai._tensors.layout import env_innermost
from sekai._tensors.random import derive
from sekai._tensors.trees import tree_map
from sekai.dynamics import Dynamics
from sekai.utils import _checks as check

# A stream's children: episodes count up from 0, and sampled actions down from -1.
_INTERRUPTED_EPISODE = -(2**62)


class Waiting(NamedTuple):
    """Bool [N]: the rows that have finished and not been restarted."""

    terminated: Tensor
    truncated: Tensor
    done: Tensor


def handed_over(state: Any, old: Dynamics, new: Dynamics, changed: str) -> Any:
    """A running `state` for `new` to continue. A part that joins in mid-episode starts with no memory."""
    for part in new._host_parts:
        if part not in old._host_parts:
            part.restart(None)
    return tree_map(env_innermost, new.carry(state, changed))


def _keep_freed_memory() -> None:
    """Stop glibc from returning each step's arrays to the system, only to fault their pages in again.

    It keeps blocks up to the size of the largest that it has seen freed, to at most 32 MiB.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


class World:
    """N envs of one market, on one device."""

    def __init__(
        self,
        dynamics: Dynamics,
        num_envs: int,
        device: torch.device,
        dtype: torch.dtype,
        env_offset: int = 0,
        shown_dtype: torch.dtype | None = None,
    ) -> None:
        self.num_envs = check.count("num_envs", num_envs, at_most=check.MAX_ENVS)
        self.env_offset = check.count("env_offset", env_offset, at_least=0, at_most=2**62)
        self.device, self.dtype, self._shown_dtype = device, dtype, shown_dtype
        _keep_freed_memory()
        self.dynamics, self.original = self._bound(dynamics), dynamics
        self.opener = self.dynamics.opener(self.num_envs, device)
        self.streams = unseeded_streams(self.num_envs, self.env_offset, device)
        self.state: Any = None
        self.samples = 0  # how many random actions were drawn since the last seeding
        self.clock: int | None = None  # steps since all rows began together; None once they are staggered
        self.waiting: Waiting | None = None  # None when it is certain that no row waits
        self.reads_are_free = self._is_on_host()

    def adopt(self, dynamics: Dynamics, changed: str) -> None:
        """Run `dynamics`, which differs in the parameter `changed`, from now on."""
        bound = self._bound(dynamics)
        if changed in dynamics.opener_parameters:
            self.opener = bound.opener(self.num_envs, self.device)
        if self.state is not None:
            self.state = handed_over(self.state, self.dynamics, bound, changed)
        self.dynamics, self.original = bound, dynamics
        self.reads_are_free = self._is_on_host()

    def _bound(self, dynamics: Dynamics) -> Dynamics:
        dynamics.check_batch(self.num_envs)
        bound = dynamics.to(self.device, self.dtype)
        bound.assign(_shown_dtype=self._shown_dtype)
        return bound

    def _is_on_host(self) -> bool:
        on_host = self.opener.on_host or self.dynamics._loops_on_host or bool(self.dynamics._host_parts)
        return on_host or self.device.type == "cpu"

    def waiting_flags(self) -> Waiting:
        """`waiting`, spelled out even when no row waits."""
        nobody = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        return self.waiting or Waiting(nobody, nobody, nobody)

    def next_sample_key(self) -> Tensor:
        """[N] keys for one random action, which no episode shares."""
        self.samples += 1
        return derive(self.streams.stream, -self.samples)

    def reseed(self, seed: Seed) -> None:
        """Seed the next episodes, and give the running ones new noise too."""
        streams = reseeded(self.streams, seed, self.env_offset)
        self.streams, self.samples = streams._replace(key=derive(streams.stream, _INTERRUPTED_EPISODE)), 0

    def placed(self, tensor: Tensor) -> Tensor:
        """`tensor` on the device, and in the dtype if it is floating."""
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else tensor.dtype)
