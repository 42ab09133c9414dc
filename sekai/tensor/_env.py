"""The tensor env: a batch of envs on one device, with TensorDicts out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from sekai._engine.actions import Actions
from sekai._engine.runner import Runner
from sekai._engine.state import Frame
from sekai._engine.streams import Seed
from sekai._tensors.internals import new_tensordict
from sekai._tensors.random import derive
from sekai._tensors.trees import tree_map
from sekai.core._env import AnyEnv
from sekai.tensor import _snapshot


class TensorEnv(AnyEnv):
    """`num_envs` envs that step together. `observation_space` and `action_space` describe one of them.

    Where each has several agents, the spaces describe one agent. Actions, observations, masks, rewards and
    infos are then [N, agents, ...], and results have "acting": whose actions the next step takes.
    """

    observation_space: Any
    action_space: Any
    _kind = "tensor"

    def __init__(self, runner: Runner, autoreset: bool) -> None:
        self._runner, self._autoreset = runner, autoreset
        self._batch_size = torch.Size([runner.num_envs])
        self._actions_for: Any = (None, None)  # the action space and the version of the world

    @property
    def num_envs(self) -> int:
        return self._runner.num_envs

    @property
    def device(self) -> torch.device:
        return self._runner.device

    @property
    def dtype(self) -> torch.dtype:
        """Of observations, rewards and continuous actions."""
        return self._runner.dtype

    @property
    def autoreset(self) -> bool:
        """Whether finished envs restart in the same step, or wait for `reset(mask=...)`."""
        return self._autoreset

    @property
    def elapsed_steps(self) -> Tensor:
        """[N] int64: the steps taken in each env's episode."""
        state = self._runner.state.market
        if state is None:
            return torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        return state.elapsed.clone()

    @property
    def masks_actions(self) -> bool:
        """Whether the market or a wrapper ever forbids an action."""
        return self._runner.market.masks_actions or any(one.changes_mask for one in self._runner.layers)

    def reset(self, seed: Seed = None, options: Any = None, mask: Any = None) -> TensorDict:
        """Begin new episodes, and return "observation" and "info" for the whole batch.

        Args:
            seed: one number, or one for each env. The restarted envs begin again at episode 0.
            options: a dict for all envs, whose values may each be a sequence [N], or a list of dicts.
            mask: bool [N], the envs to restart. The others carry on.
        """
        asked = self._runner.read_options(_options_per_env(options, self.num_envs))
        return self._shown(runner_of(self).reset(self._read_mask(mask), seed, asked))

    def step(self, action: Any) -> TensorDict:
        """Take one action [N, ...] in every env; a TensorDict holds it under "action".

        Returns "observation", "reward", "terminated", "truncated", "done", "info" and "final_observation".
        In an env that finished, "observation" is the next episode's first, and the rest is the ended one's.
        """
        runner = runner_of(self)
        if type(action) is not Tensor:
            action = self._action_in_order(action, self.num_envs)
        frame, first = runner.step((runner.actions.read(action),), None, self._autoreset)
        entries = {
            "observation": (first or frame).observation,
            "reward": frame.reward,
            "terminated": frame.terminated,
            "truncated": frame.truncated,
            "done": frame.done,
            "final_observation": frame.observation,
        }
        if len(runner.actions.batch_shape) > 1:
            entries["acting"] = runner.acting()
        if frame.info or runner.settings.info:
            entries["info"] = frame.info
        return new_tensordict(entries, self._batch_size, runner.device)

    def observe(self) -> TensorDict:
        """What `reset` returns, for the current state: the way to go on after `load_state_dict`."""
        return self._shown(runner_of(self).view())

    def action_mask(self) -> Tensor:
        """[N, k] bool, flat: True where an action, or a component of a Box, is allowed."""
        mask = runner_of(self).mask()
        if mask is None:
            actions = self._runner.actions
            return torch.ones(*actions.batch_shape, actions.width, dtype=torch.bool, device=self.device)
        return mask

    def sample_action(self) -> Tensor:
        """[N, ...] uniform among the allowed actions. It follows the seed and disturbs no market's path."""
        runner = runner_of(self)
        mask = runner.mask()
        state = runner.state._replace(samples=runner.state.samples + 1)
        runner.commit(state)
        keys = derive(state.streams.stream, -state.samples)  # episodes have the numbers from 0 up
        return runner.actions.sample(keys, mask, self.dtype)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the env and its wrappers, without the price history."""
        return _snapshot.take(self._runner)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a snapshot of an env with the same parameters, on any device."""
        _snapshot.restore(self._runner, state)

    def detach(self) -> None:
        """With `differentiable=True`, cut the state from its graph, so that gradients stop at this step."""
        self._runner.commit(tree_map(Tensor.detach, self._runner.running_state()))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} num_envs={self.num_envs}, device={self.device}, dtype={self.dtype}>"

    def _idle_action(self, actions: Actions) -> Tensor:
        """A harmless one of `actions`."""
        return actions.nearest(self._runner.market.idle_action)

    def _read_mask(self, mask: Any) -> Tensor | None:
        if mask is None:
            return None
        mask = mask if isinstance(mask, Tensor) else np.array(mask)
        if mask.dtype not in (torch.bool, np.bool_) or mask.shape != self._batch_size:
            found = f"{mask.dtype} {tuple(mask.shape)}"
            raise ValueError(f"mask must be bool of shape ({self.num_envs},), got {found}")
        return torch.as_tensor(mask, device=self.device)

    def _shown(self, frame: Frame) -> TensorDict:
        entries = {"observation": frame.observation} | (
            {"info": frame.info} if frame.info or self._runner.settings.info else {}
        )
        if self._runner.market._agents is not None:
            entries["acting"] = self._runner.acting()
        return new_tensordict(entries, self._batch_size, self.device)


def runner_of(env: TensorEnv) -> Runner:
    """What runs `env`, with `actions` that are those of its present action space."""
    runner, space, (known_space, known_version) = env._runner, env.action_space, env._actions_for
    if space is not known_space or runner.common.version != known_version:
        actions = Actions(space, env.num_envs, runner.market._agents).to(env.device, env.dtype)
        actions.idle = env._idle_action(actions)
        runner.take_actions(actions)
        env._actions_for = space, runner.common.version
    return runner


def _options_per_env(options: Any, n: int) -> list[Any]:
    if options is None:
        return []
    if isinstance(options, Mapping):
        columns = {name: _option_column(name, value, n) for name, value in options.items()}
        if all(column is None for column in columns.values()):
            return [options] * n
        return [{name: options[name] if c is None else c[i] for name, c in columns.items()} for i in range(n)]
    is_list = isinstance(options, list | tuple) and len(options) == n
    if not is_list or not all(one is None or isinstance(one, Mapping) for one in options):
        raise ValueError(f"options must be one dict or a list of {n}, one for each env, got {options!r:.80}")
    return list(options)


def _option_column(name: str, value: Any, n: int) -> list[Any] | None:
    """One value for each env, or None if `value` is for all."""
    if not (isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0):
        return None
    if len(value) != n:
        raise ValueError(f"the option {name!r} must be one value or {n}, one for each env, got {len(value)}")
    return value.tolist() if isinstance(value, Tensor) else list(value)
