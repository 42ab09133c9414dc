"""NumPy envs behind the tensor API. They step one by one on the host."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._tensors.random import Noise
from sekai._tensors.trees import Tree, put_envs, tree_map
from sekai.core import Env
from sekai.core._assignments import LooksInside
from sekai.core._env import attribute_of
from sekai.dynamics import Dynamics, Opener, Outcome
from sekai.dynamics._opener import Restart
from sekai.errors import SpaceMismatch
from sekai.spaces import Dict, MaskedBox
from sekai.spaces._parts import parts_of
from sekai.tensor._market import DynamicsTensorEnv
from sekai.utils import _checks as check
from sekai.utils._host import HostPart
from sekai.utils.masking import flat_masks, get_action_mask
from sekai.vector._batches import named_actions_by_env
from sekai.wrappers._layered import working_dtype
from sekai.wrappers._padding import PadSequenceObservation

MAX_LIFTED_ENVS = 2**16


class Shown(NamedTuple):
    """What N envs last returned."""

    observation: Tree
    mask: Any
    info: dict[str, Any]


class Mirror(NamedTuple):
    """The state on the tensor side."""

    elapsed: Tensor
    shown: Shown


class _HostEnv(HostPart):
    def state_dict(self) -> Any:
        if self.part is not self.part.unwrapped:
            raise ValueError(
                f"a snapshot cannot hold {self.name}, a NumPy wrapper; use the one in sekai.tensor"
            )
        return super().state_dict()


@dataclasses.dataclass(frozen=True, eq=False)
class Lifted(Dynamics):
    """Mirrors what `envs` return. `probe` is one more, which is only tried out for its info keys."""

    envs: list[Env]
    probe: dataclasses.InitVar[Env]

    read_only = ("envs",)
    on_host = True
    _info_example: ClassVar[dict[str, np.ndarray]]
    example: ClassVar[Shown]

    def __post_init__(self, probe: Env) -> None:
        first = self.envs[0]
        for index, env in enumerate(self.envs):
            if (env.observation_space, env.action_space) != (first.observation_space, first.action_space):
                raise SpaceMismatch(f"the spaces of sub-env {index} differ from those of sub-env 0")
        space = first.action_space
        is_continuous = isinstance(space, gym.Box) and space.dtype.kind == "f"
        if not (is_continuous or isinstance(space, gym.Discrete | gym.MultiDiscrete)):
            raise TypeError(
                f"a tensor env's actions are a Box of floats, Discrete or MultiDiscrete, got {space}"
            )
        with probe:
            observation, info = probe.reset(seed=0)
            mask = get_action_mask(probe)
            stepped = probe.step(probe.action_space.sample(mask=mask)).info
            self.assign(masks_actions=mask is not None, _info_example=_numbers({**info, **stepped}))
            self.assign(example=self.read(probe, observation, info))
        self.assign(observation_space=_keyed(first.observation_space), action_space=first.action_space)
        self.assign(_host_parts=tuple(_HostEnv(env, remembers=True) for env in self.envs))

    def read(self, env: Env, observation: Any, info: Mapping[str, Any]) -> Shown:
        """One env's arrays. An info key that it lacks this time is zero."""
        numbers = {}
        for key, blank in self._info_example.items():
            numbers[key] = np.asarray(info.get(key, blank), blank.dtype)
            if numbers[key].shape != blank.shape:
                raise ValueError(f"info[{key!r}] changed its shape, which a tensor cannot; pass info=False")
        mask = flat_masks(env)[0] if self.masks_actions else None
        return Shown(_arrays(env.observation_space, observation), mask, numbers)

    def start(self, noise: Noise, opening: Shown) -> Mirror:
        return Mirror(noise.normals.new_zeros(noise.normals.shape[0], dtype=torch.int64), opening)

    def observe(self, state: Mirror) -> Tree:
        return state.shown.observation

    def mask(self, state: Mirror) -> Tensor | None:
        return state.shown.mask

    def info(self, state: Mirror, details: None) -> dict[str, Any]:
        return state.shown.info

    def _step_live(self, state: Mirror, action: Tensor, noise: Noise, live: Tensor) -> tuple[Mirror, Outcome]:
        indices, actions = live.nonzero()[:, 0], action.cpu().numpy().astype(self.action_space.dtype)
        results, seen, shown = np.zeros((3, len(live))), [], state.shown
        for i in indices.tolist():
            observation, *results[:, i], info = self.envs[i].step(actions[i])
            seen.append(self.read(self.envs[i], observation, info))
        if seen:
            shown = put_envs(indices, tree_map(lambda new, old: new.to(old), _stacked(seen), shown), shown)
        reward, terminated, truncated = torch.from_numpy(results).to(noise.normals)
        return Mirror(state.elapsed + 1, shown), Outcome(reward, terminated > 0, truncated > 0)

    def opener(self, num_envs: int | None, device: torch.device) -> Opener:
        return _Resetter(self)

    def _fingerprints(self) -> dict[str, str]:
        return {"env": type(self.envs[0]).__name__}


class _Resetter(Opener):
    on_host = True

    def __init__(self, lifted: Lifted) -> None:
        self.lifted = lifted

    def read_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return dict(options)

    def open(self, restart: Restart) -> Shown:
        envs, seen = [self.lifted.envs[i] for i in restart.rows.tolist()], []
        for env, rng, options in zip(
            envs, restart.generators, restart.options or [None] * len(envs), strict=True
        ):
            seen.append(self.lifted.read(env, *env.reset(seed=int(rng.integers(2**32)), options=options)))
        return _stacked(seen)

    def _for_rehearsal(self) -> Opener:
        return _ExampleOpener(self.lifted)


class _ExampleOpener(_Resetter):
    """Shows what the trial env showed, and so resets none of the batch."""

    def open(self, restart: Restart) -> Shown:
        return _stacked([self.lifted.example])


class LiftedEnv(LooksInside, DynamicsTensorEnv):
    """What `from_numpy` returns. Of its NumPy `envs`, `get_attr` reads the first, and `set_attr` sets all."""

    dynamics: Lifted

    @property
    def max_episode_steps(self) -> int | None:
        """The limit of a TimeLimit around the NumPy envs."""
        return self._get_inner("max_episode_steps")

    @max_episode_steps.setter
    def max_episode_steps(self, limit: int) -> None:
        if self.max_episode_steps is None:
            raise AttributeError("the envs have no max_episode_steps to change; add sekai.tensor.TimeLimit")
        self._set_inner("max_episode_steps", limit)

    @property
    def _parameter_names(self) -> frozenset[str]:
        return attribute_of(self.dynamics.envs[0], "_parameter_names", frozenset())

    def _action_in_order(self, action: Any, num_envs: int | None) -> Any:
        has_entries = isinstance(self.action_space, gym.Box) and self.action_space.shape
        if not has_entries or (named := named_actions_by_env(action, self.num_envs)) is None:
            return action
        return [env._action_in_order(one, None) for env, one in zip(self.dynamics.envs, named, strict=True)]

    def _inner_env(self) -> Env:
        return self.dynamics.envs[0]

    def _set_inner(self, name: str, value: object) -> None:
        with ExitStack() as undo:  # if one env refuses the value, none keeps it
            for env in self.dynamics.envs:
                before = env.get_attr(name)
                env.set_attr(name, value)
                undo.callback(env.set_attr, name, before)
            undo.pop_all()

    def close(self) -> None:
        for env in self.dynamics.envs:
            env.close()


def from_numpy(
    env_fn: Callable[[], Env] | Sequence[Callable[[], Env]], num_envs: int | None = None, **settings: Any
) -> LiftedEnv:
    """`num_envs` envs from the function `env_fn`, or one from each of a list, as a tensor env.

    `settings` are those of `make_tensor`. Every episode is reset with a seed from the env's stream. A
    Sequence is padded to its `max_length`, a Tuple becomes a Dict keyed "0", "1", ..., and the info keeps
    the numeric keys that a trial reset and step show.
    """
    count = None if num_envs is None else check.count("num_envs", num_envs, at_most=MAX_LIFTED_ENVS)
    functions = list(env_fn) if isinstance(env_fn, Sequence) else [env_fn] * (count or 1)
    if not functions or not all(map(callable, functions)):
        raise TypeError(
            f"from_numpy takes a function that makes an env, or a list of them, got {env_fn!r:.80}"
        )
    if count not in (None, len(functions)):
        raise ValueError(f"num_envs is {count}, but there are {len(functions)} functions")
    lifted = Lifted([_fixed_size(function) for function in functions], _fixed_size(functions[0]))
    if not settings.get("info", True):
        lifted.assign(_info_example={}, example=lifted.example._replace(info={}))
    return LiftedEnv(lifted, len(functions), **settings)


def _fixed_size(function: Callable[[], Env]) -> Env:
    env = function()
    if not isinstance(env, Env):
        raise TypeError(f"only a single sekai.Env can be lifted to tensors, got {type(env).__name__}")
    is_ragged = any(isinstance(part, gym.Sequence) for _, part in parts_of(env.observation_space))
    return PadSequenceObservation(env) if is_ragged else env


def _keyed(space: gym.Space) -> Any:
    if isinstance(space, gym.Tuple):
        return Dict({str(index): _keyed(part) for index, part in enumerate(space)})
    if isinstance(space, gym.Dict) and not isinstance(space, MaskedBox):
        return Dict({key: _keyed(part) for key, part in space.items()})
    return space


def _arrays(space: gym.Space, observation: Any) -> Tree:
    if isinstance(space, gym.Dict | gym.Tuple):
        parts = space.items() if isinstance(space, gym.Dict) else enumerate(space)
        return {str(key): _arrays(part, observation[key]) for key, part in parts}
    return np.array(observation, dtype=working_dtype(space)).reshape(space.shape or ())


def _numbers(info: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Zeros like each value that is a number or an array of them. Only a flag is not taken for a float."""
    zeros = {}
    for key, value in info.items():
        is_array = isinstance(value, int | float | np.generic | np.ndarray)
        if isinstance(key, str) and is_array and (kind := np.asarray(value).dtype.kind) in "biuf":
            zeros[key] = np.zeros(np.shape(value), bool if kind == "b" else np.float64)
    return zeros


def _stacked(each: list[Shown]) -> Shown:
    return tree_map(lambda *arrays: torch.from_numpy(np.stack(arrays)), *each)
