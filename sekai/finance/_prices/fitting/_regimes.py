"""RegimeSwitching between GBMs, by maximum likelihood, with one chain for all the assets."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from sekai.finance._prices.fitting._closed_forms import gbm_with_moments
from sekai.finance._prices.fitting._correlation import correlation_of
from sekai.finance._prices.fitting._regime_search import improved
from sekai.finance._prices.fitting._sample import ROUNDING, Arguments, Sample, read_sample
from sekai.finance._prices.fitting._switching import Likelihood, from_moments
from sekai.utils import _checks as check

_MAX_REGIMES = 10
_MAX_ASSETS = 200  # each regime has a parameter for each pair of assets
_FEWEST_RETURNS_A_REGIME = 25
_SPELLS = (5, 25, 125)  # in rows: how long the regimes last in each first guess
_TRIAL_ITERATIONS = 15


def regime_arguments(data: Any, n_regimes: int, dt: float | None) -> tuple[list[Arguments], np.ndarray]:
    """The arguments of each regime's GBM, the calmest first, and the (K, K) transition matrix."""
    n_regimes = check.count("n_regimes", n_regimes, at_most=_MAX_REGIMES)
    sample = read_sample("RegimeSwitching", data, dt, n_regimes * _FEWEST_RETURNS_A_REGIME)
    _check_size(sample, n_regimes)
    centres, scales = np.nanmean(sample.returns, axis=0), np.nanstd(sample.returns, axis=0)
    returns = (sample.returns - centres) / scales
    likelihood = Likelihood(returns, _rounding_variances(sample.returns) / scales**2)

    # The likelihood has many peaks. A short search from each guess shows which one to climb.
    guesses = [likelihood.guess(labels, n_regimes) for labels in _labellings(likelihood, returns, n_regimes)]
    trials = [improved(likelihood, guess, _TRIAL_ITERATIONS) for guess in guesses]
    best, found = improved(likelihood, min(trials, key=lambda trial: trial[1].loss)[0])
    if found.failure:
        raise sample.error(range(len(sample.assets)), f"{found.failure}; try fewer regimes")
    # The rounding helps to tell the regimes apart, but their variances are those of the returns as given.
    evidence = likelihood.evidence(best)
    means, covariances, transition = from_moments(best.means, evidence.moments, evidence.switches)

    deviations = scales * np.sqrt(covariances.diagonal(axis1=1, axis2=2))
    order = np.argsort(deviations.mean(axis=1))
    regimes = [
        gbm_with_moments(sample, centres + scales * means[k], deviations[k], correlation_of(covariances[k]))
        for k in order
    ]
    return regimes, transition[np.ix_(order, order)]


def _check_size(sample: Sample, n_regimes: int) -> None:
    n_assets = len(sample.assets)
    check.size("the number of assets to fit regimes to", n_assets, _MAX_ASSETS)
    needed, rows = 2 * n_regimes * n_assets, np.isfinite(sample.returns).any(axis=1).sum()
    if rows < needed:
        raise sample.error(
            range(n_assets),
            f"too little data; the correlations of {n_assets} assets in {n_regimes} regimes need at least "
            f"{needed} rows of returns, got {rows}",
        )


def _rounding_variances(returns: np.ndarray) -> np.ndarray:
    """(T, A) the variance that a price's tick hides in each return of exactly 0.

    Without it, the rows on which a coarsely quoted price stands still would make a regime of their own.
    """
    sizes = np.abs(returns)
    is_still = sizes < ROUNDING
    ticks = np.nanquantile(np.where(is_still, np.nan, sizes), 0.1, axis=0)
    return is_still * ticks**2 / 6  # of the difference between two uniform errors


def _labellings(likelihood: Likelihood, returns: np.ndarray, n_regimes: int) -> Iterator[np.ndarray]:
    """Guesses (T,) at each row's regime: equal groups, by the size or the direction of the nearby returns."""
    surprises, direction = likelihood.surprises(), np.nansum(returns, axis=1)
    for score, spell in [*((surprises, spell) for spell in _SPELLS), (direction, _SPELLS[1])]:
        nearby = pd.Series(score).rolling(spell, min_periods=1, center=True).mean()
        ranks = nearby.rank(method="first").to_numpy(dtype=np.int64) - 1
        yield ranks * n_regimes // len(ranks)
