"""Made-up prices for the tests of `fit`, and ways to read a fitted model."""

import math

import numpy as np
import pytest

from sekai.finance import GARCH, GBM, MeanReverting, RegimeSwitching

KINDS = [GBM, GARCH, MeanReverting, RegimeSwitching]
every_kind = pytest.mark.parametrize("kind", KINDS)
CORR = np.array([[1, 0.6, -0.3], [0.6, 1, 0.1], [-0.3, 0.1, 1]])
# Prices that every kind can be fitted to.
DATA = MeanReverting(theta=20, sigma={"oil": 0.3, "gold": 0.1, "corn": 0.2}, corr=CORR).history(400, seed=0)


def prices_of(returns):
    return 100 * np.exp(np.cumsum(np.concatenate([np.zeros_like(returns[:1]), returns]), axis=0))


def with_holes(prices, share, seed=0):
    return np.where(np.random.default_rng(seed).random(prices.shape) < share, np.nan, prices)


def parts(model):
    return model.regimes if isinstance(model, RegimeSwitching) else (model,)


def volatility(model):
    """Annual, of each asset, in the calmest regime if there are several."""
    if isinstance(model, GARCH):
        return np.sqrt(model.omega / (1 - model.alpha - model.beta) / model.dt)
    return parts(model)[0].sigma


def garch_returns(n_rows, omega=4e-6, alpha=0.1, beta=0.86):
    returns, variance = np.random.default_rng(0).standard_normal(n_rows), omega / (1 - alpha - beta)
    for row in range(n_rows):
        returns[row] *= math.sqrt(variance)
        variance = omega + alpha * returns[row] ** 2 + beta * variance
    return returns


def spells(n_rows, transition):
    """(n_rows,) the regimes of a Markov chain."""
    regimes, totals = np.zeros(n_rows, int), np.cumsum(transition, axis=1)
    for row, uniform in enumerate(np.random.default_rng(1).random(n_rows - 1)):
        regimes[row + 1] = np.searchsorted(totals[regimes[row]], uniform)
    return regimes
