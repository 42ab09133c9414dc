"""The contracts of single and vector envs."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sekai.checker._probe import NumpyProbe, Report
from sekai.core import ResetResult, StepResult, VecResetResult, VecStepResult


class SingleProbe(NumpyProbe):
    def reset(self, seed: int | None) -> dict[str, Any]:
        self.seed_actions(self.env.action_space, seed)
        with self.report.calling("reset()"):
            result = self.env.reset(seed=seed)
        _require_type(self.report, "reset()", result, ResetResult)
        self._check_shown("reset()", result)
        self.finished = False
        return {"observation": result.observation}

    def step(self) -> dict[str, Any]:
        action = self.sample()
        with self.report.calling("step()"):
            result = self.env.step(action)
        _require_type(self.report, "step()", result, StepResult)
        self._check_shown("step()", result)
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


class VectorProbe(NumpyProbe):
    def reset(self, seed: int | None) -> dict[str, Any]:
        self.seed_actions(self.env.batch_action_space, seed)
        with self.report.calling("reset()"):
            result = self.env.reset(seed=seed)
        _require_type(self.report, "reset()", result, VecResetResult)
        self._check_shown("reset()", result)
        self.finished = False
        return {"observation": result.observations}

    def step(self) -> dict[str, Any]:
        actions, n = self.sample(), self.env.num_envs
        with self.report.calling("step()"):
            result = self.env.step(actions)
        _require_type(self.report, "step()", result, VecStepResult)
        self._check_shown("step()", result)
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


def _require_type(report: Report, call: str, result: Any, wanted: type) -> None:
    found = f"got {type(result).__name__}"
    report.require(isinstance(result, wanted), f"{call} must return a {wanted.__name__}", found)
