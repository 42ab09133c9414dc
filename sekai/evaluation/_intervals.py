"""Confidence intervals: for a mean over episodes, which may overlap, and for one history's Sharpe ratio."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from sekai.utils import _checks as check


class EffectiveSample(NamedTuple):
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


def checked_confidence(confidence: float) -> float:
    """The level of an interval."""
    return check.real("confidence", confidence, at_least=0.01, at_most=0.9999)


def independent_episodes(n: int) -> EffectiveSample:
    """Of `n` simulated paths."""
    return EffectiveSample(float(n), float(n - 1))


def overlapping_windows(starts: np.ndarray, length: int) -> EffectiveSample:
    """Of windows of `length` rows from `starts`, correlated by the share of rows that they have in common.

    With R those correlations and M the centring matrix, the mean is worth n² / sum(R) episodes, and the
    degrees of freedom are Satterthwaite's, trace(MR)² / trace(MRMR).
    """
    rows, counts = np.unique(starts, return_counts=True)
    if len(rows) == 1:
        return EffectiveSample(1.0, 0.0)
    n, counts = float(len(starts)), counts.astype(np.float64)
    sums, squares = counts.copy(), counts.copy()  # of each row of R, and of its squares
    for lag in range(1, min(length, len(rows))):
        shared = (1 - (rows[lag:] - rows[:-lag]) / length).clip(min=0)
        for totals, weight in ((sums, shared), (squares, shared * shared)):
            totals[lag:] += weight * counts[:-lag]
            totals[:-lag] += weight * counts[lag:]
    total = float(counts @ sums)
    spread = counts @ squares - 2 * counts @ sums**2 / n + (total / n) ** 2
    return EffectiveSample(n * n / total, max((n - total / n) ** 2 / spread, 1.0) if spread > 0 else 1.0)


def student_quantile(confidence: float, freedom: float) -> float:
    """The t that Student's distribution stays within, either side of 0, with probability `confidence`."""
    return float(stdtrit(freedom, (1 + confidence) / 2))


RESAMPLES = 2000
FEWEST_BLOCKS = 4
_ROUNDING = 1e-12  # a deviation of returns below this is none, which makes the Sharpe ratio 0


class SharpeBootstrap:
    """Resamples `(T, K)` excess returns in blocks of consecutive rows, the same for all K columns.

    Blocks keep the clusters of volatility and the autocorrelation, and sharing them pairs the columns.

    Attributes:
        block: the rows in one block, `1.5 T^(1/3)`.
        sharpe_ratios: `(RESAMPLES, K)`, annual.
    """

    def __init__(self, returns: np.ndarray, periods_per_year: float) -> None:
        self.rows = len(returns)
        self.block = min(math.ceil(1.5 * self.rows ** (1 / 3)), self.rows)
        self.blocks = math.ceil(self.rows / self.block)
        # Around the mean, so that a steady return leaves no rounding error behind as variance.
        mean = returns.mean(0)
        sums, squares = (self._of_each_block(power) for power in (returns - mean, (returns - mean) ** 2))
        rng, count = np.random.default_rng(0), self.blocks * self.block
        self.sharpe_ratios = np.zeros((RESAMPLES, returns.shape[1]))
        for ratios in self.sharpe_ratios:
            starts = rng.integers(self.rows, size=self.blocks)
            shift = sums[starts].sum(0) / count
            deviation = np.sqrt((squares[starts].sum(0) / count - shift**2).clip(min=0))
            np.divide(mean + shift, deviation, out=ratios, where=deviation > _ROUNDING)
        self.sharpe_ratios *= math.sqrt(periods_per_year)

    def margin(self, resampled: np.ndarray, confidence: float) -> float:
        """Half the width of a statistic's interval, from its `resampled` values. Infinite for few rows."""
        if self.blocks < FEWEST_BLOCKS:
            return math.inf
        # Blocks are spread around the sample's own mean, so a few of them vary too little.
        error = resampled.std(ddof=1) * math.sqrt(self.blocks / (self.blocks - 1))
        return student_quantile(confidence, self.blocks - 1) * float(error)

    def p_values(self, differences: np.ndarray, resampled: np.ndarray) -> np.ndarray:
        """`(K,)` the chance of so large a difference among all K, if none is truly above 0.

        It is the step-down test of Romano and Wolf (2005), on `differences` `(K,)` and their `resampled`
        values `(RESAMPLES, K)`. A difference that is NaN in those, or that rests on few rows, gets NaN.
        """
        chances, errors = np.full(len(differences), math.nan), resampled.std(0, ddof=1)
        if self.blocks < FEWEST_BLOCKS:
            return chances
        chances[errors <= _ROUNDING] = 1.0  # the baseline under another name
        tested = np.flatnonzero(errors > _ROUNDING)
        # As in `margin`, the errors are a little too small, and are themselves estimated from few blocks.
        freedom = self.blocks - 1
        scores = differences[tested] / errors[tested] * math.sqrt(freedom / self.blocks)
        uncertainty = np.sqrt(freedom / np.random.default_rng(1).chisquare(freedom, (RESAMPLES, 1)))
        by_luck = (resampled - resampled.mean(0))[:, tested] / errors[tested] * uncertainty
        # Each score meets the best by luck among those that are no larger than it.
        order = np.argsort(scores)
        best = np.maximum.accumulate(by_luck[:, order], axis=1)
        passed = ((best >= scores[order]).sum(0) + 1) / (RESAMPLES + 1)
        chances[tested[order]] = np.maximum.accumulate(passed[::-1])[::-1]
        return chances

    def _of_each_block(self, values: np.ndarray) -> np.ndarray:
        """`(T, K)` the sum of the block that starts on each row, and wraps around the end."""
        totals = np.cumsum(np.concatenate([np.zeros_like(values[:1]), values, values[: self.block]]), 0)
        return totals[self.block : self.block + self.rows] - totals[: self.rows]
