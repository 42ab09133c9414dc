"""RegimeSwitching between GBMs, by maximum likelihood, with one chain for all the assets."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from sekai.finance._data._market_data import MarketData
from sekai.finance._prices.models.fitting._closed_forms import correlation_of, gbm_with_moments
from sekai.finance._prices.models.fitting._sample import ROUNDING, Arguments, ReturnSample, read_sample
from sekai.finance._prices.models.fitting._search import Found, search
from sekai.finance._prices.models.fitting._switching import RegimeLikelihood, Regimes, from_moments
from sekai.utils import _checks as check

_MAX_REGIMES = 10
_MAX_ASSETS = 200  # each regime has a parameter for each pair of assets
_FEWEST_RETURNS_A_REGIME = 25
_SPELLS = (5, 25, 125)  # in rows: how long the regimes last in each first guess
_TRIAL_ITERATIONS = 15
_FURTHEST = 6.0  # that one search may move a logarithm, which keeps every trial finite


def regime_arguments(
    data: MarketData | ArrayLike, n_regimes: int, dt: float | None
) -> tuple[list[Arguments], np.ndarray]:
    """The arguments of each regime's GBM, the calmest first, and the (K, K) transition matrix."""
    n_regimes = check.count("n_regimes", n_regimes, at_most=_MAX_REGIMES)
    sample = read_sample("RegimeSwitching", data, dt, n_regimes * _FEWEST_RETURNS_A_REGIME)
    _check_size(sample, n_regimes)
    centres, scales = np.nanmean(sample.returns, axis=0), np.nanstd(sample.returns, axis=0)
    returns = (sample.returns - centres) / scales
    likelihood = RegimeLikelihood(returns, _rounding_variances(sample.returns) / scales**2)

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


def _check_size(sample: ReturnSample, n_regimes: int) -> None:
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


def _labellings(likelihood: RegimeLikelihood, returns: np.ndarray, n_regimes: int) -> Iterator[np.ndarray]:
    """Guesses (T,) at each row's regime: equal groups, by the size or the direction of the nearby returns."""
    surprises, direction = likelihood.surprises(), np.nansum(returns, axis=1)
    for score, spell in [*((surprises, spell) for spell in _SPELLS), (direction, _SPELLS[1])]:
        nearby = pd.Series(score).rolling(spell, min_periods=1, center=True).mean()
        ranks = nearby.rank(method="first").to_numpy(dtype=np.int64) - 1
        yield ranks * n_regimes // len(ranks)


def improved(
    likelihood: RegimeLikelihood, guess: Regimes, iterations: int | None = None
) -> tuple[Regimes, Found]:
    """The regimes at which a search from `guess` ends, and how it ended."""
    near = _Neighbourhood(likelihood, guess)
    found = search(near.loss, np.zeros(len(near.errors)), near.bounds, near.errors, iterations)
    return near.regimes(found.point), found


class _Neighbourhood:
    """Regimes as a flat point of changes to `guess`, in which the likelihood is about equally steep each way.

    With L the Cholesky factor of a guessed covariance, the point holds three things. A shift (K, A) moves the
    mean by L times it. A lower triangle (K, A, A), whose diagonal is held as logs, multiplies L. A tilt
    (K, K) is added to the logs of the transition matrix.
    """

    def __init__(self, likelihood: RegimeLikelihood, guess: Regimes) -> None:
        self._likelihood, self._guess = likelihood, guess
        self._roots = np.linalg.cholesky(guess.covariances)
        n_regimes, n_assets = guess.means.shape
        self._is_lower = np.tri(n_assets, dtype=bool)
        self._is_diagonal = np.broadcast_to(np.eye(n_assets, dtype=bool), self._roots.shape)

        evidence = likelihood.evidence(guess)
        rows = np.array([each.rows for each in evidence.moments])
        information = self._flat(
            np.repeat(rows, n_assets), rows[:, None, None] * (1 + self._is_diagonal), evidence.switches
        )
        self.errors = 1 / np.sqrt(information)
        is_log = self._flat(np.zeros(guess.means.shape), self._is_diagonal, np.ones((n_regimes, n_regimes)))
        self.bounds = np.outer(np.where(is_log, _FURTHEST, np.inf), [-1, 1])

    def regimes(self, point: np.ndarray) -> Regimes:
        shifts, triangles, tilts = self._parts(point)
        roots = self._roots @ triangles
        return Regimes(
            self._guess.means + np.einsum("kab,kb->ka", self._roots, shifts),
            roots @ roots.mT,
            special.softmax(np.log(self._guess.transition) + tilts, axis=1),
        )

    def loss(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log-likelihood and its gradient.

        That gradient is the one that known regimes would give, averaged over what the regimes may have been.
        """
        regimes, triangles = self.regimes(point), self._parts(point)[1]
        evidence = self._likelihood.evidence(regimes)
        rows, totals, products = map(np.array, zip(*evidence.moments, strict=True))
        products[self._is_diagonal] += evidence.blurs.ravel()

        unmix = np.linalg.inv(self._roots @ triangles)  # makes each regime's returns independent
        undo = np.linalg.inv(triangles).mT
        by_shift = np.einsum("kab,kb->ka", undo @ unmix, totals)
        by_triangle = undo @ (unmix @ products @ unmix.mT - rows[:, None, None] * self._is_diagonal)
        by_triangle[self._is_diagonal] *= triangles[self._is_diagonal]
        by_tilt = evidence.switches - evidence.switches.sum(axis=1, keepdims=True) * regimes.transition
        return -evidence.log_likelihood, -self._flat(by_shift, by_triangle, by_tilt)

    def _flat(self, shifts: np.ndarray, triangles: np.ndarray, tilts: np.ndarray) -> np.ndarray:
        return np.concatenate([shifts.ravel(), triangles[:, self._is_lower].ravel(), tilts.ravel()])

    def _parts(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        n_regimes = len(self._roots)
        shifts, lower, tilts = np.split(point, [self._guess.means.size, -(n_regimes**2)])
        triangles = np.zeros(self._roots.shape)
        triangles[:, self._is_lower] = lower.reshape(n_regimes, -1)
        triangles[self._is_diagonal] = np.exp(triangles[self._is_diagonal])
        return shifts.reshape(n_regimes, -1), triangles, tilts.reshape(n_regimes, -1)
