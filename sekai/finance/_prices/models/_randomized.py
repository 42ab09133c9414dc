"""A model whose parameters are drawn anew for every path."""

import math
from collections.abc import Callable

import numpy as np

from sekai.finance._prices.models._base import (
    MarketModel,
    Simulation,
    checked_model,
    checked_simulation,
    simulation_size,
    stacked,
)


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
