"""One of sekai's vector envs as one of Gymnasium's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from sekai.compat._common._bridge import Bridge
from sekai.compat._common._infos import (
    InfoGroup,
    as_dicts,
    as_masked_arrays,
    before_restart,
    final_observations,
    own_infos,
    plain_columns,
    reset_infos,
    with_full_masks,
)
from sekai.compat._common._spaces import space_to_gymnasium
from sekai.compat._gymnasium._env import GymnasiumEnv
from sekai.core import VecStepResult
from sekai.vector import VecEnv
from sekai.vector._base import checked_seeds

# What a Gymnasium sub-env would have, under the name by which the batch holds it.
_OF_THE_BRIDGE = {
    "render_mode": "render_mode",
    "observation_space": "single_observation_space",
    "action_space": "single_action_space",
}
_Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]
_MODES = (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP)


def checked_mode(mode: Any) -> AutoresetMode:
    """The autoreset mode that `mode` is, or whose value it is."""
    for known in _MODES:
        if mode in (known, known.value):
            return known
    raise ValueError(
        "autoreset_mode must be AutoresetMode.NEXT_STEP ('NextStep') or AutoresetMode.SAME_STEP "
        f"('SameStep'), got {mode!r:.80}"
    )


class GymnasiumVectorEnv(Bridge, VectorEnv[Any, Any, Any]):
    """`sekai_env` under Gymnasium's vector API.

    `sekai_env` restarts a sub-env in the step that ends its episode. Under NEXT_STEP that start is held
    back, and the sub-env is paused for the one step that shows it.
    """

    metadata = GymnasiumEnv.metadata

    def __init__(
        self,
        env: VecEnv,
        *,
        flatten_keys: bool = False,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
    ) -> None:
        self._hold(env, flatten_keys, render_mode)
        self.num_envs, self.autoreset_mode = env.num_envs, checked_mode(autoreset_mode)
        if self.autoreset_mode is AutoresetMode.NEXT_STEP and not env.unwrapped._can_pause:
            raise ValueError(
                f"{type(env.unwrapped).__name__} cannot pause a sub-env, which NEXT_STEP needs; "
                "pass autoreset_mode=AutoresetMode.SAME_STEP"
            )
        self.metadata = {**env.metadata, **self.metadata, "autoreset_mode": self.autoreset_mode}
        self.single_observation_space = self._observations.space
        self.single_action_space = space_to_gymnasium(env.action_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._restarted = np.zeros(self.num_envs, dtype=bool)
        self._first_infos: list[InfoGroup] = []

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start every sub-env. As in Gymnasium, one `seed` gives sub-env `i` the seed `seed + i`."""
        n = self.num_envs
        seed = checked_seeds(seed, n)
        if isinstance(options, Mapping) and "reset_mask" in options:
            options = dict(options)
            if not np.array_equal(options.pop("reset_mask"), np.ones(n)):
                raise ValueError("reset_mask must select every sub-env: there is no partial reset")
        seeds = list(range(seed, seed + n)) if isinstance(seed, int) else seed
        observations, infos = self.sekai_env.reset(seed=seeds, options=options)
        super().reset(seed=seed if isinstance(seed, int) else None)
        self._restarted, self._first_infos = np.zeros(n, dtype=bool), []
        parts = own_infos(infos, np.ones(n, dtype=bool))
        if self._recorder:
            self._recorder.record_batch(as_dicts(parts), observations, True)
        return self._observations.batch(observations), as_masked_arrays(parts, n)

    def step(self, actions: Any) -> _Step:
        same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        result = self.sekai_env.step(actions) if same_step else self._step_unless_restarted(actions)
        if self._takes_arrays_as_they_are and (columns := plain_columns(result.infos)) is not None:
            infos = with_full_masks(columns, self.num_envs)
            observations = self._observations.flat(result.observations)
            return observations, result.rewards, result.terminated, result.truncated, infos
        if same_step:
            observations, infos = result.observations, self._same_step_infos(result)
            if self._recorder:
                self._recorder.record_step(result)
        else:
            observations = before_restart(self.sekai_env.observation_space, result)
            parts = own_infos(result.infos, ~self._restarted) + self._first_infos
            infos = as_masked_arrays(parts, self.num_envs)
            if self._recorder:
                self._recorder.record_batch(as_dicts(parts), observations, self._restarted)
            self._restarted, self._first_infos = result.dones, reset_infos(result.infos, result.dones)
        convert = self._observations.flat if self._takes_arrays_as_they_are else self._observations.batch
        return (
            convert(observations),
            np.array(result.rewards, dtype=np.float64),
            np.array(result.terminated, dtype=bool),
            np.array(result.truncated, dtype=bool),
            infos,
        )

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each sub-env's result of the method `name`, or its value if `name` is not callable."""
        if name == "action_masks":
            return tuple(self.action_masks())
        if name == "render":
            return self.render() or (None,) * self.num_envs
        if name in _OF_THE_BRIDGE:
            return self.get_attr(name)
        return tuple(self.sekai_env.call(name, *args, **kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each sub-env's value of the attribute."""
        if name == "render":  # Gymnasium's own batches call what they get
            return self.call(name)
        if name in _OF_THE_BRIDGE:
            return (getattr(self, _OF_THE_BRIDGE[name]),) * self.num_envs
        return tuple(self.sekai_env.get_attr(name))

    def set_attr(self, name: str, values: object) -> None:
        """Give each sub-env its item of a list or tuple, or give anything else to all."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"values must have {self.num_envs} items, one per sub-env, got {len(values)}")
        self.sekai_env.set_attr(name, list(values))

    def render(self) -> Any:
        """A tuple of uint8 `(H, W, 3)`, one for each sub-env, or None without a `render_mode`."""
        return self._recorder.frames() if self._recorder else None

    def close_extras(self, **kwargs: Any) -> None:
        self.sekai_env.close()

    def _step_unless_restarted(self, actions: Any) -> VecStepResult:
        if not np.count_nonzero(self._restarted):
            return self.sekai_env.step(actions)
        inner = self.sekai_env.unwrapped
        inner._paused = self._restarted
        try:
            result = self.sekai_env.step(actions)
        finally:
            inner._paused = None
        # A reward wrapper may have made something of the paused envs' zeros.
        return result._replace(rewards=np.where(self._restarted, 0.0, result.rewards))

    def _same_step_infos(self, result: VecStepResult) -> dict[str, Any]:
        n, done = self.num_envs, result.dones
        infos = as_masked_arrays(own_infos(result.infos, ~done) + reset_infos(result.infos, done), n)
        if done.any():
            finals = np.full(n, None, dtype=object)
            for i, final in final_observations(result.infos, done).items():
                finals[i] = self._observations.one(final)
            infos["final_obs"], infos["_final_obs"] = finals, done.copy()
            infos["final_info"] = as_masked_arrays(own_infos(result.infos, done), n)
            infos["_final_info"] = done.copy()
        return infos
