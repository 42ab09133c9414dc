"""Models built on the Ornstein-Uhlenbeck process, with its exact transition."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sekai._parameters.building import takes_varied_fields
from sekai._parameters.fields import parameter
from sekai._tensors.portable import constant
from sekai._tensors.random import Draws, Noise
from sekai.finance._data._market_data import MarketData
from sekai.finance._prices.models._base import PerAsset, TensorModel, checked_prices
from sekai.finance._prices.models._correlation import (
    CorrelatedModel,
    Correlator,
    as_matrices,
    decayed_time,
    kept_correlation,
)
from sekai.utils import _checks as check


@dataclass(eq=False, repr=False)
class MeanReverting(CorrelatedModel):
    """The log price x follows dx = theta (log(mean) - x) dt + sigma dW, with `theta` and `sigma` annual."""

    theta: PerAsset = parameter(5.0, check.moderate, at_least=0)
    mean: PerAsset = parameter(100.0, checked_prices)
    sigma: PerAsset = parameter(0.2, check.moderate, at_least=0)

    pure = True
    _pull: ClassVar[Tensor]  # the share of the way to `_level` that one step goes
    _level: ClassVar[Tensor]
    _scale: ClassVar[Tensor]

    def _prepare(self) -> None:
        self._fades_unevenly = self.corr is not None and self.theta.ndim > 0
        self._corr_is_matrix = np.ndim(self.corr) == 2
        if self._fades_unevenly and (factor := self._correlate.factor) is not None:
            kept = kept_correlation(constant(self.theta), constant(self.dt))
            self._correlate = Correlator((factor @ factor.T * kept).numpy(), self.n_assets)
        super()._prepare()

    def _step_constants(self, theta: Tensor, mean: Tensor, sigma: Tensor, dt: Tensor) -> dict[str, Tensor]:
        scale = sigma * decayed_time(2 * theta, dt).sqrt()
        return {"_pull": -torch.expm1(-theta * dt), "_level": mean.log(), "_scale": scale}

    def _correlation_of_each_env(self, corr: Tensor, own: dict[str, Tensor]) -> Tensor | None:
        if not self._fades_unevenly or self._varied_names.isdisjoint({"theta", "corr"}):
            return super()._correlation_of_each_env(corr, own)
        matrices = corr if self._corr_is_matrix else as_matrices(corr, self.n_assets)
        return matrices * kept_correlation(own["theta"], own["dt"])

    @classmethod
    def fit(cls, data: MarketData | ArrayLike, *, dt: float | None = None) -> Self:
        """The model that best predicts each log price from the one before, starting at the last prices.

        `data` and `dt` are as in `GBM.fit`.
        """
        from sekai.finance._prices.models.fitting._closed_forms import reverting_arguments  # slow to import

        return cls(**reverting_arguments(data, dt))

    def step(self, memory: None, log_prices: Tensor, noise: Noise) -> tuple[None, Tensor]:
        return None, self._pull * (self._level - log_prices) + self._scale * self._correlate(noise.normals)


@dataclass(eq=False, repr=False)
class CointegratedPair(TensorModel):
    """A GBM with annual `mu` and `sigma`, and a second asset that strays from it and comes back.

    The state "spread" is log(second / first), less its value at `s0`. It reverts to 0 at the annual rate
    `theta`, with volatility `spread_sigma`.
    """

    mu: float = parameter(0.05, check.real)
    sigma: float = parameter(0.2, check.real, at_least=0)
    theta: float = parameter(5.0, check.real, at_least=0)
    spread_sigma: float = parameter(0.1, check.real, at_least=0)
    _: KW_ONLY
    s0: PerAsset = parameter((100.0, 100.0), checked_prices)
    dt: float = parameter(1 / 252, check.real, above=0)

    pure = True
    n_assets = 2
    step_draws = Draws(normals=2)
    # Each has a last axis of assets, as all constants of a model do, but is the same for both.
    _log_ratio: ClassVar[Tensor]
    _drift: ClassVar[Tensor]
    _scale: ClassVar[Tensor]
    _pull: ClassVar[Tensor]
    _spread_scale: ClassVar[Tensor]

    @takes_varied_fields
    def __post_init__(self) -> None:
        self._take_fields("s0")
        if self.s0.shape not in ((), (2,)):
            raise ValueError(f"s0 must be one price or two, got {self.s0.size} in a sequence")
        self._assign_constants()

    def _derive_constants(
        self, mu: Tensor, sigma: Tensor, theta: Tensor, spread_sigma: Tensor, s0: Tensor, dt: Tensor
    ) -> dict[str, Tensor]:
        return {
            "initial_prices": s0,
            "_log_ratio": s0[..., -1:].log() - s0[..., :1].log(),
            "_drift": (mu - sigma**2 / 2) * dt,
            "_scale": sigma * dt.sqrt(),
            "_pull": -torch.expm1(-theta * dt),
            "_spread_scale": spread_sigma * decayed_time(2 * theta, dt).sqrt(),
        }

    def state_spec(self) -> dict[str, tuple[int, ...]]:
        return {"spread": ()}

    def start(self, noise: Noise) -> Tensor:
        return noise.normals.new_zeros(noise.normals.shape[0])

    def step(self, memory: Tensor, log_prices: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        # Read from the prices, so that as one regime of several it closes the gaps that the others open.
        spread = log_prices[:, 1] - log_prices[:, 0] - self._log_ratio[..., 0]
        change = self._spread_scale[..., 0] * noise.normals[:, 1] - self._pull[..., 0] * spread
        common = self._drift[..., 0] + self._scale[..., 0] * noise.normals[:, 0]
        return spread + change, torch.stack([common, common + change], 1)

    def latent(self, memory: Tensor) -> dict[str, Tensor]:
        return {"spread": memory}
