"""Vector environments that change another vector environment."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sekai.core import VecResetResult, VecStepResult
from sekai.core._env import owns
from sekai.core._kinds import require_kind
from sekai.core._wrapper import FromInner
from sekai.spaces.space_utils import batch_space, concatenate, iterate
from sekai.vector._base import Options, PassesToSubEnvs, Seeds, VecEnv
from sekai.vector._infos import Info, LazyInfos


class _BatchSpace(FromInner):
    """The batch of whichever space the wrapper has now. It is kept, and so is its seed."""

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        if wrapper is None:
            return self
        name = self._name.removeprefix("batch_")
        space = getattr(wrapper, name)
        if space is getattr(wrapper.venv, name):
            return self._read(wrapper)
        kept = vars(wrapper).setdefault("_batch_spaces", {})
        if name not in kept or kept[name][0] is not space:
            kept[name] = space, batch_space(space, wrapper.num_envs)
        return kept[name][1]


class VecWrapper(PassesToSubEnvs, VecEnv):
    """A vector env around `venv`, whose size, spaces, `spec`, `metadata` and `autoreset` it passes on.

    Other attributes are not forwarded: `call`, `get_attr` and `set_attr` look here first and then inwards.
    """

    venv: VecEnv
    num_envs: Any = FromInner("venv")
    observation_space: Any = FromInner("venv")
    action_space: Any = FromInner("venv")
    batch_observation_space: Any = _BatchSpace("venv")
    batch_action_space: Any = _BatchSpace("venv")
    spec: Any = FromInner("venv")
    metadata: Any = FromInner("venv")
    autoreset: Any = FromInner("venv")
    closed: Any = FromInner("venv")

    def __init__(self, venv: VecEnv) -> None:
        require_kind(self, venv, "vec")
        self.venv = venv

    def reset(self, *, seed: Seeds = None, options: Options = None) -> VecResetResult:
        return self.venv.reset(seed=seed, options=options)

    def step(self, actions: Any) -> VecStepResult:
        return self.venv.step(actions)

    def close(self) -> None:
        self.venv.close()

    @property
    def unwrapped(self) -> VecEnv:
        return self.venv.unwrapped

    def has_attr(self, name: str) -> bool:
        return owns(self, name) or self.venv.has_attr(name)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        call = super().call if self._defines(name) else self.venv.call
        return call(name, *args, **kwargs)

    def get_attr(self, name: str) -> list[Any]:
        return super().get_attr(name) if self._defines(name) else self.venv.get_attr(name)

    def set_attr(self, name: str, values: object) -> None:
        if self._defines(name):
            super().set_attr(name, values)
        else:
            self.venv.set_attr(name, values)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.venv!r})"

    @property
    def _assigned_to(self) -> VecEnv:
        return self.venv

    def _action_in_order(self, action: Any, num_envs: int | None) -> Any:
        has_same_entries = self.action_space.shape == self.venv.action_space.shape
        return self.venv._action_in_order(action, num_envs) if has_same_entries else action

    def _defines(self, name: str) -> bool:
        """Whether the attribute is this layer's own, not one that it passes on."""
        passed_on = name not in vars(self) and isinstance(getattr(type(self), name, None), FromInner)
        return (
            owns(self, name) and name not in self._passed_on and (not passed_on or name.startswith("batch_"))
        )


class VecObservationWrapper(VecWrapper):
    """Passes every observation through `observation`. Set `observation_space` if that changes it."""

    @abstractmethod
    def observation(self, obs: Any) -> Any:
        """What the agent sees in place of the batch `obs`."""

    def final_observation(self, obs: Any) -> Any:
        """The same for one sub-env's last observation; by default, `observation` on a batch of one."""
        batch = self.observation(concatenate(self.venv.observation_space, [obs]))
        return batch[0] if isinstance(batch, np.ndarray) else next(iterate(self.observation_space, batch))

    def reset(self, *, seed: Seeds = None, options: Options = None) -> VecResetResult:
        observations, infos = self.venv.reset(seed=seed, options=options)
        return VecResetResult(self.observation(observations), infos)

    def step(self, actions: Any) -> VecStepResult:
        observations, rewards, terminated, truncated, infos = self.venv.step(actions)
        observations = self.observation(observations)
        dones = np.logical_or(terminated, truncated)
        infos = map_final_observations(lambda _, obs: self.final_observation(obs), infos, dones)
        return VecStepResult(observations, rewards, terminated, truncated, infos)


class VecActionWrapper(VecWrapper):
    """Passes every batch of actions through `action`. Set `action_space` if that changes it."""

    @abstractmethod
    def action(self, actions: Any) -> Any:
        """The wrapped env's actions for the agent's `actions`."""

    def step(self, actions: Any) -> VecStepResult:
        return self.venv.step(self.action(actions))


class VecRewardWrapper(VecWrapper):
    """Passes every batch of rewards through `reward`."""

    @abstractmethod
    def reward(self, rewards: np.ndarray) -> np.ndarray:
        """What the agent gets in place of `rewards` `(n,)`."""

    def step(self, actions: Any) -> VecStepResult:
        observations, rewards, terminated, truncated, infos = self.venv.step(actions)
        return VecStepResult(observations, self.reward(rewards), terminated, truncated, infos)


def map_final_observations(
    function: Callable[[int, Any], Any], infos: Sequence[Info], dones: np.ndarray
) -> Sequence[Info]:
    """`infos` with `function(index, obs)` in place of each final observation. Reads only those that ended."""
    edited = infos if isinstance(infos, LazyInfos) else list(infos)
    for index in np.flatnonzero(dones).tolist():
        info = edited[index]
        if "final_observation" in info:
            edited[index] = {**info, "final_observation": function(index, info["final_observation"])}
    return edited
