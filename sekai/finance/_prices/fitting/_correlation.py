"""Correlations between series that have gaps."""

import numpy as np

_FEWEST_SHARED_ROWS = 20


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
