"""Vector environments that change another vector environment."""

from abc import abstractmethod
from typing import Any

import numpy as np

from sekai.core import VecResetResult, VecStepResult
from sekai.core._env import owns
from sekai.core._kinds import require_kind
from sekai.core._wrapper import FromInner, WrapsEnv
from sekai.spaces.space_utils import batch_space, concatenate, iterate
from sekai.vector._base import Options, Seeds, VecEnv
from sekai.vector._infos import LazyInfos


class _BatchSpace(FromInner):
    """The batch of whichever space the wrapper has now. It is kept, and so is its seed."""

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        if wrapper is None:
            return self
        name = self._name.removeprefix("batch_")
        space = getattr(wrapper, name)
        if space is getattr(wrapper.venv, name):
            return super().__get__(wrapper)
        kept = vars(wrapper).setdefault("_batch_spaces", {})
        if name not in kept or kept[name][0] is not space:
            kept[name] = space, batch_space(space, wrapper.num_envs)
        return kept[name][1]


class VecWrapper(WrapsEnv, VecEnv):
    """A vector env around `venv`, whose size, spaces, `spec`, `metadata` and `autoreset` it passes on.

    Other attributes are not forwarded: `call`, `get_attr` and `set_attr` look here first and then inwards.
    """

    venv: VecEnv
    num_envs: Any = FromInner()
    batch_observation_space: Any = _BatchSpace()
    batch_action_space: Any = _BatchSpace()
    autoreset: Any = FromInner()
    closed: Any = FromInner()
    _held_as = "venv"

    def __init__(self, venv: VecEnv) -> None:
        require_kind(self, venv, "vec")
        self.venv = venv

    def reset(self, *, seed: Seeds = None, options: Options = None) -> VecResetResult:
        return self.venv.reset(seed=seed, options=options)

    def step(self, actions: Any) -> VecStepResult:
        return self.venv.step(actions)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        call = super().call if self._defines(name) else self.venv.call
        return call(name, *args, **kwargs)

    def get_attr(self, name: str) -> list[Any]:
        return VecEnv.get_attr(self, name) if self._defines(name) else self.venv.get_attr(name)

    def set_attr(self, name: str, values: object) -> None:
        if self._defines(name):
            VecEnv.set_attr(self, name, values)
        else:
            self.venv.set_attr(name, values)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.venv!r})"

    def _defines(self, name: str) -> bool:
        """Whether the attribute is this layer's own, not one that it passes on."""
        reads_through = name not in vars(self) and type(getattr(type(self), name, None)) is FromInner
        return owns(self, name) and name not in self._passed_on and not reads_through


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
        infos = infos if isinstance(infos, LazyInfos) else list(infos)
        for index in np.flatnonzero(np.logical_or(terminated, truncated)).tolist():
            if "final_observation" in (info := infos[index]):
                infos[index] = info | {"final_observation": self.final_observation(info["final_observation"])}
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
