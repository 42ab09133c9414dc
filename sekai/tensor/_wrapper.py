"""The base classes of tensor wrappers. Each adds a layer to its env's step.

A subclass whose hook reads no outside state says `pure = True`, which lets the env take every fast path.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sekai._engine.actions import Actions
from sekai._engine.layer import Layer
from sekai._engine.state import Frame
from sekai._tensors.portable import DeclaresPurity
from sekai._tensors.trees import Tree, first_leaf
from sekai.core._kinds import require_kind
from sekai.core._wrapper import WrapsEnv
from sekai.tensor import _statistics
from sekai.tensor._env import TensorEnv
from sekai.utils.masking import action_mask_space


class TensorWrapper(WrapsEnv, TensorEnv):
    """A tensor env around `env`, whose state it shares: from now on, reset and step only the wrapper.

    It passes on the spaces, `spec` and `metadata`. Reach anything else with `get_attr` or `unwrapped`.
    """

    env: TensorEnv

    def __init__(self, env: TensorEnv) -> None:
        require_kind(self, env, "tensor")
        self.env = env
        super().__init__(copy.copy(env._runner), env.autoreset)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # An outer wrapper runs this one's layer and never calls its methods.
        if overridden := [name for name in ("step", "reset", "action_mask") if name in vars(cls)]:
            raise TypeError(
                f"{cls.__name__} overrides {overridden[0]}, which would not join the env's graph; subclass "
                "StepWrapper, or another of the base classes in sekai.tensor, instead"
            )

    def sync(self, group: "torch.distributed.ProcessGroup | None" = None) -> None:
        """Merge, over the ranks of `group`, what each normaliser in this stack saw since the last sync.

        Every rank must call it. It is one collective, and does nothing without a process group.
        """
        _statistics.sync(self._runner.layers, group)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the env and its wrappers, without the price history."""
        snapshot = {**super().state_dict(), **_statistics.saved_baselines(self._runner.layers)}
        inner = TensorWrapper._statistics_inwards(self)
        return snapshot | {"inner_statistics": inner} if inner else snapshot

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a snapshot of an env with the same parameters, on any device."""
        with _statistics.loading_baselines(self._runner.layers, state):
            super().load_state_dict(state)

    def _statistics_inwards(self) -> list[dict[str, Any]]:
        """The `statistics()` of each normaliser from this wrapper inwards."""
        return self.env._statistics_inwards() if isinstance(self.env, TensorWrapper) else []

    def _idle_action(self, actions: Actions) -> Tensor:
        if self.action_space is self.env.action_space:
            return self.env._idle_action(actions)
        return super()._idle_action(actions)

    def _add(self, layer: Layer) -> None:
        self._layer, self._runner = layer, self._runner.under(layer)
        if layer.space is not None:
            self.observation_space = layer.space


class Hook(Layer):
    """Calls a method of a user's wrapper."""

    def __init__(self, wrapper: Any) -> None:
        kind = type(wrapper)
        self._wrapper, self.name = wrapper, vars(kind).get("_stored_name", kind.__name__)

    @property
    def pure(self) -> bool:  # type: ignore[override]
        return self._wrapper.pure

    def _is_built_in(self) -> bool:
        return False

    def _call(self, hook: str, *arguments: Tree) -> Tree:
        """The hook's result. Meanwhile the env's state cannot be read, as it would be stale."""
        method, common = getattr(self._wrapper, hook), self._wrapper._runner.common
        if torch.compiler.is_dynamo_compiling() or (hook == "action" and not self.pure):
            return method(*arguments)
        try:  # unlike `finally`, this clears the name wherever a Ctrl-C strikes
            common.running_hook = f"{self.name}.{hook}"
            result = method(*arguments)
            common.running_hook = None
            return result
        except BaseException:
            common.running_hook = None
            raise


class _ObservationHook(Hook):
    def view(self, own: None, shared: None, frame: Frame) -> Frame:
        return frame._replace(observation=self._call("observation", frame.observation))


class _ActionHook(Hook):
    def action(self, action: Tensor) -> Tensor:
        return self._call("action", action)

    def view(self, own: None, shared: None, frame: Frame) -> Frame:
        return frame._replace(mask=None) if self.changes_mask else frame


class _RewardHook(Hook):
    reads_reward = True

    def step(self, own: None, shared: None, frame: Frame, counted: Tensor) -> tuple[None, None, Frame]:
        return None, None, frame._replace(reward=self._call("reward", frame.reward))


class _MaskHook(Hook):
    changes_mask = True

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        self._width = action_mask_space(wrapper.action_space).shape[0]

    def view(self, own: None, shared: None, frame: Frame) -> Frame:
        inner = mask_of(frame, self._width)
        allowed = self._call("allowed", frame.observation)
        if not isinstance(allowed, Tensor) or allowed.shape not in (inner.shape, inner.shape[1:]):
            raise ValueError(
                f"{self.name}.allowed must return a tensor [N, {self._width}] or [{self._width}]"
            )
        return frame._replace(mask=inner & (allowed != 0))


class TensorObservationWrapper(DeclaresPurity, TensorWrapper, ABC):
    """Passes every observation through `observation`. Set `observation_space` if that changes it."""

    def __init__(self, env: TensorEnv) -> None:
        super().__init__(env)
        self._add(_ObservationHook(self))

    @abstractmethod
    def observation(self, obs: Tree) -> Tree:
        """A pure function of a tensor [N, ...], or of a dict of them, for any number of envs."""


class MapsTensorActions(TensorWrapper):
    """A wrapper that may take other actions, and drops the mask if that no longer fits them."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "action_space":
            inner = self.env.action_space
            fits = isinstance(value, type(inner)) and action_mask_space(value) == action_mask_space(inner)
            self._layer.changes_mask = not fits


class TensorActionWrapper(DeclaresPurity, MapsTensorActions, ABC):
    """Passes every action through `action`. Set `action_space` if that changes it.

    The env's mask is dropped if the new space is of another kind or size.
    """

    def __init__(self, env: TensorEnv) -> None:
        super().__init__(env)
        self._add(_ActionHook(self))

    @abstractmethod
    def action(self, action: Tensor) -> Tensor:
        """The wrapped env's actions [N, ...], which must be valid, as a pure function of the agent's."""


class TensorRewardWrapper(DeclaresPurity, TensorWrapper, ABC):
    """Passes every reward through `reward`."""

    def __init__(self, env: TensorEnv) -> None:
        super().__init__(env)
        self._add(_RewardHook(self))

    @abstractmethod
    def reward(self, reward: Tensor) -> Tensor:
        """A pure function of the rewards [N]."""


class TensorMaskWrapper(DeclaresPurity, TensorWrapper, ABC):
    """Forbids the actions that `allowed` does not allow, on top of those that the env forbids."""

    def __init__(self, env: TensorEnv) -> None:
        super().__init__(env)
        self._add(_MaskHook(self))

    @abstractmethod
    def allowed(self, obs: Tree) -> Tensor:
        """A flat bool mask [N, k], or one [k] for all envs, as a pure function of their observations."""


def mask_of(frame: Frame, width: int) -> Tensor:
    """[N, width] bool: the frame's mask, spelled out even when nothing is masked."""
    if frame.mask is not None:
        return frame.mask
    like = first_leaf(frame.observation)
    return like.new_ones((like.shape[0], width), dtype=torch.bool)
