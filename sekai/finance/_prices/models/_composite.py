"""Models that are made of other models, any of which may only have `simulate`."""

import copy
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sekai._tensors.portable import constant
from sekai._tensors.random import Draws, Noise
from sekai.finance._prices.models._base import (
    MarketModel,
    Simulation,
    TensorModel,
    checked_simulation,
    simulation_size,
    stacked,
    stays_on_device,
)


class Composite(TensorModel):
    """Steps its parts on the device if they all can. If not, `simulate` steps over their recorded paths."""

    def __getattr__(self, name: str) -> Any:
        # Looked up each time, as those of the first part may differ between envs.
        if name == "initial_prices":
            return self._parts()[0].initial_prices  # type: ignore[attr-defined]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _parts(self) -> tuple[MarketModel, ...]:
        raise NotImplementedError

    def _assemble(self, *parts: TensorModel) -> None:
        """Take `parts` as the inner models, and set what follows from them."""
        raise NotImplementedError

    def _assemble_if_steppable(self) -> None:
        steppable = [
            part for part in self._parts() if isinstance(part, TensorModel) and stays_on_device(part)
        ]
        if len(steppable) == len(self._parts()):
            self._assemble(*steppable)

    def _stays_on_device(self) -> bool:
        return type(self).simulate is Composite.simulate and all(map(stays_on_device, self._parts()))

    def simulate(self, rng: np.random.Generator, n_steps: int, *, n_paths: int | None = None) -> Simulation:
        n_steps, paths = simulation_size(self, n_steps, n_paths)
        whole = copy.copy(self)
        whole._assemble(*(_steppable(part, rng, n_steps, paths) for part in self._parts()))
        return TensorModel.simulate(whole, rng, n_steps, n_paths=n_paths)


def _steppable(model: MarketModel, rng: np.random.Generator, n_steps: int, n_paths: int) -> TensorModel:
    if isinstance(model, TensorModel) and stays_on_device(model):
        return model
    return _Replay(stacked([checked_simulation(model, rng, n_steps) for _ in range(n_paths)]))


class _Replay(TensorModel):
    """Plays back P simulated paths on the host. Its memory is the row number."""

    step_draws = Draws()

    def __init__(self, paths: Simulation) -> None:
        # An asset's price stands still while it is not listed.
        prices = np.stack([pd.DataFrame(path).ffill().bfill().fillna(1.0) for path in paths.prices])
        self.initial_prices = constant(prices[:, 0])  # [P, A]
        self._moves = constant(np.diff(np.log(prices), axis=1))
        self._listed = constant(paths.mask).double()
        self._state = {key: constant(rows) for key, rows in paths.state.items()}
        self.lists_assets = not self._listed.all()

    def start(self, noise: Noise) -> Tensor:
        return torch.tensor(0, device="cpu")

    def step(self, memory: Tensor, log_prices: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        return memory + 1, self._moves[:, memory]

    def listed(self, memory: Tensor) -> Tensor | None:
        return self._listed[:, memory] if self.lists_assets else None

    def latent(self, memory: Tensor) -> dict[str, Tensor]:
        return {key: rows[:, memory] for key, rows in self._state.items()}
