"""GARCH(1, 1) by Gaussian maximum likelihood, one asset at a time.

Returns are scaled to a variance of 1 first. The search is over a point of four numbers, whose limits are
plain bounds: the mean return, the log of the long-run variance, the log of `1 - alpha - beta`, and alpha's
share of `alpha + beta`.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import lapack

from sekai.finance._data._market_data import MarketData
from sekai.finance._prices.models.fitting._closed_forms import correlation
from sekai.finance._prices.models.fitting._sample import Arguments, read_sample
from sekai.finance._prices.models.fitting._search import Found, search

_FEWEST_RETURNS = 50
# Real prices often put alpha + beta at 1, where the long-run variance can be anything. A simulation starts
# from that variance, so it is kept within this factor of the sample's.
_VARIANCE_FACTOR = 4.0
_BOUNDS = np.array(
    [(-1, 1), (-math.log(_VARIANCE_FACTOR), math.log(_VARIANCE_FACTOR)), (math.log(1e-6), 0), (0, 1)]
)
_ERRORS_OF_ONE_ROW = np.array([1.0, 6.0, 12.0, 1.0])
# The likelihood can have one peak for short memory and another for long. Each pair is (alpha, beta).
_STARTS = ((0.1, 0.4), (0.1, 0.85), (0.02, 0.977))
_FIRST_WEIGHTS = 0.94 ** np.arange(75)  # of the early squared returns, whose mean starts the variance


def garch_arguments(data: MarketData | ArrayLike, dt: float | None) -> Arguments:
    """The arguments of GARCH. `corr` is that of the shocks, each over its own deviation at the time."""
    sample = read_sample("GARCH", data, dt, _FEWEST_RETURNS)
    omega, alpha, beta, mu = np.empty((4, len(sample.assets)))
    shocks = np.full(sample.returns.shape, np.nan)
    for column, returns in enumerate(sample.returns.T):
        known = np.flatnonzero(np.isfinite(returns))
        rows = slice(known[0], known[-1] + 1)
        centre, scale = returns[known].mean(), returns[known].std()
        likelihood = _GarchLikelihood((returns[rows] - centre) / scale)
        found = likelihood.best()
        if found.failure:
            raise sample.error([column], found.failure)

        scaled_omega, alpha[column], beta[column] = _coefficients(found.point)
        omega[column] = scaled_omega * scale**2
        mean, variances = centre + scale * found.point[0], scale**2 * likelihood.variances(found.point)
        shocks[rows, column] = (returns[rows] - mean) / np.sqrt(variances)
        # The model's mean log return is mu dt - h / 2, and the likelihood weighs each row by 1 / h.
        mu[column] = (mean + 0.5 / np.mean(1 / variances[likelihood.known])) / sample.dt
    return sample.arguments(correlation(shocks), omega=omega, alpha=alpha, beta=beta, mu=mu)


def _coefficients(point: np.ndarray) -> tuple[float, float, float]:
    """(omega, alpha, beta)."""
    _, log_variance, log_decay, share = point
    persistence, share = max(-math.expm1(log_decay), 0.0), min(share, 1.0)  # scaling may round past a bound
    return math.exp(log_variance + log_decay), share * persistence, (1 - share) * persistence


class _GarchLikelihood:
    """Of one asset's scaled `returns` (T,). A missing return's squared shock counts as its expectation."""

    def __init__(self, returns: np.ndarray) -> None:
        self.known = np.isfinite(returns)
        self._returns = np.nan_to_num(returns)
        early = returns[self.known][: len(_FIRST_WEIGHTS)]
        self._early_variance = np.average(early**2, weights=_FIRST_WEIGHTS[: len(early)])

    def best(self) -> Found:
        """The lowest of the minima that the starts lead to, or a failure if none leads to one."""
        errors = _ERRORS_OF_ONE_ROW / math.sqrt(self.known.sum())
        starts = [np.array([0, 0, math.log(1 - a - b), a / (a + b)]) for a, b in _STARTS]
        ends = [search(self.loss, start, _BOUNDS, errors) for start in starts]
        return min(ends, key=lambda found: (found.failure is not None, found.loss))

    def variances(self, point: np.ndarray) -> np.ndarray:
        """(T,) the variance of each return, given those before it."""
        omega, alpha, beta = _coefficients(point)
        inflow = np.empty(len(self._returns))
        inflow[0] = omega + (alpha + beta) * self._early_variance
        inflow[1:] = omega + alpha * self._shocks(point)[:-1] ** 2
        return self._accumulate(inflow, alpha, beta)

    def loss(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log-likelihood, less a constant, and its gradient."""
        omega, alpha, beta = _coefficients(point)
        shocks, variances = self._shocks(point), self.variances(point)
        surprises = shocks**2 / variances
        loss = 0.5 * (np.log(variances) @ self.known + surprises.sum())

        # How the loss changes with each row's inflow, through that row's variance and all the later ones.
        by_inflow = self._accumulate(0.5 * (self.known - surprises) / variances, alpha, beta, backwards=True)
        by_first, by_later = by_inflow[0] * self._early_variance, by_inflow[1:]
        by_mean = -np.sum(shocks / variances) - 2 * alpha * (by_later @ shocks[:-1])
        by_log_omega = omega * by_inflow.sum()
        by_alpha = by_first + by_later @ np.where(self.known, shocks**2, variances)[:-1]
        by_beta = by_first + by_later @ variances[:-1]

        share, persistence = point[3], alpha + beta
        by_log_decay = by_log_omega - (1 - persistence) * (share * by_alpha + (1 - share) * by_beta)
        return loss, np.array([by_mean, by_log_omega, by_log_decay, persistence * (by_alpha - by_beta)])

    def _shocks(self, point: np.ndarray) -> np.ndarray:
        return (self._returns - point[0]) * self.known

    def _accumulate(
        self, inflow: np.ndarray, alpha: float, beta: float, backwards: bool = False
    ) -> np.ndarray:
        """(T,) each row's inflow plus what is kept of the sum before, solved as a banded system."""
        bands = np.ones((2, len(inflow)), order="F")
        bands[1] = np.where(self.known, -beta, -alpha - beta)
        return lapack.dtbtrs(bands, inflow, uplo="L", trans="T" if backwards else "N", diag="U")[0]
