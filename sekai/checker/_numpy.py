"""The contracts of single and vector envs."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sekai.checker._probe import Probe
from sekai.core import ResetResult, StepResult, VecResetResult, VecStepResult
from sekai.utils.masking import get_action_mask


class _NumpyProbe(Probe):
    """Samples from a copy of the action space, so that the env's own keeps its seed."""

    action_space_name: str
    result_types: dict[str, type]  # by method

    def reset(self, seed: int | None) -> dict[str, Any]:
        if seed is not None:
            self._actions = copy.deepcopy(getattr(self.env, self.action_space_name))
            self._actions.seed(seed)
        self.finished = False
        return {"observation": self._call("reset", seed=seed)[0]}

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """The result of the env's `method`, with its type, its observation and its info checked."""
        call, wanted = f"{method}()", self.result_types[method]
        with self.report.calling(call):
            result = getattr(self.env, method)(*args, **kwargs)
        found = f"got {type(result).__name__}"
        self.report.require(isinstance(result, wanted), f"{call} must return a {wanted.__name__}", found)
        self._check_shown(call, result)
        return result

    def _check_shown(self, call: str, result: Any) -> None:
        raise NotImplementedError

    def _sample(self) -> Any:
        with self.report.calling("action_mask()"):
            mask = get_action_mask(self.env)
        given = {} if mask is None else {"mask": mask}
        rejects = " rejects the mask from action_mask(): it" if given else ""
        with self.report.calling(f"action_space.sample(){rejects}"):
            action = self._actions.sample(**given)
        if self.options.actions and action not in self._actions:
            self.report.error("a sampled action is not in action_space", f"{action!r}")
        return action


class SingleProbe(_NumpyProbe):
    action_space_name = "action_space"
    result_types = {"reset": ResetResult, "step": StepResult}

    def step(self) -> dict[str, Any]:
        result = self._call("step", self._sample())
        if isinstance(result.reward, numbers.Real) and not isinstance(result.reward, bool):
            self.check_finite("reward", result.reward)
        else:
            self.report.error("reward must be a number", f"got {type(result.reward).__name__}")
        for name in ("terminated", "truncated"):
            flag = getattr(result, name)
            if not isinstance(flag, bool | np.bool_):
                self.report.error(f"{name} must be a bool", f"got {type(flag).__name__}")
        self.finished = result.done
        return {name: value for name, value in result._asdict().items() if name != "info"}

    def _check_shown(self, call: str, result: Any) -> None:
        self.check_observation(f"the observation from {call}", self.env.observation_space, result.observation)
        if not isinstance(result.info, Mapping):
            self.report.error(f"the info from {call} must be a dict", f"got {type(result.info).__name__}")


class VectorProbe(_NumpyProbe):
    action_space_name = "batch_action_space"
    result_types = {"reset": VecResetResult, "step": VecStepResult}

    def step(self) -> dict[str, Any]:
        result, n = self._call("step", self._sample()), self.env.num_envs
        for name, kind in (("rewards", np.floating), ("terminated", np.bool_), ("truncated", np.bool_)):
            array = getattr(result, name)
            fits = isinstance(array, np.ndarray) and array.shape == (n,) and np.issubdtype(array.dtype, kind)
            self.report.require(fits, f"{name} must be a {kind.__name__} array ({n},)", f"got {array!r}")
        self.check_finite("reward", result.rewards)
        if getattr(self.env, "autoreset", True):
            self._check_restarts(result)
        else:
            self.finished = bool(result.dones.all())
        flags = {"terminated": result.terminated, "truncated": result.truncated}
        return {"observation": result.observations, "reward": result.rewards, **flags}

    def _check_shown(self, call: str, result: Any) -> None:
        space, infos, n = self.env.batch_observation_space, result.infos, self.env.num_envs
        self.check_observation(f"the observation from {call}", space, result.observations)
        fits = isinstance(infos, Sequence) and len(infos) == n and isinstance(infos[0], Mapping)
        self.report.require(fits, f"the infos from {call} must be a list of {n} dicts")

    def _check_restarts(self, result: VecStepResult) -> None:
        for index in np.flatnonzero(result.dones).tolist():
            info = result.infos[index]
            for key in ("final_observation", "final_info", "reset_info"):
                if key not in info:
                    self.report.error(f"the info of a finished sub-env lacks {key!r}")
                elif key == "final_observation":
                    self.check_observation(key, self.env.observation_space, info[key])
