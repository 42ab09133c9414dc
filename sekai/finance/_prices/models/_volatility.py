"""Models whose variance moves."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sekai._tensors.random import Draws, Noise
from sekai.finance._labels import aligned
from sekai.finance._prices.models._base import Correlator, TensorModel, asset_count, checked_prices, per_asset
from sekai.finance._prices.models._reverting import decayed_time
from sekai.utils import _checks as check

# Far beyond any market, and small enough for products of parameters to stay finite in float32.
_LARGEST = 1e6


class _MovingVariance(TensorModel):
    """Its memory is the variance [N, A]."""

    _first_variance: Tensor

    def state_spec(self) -> dict[str, tuple[int, ...]]:
        return {"variance": (self.n_assets,)}

    def start(self, noise: Noise) -> Tensor:
        return self._first_variance + noise.normals.new_zeros(noise.normals.shape[0], self.n_assets)

    def latent(self, memory: Tensor) -> dict[str, Tensor]:
        return {"variance": memory}


class Heston(_MovingVariance):
    """The annual variance v, from `v0` or else `theta`, follows dv = kappa (theta - v) dt + xi sqrt(v) dW.

    `rho` correlates W with the asset's own price shock, and `corr` the price shocks with each other. Each
    next variance is log-normal with the exact mean and variance of that process, so it is never negative.
    """

    pure = True

    def __init__(
        self,
        mu: ArrayLike = 0.05,
        kappa: ArrayLike = 2.0,
        theta: ArrayLike = 0.04,
        xi: ArrayLike = 0.3,
        rho: ArrayLike = -0.7,
        *,
        v0: ArrayLike | None = None,
        s0: ArrayLike = 100.0,
        corr: ArrayLike | None = None,
        dt: float = 1 / 252,
        n_assets: int | None = None,
    ) -> None:
        self._assets, mu, kappa, theta, xi, rho, v0, s0, corr = aligned(
            (), mu=mu, kappa=kappa, theta=theta, xi=xi, rho=rho, v0=v0, s0=s0, corr=corr
        )
        self.mu = check.moderate("mu", mu)
        self.kappa = check.moderate("kappa", kappa, at_least=0)
        self.theta = check.reals("theta", theta, at_least=0, at_most=_LARGEST)
        self.xi = check.reals("xi", xi, at_least=0, at_most=_LARGEST)
        self.rho = check.reals("rho", rho, at_least=-1, at_most=1)
        self.v0 = self.theta if v0 is None else check.reals("v0", v0, at_least=0, at_most=_LARGEST)
        self.s0 = checked_prices("s0", s0)
        self.corr = None if corr is None else check.reals("corr", corr, max_ndim=2)
        self.dt = check.real("dt", dt, above=0)
        check.moderate("xi**2 * dt", self.xi**2 * self.dt)
        sized = {name: vars(self)[name] for name in ("mu", "kappa", "theta", "xi", "rho", "v0", "s0")}
        self.n_assets = n = asset_count(n_assets, self.corr, **sized)

        kept, span = np.exp(-self.kappa * self.dt), decayed_time(self.kappa, self.dt)
        inflow = self.theta * self.kappa * span
        # Three expectations, each a line in the current variance: (intercept, slope).
        self._over_step = per_asset(self.theta * np.maximum(self.dt - span, 0), n), per_asset(span, n)
        self._next_mean = per_asset(inflow, n), per_asset(kept, n)
        self._next_spread = (
            per_asset(self.xi**2 * span * inflow / 2, n),
            per_asset(self.xi**2 * span * kept, n),
        )
        self._leverage = per_asset(self.rho, n), per_asset(np.sqrt(1 - self.rho**2), n)
        self._drift, self._first_variance = per_asset(self.mu * self.dt, n), per_asset(self.v0, n)
        self._correlate = Correlator(self.corr, n)
        self.initial_prices = per_asset(self.s0, n)
        self.step_draws = Draws(normals=2 * n)

    def step(self, memory: Tensor, log_prices: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        shock = self._correlate(noise.normals[:, : self.n_assets])
        variance_shock = self._leverage[0] * shock + self._leverage[1] * noise.normals[:, self.n_assets :]
        over_step, mean, spread = (
            intercept + slope * memory
            for intercept, slope in (self._over_step, self._next_mean, self._next_spread)
        )
        log_variance = torch.log1p(spread / (mean * mean).clamp(min=1e-30))
        after = mean * torch.exp(log_variance.sqrt() * variance_shock - 0.5 * log_variance)
        return after, self._drift - 0.5 * over_step + over_step.sqrt() * shock


class GARCH(_MovingVariance):
    """GARCH(1, 1): after a shock e to the log return, the variance h becomes omega + alpha e^2 + beta h.

    h is per step, starts at omega / (1 - alpha - beta), and at each row is that of the next return.
    The mean price grows at the annual rate `mu`.
    """

    pure = True

    def __init__(
        self,
        omega: ArrayLike = 1e-6,
        alpha: ArrayLike = 0.08,
        beta: ArrayLike = 0.9,
        *,
        mu: ArrayLike = 0.0,
        s0: ArrayLike = 100.0,
        corr: ArrayLike | None = None,
        dt: float = 1 / 252,
        n_assets: int | None = None,
    ) -> None:
        self._assets, omega, alpha, beta, mu, s0, corr = aligned(
            (), omega=omega, alpha=alpha, beta=beta, mu=mu, s0=s0, corr=corr
        )
        self.omega = check.reals("omega", omega, above=0, at_most=_LARGEST)
        self.alpha = check.reals("alpha", alpha, at_least=0)
        self.beta = check.reals("beta", beta, at_least=0)
        self.mu = check.moderate("mu", mu)
        self.s0 = checked_prices("s0", s0)
        self.corr = None if corr is None else check.reals("corr", corr, max_ndim=2)
        self.dt = check.real("dt", dt, above=0)
        sized = {name: vars(self)[name] for name in ("omega", "alpha", "beta", "mu", "s0")}
        self.n_assets = n = asset_count(n_assets, self.corr, **sized)
        persistence = self.alpha + self.beta
        if np.max(persistence) >= 1:
            raise ValueError(f"alpha + beta must be below 1, got {np.max(persistence):g}")

        self._omega, self._alpha, self._beta = (per_asset(x, n) for x in (self.omega, self.alpha, self.beta))
        self._drift = per_asset(self.mu * self.dt, n)
        self._first_variance = per_asset(self.omega / (1 - persistence), n)
        self._correlate = Correlator(self.corr, n)
        self.initial_prices = per_asset(self.s0, n)
        self.step_draws = Draws(normals=n)

    @classmethod
    def fit(cls, data: Any, *, dt: float | None = None) -> Self:
        """The most likely model for each asset's log returns, starting at the data's last prices.

        `data` is a MarketData, or prices that make one. `dt` is the years between its rows: by default what
        its dates give, or 1/252 without dates.
        """
        from sekai.finance._prices import fitting  # on first use, as SciPy is slow to import

        return cls(**fitting.garch_arguments(data, dt))

    def step(self, memory: Tensor, log_prices: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        shock = memory.sqrt() * self._correlate(noise.normals)
        after = self._omega + self._alpha * shock * shock + self._beta * memory
        return after, self._drift - 0.5 * memory + shock
