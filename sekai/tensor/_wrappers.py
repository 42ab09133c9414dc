"""The built-in tensor wrappers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sekai._engine.actions import Actions
from sekai._layers.actions import Clip, Rescale
from sekai._layers.episodes import Limit, Record
from sekai._layers.normalization import ScaleObservation, ScaleReward
from sekai._layers.observations import Flatten, FrameStack, ShowMask, ShowParameters, TimeAware
from sekai._layers.settings import FrameStackSettings, MaskSettings, ParameterSettings, TimeAwareSettings
from sekai._layers.statistics import HoldsObservationStatistics, HoldsReturnStatistics, HoldsStatistics
from sekai._tensors.trees import Tree
from sekai.core._wrapper import step_limit
from sekai.tensor._env import TensorEnv
from sekai.tensor._wrapper import ObservationWrapper, RewardWrapper, Wrapper
from sekai.utils._moments import TensorMeanStd
from sekai.wrappers._transforms import Applies


class ActionMaskObservation(MaskSettings, Wrapper):
    """Adds the flat bool action mask [N, k] to the observation, under `key`.

    An observation that is no Dict, or is a MaskedBox, moves under "observation".
    """

    def __init__(self, env: TensorEnv, *, key: str = "action_mask") -> None:
        super().__init__(env)
        self._add(ShowMask(env.observation_space, env.action_space, key))


class _Normalizing(HoldsStatistics, Wrapper):
    def state_dict(self) -> dict[str, Any]:
        """The snapshot, from which `load_statistics` of any normaliser of this kind can also read."""
        return {**super().state_dict(), "statistics": self.statistics()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a snapshot, or take just the statistics that any kind of env's normaliser saved."""
        if isinstance(state, Mapping) and self._statistics_name in state:
            self.load_statistics(state)
        else:
            super().load_state_dict(state)


class NormalizeObservation(HoldsObservationStatistics, _Normalizing):
    """Standardises each Box by running statistics over all envs, and limits it to ±`clip`.

    A MaskedBox has one set of statistics for its occupied slots, and its padding is exactly zero.
    """

    def __init__(self, env: TensorEnv, epsilon: float = 1e-8, *, clip: float | None = None) -> None:
        super().__init__(env)
        layer = ScaleObservation(env.observation_space, epsilon, clip, env.dtype)
        self._add(self._storing(layer, env.device, TensorMeanStd))


class NormalizeReward(HoldsReturnStatistics, _Normalizing):
    """Divides rewards by the running deviation of the return discounted by `gamma`, without centring."""

    def __init__(self, env: TensorEnv, gamma: float = 0.99, epsilon: float = 1e-8) -> None:
        super().__init__(env)
        self._add(self._storing(ScaleReward(gamma, epsilon, env.dtype), env.device, TensorMeanStd))


class FlattenObservation(Wrapper):
    """The observation as one vector [N, d], in key order, with integers one-hot."""

    def __init__(self, env: TensorEnv) -> None:
        super().__init__(env)
        self._add(Flatten(env.observation_space, env.dtype))


class FrameStackObservation(FrameStackSettings, Wrapper):
    """The episode's last observations [N, num_stack, ...], oldest first.

    Before there are enough, `padding` repeats the first ("reset") or fills with "zeros".
    """

    def __init__(self, env: TensorEnv, num_stack: int, *, padding: str = "reset") -> None:
        super().__init__(env)
        self._add(FrameStack(env.observation_space, num_stack, padding, env.num_envs))


class TimeAwareObservation(TimeAwareSettings, Wrapper):
    """Appends the steps taken to a Box, or adds them under `dict_key`; by default as a share of the limit."""

    def __init__(
        self,
        env: TensorEnv,
        max_episode_steps: int | None = None,
        *,
        normalize_time: bool = True,
        dict_key: str = "time",
    ) -> None:
        super().__init__(env)
        limit = step_limit(env, max_episode_steps)
        self._add(TimeAware(env.observation_space, limit, normalize_time, dict_key, env.dtype))


class ParameterObservation(ParameterSettings, Wrapper):
    """Shows each env's values of the parameters that are a `Uniform`, `LogUniform` or `PerEnv`.

    They are appended to a Box, or added as one tensor [N, k] under `dict_key`, in the order of `names`. By
    default those are all the keys of `info["parameters"]`, which is there even with `info=False`.
    """

    def __init__(
        self, env: TensorEnv, names: Sequence[str] | None = None, *, dict_key: str = "parameters"
    ) -> None:
        super().__init__(env)
        self._add(ShowParameters(env, names, dict_key))


class TimeLimit(Wrapper):
    """Truncates an episode at its `max_episode_steps`-th step, unless that step terminates it."""

    _layer: Limit

    def __init__(self, env: TensorEnv, max_episode_steps: int) -> None:
        super().__init__(env)
        self._add(Limit(max_episode_steps))

    @property
    def max_episode_steps(self) -> int:
        """The limit. A new one applies to running episodes too."""
        return self._layer.max_episode_steps

    @max_episode_steps.setter
    def max_episode_steps(self, limit: int) -> None:
        self._runner.set_limit(self._layer, limit)


class RecordEpisodeStatistics(Wrapper):
    """Puts "episode_return", "episode_length", "terminated" and "truncated" [N] in `info["episode"]`.

    They are running totals, and final where "done" is set. They are there even with `info=False`.
    """

    def __init__(self, env: TensorEnv, deque_size: int = 100) -> None:
        super().__init__(env)
        self._add(Record(deque_size, env.dtype, env.device))

    @property
    def episode_count(self) -> int:
        """How many episodes have finished. Like the two queues, this reads from the device."""
        return int(self._layer.store.value.episodes)

    @property
    def return_queue(self) -> Tensor:
        """The returns of the last `deque_size` episodes, oldest first."""
        return self._oldest_first(self._layer.store.value.returns)

    @property
    def length_queue(self) -> Tensor:
        """Their lengths."""
        return self._oldest_first(self._layer.store.value.lengths)

    def _oldest_first(self, ring: Tensor) -> Tensor:
        size, count = len(ring) - 1, self.episode_count
        return ring[torch.arange(max(count - size, 0), count, device=ring.device) % size]


class ClipAction(Wrapper):
    """Clips every action to the bounds of the action space."""

    def __init__(self, env: TensorEnv) -> None:
        super().__init__(env)
        self._add(Clip(env.action_space, _constants_of(env)))


class RescaleAction(Wrapper):
    """Takes actions in [`min_action`, `max_action`] and maps them linearly onto the env's bounds."""

    def __init__(self, env: TensorEnv, min_action: ArrayLike, max_action: ArrayLike) -> None:
        super().__init__(env)
        self._rescale = Rescale(env.action_space, min_action, max_action, _constants_of(env))
        self._add(self._rescale)
        self.action_space = self._rescale.action_space

    def reverse_action(self, action: Tensor) -> Tensor:
        """The agent's actions [N, ...] that are mapped to the env's `action`."""
        return self._rescale.reverse(action)

    def _action_in_order(self, action: Any, rows: int | None) -> Any:
        """Weights by name are the weights to hold, whatever the range of the agent's actions."""
        entries = super()._action_in_order(action, rows)
        if entries is action:
            return action
        return self.reverse_action(torch.as_tensor(np.array(entries), dtype=self.dtype, device=self.device))

    def _idle_action(self, actions: Actions) -> Tensor:
        return self.reverse_action(self.env._idle_action(actions))


class TransformObservation(Applies, ObservationWrapper):
    """Shows `func(obs)`, a pure function of any number of rows. The space is one env's."""

    def __init__(
        self, env: TensorEnv, func: Callable[[Tree], Tree], new_observation_space: Any = None
    ) -> None:
        super().__init__(env)
        self._take(func, new_observation_space)

    def observation(self, obs: Tree) -> Tree:
        return self.func(obs)


class TransformReward(Applies, RewardWrapper):
    """Pays `func(reward)`, a pure function from and to a tensor [N]."""

    def __init__(self, env: TensorEnv, func: Callable[[Tensor], Tensor]) -> None:
        super().__init__(env)
        self._take(func)

    def reward(self, reward: Tensor) -> Tensor:
        return self.func(reward)


def _constants_of(env: TensorEnv) -> Callable[[np.ndarray], Tensor]:
    return lambda array: torch.tensor(array, dtype=env.dtype, device=env.device)
