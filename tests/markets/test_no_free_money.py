"""No simple policy earns more than a market's model allows, at any valid parameters.

A trained policy finds whatever money the rules leave lying about, so a search looks for it first. To add a
market, write a function that draws a `Case`, and give it a row in `MARKETS`.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import sekai
from sekai import finance
from sekai.dynamics._allocation.market import Market
from sekai.dynamics._allocation.portfolio import Portfolio
from sekai.dynamics._allocation.trading import Trading
from sekai.dynamics._execution import OptimalExecution
from sekai.dynamics._hedging.market import Hedging
from sekai.dynamics._market_making.market import MarketMaking
from sekai.dynamics._order_book.market import LimitOrderBook
from sekai.dynamics._signal_trading.market import SignalTrading
from tests.markets.drawn_cases import Case, log_uniform, pick
from tests.markets.fair_bets import draw_market, draw_portfolio, draw_trading
from tests.markets.policy_search import ROWS, any_action, near_the_optimum, search

# Parameters are drawn independently, so some have no effect beside the others, and the gaps are on purpose.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.* is ignored", "ignore:there is a gap in the prices", "ignore:the optimum is only an upper bound"
)


def draw_market_making(rng):
    order_size, n_steps, fill_decay = pick(rng, 1, 3, 100), pick(rng, 1, 8, 16), log_uniform(rng, 0.01, 100)
    # Where both quotes always fill, no inventory builds up, and the rules for it go untried.
    arrivals = pick(rng, log_uniform(rng, 0.1, 3), log_uniform(rng, 0.01, 1e4))
    parameters = {
        "n_steps": n_steps,
        "sigma": pick(rng, 0.0, log_uniform(rng, 0.01, 10) / fill_decay),
        "fill_intensity": n_steps * arrivals,
        "fill_decay": fill_decay,
        "fill_rule": pick(rng, "exponential", "linear"),
        "risk_aversion": pick(rng, 0.0, log_uniform(rng, 1e-2, 10) * fill_decay / order_size),
        "order_size": order_size,
        # Limits that bind, and that need not be a whole number of orders.
        "max_inventory": int(rng.integers(order_size, 3 * order_size)),
        "max_offset": log_uniform(rng, 0.1, 20) / fill_decay,
    }
    env = sekai.make("MarketMaking-v0", **parameters)
    best = env.optimal_value()
    # A rare miss, or a rare fill that is then penalised, may not occur in a sample at all, and the standard
    # error does not show it. So allow for ten episodes in which everything goes wrong.
    largest_penalty = env.risk_aversion * env.sigma**2 * env.total_time * env.max_inventory**2 / 2
    return Case(parameters, best + 10 / ROWS * (abs(best) + largest_penalty))


def draw_execution(rng):
    n_steps, total_time = pick(rng, 1, 2, 5, 12), log_uniform(rng, 0.1, 50)
    temporary_impact = log_uniform(rng, 1e-8, 1e-4)
    largest_permanent_impact = 2 * temporary_impact * n_steps / total_time
    parameters = {
        "n_steps": n_steps,
        "total_time": total_time,
        "initial_inventory": log_uniform(rng, 1e3, 1e8),
        "s0": log_uniform(rng, 1, 1e3),
        "sigma": pick(rng, 0.0, log_uniform(rng, 0.01, 10)),
        "temporary_impact": temporary_impact,
        "permanent_impact": pick(rng, 0.0, rng.random(), 0.999) * largest_permanent_impact,
        "fixed_cost": pick(rng, 0.0, log_uniform(rng, 1e-3, 1)),
        "risk_aversion": pick(rng, 0.0, log_uniform(rng, 1e-9, 1e-3)),
    }
    return Case(parameters, sekai.make("OptimalExecution-v0", **parameters).optimal_value())


def draw_hedging(rng):
    n_steps, maturity, s0 = pick(rng, 1, 3, 8), log_uniform(rng, 0.02, 1), log_uniform(rng, 1, 1e3)
    sigma = pick(rng, 0.0, 0.2, log_uniform(rng, 0.05, 0.6))
    drifting = finance.GBM(rng.uniform(-0.5, 0.5), sigma, dt=maturity / n_steps)
    parameters = {
        "kind": pick(rng, "call", "put"),
        "n_steps": n_steps,
        "maturity": maturity,
        "s0": s0,
        # Further out, a sample may miss a rare payoff, and its standard error does not show that.
        "strike": s0 * math.exp(rng.uniform(-1, 1) * max(sigma, 0.05) * math.sqrt(maturity)),
        "implied_volatility": pick(rng, sigma, 0.0, log_uniform(rng, 0.05, 0.6)),
        "cost": pick(rng, 0.0, log_uniform(rng, 1e-4, 0.05)),
        "risk_aversion": pick(rng, 0.0, log_uniform(rng, 1, 1e3) / s0),
        **pick(rng, {"sigma": sigma}, {"model": drifting}),
    }
    best = sekai.make("Hedging-v0", **parameters).optimal_value()
    return Case(parameters, best + 1e-3 * abs(best) + 1e-6 * s0)  # for the grid, and for float32's prices


def draw_signal_trading(rng):
    n_assets, n_signals = pick(rng, 1, 2, 4), pick(rng, 1, 3)
    parameters = {
        "n_assets": n_assets,
        "corr": pick(rng, -0.3, 0.0, 0.9),
        "n_steps": pick(rng, 1, 4, 12),
        "strengths": [pick(rng, 0.0, log_uniform(rng, 0.05, 3)) for _ in range(n_signals)],
        "half_lives": [log_uniform(rng, 0.1, 100) for _ in range(n_signals)],
        "risk_aversion": pick(rng, 0.0, log_uniform(rng, 0.05, 5)),
        "cost": pick(rng, 0.0, log_uniform(rng, 0.05, 5)),
        "max_position": log_uniform(rng, 0.5, 30),
        "observe_signals": pick(rng, True, True, False),
    }
    parameters |= ({} if parameters["observe_signals"] else {"lookback": 2}) | (
        {} if n_assets > 1 else {"corr": SignalTrading.corr}
    )
    return Case(parameters, sekai.make("SignalTrading-v0", **parameters).optimal_value())


def draw_book(rng):
    """The background keeps its orders within `width` ticks of each other, so no lot can earn more than that.

    Lots come from its market orders, and from an inventory that each step's own order marks up.
    """
    flow = finance.ZeroIntelligenceFlow(
        limit_rate=pick(rng, 0.3, 2.0, 6.0),
        market_rate=pick(rng, 0.0, 2.0, 5.0),
        cancel_rate=pick(rng, 0.5, 3.0),
        max_offset=pick(rng, 1, 5),
        mean_size=pick(rng, 1.0, 3.0),
    )
    steps, order_size, width = 8, pick(rng, 1, 4, 100), 10 + flow.max_offset
    parameters = {"flow": flow, "order_size": order_size, "max_inventory": 2 * order_size}
    parameters |= {
        "session_length": steps,
        "warmup": 2,
        "levels": 1,
        "max_trades": 1,
        "max_quote_offset": 120,
    }
    parameters |= {"inventory_penalty": 0, "mid_price": pick(rng, 5, 10_000), "latency": pick(rng, 0, 0.5)}
    background_lots = 2 * flow.market_rate * flow.mean_size * steps
    return Case(parameters, width * (background_lots + 2 * order_size))


def draw_replay(rng):
    """The parameters that both markets in a recording of the default flow take."""
    parameters = {"data": recorded_flow(), "session_length": 8, "levels": 1, "max_trades": 1}
    parameters |= {"order_size": pick(rng, 1, 4, 100), "latency": pick(rng, 0, 0.5), "max_quote_offset": 20}
    return parameters | {"recovery_time": pick(rng, 0, 30)}


def draw_book_replay(rng):
    parameters = draw_replay(rng)
    parameters |= {"max_inventory": 2 * parameters["order_size"], "inventory_penalty": 0}
    lots = min(12, 2 * parameters["order_size"]) * parameters["session_length"]
    return Case(parameters, 2 * lots)  # a lot that rests earns about the spread of one tick


def draw_execution_replay(rng):
    """A tick is one basis point, and no schedule gets two of them for every lot."""
    return Case(
        draw_replay(rng) | {"side": pick(rng, "buy", "sell"), "initial_inventory": pick(rng, 1, 50)}, 2.0
    )


@functools.cache
def recorded_flow():
    return finance.BookData.simulate(duration=600)


# For each market: what draws its parameters with their bound, and the policy families to search in turn.
MARKETS = {
    "Trading-v0": (draw_trading, [any_action]),
    "Portfolio-v0": (draw_portfolio, [any_action]),
    "Market-v0": (draw_market, [any_action]),
    "MarketMaking-v0": (draw_market_making, [any_action, near_the_optimum]),
    "OptimalExecution-v0": (draw_execution, [any_action, near_the_optimum]),
    "LimitOrderBook-v0": (draw_book, [any_action]),
    "BookReplay-v0": (draw_book_replay, [any_action]),
    "ExecutionReplay-v0": (draw_execution_replay, [any_action]),
    "Hedging-v0": (draw_hedging, [any_action, near_the_optimum]),
    "SignalTrading-v0": (draw_signal_trading, [any_action, near_the_optimum]),
}
QUICK_SEEDS = range(12)
QUICK = {"rounds": 2, "compile": False}  # a kernel for each case would take longer to build than to play
WIDE_SEEDS = range(100, 160)


def free_money(market, seeds, *, played_in=None, **settings):
    """Yield a line for each seed whose case has a policy that beats the bound."""
    draw, families = MARKETS[market]
    for seed in seeds:
        rng = np.random.default_rng(seed)
        case, dtype = draw(rng), pick(rng, torch.float32, torch.float64)
        family = families[seed % len(families)]
        found = search(played_in or market, case.parameters, family, seed=seed, dtype=dtype, **settings)
        if found.beats(case.bound):
            yield f"seed {seed}, {dtype}: {found} beats {case}"


@pytest.mark.parametrize(
    "market",  # even the quick search is long in an order book
    [pytest.param(one, marks=[pytest.mark.slow] * ("Book" in one or "Replay" in one)) for one in MARKETS],
)
def test_a_quick_search_finds_no_free_money(market):
    assert list(free_money(market, QUICK_SEEDS, **QUICK)) == []


@pytest.mark.slow
@pytest.mark.parametrize("market", MARKETS)
def test_a_wide_search_finds_no_free_money(market):
    assert list(free_money(market, WIDE_SEEDS, rounds=4)) == []


def test_ratcheting_the_price_up_loses_by_default_and_pays_where_the_docs_say():
    def returns(flow):
        env = sekai.make_tensor("LimitOrderBook-v0", 16, flow=flow)
        held, total = env.reset(seed=0)["info", "inventory"], 0
        for step in range(env.n_steps):
            is_holding = step < env.n_steps - 25
            market_order = 1 + (15 * is_holding - held).sign()
            td = env.step(torch.stack([0 * held + is_holding, 0 * held, market_order], 1))
            held, total = td["info", "inventory"], total + td["reward"].mean()
        return total

    assert returns(None) < 0 and returns(finance.ZeroIntelligenceFlow(5, 0.1, 3, offset_decay=0)) > 5000


@dataclass(frozen=True, eq=False)
class PaysTheReturnAlreadySeen(Trading):
    def step(self, state, action, noise):
        feed, _ = self.feed.step(state.feed, noise)
        last_seen = self.feed.window(state.feed)[:, -1].expm1()
        return self.hold(state, self.targets(action), feed, last_seen)


@dataclass(frozen=True, eq=False)
class RebatesTurnover(Portfolio):
    def step(self, state, action, noise):
        target = self.targets(action)
        rebate = 1e-4 * (target - state.account.weights).abs().sum(-1)
        return self.hold(state, target, *self.feed.step(state.feed, noise), rebate)


@dataclass(frozen=True, eq=False)
class TradesUnlistedAssets(Market):
    def tradable(self, state):
        return torch.ones_like(super().tradable(state))


@dataclass(frozen=True, eq=False, kw_only=True)
class ForgetsTheInventoryLimit(MarketMaking):
    def step(self, state, action, noise):
        return super().step(state._replace(inventory=torch.zeros_like(state.inventory)), action, noise)


@dataclass(frozen=True, eq=False, kw_only=True)
class ForgivesTheLastSale(OptimalExecution):
    def step(self, state, action, noise):
        after, outcome = super().step(state, action, noise)
        is_forced = (state.elapsed > 0) & (after.elapsed >= self.n_steps)
        return after, outcome._replace(reward=torch.where(is_forced, 0.0, outcome.reward))


@dataclass(frozen=True, eq=False, kw_only=True)
class FillsAtAnyDistance(LimitOrderBook):
    def step(self, state, action, noise):
        after, outcome = super().step(state, action, noise)
        return after, outcome._replace(reward=outcome.reward + action[:, 1])


@dataclass(frozen=True, eq=False, kw_only=True)
class RefundsTheCost(Hedging):
    def step(self, state, action, noise):
        after, outcome = super().step(state, action, noise)
        return after, outcome._replace(reward=outcome.reward + outcome.details)


@dataclass(frozen=True, eq=False, kw_only=True)
class IgnoresTheRiskOfShorts(SignalTrading):
    def step(self, state, action, noise):
        after, outcome = super().step(state, action, noise)
        is_short = after.positions.sum(1) < 0
        return after, outcome._replace(
            reward=torch.where(is_short, after.wealth - state.wealth, outcome.reward)
        )


@pytest.mark.parametrize(
    ("market", "broken"),
    [
        ("Trading-v0", PaysTheReturnAlreadySeen),
        ("Portfolio-v0", RebatesTurnover),
        ("Market-v0", TradesUnlistedAssets),
        ("MarketMaking-v0", ForgetsTheInventoryLimit),
        ("OptimalExecution-v0", ForgivesTheLastSale),
        ("LimitOrderBook-v0", FillsAtAnyDistance),
        ("Hedging-v0", RefundsTheCost),
        ("SignalTrading-v0", IgnoresTheRiskOfShorts),
    ],
)
def test_the_quick_search_finds_planted_money(market, broken):
    sekai.register("planted/Broken-v0", broken)
    try:
        assert any(free_money(market, QUICK_SEEDS, **QUICK, played_in="planted/Broken-v0"))
    finally:
        sekai.deregister("planted/Broken-v0")
