"""The tensor wrapper for what needs memory, or more of the step than one entry."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._engine.layer import MARKET_INFO
from sekai._engine.state import Frame
from sekai._tensors.portable import DeclaresPurity
from sekai._tensors.trees import Tree, named_leaves
from sekai.tensor._env import TensorEnv
from sekai.tensor._wrapper import Hook, MapsTensorActions


class Step(NamedTuple):
    """What the env inside a `StepWrapper` showed and paid; each entry has the envs on its first axis."""

    observation: Tree
    mask: Tensor | None  # None if no action is ever forbidden
    info: dict[str, Any]  # even in an env with info=False
    reward: Tensor
    terminated: Tensor
    truncated: Tensor


class StepWrapper(DeclaresPurity, MapsTensorActions):
    """A wrapper with memory. Every hook is optional, and is a pure function for any number of envs.

    The memory is a tensor [N, ...], or tuples and dicts of them. It restarts with its env, and is part of
    snapshots. Set `observation_space` or `action_space` if a hook changes it.
    """

    def __init__(self, env: TensorEnv) -> None:
        super().__init__(env)
        self._add(_StepHook(self))

    def start(self, step: Step) -> Tree:
        """The memory of new episodes. `step.reward` is 0, and its flags are False."""
        return None

    def action(self, memory: Tree, action: Tensor) -> Tensor:
        """The action for the env inside."""
        return action

    def transition(self, memory: Tree, step: Step) -> tuple[Tree, Step]:
        """The next memory, and `step` with any new reward, flags or entries of the info."""
        return memory, step

    def observation(self, memory: Tree, observation: Tree) -> Tree:
        """What the policy sees."""
        return observation


class _StepHook(Hook):
    reads_info = reads_reward = ends_early = True

    def action_with(self, own: Tree, action: Tensor) -> Tensor:
        return self._call("action", own, action)

    def start(self, shared: None, frame: Frame, counted: Tensor) -> tuple[Tree, None, Frame]:
        never = torch.zeros_like(counted)
        step = Step(
            frame.observation, frame.mask, _whole_info(frame), never.to(self._wrapper.dtype), never, never
        )
        return self._checked("start", self._call("start", step), counted), None, frame

    def step(self, own: Tree, shared: None, frame: Frame, counted: Tensor) -> tuple[Tree, None, Frame]:
        info = _whole_info(frame)
        given = Step(
            frame.observation, frame.mask, dict(info), frame.reward, frame.terminated, frame.truncated
        )
        result = self._call("transition", own, given)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Step)):
            raise ValueError(f"{self.name}.transition must return (memory, step), got {result!r:.80}")
        memory, step = result
        self._check_transition(given, step, own, memory)
        added = {key: value for key, value in step.info.items() if value is not info.get(key)}
        self._checked("transition", added, counted)
        # The env inside cannot go on once it has ended, so a wrapper can only change how it ended.
        is_cleared = ~(step.terminated | step.truncated)
        terminated = step.terminated | (frame.terminated & is_cleared)
        truncated = step.truncated | (frame.truncated & is_cleared)
        frame = frame._replace(
            info=frame.info | added,
            reward=step.reward.to(frame.reward.dtype),
            terminated=terminated,
            truncated=truncated & ~terminated,
        )
        return self._checked("transition", memory, counted), None, frame

    def view(self, own: Tree, shared: None, frame: Frame) -> Frame:
        observation = self._call("observation", own, frame.observation)
        return frame._replace(observation=observation, mask=None if self.changes_mask else frame.mask)

    def _checked(self, hook: str, tree: Tree, envs: Tensor) -> Tree:
        for _, leaf in named_leaves(tree):
            if not isinstance(leaf, Tensor) or leaf.shape[:1] != envs.shape:
                raise ValueError(
                    f"{self.name}.{hook} must give tensors [N, ...] for N envs, got {leaf!r:.80}"
                )
        return tree

    def _check_transition(self, given: Step, step: Step, before: Tree, after: Tree) -> None:
        if step.observation is not given.observation or step.mask is not given.mask:
            raise ValueError(
                f"{self.name}.transition cannot replace the observation or the mask; use the hook "
                "observation, or a MaskWrapper"
            )
        for name in ("reward", "terminated", "truncated"):
            value, is_flag = getattr(step, name), name != "reward"
            fits = isinstance(value, Tensor) and value.shape == given.reward.shape
            if not fits or (is_flag and value.dtype != torch.bool):
                raise ValueError(
                    f"{self.name}.transition must give {name} as a {'bool ' * is_flag}tensor [N]"
                )
        if _outline(after) != _outline(before):
            raise ValueError(
                f"{self.name}.transition must return memory of the shapes and dtypes that start gave, "
                f"{_outline(before)}, got {_outline(after)}"
            )


def _whole_info(frame: Frame) -> dict[str, Any]:
    info = dict(frame.info)
    return info.pop(MARKET_INFO, {}) | info


def _outline(memory: Tree) -> dict[str, Any]:
    return {
        path: (getattr(x, "dtype", None), [*getattr(x, "shape", ())][1:]) for path, x in named_leaves(memory)
    }
