"""Models that are made of other models, any of which may only have `simulate`."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sekai._tensors.portable import constant
from sekai._tensors.random import Draws, Noise, as_fractions
from sekai.finance._prices.models._base import (
    MarketModel,
    Simulation,
    TensorModel,
    checked_model,
    checked_simulation,
    simulation_size,
    stacked,
    stays_on_device,
    takes_integers,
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
        steppable = list(filter(stays_on_device, self._parts()))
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
    if stays_on_device(model):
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


class Randomized(MarketModel):
    """Simulates each path from a fresh `factory(rng)`, on the host.

    The factory is called once here, on a generator of its own, to learn `n_assets`, `dt` and the state.
    Every later model must have the same.
    """

    def __init__(self, factory: Callable[[np.random.Generator], MarketModel]) -> None:
        if not callable(factory):
            raise ValueError(f"factory must be a function from a generator to a model, got {factory!r:.80}")
        self.factory = factory
        probe = checked_model("factory's result", factory(np.random.default_rng(0)))
        self.n_assets, self.dt = int(probe.n_assets), float(probe.dt)
        self._state_spec, self._assets = dict(probe.state_spec()), probe._assets

    def state_spec(self) -> dict[str, tuple[int, ...]]:
        return dict(self._state_spec)

    def simulate(self, rng: np.random.Generator, n_steps: int, *, n_paths: int | None = None) -> Simulation:
        n_steps, count = simulation_size(self, n_steps, n_paths)
        paths, masked = [], False
        for _ in range(count):
            model = self._draw(rng)
            paths.append(checked_simulation(model, rng, n_steps))
            masked = masked or getattr(model, "lists_assets", False) or not np.all(paths[-1].mask)
        whole = paths[0] if n_paths is None else stacked(paths)
        return whole if masked else whole._replace(mask=None)

    def _draw(self, rng: np.random.Generator) -> MarketModel:
        model = checked_model("factory's result", self.factory(rng))
        for name, first, now, same in (
            ("n_assets", self.n_assets, model.n_assets, model.n_assets == self.n_assets),
            ("dt", self.dt, model.dt, math.isclose(model.dt, self.dt)),
            ("state_spec", self._state_spec, model.state_spec(), model.state_spec() == self._state_spec),
        ):
            if not same:
                raise ValueError(f"factory must return models with the same {name}, got {first} and {now}")
        return model


def noise_for(noise: Noise, model: TensorModel, draws: Draws, *, skip: int) -> Noise:
    """The noise for the `draws` of an inner model, whose uniforms come after the first `skip`."""
    normals = noise.normals if noise.normals.shape[1] == draws.normals else noise.normals[:, : draws.normals]
    uniforms = noise.uniforms[:, skip : skip + draws.uniforms]
    return Noise(uniforms if takes_integers(model) else as_fractions(uniforms, normals.dtype), normals)
