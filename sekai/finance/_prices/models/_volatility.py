"""Models whose variance moves."""

from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sekai._parameters.building import takes_varied
from sekai._tensors.random import Draws, Noise
from sekai.finance._data._market_data import MarketData
from sekai.finance._labels import aligned
from sekai.finance._prices.models._base import TensorModel, asset_count, checked_prices
from sekai.finance._prices.models._correlation import Correlator, decayed_time
from sekai.utils import _checks as check

# Far beyond any market, and small enough for products of parameters to stay finite in float32.
_LARGEST = 1e6


class _MovingVariance(TensorModel):
    """Its memory is the variance [N, A]."""

    _first_variance: Tensor
    _drift: Tensor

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
    # Three expectations, each a line in the current variance: of the variance summed over a step, and the
    # mean and the spread (variance) of the next one.
    _over_step_at_zero: Tensor
    _over_step_slope: Tensor
    _mean_at_zero: Tensor
    _mean_slope: Tensor
    _spread_at_zero: Tensor
    _spread_slope: Tensor
    _rho: Tensor
    _unexplained: Tensor  # the weight of the variance's own shock

    @takes_varied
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

        self._correlate = Correlator(self.corr, n)
        self._assign_constants()
        self.step_draws = Draws(normals=2 * n)

    def _derive_constants(
        self,
        mu: Tensor,
        kappa: Tensor,
        theta: Tensor,
        xi: Tensor,
        rho: Tensor,
        v0: Tensor,
        s0: Tensor,
        corr: Tensor,
        dt: Tensor,
    ) -> dict[str, Tensor]:
        kept, span = torch.exp(-kappa * dt), decayed_time(kappa, dt)
        inflow = theta * kappa * span
        return {
            "initial_prices": s0,
            "_first_variance": v0,
            "_drift": mu * dt,
            "_over_step_at_zero": theta * (dt - span).clamp(min=0),
            "_over_step_slope": span,
            "_mean_at_zero": inflow,
            "_mean_slope": kept,
            "_spread_at_zero": xi**2 * span * inflow / 2,
            "_spread_slope": xi**2 * span * kept,
            "_rho": rho,
            "_unexplained": (1 - rho**2).sqrt(),
            **self._varied_correlation(corr),
        }

    def _widen_bounds(self, corners: list[Self]) -> None:
        super()._widen_bounds(corners)
        if corners[0].v0 is corners[0].theta:  # it was left out, and so follows each env's own theta
            vars(self)["v0"] = self.theta

    def step(self, memory: Tensor, log_prices: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        shock = self._correlate(noise.normals[:, : self.n_assets])
        variance_shock = self._rho * shock + self._unexplained * noise.normals[:, self.n_assets :]
        over_step = self._over_step_at_zero + self._over_step_slope * memory
        mean = self._mean_at_zero + self._mean_slope * memory
        spread = self._spread_at_zero + self._spread_slope * memory
        log_variance = torch.log1p(spread / (mean * mean).clamp(min=1e-30))
        after = mean * torch.exp(log_variance.sqrt() * variance_shock - 0.5 * log_variance)
        return after, self._drift - 0.5 * over_step + over_step.sqrt() * shock


class GARCH(_MovingVariance):
    """GARCH(1, 1): after a shock e to the log return, the variance h becomes omega + alpha e^2 + beta h.

    h is per step, starts at omega / (1 - alpha - beta), and at each row is that of the next return.
    The mean price grows at the annual rate `mu`.
    """

    pure = True
    _omega: Tensor
    _alpha: Tensor
    _beta: Tensor

    @takes_varied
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

        self._correlate = Correlator(self.corr, n)
        self._assign_constants()
        self.step_draws = Draws(normals=n)

    def _derive_constants(
        self, omega: Tensor, alpha: Tensor, beta: Tensor, mu: Tensor, s0: Tensor, corr: Tensor, dt: Tensor
    ) -> dict[str, Tensor]:
        return {
            "initial_prices": s0,
            "_first_variance": omega / (1 - (alpha + beta)),
            "_drift": mu * dt,
            "_omega": omega,
            "_alpha": alpha,
            "_beta": beta,
            **self._varied_correlation(corr),
        }

    @classmethod
    def fit(cls, data: MarketData | ArrayLike, *, dt: float | None = None) -> Self:
        """The most likely model for each asset's log returns, starting at the data's last prices.

        `data` and `dt` are as in `GBM.fit`.
        """
        from sekai.finance._prices.models.fitting._garch import garch_arguments  # slow to import

        return cls(**garch_arguments(data, dt))

    def step(self, memory: Tensor, log_prices: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        shock = memory.sqrt() * self._correlate(noise.normals)
        after = self._omega + self._alpha * shock * shock + self._beta * memory
        return after, self._drift - 0.5 * memory + shock
