"""One of Stable-Baselines3's models as a policy for a single, vector or tensor env."""

import inspect
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from tensordict import TensorDictBase

from sekai._tensors.trees import tree_map
from sekai.compat._common._spaces import Observations, space_to_gymnasium
from sekai.compat._sb3._env import _from_start, _from_zero, _zero_based
from sekai.utils.masking import flat_masks, get_action_mask

_ADVICE = "use the market, the parameters and the wrappers that it was trained with"


class ModelPolicy:
    """A `policy(env, observation)` that shows `model` what `to_sb3` would, and takes its likeliest action.

    `model` is an algorithm or its `policy`. It carries a recurrent model's state from call to call. Only
    in a tensor env does that start afresh with a new episode.
    """

    def __init__(self, model: Any, env: Any) -> None:
        self._model, self.recurrent_state = model, None
        self._observations = Observations(env.observation_space, flatten_keys=True)
        name = type(model).__name__
        _check_observations(name, model.observation_space, self._observations.space)
        _check_actions(name, model.action_space, _zero_based(space_to_gymnasium(env.action_space)))
        self._takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        self._normalizer = model.get_vec_normalize_env() if isinstance(model, BaseAlgorithm) else None

    def __call__(self, env: Any, observation: Any) -> Any:
        options = {"action_masks": _masks(env)} if self._takes_masks else {}
        if self.recurrent_state is not None and env._kind == "tensor":
            options["episode_start"] = (env.elapsed_steps == 0).cpu().numpy()
        action, self.recurrent_state = self._model.predict(
            self._shown(env, observation), state=self.recurrent_state, deterministic=True, **options
        )
        action = _from_start(env.action_space, action)
        if env._kind == "tensor":
            return torch.as_tensor(action, device=env.device)
        return action[0] if env._kind == "single" else action

    def _shown(self, env: Any, observation: Any) -> Any:
        """A batch of arrays under flat keys. A single env's is a batch of one."""
        if isinstance(observation, TensorDictBase):
            observation = observation.to_dict()
        if env._kind == "tensor":
            observation = tree_map(lambda tensor: tensor.detach().cpu().numpy(), observation)
        if env._kind == "single":
            batch = tree_map(lambda value: np.asarray(value)[None], self._observations.one(observation))
        else:
            batch = self._observations.batch(observation)
        batch = _from_zero(self._observations.space, batch)
        return batch if self._normalizer is None else self._normalizer.normalize_obs(batch)


def _masks(env: Any) -> np.ndarray | None:
    """Bool `(num_envs, k)`, or None if everything is allowed."""
    if (mask := get_action_mask(env)) is None:
        return None
    return mask.cpu().numpy() if env._kind == "tensor" else flat_masks(env)


def _check_observations(name: str, trained: gym.Space, shown: gym.Space) -> None:
    """Bounds are left out: they follow parameters that a model may well be tested across."""
    if _layout(trained) != _layout(shown):
        raise ValueError(
            f"the {name} model observes {_layout(trained)}, but the env shows {_layout(shown)}; {_ADVICE}"
        )


def _check_actions(name: str, trained: gym.Space, taken: gym.Space) -> None:
    fits = _layout(trained) == _layout(taken)
    # Other bounds give the same numbers another meaning. A wrapper that clips actions has none.
    if fits and isinstance(trained, gym.Box) and isinstance(taken, gym.Box) and taken.is_bounded():
        fits = np.allclose(trained.low, taken.low) and np.allclose(trained.high, taken.high)
    if not fits:
        raise ValueError(f"the {name} model acts in {trained}, but the env takes {taken}; {_ADVICE}")


def _layout(space: gym.Space) -> str:
    """What a network depends on: the keys, and each entry's shape or number of values."""
    if isinstance(space, gym.Dict):
        return "{" + ", ".join(f"{key}: {_layout(space[key])}" for key in sorted(space.keys())) + "}"
    if isinstance(space, gym.Box | gym.MultiBinary):
        return f"shape {space.shape}"
    return str(_zero_based(space))
