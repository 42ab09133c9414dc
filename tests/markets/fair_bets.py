"""Random cases of the markets that hold weights, on prices that are a fair bet against cash."""

import math
from typing import NamedTuple

import numpy as np

from sekai import finance
from tests.markets.drawn_cases import Case, log_uniform, pick

DT = 1 / 252
# Long enough that the luck of the history itself is small beside that of the episodes drawn from it.
HISTORY_ROWS = 60_000


class Prices(NamedTuple):
    """Assets that are a fair bet against cash."""

    parameters: dict
    returns: np.ndarray  # the simple returns that an asset can have in one step
    chances: np.ndarray
    leverages: tuple = (0.5, 1.0, 3.0, 30.0, 1e4)


def still_prices(rng, n_assets, mean):
    """Without noise, the smallest gain shows."""
    model = finance.GBM(math.log1p(mean) / DT, 0.0, n_assets=n_assets)
    # Leverage would magnify the rounding of the drift.
    return Prices({"model": model}, np.array([mean]), np.ones(1), leverages=(0.5, 1.0, 3.0))


def lognormal_prices(rng, n_assets, mean):
    sigma = log_uniform(rng, 0.01, 4.0)
    model = finance.GBM(math.log1p(mean) / DT, sigma, corr=pick(rng, -0.3, 0.0, 1.0), n_assets=n_assets)
    shocks = np.linspace(-8, 8, 4001)
    density = np.exp(-(shocks**2) / 2)
    returns = (1 + mean) * np.exp(sigma * math.sqrt(DT) * shocks - sigma**2 * DT / 2) - 1
    return Prices({"model": model}, returns, density / density.sum())


def three_returns(rng, mean):
    """Equally likely and lopsided, so that longs and shorts are not ruined alike."""
    return mean + pick(rng, -1, 1) * log_uniform(rng, 1e-3, 0.3) * np.array([-2.0, 0.5, 1.5])


def bootstrapped_prices(rng, n_assets, mean):
    returns = three_returns(rng, mean)
    table = np.stack([np.roll(returns, asset) for asset in range(n_assets)], axis=1)
    model = finance.BlockBootstrap(np.log1p(table), block_size=1)
    return Prices({"model": model}, returns, np.full(3, 1 / 3))


def prices_with_memory(rng, n_assets, mean):
    """Their returns have no simple law, so they are too mild to ruin anyone, and only the mean counts."""
    shared = {"mu": math.log1p(mean) / DT, "n_assets": n_assets}
    heston = finance.Heston(xi=rng.uniform(0, 1), rho=rng.uniform(-1, 1), **shared)
    garch = finance.GARCH(1e-5, alpha=rng.uniform(0, 0.2), beta=0.75, **shared)
    jumps = finance.MertonJumpDiffusion(
        jump_intensity=log_uniform(rng, 5, 200), jump_mean=rng.uniform(-0.03, 0.03), jump_std=0.01, **shared
    )
    regimes = finance.RegimeSwitching([heston, jumps], [[0.7, 0.3], [0.4, 0.6]])
    model = pick(rng, heston, garch, jumps, regimes)
    return Prices({"model": model}, np.array([mean]), np.ones(1), leverages=(0.5, 1.0, 2.0))


def historical_prices(rng, n_assets, mean):
    """A history with holes in the fields that costs read."""
    shape = (HISTORY_ROWS, n_assets)
    # Larger moves would carry so long a history out of the range of a float.
    returns = mean + log_uniform(rng, 1e-3, 0.03) * np.array([-2.0, 0.5, 1.5])
    prices = np.cumprod(1 + rng.choice(returns, shape), axis=0)
    volume = rng.choice([np.nan, 0.0, 1e5, 1e9], shape) / prices
    volume[0] = 1e6
    fields = {"volume": volume, "spread": rng.choice([np.nan, 0.0, 1e-3], shape)}
    return Prices({"data": finance.MarketData(prices, fields=fields)}, returns, np.full(3, 1 / 3))


def fair_prices(rng, n_assets, mean=0.0):
    """Prices whose expected simple return is `mean` at every step, whatever came before."""
    kinds = (still_prices, lognormal_prices, bootstrapped_prices, prices_with_memory, historical_prices)
    return pick(rng, *kinds)(rng, n_assets, mean)


def prices_that_delist(rng, n_assets, mean):
    """The assets that stay make up for the delisting return, so the bet is still fair."""
    leaving = rng.uniform(0.05, 0.4)
    delisting_return = pick(rng, mean, -1.0, -0.3, 0.5)
    mean_of_stayers = (mean - leaving * delisting_return) / (1 - leaving)
    if delisting_return == mean:
        inner = fair_prices(rng, n_assets, mean)
    else:
        inner = pick(rng, still_prices, lognormal_prices)(rng, n_assets, mean_of_stayers)

    if "data" in inner.parameters:
        data = inner.parameters["data"]
        is_missing = rng.random(data.prices.shape) < leaving
        fields = {name: data.field(name) for name in ("volume", "spread")}
        source = {"data": finance.MarketData(np.where(is_missing, np.nan, data.prices), fields=fields)}
    else:
        rates = {"listing_rate": 0.5 / DT, "delisting_rate": -math.log1p(-leaving) / DT}
        # A floor on the listings spares the last asset its delisting, which would tilt the bet.
        floor = pick(rng, 0, 1) if delisting_return == mean else 0
        source = {"model": finance.ListingProcess(inner.parameters["model"], min_listed=floor, **rates)}
        if floor:
            return inner._replace(parameters={**source, "delisting_return": delisting_return})
    return inner._replace(
        parameters={**source, "delisting_return": delisting_return},
        returns=np.append(inner.returns, delisting_return),
        chances=np.append(inner.chances * (1 - leaving), leaving),
    )


def any_cost(rng, n_assets, prices):
    rate = log_uniform(rng, 1e-5, 2.0)
    # Half of the markets are free to trade in, as a cost would hide a small gain.
    if rng.random() < 0.5:
        return 0.0
    if "data" in prices.parameters:
        return finance.SpreadCost(fallback_spread=rate) + finance.SquareRootImpact(rng.uniform(0, 2))
    return pick(rng, rate, rate * rng.random(n_assets), finance.FixedCost(1e6 * rate))


def best_growth(prices, lowest, highest, interest):
    """The largest expected growth of equity in one step, at an exposure from `lowest` to `highest`.

    On a fair bet that is the interest, plus the debt that ruin writes off. Growth floored at zero is convex
    in the weights, so it is largest with the whole exposure in one asset.
    """
    growths = []
    for exposure in (lowest, highest):
        growth = 1 + interest + exposure * (prices.returns - interest)
        growths.append(float(prices.chances @ growth.clip(min=0)))
    return max(*growths, 1 + interest)


def ledger_case(rng, prices, n_assets, growth, **parameters):
    """Add what the markets that hold weights share, given the best expected `growth` of a step."""
    steps = pick(rng, 1, 3, 8)
    reward, bound = pick(
        rng,
        (finance.ProfitAndLoss(), growth**steps - 1),
        (finance.SimpleReturn(), steps * (growth - 1)),
        (finance.LogReturn(), steps * math.log(growth)),  # by Jensen's inequality
    )
    shared = {
        "episode_length": steps,
        "lookback": 2,
        "reward": reward,
        "transaction_cost": any_cost(rng, n_assets, prices),
    }
    rules = any_rules(rng.spawn(1)[0], takes_constraints="positions" not in parameters)
    return Case({**prices.parameters, **shared, **rules, **parameters}, bound)


def any_rules(rng, takes_constraints):
    """Stops, margin, and the constraints that never raise the exposure, which the bound rests on."""
    rules = {name: log_uniform(rng, 1e-3, 0.5) for name in ("stop_loss", "take_profit", "maintenance_margin")}
    if takes_constraints:
        rules["constraints"] = [
            finance.MaxWeight(rng.uniform(0.3, 3)),
            finance.WholeShares(rng.uniform(1, 1e3)),
        ]
    return {name: rule for name, rule in rules.items() if rng.random() < 0.25}


def draw_trading(rng):
    prices = fair_prices(rng, 1)
    leverage = pick(rng, *prices.leverages)
    positions = leverage * np.array(pick(rng, (-1, 0, 1), (0, 1), (-1, 0.01), (-1, -0.3, 0, 0.3, 1)))
    growth = best_growth(prices, positions.min(), positions.max(), 0.0)
    return ledger_case(rng, prices, 1, growth, positions=positions.tolist())


def draw_portfolio(rng):
    n_assets, allow_short = pick(rng, 1, 2, 4), pick(rng, False, True)
    prices = fair_prices(rng, n_assets)
    growth = best_growth(prices, -1.0 if allow_short else 0.0, 1.0, 0.0)
    return ledger_case(rng, prices, n_assets, growth, allow_short=allow_short)


def draw_market(rng):
    n_assets, allow_short = pick(rng, 1, 2, 4), pick(rng, False, True)
    cash_rate = pick(rng, 0.0, rng.uniform(0, 0.5))
    prices = pick(rng, fair_prices, prices_that_delist)(rng, n_assets, cash_rate * DT)
    leverage, slots = pick(rng, *prices.leverages), pick(rng, 1, n_assets, n_assets + 1)
    # A signed weight is at most 1 in each slot.
    exposure = min(leverage, slots, n_assets) if allow_short else leverage
    growth = best_growth(prices, -exposure if allow_short else 0.0, exposure, cash_rate * DT)
    account = {
        "allow_short": allow_short,
        "max_leverage": leverage,
        "max_assets": slots,
        "cash_rate": cash_rate,
        "margin_rate": pick(rng, None, cash_rate + rng.uniform(0, 0.5)),
        "borrow_rate": pick(rng, 0.0, rng.uniform(0, 0.5)),
    }
    account |= ({} if allow_short else {"borrow_rate": 0.0}) | ({} if leverage > 1 else {"margin_rate": None})
    return ledger_case(rng, prices, n_assets, growth, **account)
