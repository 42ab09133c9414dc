"""Market models: what any of them offers, and the kind that steps in torch."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai.utils import _checks as check
from sekai.utils._portable import Portable, constant
from sekai.utils._random import Draws, Noise, generator_noise

MAX_ASSETS = 10_000
# Up to here a sum over columns beats a matrix product, and fuses with its neighbours when compiled.
_FEW_ASSETS = 16


class Simulation(NamedTuple):
    """Simulated rows, with a leading axis of paths if several were asked for."""

    prices: np.ndarray  # (n_steps + 1, n_assets)
    mask: np.ndarray | None = None  # as prices; True where listed. None means always.
    state: Mapping[str, np.ndarray] = MappingProxyType({})  # each (n_steps + 1, ...)


class MarketModel:
    """A source of price paths."""

    n_assets: int
    dt: float  # years a step

    def simulate(self, rng: np.random.Generator, n_steps: int, *, n_paths: int | None = None) -> Simulation:
        """Simulate `n_steps` steps from the initial prices, on draws from `rng`."""
        raise NotImplementedError


class TensorModel(MarketModel, Portable):
    """A model that steps in torch, on the device of its env."""

    step_draws: Draws
    largest_move = math.inf  # a bound on the size of one log return, if there is one
    _s0: Tensor  # [n_assets]

    def step(self, noise: Noise) -> Tensor:
        """Log returns [..., n_assets] from noise [..., count]."""
        raise NotImplementedError

    def simulate(self, rng: np.random.Generator, n_steps: int, *, n_paths: int | None = None) -> Simulation:
        n_steps = check.count("n_steps", n_steps, at_least=0)
        paths = 1 if n_paths is None else check.count("n_paths", n_paths)
        check.elements("n_paths x n_steps x n_assets", paths, n_steps, self.n_assets)
        moves = self.step(generator_noise(rng, self.step_draws, paths, n_steps))
        climb = torch.cat([moves.new_zeros(paths, 1, self.n_assets), moves.cumsum(1)], 1)
        prices = (self._s0 * climb.exp()).numpy()
        return Simulation(prices[0] if n_paths is None else prices)


def asset_count(n_assets: int | None, corr: Any, **parameters: np.ndarray) -> int:
    """The number of assets that `n_assets`, a correlation matrix and per-asset parameters agree on."""
    sizes = {name: len(value) for name, value in parameters.items() if value.ndim}
    if np.ndim(corr) == 2:
        sizes["corr"] = len(corr)
    if n_assets is not None:
        sizes["n_assets"] = check.count("n_assets", n_assets)
    if len(set(sizes.values())) > 1:
        found = ", ".join(f"{name} gives {size}" for name, size in sizes.items())
        raise ValueError(f"the parameters disagree on the number of assets: {found}")
    return check.count("n_assets", next(iter(sizes.values()), 1), at_most=MAX_ASSETS)


def per_asset(values: np.ndarray | float, n_assets: int) -> Tensor:
    """A constant [n_assets] from one number or one for each."""
    return constant(np.broadcast_to(values, n_assets))


class Correlator(Portable):
    """Turns independent normals [..., A] into correlated ones."""

    def __init__(self, corr: Any, n_assets: int) -> None:
        self.factor = None if corr is None else constant(_factor(corr, n_assets))

    def __call__(self, normals: Tensor) -> Tensor:
        if self.factor is None:
            return normals
        if len(self.factor) > _FEW_ASSETS:
            return normals @ self.factor.T
        total = normals[..., :1] * self.factor[:, 0]
        for column in range(1, len(self.factor)):
            total = total + normals[..., column : column + 1] * self.factor[:, column]
        return total

    def gain(self) -> np.ndarray | float:
        """How many times the largest input each output can be."""
        return 1.0 if self.factor is None else self.factor.abs().sum(1).numpy()


def _factor(corr: Any, n_assets: int) -> np.ndarray:
    """A matrix whose product with its transpose is `corr`: Cholesky's wherever that exists."""
    matrix = check.reals("corr", corr, at_least=-1 - 1e-6, at_most=1 + 1e-6, max_ndim=2)
    if matrix.ndim == 0:
        matrix = np.where(np.eye(n_assets, dtype=bool), 1.0, matrix)
    if matrix.shape != (n_assets, n_assets):
        raise ValueError(
            f"corr must be a number or a {n_assets} x {n_assets} matrix, got shape {matrix.shape}"
        )
    if not (np.allclose(matrix, matrix.T, atol=1e-6) and np.allclose(matrix.diagonal(), 1)):
        raise ValueError("corr must be symmetric, with ones on its diagonal")
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(matrix)
    if values[0] < -1e-8:
        raise ValueError(f"corr must be positive semi-definite; its smallest eigenvalue is {values[0]:.3g}")
    return vectors * np.sqrt(values.clip(min=0))
