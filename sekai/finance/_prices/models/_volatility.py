"""Models whose variance moves."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sekai._parameters.fields import parameter
from sekai._tensors.random import Draws, Noise
from sekai.finance._data._market_data import MarketData
from sekai.finance._prices.models._base import PerAsset
from sekai.finance._prices.models._correlation import CorrelatedModel, decayed_time
from sekai.utils import _checks as check

# Far beyond any market, and small enough for products of parameters to stay finite in float32.
_LARGEST = 1e6


class _MovingVariance(CorrelatedModel):
    """Its memory is the variance [N, A]."""

    _first_variance: ClassVar[Tensor]
    _drift: ClassVar[Tensor]

    def state_spec(self) -> dict[str, tuple[int, ...]]:
        return {"variance": (self.n_assets,)}

    def start(self, noise: Noise) -> Tensor:
        return self._first_variance + noise.normals.new_zeros(noise.normals.shape[0], self.n_assets)

    def latent(self, memory: Tensor) -> dict[str, Tensor]:
        return {"variance": memory}


@dataclass(eq=False, repr=False)
class Heston(_MovingVariance):
    """The annual variance v, from `v0` or else `theta`, follows dv = kappa (theta - v) dt + xi sqrt(v) dW.

    `rho` correlates W with the asset's own price shock, and `corr` the price shocks with each other. Each
    next variance is log-normal with the exact mean and variance of that process, so it is never negative.
    """

    mu: PerAsset = parameter(0.05, check.moderate)
    kappa: PerAsset = parameter(2.0, check.moderate, at_least=0)
    theta: PerAsset = parameter(0.04, check.reals, at_least=0, at_most=_LARGEST)
    xi: PerAsset = parameter(0.3, check.reals, at_least=0, at_most=_LARGEST)
    rho: PerAsset = parameter(-0.7, check.reals, at_least=-1, at_most=1)
    _: KW_ONLY
    v0: PerAsset = parameter(None, check.reals, at_least=0, at_most=_LARGEST)

    pure = True
    # Three expectations, each a line in the current variance: of the variance summed over a step, and the
    # mean and the spread (variance) of the next one.
    _over_step_at_zero: ClassVar[Tensor]
    _over_step_slope: ClassVar[Tensor]
    _mean_at_zero: ClassVar[Tensor]
    _mean_slope: ClassVar[Tensor]
    _spread_at_zero: ClassVar[Tensor]
    _spread_slope: ClassVar[Tensor]
    _rho: ClassVar[Tensor]
    _unexplained: ClassVar[Tensor]  # the weight of the variance's own shock

    def _prepare(self) -> None:
        check.moderate("xi**2 * dt", self.xi**2 * self.dt)
        if self.v0 is None:
            vars(self)["v0"] = self.theta
        super()._prepare()
        self.step_draws = Draws(normals=2 * self.n_assets)

    def _step_constants(
        self, mu: Tensor, kappa: Tensor, theta: Tensor, xi: Tensor, rho: Tensor, v0: Tensor, dt: Tensor
    ) -> dict[str, Tensor]:
        kept, span = torch.exp(-kappa * dt), decayed_time(kappa, dt)
        inflow = theta * kappa * span
        return {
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


@dataclass(eq=False, repr=False)
class GARCH(_MovingVariance):
    """GARCH(1, 1): after a shock e to the log return, the variance h becomes omega + alpha e^2 + beta h.

    h is per step, starts at omega / (1 - alpha - beta), and at each row is that of the next return.
    The mean price grows at the annual rate `mu`.
    """

    omega: PerAsset = parameter(1e-6, check.reals, above=0, at_most=_LARGEST)
    alpha: PerAsset = parameter(0.08, check.reals, at_least=0)
    beta: PerAsset = parameter(0.9, check.reals, at_least=0)
    _: KW_ONLY
    mu: PerAsset = parameter(0.0, check.moderate)

    pure = True
    _omega: ClassVar[Tensor]
    _alpha: ClassVar[Tensor]
    _beta: ClassVar[Tensor]

    def _prepare(self) -> None:
        if (persistence := np.max(self.alpha + self.beta)) >= 1:
            raise ValueError(f"alpha + beta must be below 1, got {persistence:g}")
        super()._prepare()

    def _step_constants(
        self, omega: Tensor, alpha: Tensor, beta: Tensor, mu: Tensor, dt: Tensor
    ) -> dict[str, Tensor]:
        first = omega / (1 - (alpha + beta))
        return {"_first_variance": first, "_drift": mu * dt, "_omega": omega, "_alpha": alpha, "_beta": beta}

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
