"""The contract of tensor envs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from tensordict import TensorDictBase
from torch import Tensor

from sekai.checker._probe import Probe, digest
from sekai.spaces import MaskedBox
from sekai.spaces.space_utils import batch_space
from sekai.tensor._env import runner_of
from sekai.utils.masking import action_mask_space

_FLAGS = ("terminated", "truncated", "done")
_STEP_KEYS = ("observation", "reward", *_FLAGS, "final_observation")


class TensorProbe(Probe):
    @property
    def _agent_axis(self) -> tuple[int, ...]:
        """What comes between the env axis and a space's shape."""
        return runner_of(self.env).actions.batch_shape[1:]

    def reset(self, seed: int | None) -> dict[str, Any]:
        with self.report.calling("reset()"):
            result = self.env.reset(seed=seed) if seed is not None else self.env.reset(mask=self._done)
        self._check_result("reset()", result, ("observation",))
        self._check_observation("the observation from reset()", result["observation"])
        self.finished = False
        return dict(result.items())

    def step(self) -> dict[str, Any]:
        action = self._sample()
        with self.report.calling("step()"):
            result = self.env.step(action)
        self._check_result("step()", result, _STEP_KEYS)
        self._require_tensor("reward", result["reward"], self._agent_axis, self.env.dtype)
        self.check_finite("reward", result["reward"])
        for name in _FLAGS:
            self._require_tensor(name, result[name], (), torch.bool)
        done = self._done = result["terminated"] | result["truncated"]
        if not torch.equal(result["done"], done):
            self.report.error("done must equal terminated | truncated")
        shown = self._check_observation("the observation from step()", result["observation"])
        final = self._check_observation("final_observation", result["final_observation"])
        if digest([leaf[~done] for leaf in shown]) != digest([leaf[~done] for leaf in final]):
            self.report.error("final_observation differs from observation in an env that has not finished")
        self.finished = not self.env.autoreset and bool(done.any())
        return dict(result.items())

    def report_overwritten(self, name: str) -> None:
        self.report.error(f"a returned {name} was changed by a later call", "return new tensors")

    def _check_result(self, call: str, result: Any, keys: tuple[str, ...]) -> None:
        report, n = self.report, self.env.num_envs
        found = f"got {type(result).__name__}"
        report.require(isinstance(result, TensorDictBase), f"{call} must return a TensorDict", found)
        found = f"got {list(result.batch_size)}"
        report.require(result.batch_size == (n,), f"{call} must return batch size [{n}]", found)
        missing = [key for key in keys if key not in result]
        report.require(not missing, f"the result of {call} lacks {missing}")
        if "info" in result:
            report.require(isinstance(result["info"], TensorDictBase), "info must be a TensorDict")
            for key, value in result["info"].items(True, True):
                self._require_tensor(f"info[{key!r}]", value, value.shape[1:], value.dtype)

    def _require_tensor(self, name: str, value: Any, shape: Sequence[int], dtype: torch.dtype | None) -> None:
        """`shape` is one env's. A `dtype` of None admits any that holds whole numbers."""
        require, shape, device = self.report.require, [self.env.num_envs, *shape], self.env.device
        require(isinstance(value, Tensor), f"{name} must be a tensor", f"got {type(value).__name__}")
        require(list(value.shape) == shape, f"{name} must have shape {shape}", f"got {list(value.shape)}")
        fits = not value.is_floating_point() if dtype is None else value.dtype == dtype
        wanted = f"dtype {dtype}" if dtype else "an integer dtype"
        require(fits, f"{name} must have {wanted}", f"got {value.dtype}")
        require(value.device == device, f"{name} must be on device {device}", f"got {value.device}")

    def _check_observation(self, name: str, observation: Any) -> list[Tensor]:
        """Check it against its space, and return its tensors."""
        leaves = list(self._leaves(name, self.env.observation_space, observation))
        for path, space, leaf in leaves:
            values = _as_numpy(space, leaf.flatten(0, len(self._agent_axis)))
            self.check_observation(path, batch_space(space, len(values)), values)
        return [leaf for _, _, leaf in leaves]

    def _leaves(
        self, path: str, space: Any, value: Any, is_mask: bool = False
    ) -> Iterator[tuple[str, Any, Tensor]]:
        if not isinstance(space, gym.Dict | gym.Tuple):
            shape = (*self._agent_axis, *space.shape)
            self._require_tensor(path, value, shape, torch.bool if is_mask else self._dtype(space))
            yield path, space, value
            return
        parts = space.spaces if isinstance(space, gym.Dict) else {str(i): p for i, p in enumerate(space)}
        keys = list(value.keys()) if isinstance(value, TensorDictBase) else []
        fault = f"{path} must have the keys {list(parts)}"
        self.report.require(set(keys) == set(parts), fault, f"got {keys}")
        for key, part in parts.items():
            mask_key = "mask" if isinstance(space, MaskedBox) else "action_mask"
            is_mask = key == mask_key and isinstance(part, gym.MultiBinary)
            yield from self._leaves(f"{path}[{key!r}]", part, value[key], is_mask)

    def _dtype(self, space: Any) -> torch.dtype | None:
        return self.env.dtype if space.dtype.kind == "f" else None

    def _sample(self) -> Tensor:
        space, agents = self.env.action_space, self._agent_axis
        with self.report.calling("action_mask()"):
            mask = self.env.action_mask()
        self._require_tensor("action_mask()", mask, (*agents, *action_mask_space(space).shape), torch.bool)
        allowed = mask.flatten(0, len(agents)).numpy(force=True)
        if not isinstance(space, gym.Box):
            possible = np.logical_or.reduceat(allowed, _offsets(space), axis=1).all()
            self.report.require(bool(possible), "action_mask() allows no action in some env")
        with self.report.calling("sample_action()"):
            action = self.env.sample_action()
        if self.options.actions:
            self._require_tensor("sample_action()", action, (*agents, *space.shape), self._dtype(space))
            values = _as_numpy(space, action.flatten(0, len(agents)))
            if values not in batch_space(space, len(values)):
                self.report.error("a sampled action is not in action_space")
            elif not _obeys(space, values, allowed):
                self.report.error("sample_action() takes an action that action_mask() forbids")
        return action


def _as_numpy(space: gym.Space, tensor: Tensor) -> np.ndarray:
    array = tensor.numpy(force=True)
    return array.astype(space.dtype) if array.dtype == bool else array


def _offsets(space: Any) -> np.ndarray:
    """Where each entry of a discrete action begins in the flat mask."""
    sizes = np.ravel(space.n if isinstance(space, gym.Discrete) else space.nvec)
    return sizes.cumsum() - sizes


def _obeys(space: Any, actions: np.ndarray, allowed: np.ndarray) -> bool:
    if isinstance(space, gym.Box):
        idle = actions.astype(space.dtype) == np.clip(0, space.low, space.high)
        return bool((allowed | idle.reshape(allowed.shape)).all())
    columns = (actions - space.start).reshape(len(actions), -1) + _offsets(space)
    return bool(np.take_along_axis(allowed, columns, axis=1).all())
