"""The market that Market-v0 simulates unless it is given another."""

import math

from torch import Tensor

from sekai._tensors.random import LARGEST_NORMAL, Noise
from sekai.finance._prices.models._base import MAX_ASSETS
from sekai.finance._prices.models._gbm import GBM
from sekai.finance._prices.models._listings import ListingProcess
from sekai.finance._prices.models._regimes import RegimeSwitching
from sekai.utils import _checks as check

_CALM_YEARS, _STRESSED_YEARS = 2.0, 0.5


class _OneFactorGBM(GBM):
    """GBM of like assets with one pairwise correlation, whose square root takes a sum and no matrix."""

    pure = True

    def __init__(self, mu: float, sigma: float, *, corr: float, dt: float, n_assets: int) -> None:
        super().__init__(mu, sigma, dt=dt, n_assets=n_assets)
        vars(self)["corr"] = check.reals("corr", corr)
        own, common = math.sqrt(1 - corr), math.sqrt(1 + (n_assets - 1) * corr)
        self._own = self._scale * own
        self._common = self._scale * (common - own) / n_assets
        self.largest_move = float((self._drift.abs() + self._scale * common * LARGEST_NORMAL).max())

    def step(self, memory: None, log_prices: Tensor, noise: Noise) -> tuple[None, Tensor]:
        total = noise.normals.sum(-1, keepdim=True)
        return None, self._drift + self._own * noise.normals + self._common * total


def default_market(n_assets: int = 10, *, dt: float = 1 / 252) -> ListingProcess:
    """Assets that list and delist in a market that is calm (regime 0) or stressed (regime 1).

    Calm spells last two years on average: drift 8%, volatility 15%, pairwise correlation 0.2. Stressed ones
    last half a year: -20%, 40%, 0.7. An asset lists at a rate of 1 a year and delists at 0.3, down to two.
    """
    n_assets = check.count("n_assets", n_assets, at_most=MAX_ASSETS)
    dt = check.real("dt", dt, above=0)
    calm = _OneFactorGBM(0.08, 0.15, corr=0.2, dt=dt, n_assets=n_assets)
    stressed = _OneFactorGBM(-0.2, 0.4, corr=0.7, dt=dt, n_assets=n_assets)
    # The chain runs in continuous time and is seen every `dt`, so that its shares do not depend on `dt`.
    mixed = -math.expm1(-dt * (1 / _CALM_YEARS + 1 / _STRESSED_YEARS))
    calm_share = _CALM_YEARS / (_CALM_YEARS + _STRESSED_YEARS)
    onset, recovery = mixed * (1 - calm_share), mixed * calm_share
    regimes = RegimeSwitching([calm, stressed], [[1 - onset, onset], [recovery, 1 - recovery]])
    return ListingProcess(regimes, listing_rate=1.0, delisting_rate=0.3, min_listed=min(2, n_assets))
