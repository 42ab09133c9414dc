"""Made-up histories and small models for the markets under test."""

import numpy as np

from sekai import finance


def history(n_assets, rows=60, volatility=0.02):
    """Closes of shape (rows, n_assets)."""
    return 100 * np.exp(np.random.default_rng(7).normal(0, volatility, (rows, n_assets)).cumsum(0))


def panel():
    """Six assets that come and go, with every kind of side data."""
    rng, prices = np.random.default_rng(3), history(6, volatility=0.2)
    prices[rng.random(prices.shape) < 0.25] = np.nan
    fields = {"volume": rng.uniform(1e4, 1e5, prices.shape), "spread": rng.uniform(0, 0.01, prices.shape)}
    return finance.MarketData(prices, fields=fields, exogenous={"rate": rng.random(60)})


def with_side_data(n_assets, rows=60):
    """Assets that are always listed, with a feature and a series that are undefined on some rows."""
    rng = np.random.default_rng(5)
    signal, curve = rng.normal(size=(rows, n_assets)), rng.normal(size=(rows, 2))
    signal[signal > 0.7], curve[curve > 0.7] = np.nan, np.nan
    return finance.MarketData(history(n_assets, rows), fields={"signal": signal}, exogenous={"curve": curve})


def bars(prices):
    """A history with opens, and with rates that change from row to row."""
    rng, shape = np.random.default_rng(9), prices.shape
    fields = {"open": prices * rng.uniform(0.97, 1.03, shape), "fee": rng.uniform(0, 0.5, shape)}
    fields["funding"] = rng.normal(0, 0.01, shape)
    return finance.MarketData(prices, fields=fields, exogenous={"bills": rng.uniform(0, 0.5, len(prices))})


class RandomWalk(finance.MarketModel):
    """A model that runs on the host."""

    n_assets, dt = 2, 0.01

    def simulate(self, rng, n_steps, *, n_paths=None):
        return finance.Simulation(np.exp(rng.normal(0, 0.02, (n_steps + 1, 2)).cumsum(0)))


def some_gbm(rng):
    return finance.GBM(sigma=rng.uniform(0.1, 0.4))
