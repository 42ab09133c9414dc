"""Confidence intervals for a mean over episodes, which on a history may overlap."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Evidence(NamedTuple):
    """How much a set of episodes can say."""

    independent: float  # the number of independent episodes whose mean would be as precise
    freedom: float  # the degrees of freedom of their variance

    def error(self, values: np.ndarray) -> float:
        """The standard error of the mean of `values`; infinite when all episodes are really one."""
        # Episodes that overlap also resemble one another, so their spread is too small by the same logic.
        return float(values.std()) / math.sqrt(self.independent - 1) if self.freedom else math.inf

    def margin(self, values: np.ndarray, confidence: float) -> float:
        """Half the width of the interval around the mean of `values`."""
        return student_quantile(confidence, self.freedom) * self.error(values) if self.freedom else math.inf


def independent_episodes(n: int) -> Evidence:
    """Of `n` simulated paths."""
    return Evidence(float(n), float(n - 1))


def overlapping_windows(starts: np.ndarray, length: int) -> Evidence:
    """Of windows of `length` rows from `starts`, correlated by the share of rows that they have in common.

    With R those correlations and M the centring matrix, the mean is worth n² / sum(R) episodes, and the
    degrees of freedom are Satterthwaite's, trace(MR)² / trace(MRMR).
    """
    rows, counts = np.unique(starts, return_counts=True)
    if len(rows) == 1:
        return Evidence(1.0, 0.0)
    n, counts = float(len(starts)), counts.astype(np.float64)
    sums, squares = counts.copy(), counts.copy()  # of each row of R, and of its squares
    for lag in range(1, min(length, len(rows))):
        shared = (1 - (rows[lag:] - rows[:-lag]) / length).clip(min=0)
        for totals, weight in ((sums, shared), (squares, shared * shared)):
            totals[lag:] += weight * counts[:-lag]
            totals[:-lag] += weight * counts[lag:]
    total = float(counts @ sums)
    spread = counts @ squares - 2 * counts @ sums**2 / n + (total / n) ** 2
    return Evidence(n * n / total, max((n - total / n) ** 2 / spread, 1.0) if spread > 0 else 1.0)


def student_quantile(confidence: float, freedom: float) -> float:
    """The t that Student's distribution stays within, either side of 0, with probability `confidence`."""
    return float(stdtrit(freedom, (1 + confidence) / 2))
