"""Geometric Brownian motion, and the helpers for making up prices with it."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from sekai._parameters.fields import parameter
from sekai._tensors.random import LARGEST_NORMAL, Noise
from sekai.finance._data._market_data import MarketData
from sekai.finance._labels import unlabelled
from sekai.finance._prices.models._base import MAX_ASSETS, PerAsset
from sekai.finance._prices.models._correlation import CorrelatedModel
from sekai.utils import _checks as check


@dataclass(eq=False, repr=False)
class GBM(CorrelatedModel):
    """Exact log-normal steps. `mu` and `sigma` are annual; they and `s0` are one number or one an asset."""

    mu: PerAsset = parameter(0.0, check.moderate)
    sigma: PerAsset = parameter(0.2, check.moderate, at_least=0)

    pure = True
    memoryless = True
    _drift: ClassVar[Tensor]  # of the log price, in one step
    _scale: ClassVar[Tensor]

    def _prepare(self) -> None:
        super()._prepare()
        reach = self._scale.numpy() * LARGEST_NORMAL * self._correlate.gain()
        self.largest_move = float(np.max(self._drift.abs().numpy() + reach))

    def _step_constants(self, mu: Tensor, sigma: Tensor, dt: Tensor) -> dict[str, Tensor]:
        return {"_drift": (mu - sigma**2 / 2) * dt, "_scale": sigma * dt.sqrt()}

    @classmethod
    def fit(cls, data: MarketData | ArrayLike, *, dt: float | None = None) -> Self:
        """The model with the mean and covariance of the data's log returns, starting at its last prices.

        `data` is a MarketData, or prices that make one. `dt` is the years between its rows: by default what
        its dates give, or 1/252 without dates.
        """
        from sekai.finance._prices.models.fitting._closed_forms import gbm_arguments  # slow to import

        return cls(**gbm_arguments(data, dt))

    def step(self, memory: None, log_prices: Tensor, noise: Noise) -> tuple[None, Tensor]:
        return None, self._drift + self._scale * self._correlate(noise.normals)


def simulate_gbm(
    rng: np.random.Generator,
    n_steps: int,
    *,
    s0: ArrayLike = 100.0,
    mu: ArrayLike = 0.0,
    sigma: ArrayLike = 0.2,
    dt: float = 1 / 252,
    corr: ArrayLike | None = None,
) -> np.ndarray:
    """Prices from `s0` on: (n_steps + 1,) if every parameter is one number, else (n_steps + 1, n)."""
    prices = GBM(mu, sigma, s0=s0, corr=corr, dt=dt).simulate(rng, n_steps).prices
    return prices if any(np.ndim(unlabelled(one)) for one in (s0, mu, sigma, corr)) else prices[:, 0]


def random_correlation(rng: np.random.Generator, n: int, strength: float = 0.5) -> np.ndarray:
    """A random (n, n) correlation matrix. `strength`, 0 to 1, is the common factors' share of variance."""
    check.generator(rng)
    n = check.count("n", n, at_most=MAX_ASSETS)
    strength = check.real("strength", strength, at_least=0, at_most=1)
    # The first factor is the market, on which assets tend to load alike.
    loadings = rng.standard_normal((n, 3)) + [1.5, 0.0, 0.0]
    loadings /= np.linalg.norm(loadings, axis=1, keepdims=True)
    return np.where(np.eye(n, dtype=bool), 1.0, strength * (loadings @ loadings.T))


def sample_window(rng: np.random.Generator, prices: ArrayLike, length: int) -> np.ndarray:
    """A copy of `length` consecutive rows of `prices`, each possible window being equally likely."""
    check.generator(rng)
    rows = np.atleast_1d(prices)
    length = check.count("length", length)
    if length > len(rows):
        raise ValueError(f"length is {length}, but prices has only {len(rows)} rows")
    first = rng.integers(len(rows) - length + 1)
    return rows[first : first + length].copy()
