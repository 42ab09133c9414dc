"""A policy that `evaluate` takes, as a TorchRL policy."""

import inspect
from typing import Any

import torch
from gymnasium import spaces as gym
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from tensordict.nn import CudaGraphModule, TensorDictModuleBase
from torch import Tensor
from torchrl.envs import EnvBase
from torchrl.modules import RandomPolicy

from sekai._engine.actions import Actions
from sekai._tensors.trees import tree_map
from sekai.baselines._baseline import Baseline
from sekai.compat._policies import as_function, require_policy, sb3_network
from sekai.compat._torchrl._env import TorchRLEnv, bridge_in, to_torchrl
from sekai.tensor import TensorEnv
from sekai.tensor._env import runner_of
from sekai.tensor._seat import Seat
from sekai.utils._acting import takes_env


def torchrl_policy(policy: object, env: EnvBase | TensorEnv) -> TensorDictModuleBase:
    """A TorchRL policy for `env`, from a baseline or any other policy that `evaluate` takes.

    `env` is a tensor env, its `to_torchrl` bridge, or a `TransformedEnv` around that. A baseline reads the
    state of this very env. Where it has several agents, `policy` plays each of them.
    """
    if isinstance(policy, TensorDictModuleBase):
        return policy
    require_policy("policy", policy)
    bridge = to_torchrl(env) if isinstance(env, TensorEnv) else bridge_in(env)
    if bridge is None:
        raise TypeError(f"torchrl_policy needs a tensor env or its bridge, got {type(env).__name__}")
    return _Adapted(policy, bridge)


def suits_torchrl(policy: object, env: EnvBase, is_trusted: bool) -> bool:
    """Whether TorchRL's collector can call `policy`, which it tells by the names of the arguments."""
    if policy is None or hasattr(policy, "in_keys") or isinstance(policy, RandomPolicy | CudaGraphModule):
        return True
    if not callable(policy) or sb3_network(policy) is not None:
        return False
    if is_trusted:
        return not takes_env(policy)
    arguments = inspect.signature(getattr(policy, "forward", policy)).parameters
    if len(arguments) == 1:
        (only,) = arguments.values()
        if only.name in ("td", "tensordict") or is_tensor_collection(only.annotation):
            return True
    required = {name for name, one in arguments.items() if one.default is one.empty}
    return required <= set(env.observation_spec.keys()) <= set(arguments)


class _Adapted(TensorDictModuleBase):
    """Shows `policy` the observation as the tensor env would, and writes its action for the bridge."""

    def __init__(self, policy: object, bridge: TorchRLEnv) -> None:
        super().__init__()
        self.policy, self._env = policy, bridge.tensor_env  # a module's weights thus belong to this one
        self._keys, self._first_action = bridge.observation_keys_by_name(), bridge._first_action
        self.in_keys, self.out_keys = list(self._keys.values()), [bridge.action_key]
        env, agents = self._env, self._env._runner.market._agents
        self._players: list[Any] = [env]
        if agents is not None and not isinstance(policy, Baseline):  # which acts for all at once
            self._players = [
                Seat(env, torch.full((env.num_envs,), i, device=env.device)) for i in range(agents)
            ]
        self._functions = [as_function(policy, player) for player in self._players]
        self._one_agents_actions = Actions(env.action_space, env.num_envs).to(env.device, env.dtype)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        env = self._env
        entries = {name: tensordict.get(key) for name, key in self._keys.items()}
        entries = {name: x if isinstance(x, Tensor) else x.to_dict() for name, x in entries.items()}
        is_nested = isinstance(env.observation_space, gym.Dict)
        seen = TensorDict(entries, [env.num_envs], env.device) if is_nested else entries["observation"]
        if self._players[0] is env:
            action = runner_of(env).actions.read(self._functions[0](env, seen))
        else:
            players = zip(self._functions, self._players, strict=True)
            actions = [act(seat, seat.own_observation(seen)) for act, seat in players]
            action = torch.stack([self._one_agents_actions.read(one) for one in actions], 1)
        action = action if self._first_action is None else action - self._first_action
        return tensordict.set(self.out_keys[0], action)

    def get_extra_state(self) -> dict[int, tuple[Tensor, ...]]:
        """The state of each recurrent Stable-Baselines3 model, by its agent."""
        states = {i: getattr(act, "recurrent_state", None) for i, act in enumerate(self._functions)}
        return tree_map(torch.from_numpy, {i: state for i, state in states.items() if state is not None})

    def set_extra_state(self, state: dict[int, tuple[Tensor, ...]]) -> None:
        for i, own in state.items():
            self._functions[i].recurrent_state = tree_map(Tensor.numpy, own)  # type: ignore[attr-defined]
