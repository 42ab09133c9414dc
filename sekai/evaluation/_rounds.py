"""Playing one episode in every env of a batch of any kind, and leaving the env as it was."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from sekai._engine.state import without_episodes
from sekai._tensors.internals import new_tensordict
from sekai._tensors.trees import copied, per_env, tree_map
from sekai.compat._policies import Policy
from sekai.dynamics import Opener
from sekai.dynamics._allocation.base import Allocation
from sekai.evaluation._desk import Desk, has_a_desk
from sekai.evaluation._risk import TALLIED, Tally
from sekai.tensor._env import runner_of
from sekai.utils._host import HostPart
from sekai.vector import make_seed_sequence, stack_infos

MAX_EPISODE_STEPS = 10**7
_Step = tuple[Any, np.ndarray, np.ndarray, Mapping[str, Any]]  # observation, reward, done and info


def as_shown(observation: Any, env: Any) -> Any:
    """A frame's observation as the tensor `env` itself shows it: a tensor, or a TensorDict."""
    if isinstance(observation, Tensor):
        return observation
    return new_tensordict(dict(observation), env._batch_size, env.device)


class Rounds:
    """Episode j is played in round j // width, by env j % width."""

    def __init__(self, env: Any, episodes: int, seed: int) -> None:
        self.env, self.episodes, self.seed = env, episodes, seed
        self.width: int = getattr(env, "num_envs", 1)
        self.agent_axis: tuple[int, ...] = ()  # with several agents, each is counted for itself

    def restored_afterwards(self) -> contextlib.AbstractContextManager[None]:
        """A context after which a tensor env is as it was. A NumPy env needs a reset."""
        return contextlib.nullcontext()

    def play(
        self,
        policy: Policy,
        first: int,
        options: list[Any] | None,
        tick: Callable[[], Any],
        desk: Desk | None,
    ) -> Tally:
        """The episodes from number `first` on, each with its reset `options` if there are any."""
        observation, info = self._reset(first, options)
        alive = np.arange(first, first + self.width) < self.episodes
        tally = Tally(info, (self.width, *self.agent_axis))
        if desk is not None:
            desk.begin(self.env.unwrapped, alive)
        for _ in range(MAX_EPISODE_STEPS):
            observation, reward, done, info = self._step(policy(self.env, observation), alive)
            tally.add(reward, info, alive[:, None] if self.agent_axis else alive)
            if desk is not None:
                desk.add(self.env.unwrapped, alive)
            alive = alive & ~done
            tick()
            if not alive.any():
                return tally
        raise ValueError(f"an episode passed the limit of {MAX_EPISODE_STEPS:,} steps; add a TimeLimit")

    def _reset(self, first: int, options: Any) -> tuple[Any, Mapping[str, Any]]:
        """(observation, info)."""
        raise NotImplementedError

    def _step(self, action: Any, alive: np.ndarray) -> _Step:
        raise NotImplementedError


class TensorRounds(Rounds):
    """Path j is the first episode of env number j, so the paths do not depend on the batch's size."""

    def __init__(self, env: Any, episodes: int, seed: int) -> None:
        super().__init__(env, episodes, seed)
        self.runner = runner_of(env)
        self.agent_axis = self.runner.actions.batch_shape[1:]

    @contextlib.contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        runner, common = self.runner, self.runner.common
        whole, own = copied((common.state, runner.state))
        parts: list[HostPart | Opener] = [*runner.market._host_parts, common.opener]
        memories = _memories_of(parts)
        try:
            yield
        finally:
            for place, memory in memories.items():
                parts[place].load_state_dict(memory)
            runner.commit(own)
            # An episode cannot go on beside a part whose memory is now that of another.
            is_restored = len(memories) == len(_memories_of(parts)) == len(parts)
            common.state = whole if is_restored else without_episodes(whole)

    def _reset(self, first: int, options: Any) -> tuple[Any, Mapping[str, Any]]:
        frame = self.runner.reset(seed=self.seed, options=self.runner.read_options(options or []), skip=first)
        info = self.runner.market_info()
        self._keys = [key for key in TALLIED if key in info]
        return as_shown(frame.observation, self.env), self._info([*self._keys, *info.keys() & {"dt"}])

    def _step(self, action: Any, alive: np.ndarray) -> _Step:
        action = self.runner.actions.read(self.env._action_in_order(action, self.width))
        if not alive.all():  # a policy need not make sense of an episode that is over
            counts = per_env(torch.from_numpy(alive).to(action.device), action)
            action = torch.where(counts, action, self.runner.actions.idle)
        frame, _ = self.runner.step((action,))
        shown = as_shown(frame.observation, self.env)
        return shown, _array(frame.reward), _array(frame.done), self._info(self._keys)

    def _info(self, keys: list[str]) -> dict[str, np.ndarray]:
        """Of the market's. Equity is the account's own, as in float32 a long run of losses underflows."""
        market, state = self.runner.current()
        info = {"equity": state.account.equity} if isinstance(market, Allocation) else {}
        if not info.keys() >= set(keys):  # a whole info can take longer than the step
            info = market.info(state, None) | info
        return {key: _array(info[key]) for key in keys}


def _memories_of(parts: Sequence[HostPart | Opener]) -> dict[int, Any]:
    """A copy of the `state_dict` of each part that can give one, by its place."""
    memories = {}
    for place, part in enumerate(parts):
        with contextlib.suppress(Exception):  # it has no such method, or no memory before its first episode
            memories[place] = copy.deepcopy(part.state_dict())
    return memories


class _NumPyRounds(Rounds):
    @cached_property
    def seeds(self) -> list[int]:
        return make_seed_sequence(self.seed, self.episodes + -self.episodes % self.width)


class VecRounds(_NumPyRounds):
    """A sub-env that has finished carries on or freezes, and is not counted."""

    @contextlib.contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        base = self.env.unwrapped
        restarts = base.autoreset
        # A desk reads the state that an episode ends in.
        base.autoreset = restarts and not has_a_desk(self.env)
        try:
            yield
        finally:
            base.autoreset = restarts

    def _reset(self, first: int, options: Any) -> tuple[Any, Mapping[str, Any]]:
        for space in (self.env.action_space, self.env.batch_action_space):  # a policy may sample either
            space.seed(self.seeds[first])
        observations, infos = self.env.reset(seed=self.seeds[first : first + self.width], options=options)
        return observations, stack_infos(infos)

    def _step(self, action: Any, alive: np.ndarray) -> _Step:
        action = self.env._action_in_order(action, self.width)
        result = self.env.step(tree_map(_array, action) if isinstance(action, dict | Tensor) else action)
        info = stack_infos(result.infos)
        if not info:  # frozen sub-envs have no keys
            info = {key: [one.get(key, 0.0) for one in result.infos] for key in TALLIED}
        return result.observations, result.rewards, result.dones, info


class SingleRounds(_NumPyRounds):
    def _reset(self, first: int, options: Any) -> tuple[Any, Mapping[str, Any]]:
        self.env.action_space.seed(self.seeds[first])
        return self.env.reset(seed=self.seeds[first], options=options and options[0])

    def _step(self, action: Any, alive: np.ndarray) -> _Step:
        result = self.env.step(_array(self.env._action_in_order(action, None)))
        return result.observation, result.reward, np.array(result.done), result.info


def _array(values: Any) -> Any:
    """A tensor, or the action in a TensorDict, as an array. Anything else stays as it is."""
    if isinstance(values, TensorDictBase):
        values = values["action"]
    return values.numpy(force=True) if isinstance(values, Tensor) else values


ROUNDS = {"tensor": TensorRounds, "vec": VecRounds, "single": SingleRounds}
