"""What the batches of single envs share, wherever their sub-envs run."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from sekai.core import Env, VecResetResult, VecStepResult
from sekai.core._assignments import PassesAssignments
from sekai.errors import ResetRequired, SpaceMismatch
from sekai.spaces.space_utils import concatenate
from sekai.utils import _checks
from sekai.vector._base import Options, Seeds, VecEnv, checked_seeds, options_per_env
from sekai.vector._batches import make_seed_sequence, named_actions_by_env, split_actions

EnvFn = Callable[[], Env]

MAX_SUB_ENVS = 2**17


class LoopedVecEnv(PassesAssignments, VecEnv):
    """A batch of `SubEnv`s. A subclass builds them, calls `_take_spaces`, and implements `_each`."""

    _can_pause = True

    def __init__(self, num_envs: int, autoreset: bool) -> None:
        self.num_envs = num_envs
        self.autoreset = _checks.flag("autoreset", autoreset)
        self._was_reset = False
        self._assignments = 0

    @abstractmethod
    def _each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The result of a `SubEnv` method in every sub-env, given one tuple of arguments each."""

    def reset(self, *, seed: Seeds = None, options: Options = None) -> VecResetResult:
        self._require_open()
        n = self.num_envs
        given = checked_seeds(seed, n)
        seeds = given if isinstance(given, list) else make_seed_sequence(given, n)
        results = self._each("reset", list(zip(seeds, options_per_env(options, n), strict=True)))
        observations, infos = zip(*results, strict=True)
        self._was_reset, self._final_masks = True, {}
        return VecResetResult(concatenate(self.observation_space, observations), list(infos))

    def step(self, actions: Any) -> VecStepResult:
        self._require_open()
        if not self._was_reset:
            raise ResetRequired
        each = split_actions(self.action_space, self._action_in_order(actions, self.num_envs), self.num_envs)
        paused = [False] * self.num_envs if self._paused is None else self._paused.tolist()
        given = zip(each, paused, strict=True)
        results = self._each("step", [(action, self._keeps_final_masks, pause) for action, pause in given])
        observations, rewards, terminated, truncated, infos, masks = zip(*results, strict=True)
        self._final_masks = {index: mask for index, mask in enumerate(masks) if mask is not None}
        return VecStepResult(
            concatenate(self.observation_space, observations),
            np.array(rewards),
            np.array(terminated),
            np.array(truncated),
            list(infos),
        )

    def has_attr(self, name: str) -> bool:
        return all(self._all("has_attr", name))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._all("call", name, args, kwargs)

    def get_attr(self, name: str) -> list[Any]:
        return self._all("get_attr", name)

    def set_attr(self, name: str, values: Any) -> None:
        self._require_open()
        self._assignments += 1
        try:
            self._each("set_attr", [(name, one, self._assignments) for one in self._for_each_env(values)])
            self._take_spaces()
        except Exception:
            if not self.closed:
                self._all("undo", self._assignments)
            raise

    def _inner_env(self) -> VecEnv:
        return self  # whose `set_attr` reaches the sub-envs

    def _action_in_order(self, action: Any, num_envs: int | None) -> Any:
        has_entries = isinstance(self.action_space, gym.Box) and self.action_space.shape
        named = named_actions_by_env(action, self.num_envs) if has_entries else None
        if named is None:
            return action
        return self._each("call", [("_action_in_order", (one, None), {}) for one in named])

    def _all(self, method: str, *arguments: Any) -> list[Any]:
        self._require_open()
        return self._each(method, [arguments] * self.num_envs)

    def _take_spaces(self) -> None:
        """Show the sub-envs' spaces. One that has not changed is kept, and so is its seed."""
        for name in ("observation_space", "action_space"):
            first, *others = self.get_attr(name)
            for index, space in enumerate(others, 1):
                if space != first:
                    raise SpaceMismatch(f"The {name} of sub-env {index} is {space}, but {first} in sub-env 0")
            if vars(self).get(name) != first:
                setattr(self, name, first)
                vars(self).pop(f"batch_{name}", None)
        self.metadata = self.get_attr("metadata")[0]


def checked_env_fns(env_fns: Iterable[EnvFn]) -> list[EnvFn]:
    """A list of at least one callable."""
    listed = list(env_fns) if isinstance(env_fns, Iterable) else []
    if not listed or not all(map(callable, listed)):
        raise ValueError(f"env_fns must be one or more callables that each make an env, got {env_fns!r:.80}")
    _checks.count("the number of env_fns", len(listed), at_most=MAX_SUB_ENVS)
    return listed
