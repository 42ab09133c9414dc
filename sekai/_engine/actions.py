"""Checking and sampling batches of actions, without stalling an accelerator."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from tensordict import TensorDictBase
from torch import Tensor

from sekai._tensors.portable import Portable, constant
from sekai._tensors.random import Draws, KeyedNoise, derive
from sekai.errors import InvalidAction


class Actions(Portable):
    """The actions of one space, for a batch of envs, or for each of their `agents`."""

    idle: Tensor  # a harmless action, which stands in for an invalid one
    _unused_in_graphs = ("batch_shape", "shape", "_always_valid")

    def __init__(self, space: Any, num_envs: int, agents: int | None = None) -> None:
        self.batch_shape = (num_envs,) if agents is None else (num_envs, agents)
        self.space, self.shape = space, (*self.batch_shape, *space.shape)
        self.continuous = isinstance(space, gym.Box)
        if self.continuous:
            low, high = space.low.astype(np.float64), space.high.astype(np.float64)
            self.width = low.size
        elif isinstance(space, gym.Discrete | gym.MultiDiscrete):
            sizes = np.asarray(space.n if isinstance(space, gym.Discrete) else space.nvec)
            low, high = np.asarray(space.start, np.int64), np.asarray(space.start + sizes - 1, np.int64)
            self.sizes, self.width = sizes.ravel().tolist(), int(sizes.sum())
        else:
            raise TypeError(f"a tensor env needs a Box, Discrete or MultiDiscrete action space, got {space}")
        self.low, self.high = constant(low), constant(high)
        self._always_valid = (int(low.max()), int(high.min())) if not self.continuous else (0, 0)
        self._unbounded = not (np.isfinite(low).all() and np.isfinite(high).all())
        self._noise = KeyedNoise(Draws(uniforms=low.size, normals=low.size * self._unbounded))

    def read(self, action: Any) -> Tensor:
        """`action` as a tensor of the right shape and kind. Its values are not looked at."""
        low = self.low
        if type(action) is Tensor and action.dtype is low.dtype and action.shape == self.shape:
            return action if action.is_cpu and low.is_cpu else action.to(low.device)
        if isinstance(action, TensorDictBase):
            if "action" not in action:
                raise InvalidAction(action, self.space, "the TensorDict has no entry 'action'")
            action = action["action"]
        if not isinstance(action, Tensor):
            try:
                action = torch.from_numpy(np.array(action))
            except (TypeError, ValueError):
                raise InvalidAction(action, self.space, f"expected numbers of shape {self.shape}") from None
        if action.shape != self.shape:
            raise InvalidAction(action, self.space, f"expected shape {self.shape}, got {tuple(action.shape)}")
        dtype = low.dtype
        if action.dtype != dtype:
            if (
                action.dtype == torch.bool
                or action.is_complex()
                or (action.is_floating_point() and not self.continuous)
            ):
                wanted = "finite numbers" if self.continuous else "an integer dtype"
                raise InvalidAction(action, self.space, f"expected {wanted}, got {action.dtype}")
            if action.dtype == torch.float64:
                # A finite number stays finite when it is narrowed.
                largest = torch.finfo(dtype).max
                action = torch.where(action.isfinite(), action.clamp(-largest, largest), action)
        return action.to(low.device, dtype)

    def valid(self, action: Tensor) -> Tensor:
        """Bool, for each entry of `action`."""
        return action.abs() < math.inf if self.continuous else (action >= self.low) & (action <= self.high)

    def valid_envs(self, action: Tensor) -> Tensor:
        """[N] bool."""
        return self.valid(action).flatten(1).all(1) if action.ndim > 1 else self.valid(action)

    def nearest(self, value: float) -> Tensor:
        """The valid action whose entries are all nearest `value`; a wrapper may have changed the space."""
        if not self.continuous:
            value = min(max(int(value), self._always_valid[0]), self._always_valid[1])
        return torch.full_like(self.low, value)

    def refuse_invalid(self, action: Tensor) -> None:
        """Raise if any value is invalid. This reads from the device."""
        if self.continuous:
            if math.isfinite((action.detach() if action.requires_grad else action).sum()):
                return
        else:
            least, most = torch.aminmax(action)
            if self._always_valid[0] <= int(least) and int(most) <= self._always_valid[1]:
                return
        culprits = (~self.valid(action)).nonzero()
        if len(culprits):
            agent = f"agent {int(culprits[0, 1])} in " if len(self.batch_shape) > 1 else ""
            reason = f"the action of {agent}sub-env {int(culprits[0, 0])} {self.fault}"
            raise InvalidAction(action, self.space, reason)

    def replaced_earlier(self) -> InvalidAction:
        """The error for an invalid action that an accelerator has already replaced."""
        reason = f"an action of an earlier step {self.fault}, and a harmless one was taken instead"
        return InvalidAction("(on the device)", self.space, reason)

    @property
    def fault(self) -> str:
        """What is wrong with an invalid action."""
        return "is not finite" if self.continuous else "is out of range"

    def sample(self, key: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
        """One uniform action for each key [N], among those that `mask` [*batch_shape, width] allows."""
        if len(self.batch_shape) > 1:
            key = derive(key[:, None], torch.arange(self.batch_shape[1], device=key.device)).flatten()
            mask = None if mask is None else mask.flatten(0, 1)
        noise = self._noise(key, None, dtype)
        if self.continuous:
            action = self.low + (self.high - self.low) * noise.uniforms.reshape(self.shape)
            if self._unbounded:
                normal = noise.normals.reshape(self.shape)
                one_sided = torch.where(
                    self.low.isfinite(), self.low + normal.abs(), self.high - normal.abs()
                )
                action = torch.where(
                    action.isfinite(), action, torch.where(one_sided.isfinite(), one_sided, normal)
                )
            if mask is not None:
                action = torch.where(mask.reshape(self.shape), action, 0.0)
            return action.clamp(self.low, self.high).contiguous()
        allowed = key.new_ones((len(key), self.width), dtype=torch.bool) if mask is None else mask
        picks = []
        for uniform, part in zip(noise.uniforms.unbind(1), allowed.split(self.sizes, 1), strict=True):
            passed = part.cumsum(1)
            rank = (uniform * passed[:, -1]).long()
            picks.append((passed <= rank[:, None]).sum(1).clamp(max=part.shape[1] - 1))
        return self.low + torch.stack(picks, 1).reshape(self.shape)
