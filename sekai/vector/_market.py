"""The NumPy batch front: the tensor engine on the CPU, in float64, under the vector contract."""

from typing import Any

import numpy as np
import torch

from sekai._engine.backends.replay import as_tensors
from sekai._engine.batch import Batch
from sekai._engine.front import Front, to_numpy
from sekai._engine.world import World
from sekai._tensors.trees import tree_map
from sekai.dynamics import Dynamics
from sekai.vector._native import NativeVecEnv


class DynamicsVecEnv(Front, NativeVecEnv):
    """Any market as a `VecEnv`. A seed gives the same episodes as it does on the tensor front."""

    _fresh_outputs = True

    def __init__(
        self,
        dynamics: Dynamics,
        num_envs: int,
        *,
        autoreset: bool = True,
        max_episode_steps: int | None = None,
    ) -> None:
        world = World(dynamics, num_envs, torch.device("cpu"), torch.float64, shown_dtype=torch.float32)
        self._batch = Batch(world, numpy=True)
        spaces = (dynamics.observation_space, dynamics.action_space)
        super().__init__(num_envs, *spaces, autoreset=autoreset, max_episode_steps=max_episode_steps)
        self._frame: Any = None  # the latest, as arrays
        self._asked_seed: Any = None
        self._asked_options: list[Any] | None = None

    @property
    def dynamics(self) -> Dynamics:
        return self._batch.world.original

    def _check_options(self, options: list[dict[str, Any] | None]) -> None:
        self._asked_options = self._batch.world.opener._read_each(options)

    def _seed(self, seed: int | list[int | None] | None) -> None:
        super()._seed(seed)
        self._asked_seed = seed

    def _reset_envs(self, indices: np.ndarray, options: list[dict[str, Any] | None]) -> None:
        seed, asked = self._asked_seed, self._asked_options
        self._asked_seed = self._asked_options = None
        if len(indices) == self.num_envs:
            frame = self._batch.restart(seed=seed, options=asked)
        else:
            mask = np.zeros(self.num_envs, dtype=bool)
            mask[indices] = True
            frame = self._batch.restart(torch.from_numpy(mask), around=as_tensors(self._frame))
        self._frame = tree_map(torch.Tensor.numpy, frame)

    def _reset_infos(self, indices: np.ndarray) -> dict[str, Any]:
        info = self._frame.info
        if len(indices) < self.num_envs:
            info = tree_map(lambda column: column[indices], info)
        return self.dynamics._label(info)

    def _step(self, actions: np.ndarray) -> tuple[Any, Any, Any, dict[str, Any]]:
        # The time limit can freeze a row that the market has not ended.
        held = self.frozen if self._paused is None else self.frozen | self._paused
        frame, _ = self._batch.step(
            torch.from_numpy(np.asfortranarray(actions)),
            torch.from_numpy(held) if np.count_nonzero(held) else None,
        )
        self._frame = frame if type(frame.reward) is np.ndarray else tree_map(torch.Tensor.numpy, frame)
        _, _, info, reward, terminated, truncated = self._frame
        return reward, terminated, truncated, self.dynamics._label(info)

    def _step_around(self, paused: np.ndarray, actions: Any) -> tuple[Any, Any, Any, dict[str, Any]]:
        stepped = self._step(actions)
        # NumPy parts saw the step in every row. The paused ones have only just begun, so they begin again.
        for part in self._batch.world.dynamics._host_parts:
            part.restart(torch.from_numpy(paused))
        return stepped

    def _observe(self) -> Any:
        return to_numpy(self.observation_space, self._frame.observation)

    def _is_shared(self, name: str) -> bool:
        return super()._is_shared(name) or self._shows(name)

    def _adopt(self, dynamics: Dynamics, changed: str) -> None:
        self._batch.world.adopt(dynamics, changed)
        self._take_spaces(dynamics)

    def _current(self) -> tuple[Any, Any]:
        return self._batch.world.dynamics, self._batch.rows().market
