"""The hooks of a `NativeVecEnv` for a market, which a user's subclass of a built-in env may build on."""

from typing import Any

import numpy as np
import torch

from sekai._engine.runner import Runner
from sekai._engine.state import Frame
from sekai._tensors.trees import tree_map
from sekai.vector._native import NativeVecEnv

HOOKS = frozenset({"_reset_envs", "_reset_infos", "_step", "_observe", "_check_options"})


class MarketHooks(NativeVecEnv):
    """`NativeVecEnv` counts the steps and says which rows restart. The engine only does as it is told."""

    _runner: Runner
    _frame: Any = None  # the latest
    _next_seed: Any = None

    def _check_options(self, options: list[dict[str, Any] | None]) -> None:
        self._runner.read_options(options)

    def _seed(self, seed: int | list[int | None] | None) -> None:
        super()._seed(seed)
        self._next_seed = seed

    def _reset_envs(self, indices: np.ndarray, options: list[dict[str, Any] | None]) -> None:
        seed, self._next_seed = self._next_seed, None
        by_row = dict(zip(indices.tolist(), options, strict=True))
        asked = self._runner.read_options([by_row.get(row) for row in range(self.num_envs)])
        mask = torch.from_numpy(np.isin(np.arange(self.num_envs), indices))
        self._frame = self._runner.reset(mask, seed, asked, around=self._frame)

    def _reset_infos(self, indices: np.ndarray) -> dict[str, Any]:
        return tree_map(lambda column: column[indices], self._info(self._frame))

    def _step(self, actions: np.ndarray) -> tuple[Any, Any, Any, dict[str, Any]]:
        runner, held = self._runner, self.frozen if self._paused is None else self.frozen | self._paused
        frame, _ = runner.step((torch.from_numpy(actions),), torch.from_numpy(held) if held.any() else None)
        runner.commit(runner.state._replace(waiting=None))
        self._frame = frame
        return frame.reward, frame.terminated, frame.truncated, self._info(frame)

    def _step_around(self, paused: np.ndarray, actions: Any) -> tuple[Any, Any, Any, dict[str, Any]]:
        stepped = self._step(actions)
        self._begin_host_parts_again(paused)
        return stepped

    def _observe(self) -> Any:
        return self._frame.observation

    def _begin_host_parts_again(self, paused: np.ndarray) -> None:
        """NumPy parts see a step in every row. The `paused` (n,) ones had just begun an episode."""
        for part in self._runner.market._host_parts:
            part.restart(torch.from_numpy(paused))

    def _info(self, frame: Frame) -> dict[str, Any]:
        return self._runner.market._label(frame.info)
