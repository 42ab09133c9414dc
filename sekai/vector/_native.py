"""Vector environments that step the whole batch with array operations."""

import copy
from abc import abstractmethod
from typing import Any

import numpy as np

from sekai._engine.limit import is_cut_short
from sekai._tensors.trees import tree_map
from sekai.core import VecResetResult, VecStepResult
from sekai.errors import ResetRequired
from sekai.spaces._actions import checked_nested_action
from sekai.utils import _checks
from sekai.vector._base import Options, Seeds, VecEnv, checked_seeds, options_per_env
from sekai.vector._batches import copy_batch, is_batch, select_envs
from sekai.vector._infos import Autoreset, Info, LazyInfos


class NativeVecEnv(VecEnv):
    """A batch whose state is arrays with one entry per sub-env.

    A subclass implements `_reset_envs`, `_step` and `_observe`, and draws from `rng`. This class validates
    input, counts steps, applies the time limit and builds the infos.

    With `autoreset`, a finished sub-env restarts in the same step: its observation is the new episode's
    first, and its info gains "final_observation", "final_info" and "reset_info". Without, it is `frozen`
    until the next `reset`: it repeats its last observation and flags, with reward 0 and an empty info.
    """

    _can_pause = True

    rng: np.random.Generator

    def __init__(
        self,
        num_envs: int,
        observation_space: Any,
        action_space: Any,
        *,
        autoreset: bool = True,
        max_episode_steps: int | None = None,
    ) -> None:
        self.num_envs = _checks.count("num_envs", num_envs, at_most=_checks.MAX_ENVS)
        self.observation_space = observation_space
        self.action_space = action_space
        self.autoreset = _checks.flag("autoreset", autoreset)
        self.max_episode_steps = max_episode_steps
        self.rng = np.random.default_rng()
        self._clear_counts()
        self._was_reset = False
        # (observations, terminated, truncated) for frozen envs to repeat; None while none is frozen.
        self._held: tuple[Any, np.ndarray, np.ndarray] | None = None

    @property
    def max_episode_steps(self) -> int | None:
        """The step on which an episode is truncated, if any. A new one applies to running episodes too."""
        return self._time_limit

    @max_episode_steps.setter
    def max_episode_steps(self, limit: int | None) -> None:
        self._time_limit = None if limit is None else _checks.count("max_episode_steps", limit)
        self._limit_changed()

    def _limit_changed(self) -> None:
        """For a subclass that applies the time limit itself."""

    def _clear_counts(self) -> None:
        self.elapsed_steps, self.frozen = np.zeros(self.num_envs, np.int64), np.zeros(self.num_envs, bool)

    @abstractmethod
    def _reset_envs(self, indices: np.ndarray, options: list[dict[str, Any] | None]) -> None:
        """Start episodes in the envs `indices`, with one item of `options` each (None on an autoreset)."""

    @abstractmethod
    def _step(self, actions: Any) -> tuple[Any, Any, Any, Info]:
        """Step every sub-env; return rewards, terminated and truncated `(n,)`, and a dict of arrays (n, ...).

        Frozen envs are included, and what is returned for them is discarded.
        """

    @abstractmethod
    def _observe(self) -> Any:
        """The observations of the whole batch."""

    def _reset_infos(self, indices: np.ndarray) -> Info | list[Info]:
        """Infos of the envs just reset: a dict of arrays with `len(indices)` entries, or a list of dicts."""
        return {}

    def _seed(self, seed: int | list[int | None] | None) -> None:
        """Seed `rng`, from all the seeds of a list together. None draws on the current generator."""
        if isinstance(seed, int):
            self.rng = np.random.default_rng(seed)
        elif seed is not None and any(one is not None for one in seed):
            seeds = [int(self.rng.integers(2**63)) if one is None else one for one in seed]
            self.rng = np.random.default_rng(seeds)

    def _check_actions(self, actions: Any) -> Any:
        """The actions as `_step` takes them. This runs before a step changes anything."""
        return checked_nested_action(self.action_space, actions, self.num_envs)

    def reset(self, *, seed: Seeds = None, options: Options = None) -> VecResetResult:
        self._require_open()
        n = self.num_envs
        seeds, each = checked_seeds(seed, n), options_per_env(options, n)
        indices = np.arange(n)
        rng, rng_state = self.rng, self.rng.bit_generator.state
        try:
            self._seed(seeds)
            self._reset_envs(indices, each)
        except BaseException:
            self.rng, rng.bit_generator.state = rng, rng_state
            raise
        self._clear_counts()
        self._was_reset, self._held, self._final_masks = True, None, {}
        return VecResetResult(self._observations(), self._infos_after_reset(indices))

    def step(self, actions: Any) -> VecStepResult:
        self._require_open()
        if not self._was_reset:
            raise ResetRequired
        actions = self._check_actions(actions)
        n = self.num_envs
        self._final_masks = {}
        if self._held is not None and self.frozen.all():
            observations, terminated, truncated = tree_map(np.array, self._held)
            return VecStepResult(observations, np.zeros(n), terminated, truncated, LazyInfos(n, {}))

        rewards, terminated, truncated, columns = self._advance(actions)
        observations = self._observations()
        blank = self._paused
        if self._held is not None:
            blank, rewards = self.frozen, np.where(self.frozen, 0.0, rewards)
            live = (observations, terminated, truncated)
            observations, terminated, truncated = select_envs(blank, self._held, live)

        done, restart = terminated | truncated, None
        if np.count_nonzero(done):
            if self.autoreset:
                restart = self._autoreset(done, observations)
                observations = self._observations()
            else:
                self.frozen, self._held = done, tree_map(np.array, (observations, terminated, truncated))
        infos = LazyInfos(n, columns, restart=restart, blank=blank)
        return VecStepResult(observations, rewards, terminated, truncated, infos)

    def _advance(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, Info]:
        """`_step`, counted and held to the time limit."""
        paused = self._paused
        stepped = self._step(actions) if paused is None else self._step_around(paused, actions)
        rewards, terminated, truncated, columns = stepped
        rewards = self._one_per_env("rewards", rewards, np.float64)
        terminated = self._one_per_env("terminated", terminated, bool)
        truncated = self._one_per_env("truncated", truncated, bool)
        columns = copy_batch(columns, self.num_envs, "info")
        moved = 1 if self._held is None else ~self.frozen
        if paused is not None:
            moved = moved & ~paused
            rewards[paused], terminated[paused], truncated[paused] = 0.0, False, False
        self.elapsed_steps = self.elapsed_steps + moved
        if self._time_limit is not None:
            truncated = truncated | is_cut_short(self.elapsed_steps, self._time_limit, terminated)
        return rewards, terminated, truncated, columns

    def _step_around(self, paused: np.ndarray, actions: Any) -> tuple[Any, Any, Any, Info]:
        """`_step`, undone in the `paused` envs of every attribute that has one entry per sub-env."""
        names = [name for name, value in vars(self).items() if is_batch(value, self.num_envs)]
        saved = {name: tree_map(lambda a: copy.deepcopy(a[paused]), vars(self)[name]) for name in names}

        def put_back(array: np.ndarray, before: np.ndarray) -> None:
            if array.flags.writeable:
                array[paused] = before

        shown = self._peek(paused)
        stepped = self._step(actions)
        for name in names:
            tree_map(put_back, vars(self)[name], saved[name])
        if self._peek(paused) != shown:
            raise ValueError(
                f"{type(self).__name__} keeps state outside its arrays of {self.num_envs} entries, so it "
                "cannot pause a sub-env, which NEXT_STEP needs; pass autoreset_mode=AutoresetMode.SAME_STEP"
            )
        return stepped

    def _peek(self, chosen: np.ndarray) -> Any:
        """What the sub-envs `chosen` show, as bytes, under the same noise at every call."""
        rng, self.rng = self.rng, np.random.default_rng(0)
        try:
            return tree_map(lambda array: array[chosen].tobytes(), self._observations())
        finally:
            self.rng = rng

    def _autoreset(self, done: np.ndarray, final_observations: Any) -> Autoreset:
        indices = np.flatnonzero(done)
        if self._keeps_final_masks:
            self._keep_final_masks(indices)
        self._reset_envs(indices, [None] * len(indices))
        self.elapsed_steps = np.where(done, 0, self.elapsed_steps)
        self.frozen, self._held = np.zeros_like(done), None
        return Autoreset(done, indices, final_observations, self._infos_after_reset(indices))

    def _keep_final_masks(self, indices: np.ndarray) -> None:
        masks = self.call("action_mask") if len(indices) and self.has_attr("action_mask") else None
        self._final_masks = {i: copy.deepcopy(masks[i]) for i in indices.tolist()} if masks else {}

    def _observations(self) -> Any:
        return copy_batch(self._observe(), self.num_envs, "observations")

    def _infos_after_reset(self, indices: np.ndarray) -> LazyInfos:
        infos, n = self._reset_infos(indices), len(indices)
        if isinstance(infos, dict):
            return LazyInfos(n, copy_batch(infos, n, "reset info"))
        if len(infos) != n:
            raise ValueError(f"_reset_infos must return {n} dicts, got {len(infos)}")
        return LazyInfos.from_dicts([_copy_info(info) for info in infos])

    def _one_per_env(self, name: str, values: object, dtype: type) -> np.ndarray:
        array: np.ndarray = np.array(values, dtype=dtype)
        if array.shape != (self.num_envs,):
            raise ValueError(f"_step must return {name} of shape ({self.num_envs},), got {array.shape}")
        return array


def _copy_info(info: Info) -> Info:
    """A dict of its own, with no view of the env's state."""
    return {key: copy.deepcopy(v) if isinstance(v, np.ndarray | dict) else v for key, v in info.items()}
