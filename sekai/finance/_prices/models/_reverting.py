"""Models built on the Ornstein-Uhlenbeck process, with its exact transition."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from sekai._tensors.layout import columns
from sekai._tensors.random import Draws, Noise
from sekai.finance._labels import aligned
from sekai.finance._prices.models._base import Correlator, TensorModel, asset_count, checked_prices, per_asset
from sekai.utils import _checks as check


def decayed_time(rate: np.ndarray | float, dt: float) -> np.ndarray:
    """The integral of exp(-rate t) from 0 to `dt`, also for a rate of 0."""
    exponent = np.maximum(rate * dt, 1e-300)
    return -np.expm1(-exponent) / exponent * dt


class MeanReverting(TensorModel):
    """The log price x follows dx = theta (log(mean) - x) dt + sigma dW, with `theta` and `sigma` annual."""

    pure = True

    def __init__(
        self,
        theta: ArrayLike = 5.0,
        mean: ArrayLike = 100.0,
        sigma: ArrayLike = 0.2,
        *,
        s0: ArrayLike = 100.0,
        corr: ArrayLike | None = None,
        dt: float = 1 / 252,
        n_assets: int | None = None,
    ) -> None:
        self._assets, theta, mean, sigma, s0, corr = aligned(
            (), theta=theta, mean=mean, sigma=sigma, s0=s0, corr=corr
        )
        self.theta = check.moderate("theta", theta, at_least=0)
        self.mean = checked_prices("mean", mean)
        self.sigma = check.moderate("sigma", sigma, at_least=0)
        self.s0 = checked_prices("s0", s0)
        self.corr = None if corr is None else check.reals("corr", corr, max_ndim=2)
        self.dt = check.real("dt", dt, above=0)
        sized = {name: vars(self)[name] for name in ("theta", "mean", "sigma", "s0")}
        self.n_assets = n = asset_count(n_assets, self.corr, **sized)

        self._pull = per_asset(-np.expm1(-self.theta * self.dt), n)
        self._level = per_asset(np.log(self.mean), n)
        deviation = np.sqrt(decayed_time(2 * self.theta, self.dt))
        self._scale = per_asset(self.sigma * deviation, n)
        self._correlate = Correlator(self.corr, n)
        if self._correlate.factor is not None and self.theta.ndim:
            # Shocks that fade at different speeds are less correlated by the end of a step.
            overlap = decayed_time(np.add.outer(self.theta, self.theta), self.dt)
            factor = self._correlate.factor.numpy()
            self._correlate = Correlator(factor @ factor.T * overlap / np.outer(deviation, deviation), n)
        self.initial_prices = per_asset(self.s0, n)
        self.step_draws = Draws(normals=n)

    @classmethod
    def fit(cls, data: Any, *, dt: float | None = None) -> Self:
        """The model that best predicts each log price from the one before, starting at the last prices.

        `data` is a MarketData, or prices that make one. `dt` is the years between its rows: by default what
        its dates give, or 1/252 without dates.
        """
        from sekai.finance._prices import fitting  # on first use, as SciPy is slow to import

        return cls(**fitting.reverting_arguments(data, dt))

    def step(self, memory: None, log_prices: Tensor, noise: Noise) -> tuple[None, Tensor]:
        return None, self._pull * (self._level - log_prices) + self._scale * self._correlate(noise.normals)


class CointegratedPair(TensorModel):
    """A GBM with annual `mu` and `sigma`, and a second asset that strays from it and comes back.

    The state "spread" is log(second / first), less its value at `s0`. It reverts to 0 at the annual rate
    `theta`, with volatility `spread_sigma`.
    """

    pure = True
    varying = ("_log_ratio", "_drift", "_scale", "_pull", "_spread_scale")
    n_assets = 2
    step_draws = Draws(normals=2)

    def __init__(
        self,
        mu: float = 0.05,
        sigma: float = 0.2,
        theta: float = 5.0,
        spread_sigma: float = 0.1,
        *,
        s0: ArrayLike = (100.0, 100.0),
        dt: float = 1 / 252,
    ) -> None:
        self._assets, s0 = aligned((), s0=s0)
        self.mu = check.real("mu", mu)
        self.sigma = check.real("sigma", sigma, at_least=0)
        self.theta = check.real("theta", theta, at_least=0)
        self.spread_sigma = check.real("spread_sigma", spread_sigma, at_least=0)
        self.s0 = checked_prices("s0", s0)
        self.dt = check.real("dt", dt, above=0)
        if self.s0.shape not in ((), (2,)):
            raise ValueError(f"s0 must be one price or two, got {self.s0.size} in a sequence")

        self.initial_prices = per_asset(self.s0, 2)
        self._log_ratio = float(self.initial_prices.log().diff())
        self._drift = (self.mu - self.sigma**2 / 2) * self.dt
        self._scale = self.sigma * math.sqrt(self.dt)
        self._pull = -math.expm1(-self.theta * self.dt)
        self._spread_scale = self.spread_sigma * math.sqrt(decayed_time(2 * self.theta, self.dt))

    def state_spec(self) -> dict[str, tuple[int, ...]]:
        return {"spread": ()}

    def start(self, noise: Noise) -> Tensor:
        return noise.normals.new_zeros(noise.normals.shape[0])

    def step(self, memory: Tensor, log_prices: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        # Read from the prices, so that as one regime of several it closes the gaps that the others open.
        spread = log_prices[:, 1] - log_prices[:, 0] - self._log_ratio
        change = self._spread_scale * noise.normals[:, 1] - self._pull * spread
        common = self._drift + self._scale * noise.normals[:, 0]
        return spread + change, columns(common, common + change)

    def latent(self, memory: Tensor) -> dict[str, Tensor]:
        return {"spread": memory}
