"""Markets that only repeat what a NumPy env returned, so that layers can run over any such env."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._tensors.trees import Tree, tree_map
from sekai.dynamics import Dynamics, Noise, Opener, Outcome, Restart
from sekai.spaces._parts import map_space


class Shown(NamedTuple):
    """What N envs last returned."""

    observation: Tree
    mask: Any
    info: dict[str, Any]


class Mirror(NamedTuple):
    """The tensor side of N envs."""

    elapsed: Tensor
    shown: Shown


class Mirroring(Dynamics):
    """Starts from a `Shown`, and shows the one in its state."""

    def start(self, noise: Noise, opening: Shown) -> Mirror:
        return Mirror(noise.normals.new_zeros(noise.normals.shape[0], dtype=torch.int64), opening)

    def observe(self, state: Mirror) -> Tree:
        return state.shown.observation

    def mask(self, state: Mirror) -> Tensor | None:
        return state.shown.mask

    def info(self, state: Mirror, details: None) -> dict[str, Any]:
        return state.shown.info


class Given(Opener):
    """Opens episodes with the rows of `shown`."""

    def __init__(self, shown: Any = None) -> None:
        self.shown = shown

    def open(self, restart: Restart) -> Shown:
        return tree_map(lambda leaf: leaf[restart.rows.cpu()], self.shown)


@dataclasses.dataclass(frozen=True, eq=False)
class Relay(Mirroring):
    """Its action is the result of the wrapped env's step: (shown, reward, terminated, truncated)."""

    pure = True
    observation_space = None  # type: ignore[assignment]

    def step(self, state: Mirror, action: Any, noise: Noise) -> tuple[Mirror, Outcome]:
        return Mirror(state.elapsed + 1, action[0]), Outcome(*action[1:])

    def _is_over(self, outcome: Outcome) -> Tensor:
        return torch.zeros_like(outcome.terminated)  # that is for the wrapped env to say

    def check_batch(self, num_envs: int) -> None:
        """The wrapped batch exists already."""

    def opener(self, num_envs: int | None, device: torch.device) -> Opener:
        return Given()


def working_dtype(space: gym.Space) -> type:
    """The dtype in which layers see an array of `space`."""
    if isinstance(space, gym.MultiBinary):
        return np.bool_
    return np.float64 if np.dtype(space.dtype).kind == "f" else np.int64


def as_tensors(space: gym.Space, observations: Any, rows: int) -> Tree:
    """New tensors [rows, ...] from a batch of observations, or from one."""

    def converted(part: Any, values: Any) -> Tensor:
        return torch.from_numpy(np.array(values, working_dtype(part), order="C").reshape(rows, *part.shape))

    return map_space(converted, space, observations)
