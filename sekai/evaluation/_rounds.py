"""Playing one episode in every env of a batch of any kind, and leaving the env as it was."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from sekai._engine.state import Frame, without_episodes
from sekai._tensors.internals import new_tensordict
from sekai._tensors.trees import copied, per_env, tree_map
from sekai.compat._policies import Policy
from sekai.dynamics import Opener
from sekai.dynamics._allocation.base import Allocation
from sekai.evaluation._desk import Desk, has_a_desk
from sekai.evaluation._risk import Tally
from sekai.tensor._env import runner_of
from sekai.utils._host import HostPart
from sekai.vector import make_seed_sequence, stack_infos

MAX_EPISODE_STEPS = 10**7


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
        observation, info, alive = self._reset(first, options)
        tally = Tally(info, alive)
        if desk is not None:
            market, state = self.env.unwrapped._current()
            desk.begin(market, state, alive)
        for _ in range(MAX_EPISODE_STEPS):
            observation, reward, done, info = self._step(policy(self.env, observation), alive)
            tally.add(reward, info, alive)
            if desk is not None:
                market, state = self.env.unwrapped._current()
                desk.add(market, state, alive)
            alive = alive & ~per_env(done, alive)
            tick()
            if not alive.any():
                return tally
        raise ValueError(f"an episode passed the limit of {MAX_EPISODE_STEPS:,} steps; add a TimeLimit")

    def _reset(self, first: int, options: Any) -> tuple[Any, Any, Tensor]:
        """(observation, info, which envs count)."""
        raise NotImplementedError

    def _step(self, action: Any, alive: Tensor) -> tuple[Any, Tensor, Tensor, Any]:
        raise NotImplementedError


class TensorRounds(Rounds):
    """Path j is the first episode of env number j, so the paths do not depend on the batch's size."""

    def __init__(self, env: Any, episodes: int, seed: int) -> None:
        super().__init__(env, episodes, seed)
        self.runner = runner_of(env)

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

    def observation(self, frame: Frame) -> Any:
        """As the env's own `step` shows it: a tensor, or a TensorDict."""
        return as_shown(frame.observation, self.env)

    def _reset(self, first: int, options: Any) -> tuple[Any, Any, Tensor]:
        frame = self.runner.reset(seed=self.seed, options=self.runner.read_options(options or []), skip=first)
        counts = torch.arange(first, first + self.width, device=self.env.device) < self.episodes
        rows = self.runner.actions.batch_shape  # with several agents, each is counted for itself
        return (
            self.observation(frame),
            self._info(),
            counts.view(-1, *[1] * len(rows[1:])).expand(rows),
        )

    def _step(self, action: Any, alive: Tensor) -> tuple[Any, Tensor, Tensor, Any]:
        action = self.runner.actions.read(self.env._action_in_order(action, self.width))
        # A policy need not make sense of an episode that is over.
        action = torch.where(per_env(alive, action), action, self.runner.actions.idle)
        frame, _ = self.runner.step((action,))
        return self.observation(frame), frame.reward, frame.done, self._info()

    def _info(self) -> dict[str, Any]:
        """The market's, with equity as the account keeps it: in float32 a long run of losses underflows."""
        info, (market, state) = self.runner.market_info(), self.runner.current()
        if isinstance(market, Allocation) and "equity" in info:
            info["equity"] = state.account.equity.clone()
        return info


def _memories_of(parts: Sequence[HostPart | Opener]) -> dict[int, Any]:
    """A copy of the `state_dict` of each part that can give one, by its place."""
    memories = {}
    for place, part in enumerate(parts):
        with contextlib.suppress(Exception):  # it has no such method, or no memory before its first episode
            memories[place] = copy.deepcopy(part.state_dict())
    return memories


class _NumPyRounds(Rounds):
    def __init__(self, env: Any, episodes: int, seed: int) -> None:
        super().__init__(env, episodes, seed)
        self.seeds = make_seed_sequence(seed, -(-episodes // self.width) * self.width)


class VecRounds(_NumPyRounds):
    """A sub-env that has finished carries on or freezes, and is not counted."""

    @contextlib.contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        base = self.env.unwrapped
        restarts = base.autoreset
        base.autoreset = restarts and not has_a_desk(
            self.env
        )  # which reads the state that an episode ends in
        try:
            yield
        finally:
            base.autoreset = restarts

    def _reset(self, first: int, options: Any) -> tuple[Any, Any, Tensor]:
        self.env.batch_action_space.seed(self.seeds[first])
        observations, infos = self.env.reset(
            seed=list(self.seeds[first : first + self.width]), options=options
        )
        return observations, stack_infos(infos), torch.arange(first, first + self.width) < self.episodes

    def _step(self, action: Any, alive: Tensor) -> tuple[Any, Tensor, Tensor, Any]:
        action = self.env._action_in_order(action, self.width)
        result = self.env.step(tree_map(_array, action) if isinstance(action, dict | Tensor) else action)
        info = stack_infos(result.infos)
        if not info:  # frozen sub-envs have no keys
            keys = ("equity", "wealth", "cash_rate")
            info = {key: [row.get(key, 0.0) for row in result.infos] for key in keys}
        return result.observations, torch.tensor(result.rewards), torch.tensor(result.dones), info


class SingleRounds(_NumPyRounds):
    def _reset(self, first: int, options: Any) -> tuple[Any, Any, Tensor]:
        self.env.action_space.seed(self.seeds[first])
        observation, info = self.env.reset(seed=self.seeds[first], options=options and options[0])
        return observation, info, torch.tensor([True])

    def _step(self, action: Any, alive: Tensor) -> tuple[Any, Tensor, Tensor, Any]:
        result = self.env.step(_array(self.env._action_in_order(action, None)))
        reward = torch.tensor([result.reward], dtype=torch.float64)
        return result.observation, reward, torch.tensor([result.done]), result.info


def _array(action: Any) -> Any:
    if isinstance(action, TensorDictBase):
        action = action["action"]
    return action.cpu().numpy() if isinstance(action, Tensor) else action


ROUNDS = {"tensor": TensorRounds, "vec": VecRounds, "single": SingleRounds}
