"""Wrappers that reshape an observation or add to it."""

from collections.abc import Sequence
from typing import Any

import torch

from sekai._layers.observations import Flatten, FrameStack, ShowMask, ShowParameters, TimeAware
from sekai._layers.settings import FrameStackSettings, MaskSettings, ParameterSettings, TimeAwareSettings
from sekai.core._wrapper import step_limit
from sekai.wrappers._layered import LayeredVecWrapper, LayeredWrapper


class FlattenObservation(LayeredWrapper):
    """The observation as one vector, in key order, with integers one-hot."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._use(Flatten(env.observation_space, torch.float64))


class VecFlattenObservation(LayeredVecWrapper):
    """`FlattenObservation` for a vector env."""

    def __init__(self, venv: Any) -> None:
        super().__init__(venv)
        self._use(Flatten(venv.observation_space, torch.float64))


class FrameStackObservation(FrameStackSettings, LayeredWrapper):
    """The episode's last `num_stack` observations, oldest first, on a new leading axis.

    Before there are enough, `padding` repeats the first ("reset") or fills with "zeros". A MaskedBox becomes
    a plain Dict, so normalise inside the stack.
    """

    def __init__(self, env: Any, num_stack: int, *, padding: str = "reset") -> None:
        super().__init__(env)
        self._use(FrameStack(env.observation_space, num_stack, padding))


class VecFrameStackObservation(FrameStackSettings, LayeredVecWrapper):
    """`FrameStackObservation` for a vector env."""

    def __init__(self, venv: Any, num_stack: int, *, padding: str = "reset") -> None:
        super().__init__(venv)
        self._use(FrameStack(venv.observation_space, num_stack, padding, venv.num_envs))


class TimeAwareObservation(TimeAwareSettings, LayeredWrapper):
    """Appends the steps taken to a Box, or adds them under `dict_key`; by default as a share of the limit."""

    def __init__(
        self,
        env: Any,
        max_episode_steps: int | None = None,
        *,
        normalize_time: bool = True,
        dict_key: str = "time",
    ) -> None:
        super().__init__(env)
        limit = step_limit(env, max_episode_steps)
        self._use(TimeAware(env.observation_space, limit, normalize_time, dict_key, torch.float64))


class VecTimeAwareObservation(TimeAwareSettings, LayeredVecWrapper):
    """`TimeAwareObservation` for a vector env."""

    def __init__(
        self,
        venv: Any,
        max_episode_steps: int | None = None,
        *,
        normalize_time: bool = True,
        dict_key: str = "time",
    ) -> None:
        super().__init__(venv)
        if max_episode_steps is None and venv.has_attr("max_episode_steps"):
            max_episode_steps, *others = set(venv.get_attr("max_episode_steps"))
            if others:
                raise ValueError("the sub-envs have different limits; wrap each in TimeAwareObservation")
        self._use(
            TimeAware(venv.observation_space, max_episode_steps, normalize_time, dict_key, torch.float64)
        )


class ActionMaskObservation(MaskSettings, LayeredWrapper):
    """Adds the flat int8 action mask to the observation, under `key`; all ones if nothing is masked.

    An observation that is no Dict, or is a MaskedBox, moves under "observation".
    """

    def __init__(self, env: Any, *, key: str = "action_mask") -> None:
        super().__init__(env)
        self._use(ShowMask(env.observation_space, env.action_space, key))


class VecActionMaskObservation(MaskSettings, LayeredVecWrapper):
    """`ActionMaskObservation` for a vector env."""

    def __init__(self, venv: Any, *, key: str = "action_mask") -> None:
        super().__init__(venv)
        self._use(ShowMask(venv.observation_space, venv.action_space, key))


class ParameterObservation(ParameterSettings, LayeredWrapper):
    """Shows the episode's values of the parameters that are a `Uniform`, `LogUniform` or `PerEnv`.

    They are appended to a Box, or added as one vector under `dict_key`, in the order of `names`. By default
    those are all the keys of `info["parameters"]`.
    """

    def __init__(self, env: Any, names: Sequence[str] | None = None, *, dict_key: str = "parameters") -> None:
        super().__init__(env)
        self._use(ShowParameters(env, names, dict_key))


class VecParameterObservation(ParameterSettings, LayeredVecWrapper):
    """`ParameterObservation` for a vector env."""

    def __init__(
        self, venv: Any, names: Sequence[str] | None = None, *, dict_key: str = "parameters"
    ) -> None:
        super().__init__(venv)
        self._use(ShowParameters(venv, names, dict_key))
