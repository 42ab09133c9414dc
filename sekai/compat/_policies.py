"""Functions, modules, TorchRL actors and Stable-Baselines3 models, all as `policy(env, observation)`."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from numpy.typing import ArrayLike
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from sekai._tensors.trees import Tree, tree_map
from sekai.utils._acting import takes_env
from sekai.utils.masking import flatten_action_mask, get_action_mask

Policy = Callable[[Any, Any], Any]


def require_policy(name: str, policy: object) -> None:
    """Raise a ValueError unless `as_function` takes `policy`."""
    if not callable(policy) and sb3_network(policy) is None:
        raise ValueError(
            f"the policy {name!r} must be a function, a module or an actor, or a Stable-Baselines3 model, "
            f"got {policy!r:.80}"
        )


def as_function(policy: Any, env: Any) -> Policy:
    """`policy` in one calling convention. The result carries any recurrent state from call to call."""
    if sb3_network(policy) is not None:
        from sekai.compat._sb3._model import ModelPolicy  # which imports Stable-Baselines3

        return ModelPolicy(policy, env)
    if isinstance(policy, nn.Module):
        return _Module(policy)
    return policy if takes_env(policy) else lambda _, observation: policy(observation)


def acts_for_a_group(policy: object) -> bool:
    """Whether it is a TorchRL actor that writes the actions of all the agents of an env at once."""
    return isinstance(policy, TensorDictModuleBase) and ("agents", "action") in policy.out_keys


def sb3_network(policy: object) -> nn.Module | None:
    """The network of a Stable-Baselines3 model, which may also be given by itself; None for anything else."""
    # Whoever has a model has imported the library, so nobody else need wait for it or install it.
    if sys.modules.get("stable_baselines3") is None:
        return None
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.policies import BasePolicy

    if isinstance(policy, BaseAlgorithm):
        return policy.policy
    return policy if isinstance(policy, BasePolicy) else None


class _Module:
    """A module always sees a batch of tensors, in its own dtype and on its own device."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.weights = next((p for p in module.parameters() if p.is_floating_point()), None)
        self.carried: TensorDictBase | None = None  # an actor's recurrent state

    def __call__(self, env: Any, observation: Any) -> Any:
        is_single, is_numpy = env._kind == "single", env._kind != "tensor"
        if isinstance(observation, TensorDictBase):
            observation = observation.to_dict()
        if is_numpy:
            observation = as_tensors(env.observation_space, observation, is_single)
        observation, rows = tree_map(self._placed, observation), [1 if is_single else env.num_envs]
        if isinstance(self.module, TensorDictModuleBase):
            action = self._act(env, observation, rows)
        else:
            seen = TensorDict(observation, rows) if isinstance(observation, dict) else observation
            action = self.module(seen)
        if is_numpy and isinstance(action, Tensor):
            return action.cpu().numpy()[0] if is_single else action.cpu().numpy()
        return action

    def _act(self, env: Any, observation: Any, rows: list[int]) -> Tensor:
        """On the keys that `to_torchrl` gives."""
        entries = observation if isinstance(observation, dict) else {"observation": observation}
        if acts_for_a_group(self.module):
            entries = {"agents": self._group(env, entries)}
        elif (mask := get_action_mask(env)) is not None:
            if not isinstance(mask, Tensor):
                mask = torch.from_numpy(flatten_action_mask(env.action_space, mask) != 0).reshape(*rows, -1)
            entries["action_mask"] = self._placed(mask)
        entries["is_init"] = self._placed(torch.full((*rows, 1), self.carried is None))
        td = TensorDict(entries, rows)
        td = self.module(td if self.carried is None else td.update(self.carried))
        self.carried = td.get("next", TensorDict({}, rows))
        return action_in(td, self.module, getattr(env.action_space, "start", 0))

    def _group(self, env: Any, entries: dict[str, Tree]) -> TensorDict:
        """What all agents see, as [N, agents]."""
        if env._kind != "tensor" or env._runner.market._agents is None:
            raise ValueError("the actor reads the group 'agents', but the env was made without n_agents")
        own = {"action_mask": env.action_mask(), "acting": env._runner.acting()[..., None]}
        return TensorDict(entries | tree_map(self._placed, own), own["acting"].shape[:2])

    def _placed(self, tensor: Tensor) -> Tensor:
        if self.weights is None:
            return tensor
        return tensor.to(self.weights) if tensor.is_floating_point() else tensor.to(self.weights.device)


def action_in(td: TensorDictBase, actor: TensorDictModuleBase, first_choice: ArrayLike) -> Tensor:
    """The env's action from what `actor` wrote in `td`, where choices count from 0 and not `first_choice`."""
    if acts_for_a_group(actor):
        return td["agents", "action"]
    if "action" not in td:
        raise ValueError(f"an actor must write the key 'action', but its out_keys are {actor.out_keys}")
    action = td["action"]
    return action + torch.tensor(first_choice, device=action.device) if np.any(first_choice) else action


def as_tensors(space: gym.Space, observation: Any, is_single: bool) -> Tree:
    """A NumPy env's observation as a batch of tensors."""
    if isinstance(space, gym.Dict):
        return {key: as_tensors(part, observation[key], is_single) for key, part in space.items()}
    array = np.array(observation, dtype=bool if isinstance(space, gym.MultiBinary) else space.dtype)
    return torch.from_numpy(array[None] if is_single else array)
