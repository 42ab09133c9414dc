"""The estimates that are formulas: GBM, MeanReverting, and correlations between series that have gaps."""

import math

import numpy as np
from numpy.typing import ArrayLike

from sekai._tensors.portable import constant
from sekai.finance._data._market_data import MarketData
from sekai.finance._prices.models._correlation import decayed_time
from sekai.finance._prices.models.fitting._sample import (
    HIGHEST_PRICE,
    LOWEST_PRICE,
    ROUNDING,
    Arguments,
    ReturnSample,
    read_sample,
)
from sekai.utils._warnings import warn

_FEWEST_FOR_GBM = 10
_FEWEST_FOR_REVERTING = 20
_FEWEST_SHARED_ROWS = 20


def gbm_arguments(data: MarketData | ArrayLike, dt: float | None) -> Arguments:
    """The arguments of the GBM whose log returns have the sample's means, variances and correlations."""
    sample = read_sample("GBM", data, dt, _FEWEST_FOR_GBM)
    returns = sample.returns
    return gbm_with_moments(
        sample, np.nanmean(returns, axis=0), np.nanstd(returns, axis=0, ddof=1), correlation(returns)
    )


def gbm_with_moments(
    sample: ReturnSample, means: np.ndarray, deviations: np.ndarray, corr: np.ndarray
) -> Arguments:
    """The arguments of a GBM, from the `means` and `deviations` (A,) of its log returns over one step."""
    mu = (means + deviations**2 / 2) / sample.dt  # the mean price grows faster than the log price
    return sample.arguments(corr, mu=mu, sigma=deviations / math.sqrt(sample.dt))


def reverting_arguments(data: MarketData | ArrayLike, dt: float | None) -> Arguments:
    """The arguments of MeanReverting, from a regression of each return on the log price before it."""
    sample = read_sample("MeanReverting", data, dt, _FEWEST_FOR_REVERTING)
    returns = sample.returns
    before = np.where(np.isfinite(returns), sample.log_prices[:-1], np.nan)
    sample.refuse(np.nanstd(before, axis=0) < ROUNDING, "the price is constant until its last move")
    mean_before, mean_return = np.nanmean(before, axis=0), np.nanmean(returns, axis=0)
    distances, moves = before - mean_before, returns - mean_return

    # The share of the way to its level that the log price goes in one step.
    pull = -np.nansum(distances * moves, axis=0) / np.nansum(distances**2, axis=0)
    sample.refuse(pull >= 1, "the price reverts within one row, so its speed takes more frequent data")
    level = mean_before + np.divide(mean_return, pull, out=np.full_like(pull, np.inf), where=pull > 0)
    # A pull so weak that its level lies beyond any price is a trend too.
    trends = (level <= math.log(LOWEST_PRICE)) | (level >= math.log(HIGHEST_PRICE))
    _report_trends(sample, trends)
    pull[trends] = 0.0
    mean = np.exp(level, out=sample.last_prices.copy(), where=~trends)

    shocks = moves + pull * distances
    deviations = np.sqrt(np.nansum(shocks**2, axis=0) / (np.isfinite(shocks).sum(axis=0) - 2))
    sample.refuse(deviations < ROUNDING, "the price reverts at a constant rate, with no volatility")
    theta = -np.log1p(-pull) / sample.dt
    # A step shows only what is left of each shock at its end, which shrinks variances and correlations.
    overlap = decayed_time(constant(np.add.outer(theta, theta)), constant(sample.dt)).numpy()
    left = np.sqrt(overlap.diagonal())
    corr = made_valid(pairwise_correlation(shocks) * np.outer(left, left) / overlap)
    return sample.arguments(corr, theta=theta, mean=mean, sigma=deviations / left)


def _report_trends(sample: ReturnSample, trends: np.ndarray) -> None:
    """Most wide universes hold a few prices that trend, which should not stop the fit of the others."""
    columns, cause = np.flatnonzero(trends), "the price trends, and does not revert to a mean"
    if trends.all():
        raise sample.error(columns, cause)
    if trends.any():
        warn(f"theta is 0 for {sample.names(columns)}: {cause}")


def correlation(shocks: np.ndarray) -> np.ndarray:
    """A valid (A, A) correlation matrix of `shocks` (T, A), which are NaN where unknown."""
    return made_valid(pairwise_correlation(shocks))


def pairwise_correlation(shocks: np.ndarray) -> np.ndarray:
    """(A, A) each pair's correlation over the rows that have both. With gaps, the whole may be invalid.

    A pair that shares too few rows gets the mean of the other pairs, which is nearer the truth than 0 for
    the assets of one market.
    """
    known = np.isfinite(shocks).astype(np.float64)
    scaled = np.nan_to_num((shocks - np.nanmean(shocks, axis=0)) / np.nanstd(shocks, axis=0))
    # These products are `DataFrame.corr`, which loops over the pairs and takes seconds for a wide universe.
    shared = known.T @ known
    rows = np.maximum(shared, 1)
    means = scaled.T @ known / rows  # [i, j] is that of i, over the rows that j has too
    variances = np.square(scaled).T @ known / rows - means**2
    covariances = scaled.T @ scaled / rows - means * means.T

    counts = shared.diagonal()
    varies = variances > 1e-12
    measured = varies & varies.T & (shared >= np.minimum.outer(counts, counts).clip(max=_FEWEST_SHARED_ROWS))
    np.fill_diagonal(measured, False)
    estimates = covariances[measured] / np.sqrt((variances * variances.T)[measured])
    matrix = np.full(shared.shape, estimates.mean() if estimates.size else 0.0)
    matrix[measured] = estimates
    np.fill_diagonal(matrix, 1.0)
    return matrix


def made_valid(matrix: np.ndarray) -> np.ndarray:
    """A correlation matrix close to the symmetric `matrix`: its negative eigenvalues become 0."""
    values, vectors = np.linalg.eigh(matrix)
    if values[0] < 0:
        matrix = (vectors * values.clip(min=0)) @ vectors.T
    return correlation_of(matrix)


def correlation_of(covariance: np.ndarray) -> np.ndarray:
    """The (A, A) correlations in a covariance matrix: exactly symmetric, with exact ones on the diagonal."""
    deviations = np.sqrt(covariance.diagonal())
    matrix = ((covariance + covariance.T) / 2 / np.outer(deviations, deviations)).clip(-1, 1)
    np.fill_diagonal(matrix, 1.0)
    return matrix
