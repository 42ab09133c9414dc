"""The likelihood of normal returns whose mean and covariance follow a hidden Markov chain.

Returns are scaled to a mean of 0 and a variance of 1. There are K regimes, A assets and T rows.
Arrays have the rows last where they can, which keeps NumPy's inner loops long.
"""

from typing import NamedTuple

import numpy as np

from sekai.finance._prices.models.fitting._closed_forms import correlation
from sekai.finance._prices.models.fitting._normal import Explained, GappedReturns, WeightedSums

# The plain likelihood has no maximum, as a regime can shrink onto one row. So each regime also counts one
# row with the moments of the whole sample, and each pair of regimes a fraction of a switch.
_PRIOR_ROWS = 1.0
_PRIOR_SWITCHES = 0.1
_RIDGE = 1e-6  # a variance added to every return, so that assets that move as one leave an inverse


class Regimes(NamedTuple):
    """The parameters of the chain."""

    means: np.ndarray  # (K, A)
    covariances: np.ndarray  # (K, A, A)
    transition: np.ndarray  # (K, K), positive


class RegimeStatistics(NamedTuple):
    """What the returns and the priors say of some `Regimes`."""

    log_likelihood: float  # less a constant
    switches: np.ndarray  # (K, K) the expected number of steps from each regime to each
    moments: list[WeightedSums]  # of each regime, around its mean
    blurs: np.ndarray  # (K, A) each regime's weighted sum of the blur


class RegimeLikelihood:
    """Of `returns` (T, A), NaN where missing, each of which is uncertain by the variance `blur` (T, A)."""

    def __init__(self, returns: np.ndarray, blur: np.ndarray) -> None:
        self._rows = GappedReturns(returns)
        self._pooled = correlation(returns) + _RIDGE * np.eye(returns.shape[1])
        precision = np.linalg.inv(self._pooled)
        self._as_one_regime = Explained(self._rows, np.zeros(returns.shape[1]), precision)
        # An asset's own error cannot exceed the variance that the other assets leave unexplained.
        own = np.minimum(blur + _RIDGE, 1 / precision.diagonal())
        self._blur = np.ascontiguousarray(own.T) * self._rows.known

    def evidence(self, regimes: Regimes) -> RegimeStatistics:
        precisions = np.linalg.inv(regimes.covariances)
        explained = [Explained(self._rows, *pair) for pair in zip(regimes.means, precisions, strict=True)]
        log_densities = np.stack([each.log_densities for each in explained])
        log_densities -= 0.5 * precisions.diagonal(axis1=1, axis2=2) @ self._blur
        chain = posterior(log_densities, regimes.transition)

        total = chain.log_likelihood + _PRIOR_SWITCHES * np.log(regimes.transition).sum()
        moments = []
        for regime, (mean, precision) in enumerate(zip(regimes.means, precisions, strict=True)):
            distance = np.sum(precision * self._pooled) + mean @ precision @ mean
            total += 0.5 * _PRIOR_ROWS * (np.linalg.slogdet(precision)[1] - distance)
            moments.append(self._with_prior(explained[regime].moments(chain.weights[regime]), mean))
        switches = chain.switches + _PRIOR_SWITCHES
        return RegimeStatistics(total, switches, moments, chain.weights @ self._blur.T)

    def guess(self, labels: np.ndarray, n_regimes: int) -> Regimes:
        """The regimes that follow from taking `labels` (T,) for the regime of each row."""
        means = np.zeros((n_regimes, len(self._pooled)))
        moments = []
        for regime, mean in enumerate(means):
            rows, total, products = self._as_one_regime.moments(labels == regime)
            blurred = WeightedSums(rows, total, products + np.diag(self._blur @ (labels == regime)))
            moments.append(self._with_prior(blurred, mean))
        switches = np.ones((n_regimes, n_regimes))
        np.add.at(switches, (labels[:-1], labels[1:]), 1)
        return from_moments(means, moments, switches)

    def surprises(self) -> np.ndarray:
        """(T,) how unlike the whole sample each row is, for each return that it has."""
        return self._as_one_regime.distances / np.maximum(self._rows.known.sum(axis=0), 1)

    def _with_prior(self, moments: WeightedSums, mean: np.ndarray) -> WeightedSums:
        return WeightedSums(
            moments.rows + _PRIOR_ROWS,
            moments.total - _PRIOR_ROWS * mean,
            moments.products + _PRIOR_ROWS * (self._pooled + np.outer(mean, mean)),
        )


def from_moments(centres: np.ndarray, moments: list[WeightedSums], switches: np.ndarray) -> Regimes:
    """The regimes that have these `moments` around `centres` (K, A), and these `switches` (K, K)."""
    shifts = np.stack([each.total / each.rows for each in moments])
    products = np.stack([each.products / each.rows for each in moments])
    covariances = products - shifts[:, :, None] * shifts[:, None, :]
    return Regimes(centres + shifts, covariances, switches / switches.sum(axis=1, keepdims=True))


class Posterior(NamedTuple):
    """What all the rows together say of a Markov chain."""

    log_likelihood: float
    weights: np.ndarray  # (K, T) the probability of each regime at each row
    switches: np.ndarray  # (K, K) the expected number of steps from each regime to each


def posterior(log_densities: np.ndarray, transition: np.ndarray) -> Posterior:
    """The forward-backward algorithm, on `log_densities` (K, T) and a positive `transition` (K, K).

    The regimes are equally likely at the first row.
    """
    peaks = log_densities.max(axis=0)
    densities = np.exp(log_densities - peaks)
    # Each regime's probability given the rows up to here, and its relative likelihood for those from here on.
    so_far = _running_products(densities[:, 0], transition[:, :, None] * densities[:, 1:])
    to_come = _running_products(densities[:, -1], transition.T[:, :, None] * densities[:, -2::-1])[:, ::-1]

    predicted = np.empty_like(so_far)
    predicted[:, 0], predicted[:, 1:] = 1 / len(transition), transition.T @ so_far[:, :-1]
    log_likelihood = np.log((predicted * densities).sum(axis=0)).sum() + peaks.sum()
    updates = to_come / (predicted * to_come).sum(axis=0)
    return Posterior(log_likelihood, predicted * updates, transition * (so_far[:, :-1] @ updates[:, 1:].T))


def _running_products(first: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """(K, n + 1): the row vector `first` (K,) times the first 0, 1, ... n of `matrices` (K, K, n).

    Each result is scaled to sum to 1. Multiplying neighbours halves the problem, so Python takes about
    log2(n) steps in place of n.
    """
    count = matrices.shape[-1]
    if count == 0:
        return (first / first.sum())[:, None]
    evens, odds = matrices[..., 0::2], matrices[..., 1::2]
    pairs = np.einsum("ijt,jkt->ikt", evens[..., : count // 2], odds)
    after_pairs = _running_products(first, pairs / pairs.sum(axis=(0, 1)))
    between = np.einsum("it,ijt->jt", after_pairs[:, : evens.shape[-1]], evens)

    products = np.empty((len(first), count + 1))
    products[:, 0::2], products[:, 1::2] = after_pairs, between / between.sum(axis=0)
    return products
