"""The best hedge under GBM, by backward induction over the log price and the holding.

The grid of log prices moves with their drift, so that an expectation is the same convolution at each step.
The worth of the later steps is linear between two holdings of the grid, and a step's own reward is exact.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai.dynamics._hedging import black_scholes
from sekai.utils import _checks as check

MAX_NODES = 400_000  # steps times prices
_MAX_DEVIATION, _MAX_DRIFT = 3, 10  # of the log price over a whole episode
_FEWEST_NODES, _MOST_NODES = 2, 4  # in one deviation of a step's log return
_REACH = 5.5  # in deviations; a normal lies beyond that once in 26 million draws
_SHOCKS = 241  # for the moments of one step; so many because the payoff has a kink
_CELLS_WITH_DELTA, _CELLS_AGAINST = 160, 32  # among the holdings of the delta's sign, and of the other
_PRICES_A_BLOCK = 4  # so that a block's table of all trades stays in the processor's cache


class HedgingProblem(NamedTuple):
    """The parameters of Hedging-v0 that the optimum depends on."""

    sign: int  # 1 for a call, -1 for a put
    strike: float
    s0: float
    n_steps: int
    drift: float  # the mean of one step's log return
    deviation: float  # and its deviation
    implied_deviation: float  # the same at the implied volatility
    cost: float
    risk_aversion: float

    @property
    def resolution(self) -> float:
        """The nodes in one deviation of a step. A low implied volatility bends the option's value sharply."""
        if self.deviation >= _MOST_NODES * self.implied_deviation:
            return _MOST_NODES
        return max(self.deviation / self.implied_deviation, _FEWEST_NODES)

    def check_size(self) -> None:
        """Refuse a problem that the grid would take too long for, or could not cover."""
        deviation, drift = self.deviation * math.sqrt(self.n_steps), abs(self.drift) * self.n_steps
        check.size("sigma * sqrt(maturity), for the exact optimum,", deviation, _MAX_DEVIATION)
        check.size("the log price's drift until maturity, for the exact optimum,", drift, _MAX_DRIFT)
        nodes = self.n_steps * len(_nodes(self, self.n_steps))
        check.size("n_steps x the prices of the grid, for the exact optimum,", nodes, MAX_NODES)


class HedgingSolution(NamedTuple):
    """For T steps, P prices and H holdings."""

    value: Tensor  # the expected return of an episode
    holdings: Tensor  # [H] rising from -1 to 1
    trades: Tensor  # [T, P, H] float32: what to add to each holding
    bands: Tensor  # [T, P, 2] the lowest and the highest holding that is left alone


class _Moments(NamedTuple):
    """Of one step's moves of the asset and of the option, from each of P prices; each [P, 1]."""

    asset: np.ndarray
    option: np.ndarray
    asset_squared: np.ndarray
    product: np.ndarray
    option_squared: np.ndarray


def solve(problem: HedgingProblem) -> HedgingSolution:
    """The optimum of a problem that has passed `check_size`."""
    from scipy.ndimage import convolve1d  # here, as SciPy is slow to import and making an env needs none

    holdings = _holdings(problem.sign)
    nodes, kernel = _nodes(problem, problem.n_steps), _weights(_nodes(problem, 1))
    trades = np.empty((problem.n_steps, len(nodes), len(holdings)), np.float32)
    bands = np.empty((problem.n_steps, len(nodes), 2))
    values = np.zeros((len(nodes), len(holdings)))
    for step in reversed(range(problem.n_steps)):
        prices = problem.s0 * np.exp(step * problem.drift + nodes * problem.deviation)[:, None]
        later = convolve1d(values, kernel, axis=0, mode="nearest")
        values, targets = _best_trades(problem, prices, holdings, _moments(problem, prices, step), later)
        trades[step] = targets - holdings
        bands[step, :, 0] = np.where(targets > holdings, targets, -1).max(1)
        bands[step, :, 1] = np.where(targets < holdings, targets, 1).min(1)
    value = np.array(values[len(nodes) // 2, np.abs(holdings).argmin()] + _mean_gain_of_the_sale(problem))
    return HedgingSolution(*map(torch.from_numpy, (value, holdings, trades, bands)))


def best_holding(
    problem: HedgingProblem, solution: HedgingSolution, step: Tensor, price: Tensor, held: Tensor
) -> Tensor:
    """[N] what to hold next, interpolated between the prices and the holdings of the grid."""
    holdings = solution.holdings.to(held.dtype)

    def trade_at(row: Tensor, held: Tensor) -> Tensor:
        column = (torch.bucketize(held.contiguous(), holdings) - 1).clamp(0, len(holdings) - 2)
        across = (held - holdings[column]) / (holdings[column + 1] - holdings[column])
        left, right = (solution.trades[step, row, at].to(held.dtype) for at in (column, column + 1))
        return torch.lerp(left, right, across)

    # The band moves with the price. Each node is asked about the same place in its own band, or else the
    # edges would blur, and the policy would trade a little where it should not.
    row, up = _place(problem, solution, step, price)
    shift = (solution.bands[step, row + 1] - solution.bands[step, row]).mean(1).to(held.dtype)
    below, above = trade_at(row, held - up * shift), trade_at(row + 1, held + (1 - up) * shift)
    return (held + torch.lerp(below, above, up)).clamp(-1, 1)


def no_trade_band(problem: HedgingProblem, solution: HedgingSolution, step: Tensor, price: Tensor) -> Tensor:
    """[..., 2] the lowest and the highest holding that the optimum leaves alone, at each `price` [...]."""
    row, up = _place(problem, solution, step, price)
    below, above = solution.bands[step, row], solution.bands[step, row + 1]
    return torch.lerp(below.to(up.dtype), above.to(up.dtype), up[..., None])


def _place(
    problem: HedgingProblem, solution: HedgingSolution, step: Tensor, price: Tensor
) -> tuple[Tensor, Tensor]:
    """The node below each price, and the fraction of the way to the next. Off the grid, the nearest end."""
    last = solution.trades.shape[1] - 1
    climb = torch.log(price / problem.s0) - step.to(price.dtype) * problem.drift
    # Without volatility all nodes have one price, and any will do.
    spacing = max(problem.deviation / problem.resolution, 1e-30)
    place = (climb / spacing + last / 2).clamp(0, last)
    row = place.long().clamp(max=last - 1)
    return row, place - row


def _holdings(sign: int) -> np.ndarray:
    """They are closest near 0 and near the ends, where the band of an option with little gamma is narrow."""

    def from_0_to_1(cells: int) -> np.ndarray:
        even = np.linspace(0, 1, cells + 1)
        return (even + np.sin(np.pi / 2 * even) ** 2) / 2

    return np.unique(np.append(sign * from_0_to_1(_CELLS_WITH_DELTA), -sign * from_0_to_1(_CELLS_AGAINST)))


def _reach(deviation: float) -> float:
    """The reward has the square of the price in it, which shifts the paths that matter by two deviations."""
    return _REACH + 2 * deviation


def _nodes(problem: HedgingProblem, steps: int) -> np.ndarray:
    """The sums of `steps` standard normals that matter, evenly spaced around 0."""
    spread = math.sqrt(steps)
    most = math.ceil(_reach(problem.deviation * spread) * spread * problem.resolution)
    return np.arange(-most, most + 1) / problem.resolution


def _weights(shocks: np.ndarray) -> np.ndarray:
    density = np.exp(-(shocks**2) / 2)
    return density / density.sum()


def _option_value(problem: HedgingProblem, prices: np.ndarray | float, deviation: float) -> np.ndarray:
    price, spread = (torch.as_tensor(one, dtype=torch.float64) for one in (prices, deviation))
    return black_scholes.value(problem.sign, price, problem.strike, spread).numpy()


def _mean_gain_of_the_sale(problem: HedgingProblem) -> np.ndarray:
    """The premium less the expected payoff. No hedge changes it, so the induction leaves it out."""
    steps, deviation = problem.n_steps, problem.deviation
    forward = problem.s0 * math.exp(steps * (problem.drift + deviation**2 / 2))
    premium = _option_value(problem, problem.s0, problem.implied_deviation * math.sqrt(steps))
    return premium - _option_value(problem, forward, deviation * math.sqrt(steps))


def _moments(problem: HedgingProblem, prices: np.ndarray, step: int) -> _Moments:
    def option_value(prices: np.ndarray, steps_left: int) -> np.ndarray:
        return _option_value(problem, prices, problem.implied_deviation * math.sqrt(steps_left))

    shocks = np.linspace(-1, 1, _SHOCKS) * (_reach(problem.deviation) + 2)
    after, left = prices * np.exp(problem.drift + problem.deviation * shocks), problem.n_steps - step
    asset, option = after - prices, option_value(after, left - 1) - option_value(prices, left)
    weights = _weights(shocks)[:, None]
    return _Moments(*(one @ weights for one in (asset, option, asset**2, asset * option, option**2)))


def _best_trades(
    problem: HedgingProblem, prices: np.ndarray, holdings: np.ndarray, moments: _Moments, later: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """[P, H] the value of each holding before it is traded, and the holding to trade to.

    Every target is tried. A large expected gain makes the quadratic reward welcome a cost, so the values
    need not be concave, and a local search could miss the best.
    """
    aversion, unit_cost = problem.risk_aversion, problem.cost * prices
    mean = holdings * moments.asset - moments.option
    square = holdings**2 * moments.asset_squared - 2 * holdings * moments.product + moments.option_squared
    # Trading `size` units to a holding is worth `free - size * (linear + size * quadratic)`.
    free = holdings * moments.asset - aversion * square / 2 + later
    linear, quadratic = unit_cost * (1 - aversion * mean), aversion * unit_cost**2 / 2

    best, sizes = np.empty(free.shape, np.int64), np.abs(holdings - holdings[:, None])
    for first in range(0, len(prices), _PRICES_A_BLOCK):
        block = slice(first, first + _PRICES_A_BLOCK)
        loss = sizes * quadratic[block, None]
        loss += linear[block, None]
        loss *= sizes
        loss -= free[block, None]
        best[block] = loss.argmin(2)

    def worth_at(column: np.ndarray) -> np.ndarray:
        size = np.abs(holdings[column] - holdings)
        paid = size * (np.take_along_axis(linear, column, 1) + size * quadratic)
        return np.take_along_axis(free, column, 1) - paid

    # Between the best holding of the grid and each of its neighbours, the worth is a parabola.
    values = at_best = worth_at(best)
    targets = holdings[best]
    for neighbour in (np.maximum(best - 1, 0), np.minimum(best + 1, len(holdings) - 1)):
        width, rise = holdings[neighbour] - holdings[best], worth_at(neighbour) - at_best
        paid = unit_cost * np.sign(holdings[neighbour] + holdings[best] - 2 * holdings)
        bulge = aversion / 2 * (moments.asset_squared - 2 * paid * moments.asset + paid**2) * width**2
        slope = np.maximum(rise + bulge, 0)
        share = np.divide(slope, 2 * bulge, out=np.zeros_like(slope), where=bulge > 0).clip(max=1)
        peak = at_best + share * (rise + bulge * (1 - share))
        targets = np.where(peak > values, holdings[best] + share * width, targets)
        values = np.maximum(peak, values)
    return values, targets
