"""Action masks as maskable algorithms take them: flat and bool."""

from typing import Any

import numpy as np
from gymnasium import spaces as gym

from sekai.core import Env
from sekai.utils.masking import flatten_action_mask, get_action_mask
from sekai.vector import VecEnv


def flat_mask(env: Env) -> np.ndarray:
    """The env's current mask, `(k,)`."""
    return flatten_action_mask(env.action_space, get_action_mask(env)).astype(bool)


def flat_masks(vec: VecEnv) -> np.ndarray:
    """The sub-envs' current masks, `(num_envs, k)`."""
    masks = flatten_action_mask(vec.action_space, get_action_mask(vec))
    return np.broadcast_to(masks, (vec.num_envs, masks.shape[-1])).astype(bool)


def sampling_mask(space: gym.Space, mask: Any) -> Any:
    """A mask, flat or not, as int8 in the form that `space` samples with."""
    if mask is None or not isinstance(space, gym.Discrete | gym.MultiDiscrete | gym.Box):
        return mask
    if isinstance(space, gym.MultiDiscrete):
        if len(mask) == space.nvec.sum() and np.ndim(mask[0]) == 0:
            mask = np.split(np.asarray(mask), space.nvec.cumsum()[:-1])
        return tuple(np.split(flatten_action_mask(space, mask), space.nvec.cumsum()[:-1]))
    if isinstance(space, gym.Box) and np.size(mask) == space.low.size:
        mask = np.reshape(mask, space.shape)
    return flatten_action_mask(space, mask).reshape(space.shape or -1)
