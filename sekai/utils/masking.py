"""Finding an env's action mask, and putting it in the forms that samplers and policies take."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from sekai.spaces import MultiBinary
from sekai.spaces._box import broadcast
from sekai.spaces._discrete import padded_mask
from sekai.spaces._space import as_mask

__all__ = ["action_mask_space", "flatten_action_mask", "get_action_mask"]


def get_action_mask(env: Any, agent: Any = None) -> Any:
    """The mask of the outermost layer of `env` that has an `action_mask`, or None if none has.

    A single env's suits `action_space.sample(mask=...)`, as does a multi-agent env's for `agent`. A vector
    env's masks are stacked to suit `batch_action_space.sample(mask=...)`. A tensor env's is bool [N, k].
    """
    kind = getattr(env, "_kind", None)
    if kind == "tensor":
        return env.action_mask() if env.masks_actions else None
    if kind == "vec":
        return _vector_mask(env)
    if hasattr(env, "has_attr"):
        mask = env.get_attr("action_mask") if env.has_attr("action_mask") else None
    else:
        mask = getattr(env, "action_mask", None)
    if not callable(mask):
        return mask
    return mask() if agent is None else mask(agent)


def action_mask_space(space: gym.Space) -> MultiBinary:
    """The space of the flattened masks of a Discrete, MultiDiscrete or Box action space."""
    return MultiBinary(_width(space))


def flatten_action_mask(space: gym.Space, mask: Any) -> np.ndarray:
    """`mask` as a new int8 vector `(k,)`, or `(n, k)` for a batch of masks with a leading axis.

    A MultiDiscrete's masks are joined entry by entry, without padding. None allows everything.
    """
    width = _width(space)
    if mask is None:
        return np.ones(width, np.int8)
    if isinstance(space, gym.MultiDiscrete):
        return _padded(space.nvec, mask)[..., _in_range(space.nvec)].astype(np.int8, order="C")
    allowed = as_mask(mask)
    if isinstance(space, gym.Discrete):
        if allowed.ndim > 2 or allowed.shape[-1:] != (width,):
            raise ValueError(f"mask must have shape ({width},) or (n, {width}), got {allowed.shape}")
        return allowed.astype(np.int8)
    shape = space.shape or ()
    batch = allowed.shape[:1] if allowed.ndim > len(shape) else ()
    return _broadcast(allowed, (*batch, *shape)).reshape(*batch, width)


def flat_masks(env: Any) -> np.ndarray:
    """Bool `(n, k)`: the actions that a vector env allows now, or with `n` of 1 a single env."""
    flat = flatten_action_mask(env.action_space, get_action_mask(env))
    n = env.num_envs if env._kind == "vec" else 1
    return np.broadcast_to(flat, (n, flat.shape[-1])).astype(bool)


def _width(space: gym.Space) -> int:
    if isinstance(space, gym.Discrete):
        return int(space.n)
    if isinstance(space, gym.MultiDiscrete):
        return int(space.nvec.sum())
    if isinstance(space, gym.Box):
        return math.prod(space.shape)
    raise TypeError(f"a flat action mask needs a Discrete, MultiDiscrete or Box action space, got {space}")


def _broadcast(allowed: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return broadcast("mask", allowed, shape).astype(np.int8, order="C")


def _in_range(nvec: np.ndarray) -> np.ndarray:
    """Bool `(*nvec.shape, max(nvec))`: False on the padding."""
    return np.arange(nvec.max()) < nvec[..., None]


def _padded(nvec: np.ndarray, mask: Any) -> np.ndarray:
    """Either form of a MultiDiscrete's mask, or a batch of them, as bool `(..., *nvec.shape, max(nvec))`."""
    real = _in_range(nvec)
    if not isinstance(mask, tuple | list):
        allowed = as_mask(mask)
        return as_mask(allowed, (*allowed.shape[: int(allowed.ndim > real.ndim)], *real.shape)) & real
    if len(mask) == nvec.size and all(isinstance(part, np.ndarray) and part.ndim == 2 for part in mask):
        sizes = nvec.ravel().tolist()
        if nvec.ndim == 1 or [part.shape[1] for part in mask] == sizes:
            n = len(mask[0])
            padded = np.zeros((n, *real.shape), dtype=bool)
            padded[:, real] = np.hstack([as_mask(part, (n, k)) for part, k in zip(mask, sizes, strict=True)])
            return padded
    return padded_mask(mask, nvec, real.shape[-1]) & real


def _vector_mask(env: Any) -> Any:
    space, layer = env.action_space, env
    while not hasattr(layer, "action_mask") and hasattr(layer, "venv"):
        layer = layer.venv
    if hasattr(layer, "action_mask"):
        mask = layer.action_mask() if callable(layer.action_mask) else layer.action_mask
        return _stacked(space, mask) if isinstance(mask, list) else _batched(space, mask, env.num_envs)
    return _stacked(space, layer.call("action_mask")) if layer.has_attr("action_mask") else None


def _batched(space: gym.Space, mask: Any, n: int) -> Any:
    """The mask of a whole batch: it has `n` rows, or else all sub-envs share it."""
    if mask is None:
        return None
    if isinstance(space, gym.Dict) and isinstance(mask, Mapping):
        return {key: _batched(space[key], part, n) for key, part in mask.items()}
    if isinstance(space, gym.Tuple):
        return tuple(_batched(*pair, n) for pair in zip(space, mask, strict=True))
    if isinstance(space, gym.MultiDiscrete):
        return _broadcast(_padded(space.nvec, mask), (n, *_in_range(space.nvec).shape))
    if isinstance(space, gym.Discrete):
        return _broadcast(flatten_action_mask(space, mask), (n, int(space.n)))
    shape = space.shape or ()
    allowed = as_mask(mask) if isinstance(space, gym.Box) else np.asarray(mask)
    if allowed.shape != shape and allowed.shape[:1] == (n,):
        allowed = allowed.reshape(n, *[1] * (len(shape) + 1 - allowed.ndim), *allowed.shape[1:])
    return _broadcast(allowed, (n, *shape))


def _stacked(space: gym.Space, masks: list[Any]) -> Any:
    """One mask from those of the sub-envs, where None allows everything."""
    if all(mask is None for mask in masks):
        return None
    if isinstance(space, gym.Dict):
        return {key: _stacked(part, [(m or {}).get(key) for m in masks]) for key, part in space.items()}
    if isinstance(space, gym.Tuple):
        return tuple(_stacked(part, [m and m[i] for m in masks]) for i, part in enumerate(space))
    return np.stack([_full(space, mask) for mask in masks])


def _full(space: gym.Space, mask: Any) -> np.ndarray:
    """One env's mask as an int8 array whose shape depends on the space alone."""
    if isinstance(space, gym.MultiDiscrete):
        return (_in_range(space.nvec) if mask is None else _padded(space.nvec, mask)).astype(np.int8)
    if isinstance(space, gym.Discrete):
        return flatten_action_mask(space, mask)
    if isinstance(space, gym.Box):
        return _broadcast(as_mask(1 if mask is None else mask), space.shape)
    return _broadcast(np.asarray(2 if mask is None else mask), space.shape or ())
