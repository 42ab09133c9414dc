"""A normal distribution over the assets' returns, on rows in which some of them are missing."""

from typing import NamedTuple

import numpy as np


class WeightedSums(NamedTuple):
    """Weighted sums over rows, of the returns less a mean."""

    rows: float  # the sum of the weights
    total: np.ndarray  # (A,)
    products: np.ndarray  # (A, A)


class _Gaps(NamedTuple):
    """The R rows that each lack M assets. They are solved together, once for each of P sets of assets."""

    rows: np.ndarray  # (R,)
    sets: np.ndarray  # (P, M) columns
    set_of_row: np.ndarray  # (R,)


class GappedReturns:
    """`returns` (T, A), which are NaN where missing, indexed by what each row lacks."""

    def __init__(self, returns: np.ndarray) -> None:
        missing = np.isnan(returns)
        # Assets come first, which keeps NumPy's inner loops long.
        self.values = np.ascontiguousarray(np.nan_to_num(returns).T)
        self.known = np.ascontiguousarray(~missing.T)
        self.gaps = []
        lacking = missing.sum(axis=1)
        for count in np.unique(lacking[lacking > 0]):
            rows = np.flatnonzero(lacking == count)
            columns = np.nonzero(missing[rows])[1].reshape(len(rows), count)
            sets, set_of_row = np.unique(columns, axis=0, return_inverse=True)
            self.gaps.append(_Gaps(rows, sets, set_of_row.ravel()))


class Explained:
    """`rows` under the normal distribution with `mean` (A,) and the inverse covariance `precision` (A, A).

    Each row's known returns have `log_densities` (T,), less a constant, and squared Mahalanobis `distances`
    (T,). Both are found by filling each gap with its expectation given the rest of its row.
    """

    def __init__(self, rows: GappedReturns, mean: np.ndarray, precision: np.ndarray) -> None:
        self._gaps = rows.gaps
        self._residuals = residuals = (rows.values - mean[:, None]) * rows.known
        self._uncertainties = []  # for each of the gaps, (P, M, M) covariances of what is missing
        log_determinants = np.full(residuals.shape[1], np.linalg.slogdet(precision)[1])
        pulls = precision @ residuals
        for gaps in rows.gaps:
            blocks = precision[gaps.sets[:, :, None], gaps.sets[:, None, :]]
            uncertainty = np.linalg.inv(blocks)
            cells = gaps.sets[gaps.set_of_row], gaps.rows[:, None]
            residuals[cells] = -np.einsum("rij,rj->ri", uncertainty[gaps.set_of_row], pulls[cells])
            log_determinants[gaps.rows] -= np.linalg.slogdet(blocks)[1][gaps.set_of_row]
            self._uncertainties.append(uncertainty)
        self.distances = np.einsum("at,at->t", residuals, pulls)
        self.log_densities = 0.5 * (log_determinants - self.distances)

    def moments(self, weights: np.ndarray) -> WeightedSums:
        """The expected sums around the mean, with `weights` (T,) on the rows."""
        weighted = self._residuals * weights
        products = weighted @ self._residuals.T
        for gaps, uncertainty in zip(self._gaps, self._uncertainties, strict=True):
            of_sets = np.bincount(gaps.set_of_row, weights[gaps.rows])
            cells = gaps.sets[:, :, None] * len(products) + gaps.sets[:, None, :]
            unseen = np.bincount(cells.ravel(), (uncertainty * of_sets[:, None, None]).ravel(), products.size)
            products += unseen.reshape(products.shape)
        return WeightedSums(weights.sum(), weighted.sum(axis=1), products)
