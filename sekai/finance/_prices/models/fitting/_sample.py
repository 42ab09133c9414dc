"""The returns that a model is fitted to, and the checks that every estimator makes of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sekai.finance._data import _frequency
from sekai.finance._data._gaps import some
from sekai.finance._data._market_data import MarketData, as_market_data
from sekai.finance._labels import are_named
from sekai.finance._prices.models._base import MAX_ASSETS
from sekai.utils import _checks as check
from sekai.utils._warnings import warn

Arguments = dict[str, Any]  # of a model's constructor

LOWEST_PRICE, HIGHEST_PRICE = 1 / check.MAX_SCALE, check.MAX_MAGNITUDE  # that a model takes
ROUNDING = 1e-13  # log returns that differ by less may differ only by the rounding of floats


@dataclass(frozen=True)
class ReturnSample:
    """A history of T + 1 rows and A assets, as an estimator reads it."""

    model: str  # the name of what is fitted, for errors
    assets: tuple[str, ...]
    log_prices: np.ndarray  # (T + 1, A), NaN while not listed
    returns: np.ndarray  # (T, A) log returns; NaN beside a missing price, so that none spans a gap
    last_prices: np.ndarray  # (A,) each asset's latest, within the range that a model takes
    dt: float

    def names(self, columns: Iterable[int]) -> str:
        """The assets in `columns`, for a message."""
        return some([repr(self.assets[column]) for column in columns])

    def error(self, columns: Iterable[int], cause: str) -> ValueError:
        """The error for a fit that fails on the assets in `columns`."""
        return ValueError(f"cannot fit {self.model} to {self.names(columns)}: {cause}")

    def refuse(self, failed: np.ndarray, cause: str) -> None:
        """Raise if any of `failed` (A,) is True."""
        if failed.any():
            advice = "" if failed.all() else "; data.select(...) keeps only the assets that you name"
            raise self.error(np.flatnonzero(failed), cause + advice)

    def arguments(self, corr: np.ndarray, **parameters: np.ndarray) -> Arguments:
        """`corr` (A, A) and `parameters`, each (A,), with `s0` and `dt`. One asset gets plain numbers."""
        s0: Any = self.last_prices
        if len(self.assets) == 1:
            s0, own = s0.item(), {name: values.item() for name, values in parameters.items()}
        else:
            own = parameters | {"corr": corr}
        if are_named(self.assets):  # a model takes its assets' names from an argument that has labels
            s0 = dict(zip(self.assets, self.last_prices.tolist(), strict=True))
        return own | {"s0": s0, "dt": self.dt}


def read_sample(
    model: str, data: MarketData | ArrayLike, dt: float | None, fewest_returns: int
) -> ReturnSample:
    """`data`, once each of its assets is known to have `fewest_returns` returns that are not all alike."""
    data = as_market_data(data)
    check.size("the number of assets", data.n_assets, MAX_ASSETS)
    holes, periods = _holes_and_periods(data)
    dt = 1 / periods if dt is None else check.real("dt", dt, above=0)
    log_prices = np.insert(np.log(data.prices), holes, np.nan, axis=0)  # a hole is a gap in every asset
    last_rows = len(data) - 1 - data.mask[::-1].argmax(axis=0)
    # A simulated path of many centuries can end outside a model's range, and its returns are as good as any.
    last_prices = data.prices[last_rows, np.arange(data.n_assets)].clip(LOWEST_PRICE, HIGHEST_PRICE)
    sample = ReturnSample(model, data.assets, log_prices, np.diff(log_prices, axis=0), last_prices, dt)

    counts = np.isfinite(sample.returns).sum(axis=0)
    sample.refuse(
        counts < fewest_returns,
        f"too little data; an asset needs at least {fewest_returns} returns between consecutive rows, "
        f"got {counts.min()}",
    )
    sample.refuse(np.nanmax(np.abs(sample.returns), axis=0) < ROUNDING, "the price is constant")
    sample.refuse(
        np.nanstd(sample.returns, axis=0) < ROUNDING, "the price grows at a constant rate, with no volatility"
    )
    return sample


def _holes_and_periods(data: MarketData) -> tuple[np.ndarray, float]:
    """The rows before which dates are missing, as after `dropna`, and the rows in a year without holes."""
    if not data.is_datetime:
        return np.zeros(0, np.int64), 252
    times = data.timestamps
    holes = np.flatnonzero(_frequency.holes(times)) + 1
    if holes.size:
        warn(
            f"dates are missing from {times[holes[0] - 1]} to {times[holes[0]]}, in the first of "
            f"{holes.size} such holes; the fit leaves out the move across a hole, and its length"
        )
    return holes, _frequency.periods_per_year(times)
