"""Running a layer of torch operations over a NumPy env, single or vector."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._engine.batch import Slot
from sekai._engine.stack import Frame, Layer
from sekai._tensors.trees import put_rows, select_rows, tree_map
from sekai.core import ResetResult, StepResult, VecResetResult, VecStepResult, Wrapper
from sekai.errors import ResetRequired
from sekai.utils.masking import flatten_action_mask, get_action_mask
from sekai.vector import VecWrapper
from sekai.vector._base import Options, Seeds
from sekai.wrappers._arrays import Converter

CPU = torch.device("cpu")


class _Layered:
    """What the single and the vector form share."""

    observation_space: Any
    action_space: Any

    def _use(self, layer: Layer | Slot) -> None:
        self._slot = layer if isinstance(layer, Slot) else Slot(layer)
        if self._slot.layer.space is not None:
            self.observation_space = self._slot.layer.space

    def _begin(self, frame: Frame, n: int) -> tuple[Any, Frame]:
        """The layer's state and frame for `n` new episodes."""
        slot = self._slot
        own, slot.pooled, frame = slot.layer.start(
            slot.pooled, frame, torch.ones(n, dtype=torch.bool, device=CPU)
        )
        return own, slot.layer.view(own, slot.pooled, frame)

    def _advance(self, frame: Frame, live: np.ndarray) -> Frame:
        slot, counted = self._slot, torch.from_numpy(live)
        own, slot.pooled, frame = slot.layer.step(slot.own, slot.pooled, frame, counted)
        slot.own = own if live.all() else select_rows(counted, own, slot.own)
        return slot.layer.view(slot.own, slot.pooled, frame)

    def _require_started(self) -> None:
        if not self._slot.started:
            raise ResetRequired

    def _flat_mask(self, env: Any, n: int) -> Tensor | None:
        mask = get_action_mask(env) if self._slot.layer.reads_mask else None
        if mask is None:
            return None
        return torch.from_numpy(flatten_action_mask(self.action_space, mask).reshape(n, -1) != 0)


class LayeredWrapper(_Layered, Wrapper):
    """A single env under a layer, as a batch of one."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        observation, info = self.env.reset(seed=seed, options=options)
        convert = Converter()
        self._slot.own, frame = self._begin(self._frame(convert, observation), 1)
        self._slot.started = True
        return ResetResult(self._shown(convert, frame, observation), info)

    def step(self, action: Any) -> StepResult:
        self._require_started()
        observation, reward, terminated, truncated, info = self.env.step(action)
        convert, before = Converter(), torch.from_numpy(np.array([reward], dtype=np.float64))
        frame = self._advance(self._frame(convert, observation)._replace(reward=before), np.ones(1, bool))
        reward = reward if frame.reward is before else frame.reward.item()
        return StepResult(self._shown(convert, frame, observation), reward, terminated, truncated, info)

    def _frame(self, convert: Converter, observation: Any) -> Frame:
        seen = (
            None
            if self._slot.layer.space is None
            else convert.rows(self.env.observation_space, [observation])
        )
        return Frame(seen, self._flat_mask(self.env, 1), None)

    def _shown(self, convert: Converter, frame: Frame, inner: Any) -> Any:
        return (
            inner
            if frame.observation is None
            else convert.arrays(self.observation_space, frame.observation, 0)
        )


class LayeredVecWrapper(_Layered, VecWrapper):
    """A vector env under a layer. A finished row takes a step to its final observation, and then starts."""

    def reset(self, *, seed: Seeds = None, options: Options = None) -> VecResetResult:
        observations, infos = self.venv.reset(seed=seed, options=options)
        convert, slot = Converter(), self._slot
        slot.own, frame = self._begin(self._frame(convert, observations), self.num_envs)
        slot.started, self._resting = True, np.zeros(self.num_envs, dtype=bool)
        return VecResetResult(self._shown(convert, frame.observation, observations), infos)

    def step(self, actions: Any) -> VecStepResult:
        self._require_started()
        result, convert, slot = self.venv.step(actions), Converter(), self._slot
        live, done = live_rows(self, self._resting), result.dones
        restarted = [
            row for row in np.flatnonzero(done & live).tolist() if "final_observation" in result.infos[row]
        ]
        self._resting = done.copy()
        self._resting[restarted] = False

        current = self._frame(convert, result.observations)
        final = self._final_frame(convert, current, restarted, result.infos) if restarted else current
        frame = self._advance(
            final._replace(reward=torch.from_numpy(np.array(result.rewards, np.float64))), live
        )
        seen = frame.observation
        if not live.all():
            seen = select_rows(torch.from_numpy(live), seen, self._repeated(convert, seen))
        if restarted:
            rows = torch.tensor(restarted, device=CPU)
            own, first = self._begin(tree_map(lambda leaf: leaf[rows], current), len(rows))
            for row in restarted if seen is not None else ():
                result.infos[row]["final_observation"] = convert.arrays(self.observation_space, seen, row)
            slot.own, seen = put_rows(rows, (own, first.observation), (slot.own, seen))
        observations = self._shown(convert, seen, result.observations)
        return result._replace(observations=observations, rewards=frame.reward.numpy())

    def _frame(self, convert: Converter, observations: Any) -> Frame:
        seen = (
            None
            if self._slot.layer.space is None
            else convert.batch(self.venv.observation_space, observations)
        )
        return Frame(seen, self._flat_mask(self.venv, self.num_envs), None)

    def _final_frame(self, convert: Converter, current: Frame, rows: list[int], infos: Any) -> Frame:
        """`current` as it was before `rows` restarted."""
        observation, mask, index = current.observation, current.mask, torch.tensor(rows, device=CPU)
        if observation is not None:
            finals = convert.rows(
                self.venv.observation_space, [infos[row]["final_observation"] for row in rows]
            )
            observation = put_rows(index, finals, observation)
        if mask is not None and not self._wrapper_masks() and (masks := self.unwrapped._final_masks):
            flat = np.stack([flatten_action_mask(self.action_space, masks[row]) != 0 for row in rows])
            mask = put_rows(index, torch.from_numpy(flat), mask)
        return Frame(observation, mask, None)

    def _wrapper_masks(self) -> bool:
        """Whether the mask is a vector wrapper's, which cannot be asked about a moment that has passed."""
        venv = self.venv
        while isinstance(venv, VecWrapper) and not hasattr(type(venv), "action_mask"):
            venv = venv.venv
        return isinstance(venv, VecWrapper)

    def _repeated(self, convert: Converter, seen: Any) -> Any:
        """What rows that did not move show: what they showed last, although statistics have changed since."""
        return seen if convert.objects else self._last

    def _shown(self, convert: Converter, seen: Any, inner: Any) -> Any:
        self._last = seen
        return inner if seen is None else convert.arrays(self.observation_space, seen)


def live_rows(venv: VecWrapper, resting: np.ndarray) -> np.ndarray:
    """Bool (n,): the sub-envs that moved in this step, being neither `resting` after their end nor paused."""
    paused = getattr(venv.unwrapped, "_paused", None)
    return ~resting if paused is None else ~(resting | paused)
