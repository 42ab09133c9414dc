"""The best trading on signals that fade, with no limit on positions (Gârleanu and Pedersen, 2013).

Risk and cost share one covariance Σ, so the recursion is on numbers. At step t the best positions are
`kept[t] * x + inverse(Σ) @ (f @ weights[t])`, for the positions x [A] and the signals f [A, K].
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai.utils import _checks as check

MAX_STEPS = 100_000
MAX_CELLS = 10**7


class SignalProblem(NamedTuple):
    """The parameters of SignalTrading-v0 that the optimum of one asset depends on."""

    n_steps: int
    strengths: tuple[float, ...]
    half_lives: tuple[float, ...]
    risk_aversion: float
    cost: float

    def check_size(self) -> None:
        """Refuse a problem that would take too long."""
        check.size("n_steps, for the exact optimum,", self.n_steps, MAX_STEPS)
        check.size("n_steps x signals, for the exact optimum,", self.n_steps * len(self.strengths), MAX_CELLS)


class SignalSolution(NamedTuple):
    """For T steps and K signals. The last two are of a single asset."""

    kept: Tensor  # [T]
    weights: Tensor  # [T, K]
    value: Tensor  # the expected return of an episode
    position_variance: Tensor  # the largest at any step


def solve(problem: SignalProblem) -> SignalSolution:
    """The optimum of a problem whose `risk_aversion` or `cost` is above zero."""
    variances, persistence = np.square(problem.strengths), 0.5 ** (1 / np.array(problem.half_lives))
    kept, weights = np.empty(problem.n_steps), np.empty((problem.n_steps, len(variances)))
    # To the steps after this one, a position x is worth `x * (f @ promise) - burden * x**2 / 2`.
    value, burden, promise = 0.0, 0.0, np.zeros_like(variances)
    for step in reversed(range(problem.n_steps)):
        curvature, forecast = problem.risk_aversion + problem.cost + burden, 1 + persistence * promise
        kept[step], weights[step] = problem.cost / curvature, forecast / curvature
        value += (forecast * weights[step]) @ variances / 2
        burden, promise = kept[step] * (problem.risk_aversion + burden), kept[step] * forecast
    largest = _largest_position_variance(kept, weights, variances, persistence)
    return SignalSolution(*(torch.from_numpy(np.asarray(one)) for one in (kept, weights, value, largest)))


def _largest_position_variance(
    kept: np.ndarray, weights: np.ndarray, variances: np.ndarray, persistence: np.ndarray
) -> float:
    largest, variance = 0.0, 0.0
    covariances = np.zeros_like(variances)  # of the position that a step begins with, and each signal
    for share, weight in zip(kept, weights, strict=True):
        variance = share**2 * variance + 2 * share * weight @ covariances + weight**2 @ variances
        covariances = persistence * (share * covariances + weight * variances)
        largest = max(largest, variance)
    return largest
