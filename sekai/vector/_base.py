"""The base class of vector environments."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sekai.core import VecResetResult, VecStepResult
from sekai.core._env import AnyEnv
from sekai.errors import VecEnvClosed
from sekai.spaces.space_utils import batch_space
from sekai.utils import _checks
from sekai.vector._batches import entry_of, is_batch

Seeds = int | Sequence[int | None] | None
Options = dict[str, Any] | Sequence[dict[str, Any] | None] | None


class VecEnv(AnyEnv, ABC):
    """`num_envs` environments that step together.

    A subclass sets `num_envs`, and `observation_space` and `action_space`, which describe one sub-env, and
    implements `reset` and `step`. By default an attribute of the batch belongs to the sub-envs one by one if
    it has `num_envs` entries, and is shared by them otherwise.
    """

    num_envs: int
    observation_space: Any
    action_space: Any
    autoreset: bool = True
    closed: bool = False
    _kind = "vec"

    # The action masks that went with the last step's final observations, by sub-env, as one env gives them.
    # This is filled only when `_keeps_final_masks` is set, since it costs a call per episode.
    _final_masks: dict[int, Any] = {}
    _keeps_final_masks: bool = False

    # Bool (n,), set on the unwrapped env for one step, and only for sub-envs that have just restarted. They
    # do not advance: they repeat their observation, with reward 0, no flags and an empty info.
    _paused: np.ndarray | None = None
    _can_pause: bool = False

    # Attributes and methods whose value is shared even when its length happens to be `num_envs`.
    _shared_results: frozenset[str] = frozenset()

    @abstractmethod
    def reset(self, *, seed: Seeds = None, options: Options = None) -> VecResetResult:
        """Start an episode in every sub-env. `seed` and `options` are one for all, or a list of one each."""

    @abstractmethod
    def step(self, actions: Any) -> VecStepResult:
        """Take one action in every sub-env."""

    def close(self) -> None:
        """Release whatever the envs hold. Closing twice is harmless."""
        self.closed = True

    @cached_property
    def batch_observation_space(self) -> Any:
        """The space of a batch of observations."""
        return batch_space(self.observation_space, self.num_envs)

    @cached_property
    def batch_action_space(self) -> Any:
        """The space of a batch of actions."""
        return batch_space(self.action_space, self.num_envs)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Each sub-env's result of the method `name`, or its value if `name` is not callable."""
        self._require_open()
        value = getattr(self, name)
        return self._split(name, value(*args, **kwargs) if callable(value) else value)

    def get_attr(self, name: str) -> list[Any]:
        """Each sub-env's value of the attribute."""
        self._require_open()
        return self._split(name, getattr(self, name))

    def set_attr(self, name: str, values: Any) -> None:
        """Give each sub-env its item of a list of `num_envs` values. Anything else goes whole to all."""
        self._require_open()
        each = self._for_each_env(values)
        current = None if self._is_shared(name) else getattr(self, name, None)
        if isinstance(current, np.ndarray) and is_batch(current, self.num_envs):
            setattr(self, name, _like(name, each, current))
        elif isinstance(current, list) and len(current) == self.num_envs:
            setattr(self, name, each)
        elif all(one is each[0] or np.array_equal(one, each[0]) for one in each):
            setattr(self, name, each[0])
        else:
            raise ValueError(f"{name} is shared by all sub-envs, so it cannot take different values")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_envs={self.num_envs})"

    def _require_open(self) -> None:
        if self.closed:
            raise VecEnvClosed

    def _is_shared(self, name: str) -> bool:
        return name in self._shared_results

    def _split(self, name: str, value: object) -> list[Any]:
        if self._is_shared(name):
            return [value] * self.num_envs
        if is_batch(value, self.num_envs):
            return [entry_of(value, i) for i in range(self.num_envs)]
        return self._for_each_env(value)

    def _for_each_env(self, values: Any) -> list[Any]:
        """The items of a list of `num_envs`, and anything else that many times."""
        has_one_each = isinstance(values, list) and len(values) == self.num_envs
        return list(values) if has_one_each else [values] * self.num_envs


def checked_seeds(seed: Any, n: int) -> int | list[int | None] | None:
    """None, one seed, or a list of `n` that are each a seed or None."""
    if not (isinstance(seed, list | tuple | range) or getattr(seed, "ndim", 0) > 0):
        return None if seed is None else _checks.seed(seed)
    if len(seed) != n:
        raise ValueError(f"seed must be one number or a list of {n}, one per sub-env, got {len(seed)}")
    return [None if one is None else _checks.seed(one) for one in seed]


def options_per_env(options: Any, n: int) -> list[Any]:
    """A list of `n` items that are each a dict or None."""
    if options is None or isinstance(options, Mapping):
        return [options] * n
    if not isinstance(options, list | tuple) or not all(o is None or isinstance(o, Mapping) for o in options):
        raise ValueError(f"options must be a dict, or a list of one dict or None each, got {options!r:.80}")
    if len(options) != n:
        raise ValueError(f"options must be one dict or a list of {n}, one per sub-env, got {len(options)}")
    return list(options)


def _like(name: str, each: list[Any], current: np.ndarray) -> np.ndarray:
    """`each` as a new array of the shape of `current`, and of its dtype unless that would lose their kind."""
    if np.shape(each[0]) != current.shape[1:]:
        raise ValueError(f"{name} takes shape {current.shape[1:]} per sub-env, got {np.shape(each[0])}")
    array = np.array(each)
    fits = current.dtype.kind != "U" and np.can_cast(array.dtype, current.dtype, "same_kind")
    return array.astype(current.dtype) if fits else array
