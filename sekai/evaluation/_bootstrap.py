"""How uncertain a Sharpe ratio over one history is, by a circular block bootstrap."""

import math

import numpy as np

from sekai.evaluation._intervals import student_quantile

RESAMPLES = 2000
FEWEST_BLOCKS = 4
_ROUNDING = 1e-12  # a deviation of returns below this is none, which makes the Sharpe ratio 0


class BlockBootstrap:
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

    def _of_each_block(self, values: np.ndarray) -> np.ndarray:
        """`(T, K)` the sum of the block that starts on each row, and wraps around the end."""
        totals = np.cumsum(np.concatenate([np.zeros_like(values[:1]), values, values[: self.block]]), 0)
        return totals[self.block : self.block + self.rows] - totals[: self.rows]
