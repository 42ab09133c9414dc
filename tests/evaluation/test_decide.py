"""`decide` against the rows of a longer backtest."""

import numpy as np
import pandas as pd
import pytest
import torch

import sekai
from sekai import baselines, finance
from sekai.evaluation import backtest, decide

NAMES = ["a", "b", "c"]


def history(gaps=False):
    moves = np.random.default_rng(1).normal(0, 0.02, (40, 3))
    prices = np.exp(moves.cumsum(0))
    if gaps:
        prices[:12, 0] = prices[20:, 1] = np.nan
    frame = pd.DataFrame(prices, pd.bdate_range("2024", periods=40), NAMES)
    return finance.MarketData(frame).with_fields(score=moves)


def reads_everything(width):
    """A policy whose scores depend on every number of a flat observation."""

    def policy(observation):
        mixing = torch.randn(observation.shape[1], width, generator=torch.Generator().manual_seed(0))
        return (observation @ mixing.double()).softmax(1)

    return policy


def held_on_arrival(result, data, row):
    """The weights of the row before, after that row's price moves."""
    before = result.weights.loc[data.timestamps[row - 1]]
    grown = before * np.nan_to_num(data.prices[row] / data.prices[row - 1], nan=1.0)
    return (grown / (1 - before.sum() + grown.sum())).where(data.mask[row], 0.0)


FLAT = [sekai.tensor.FlattenObservation]
STACKED = [lambda env: sekai.tensor.FrameStackObservation(env, 3), *FLAT]


@pytest.mark.parametrize(
    ("policy", "gaps", "options"),
    [
        (reads_everything(4), False, {"wrappers": FLAT}),
        (reads_everything(4), False, {"wrappers": STACKED}),
        (reads_everything(4), True, {"wrappers": FLAT, "features": ["score"]}),  # it also sees its equity
        (reads_everything(3), True, {"wrappers": FLAT, "max_assets": 2}),
        (reads_everything(4), False, {"wrappers": FLAT, "rebalance_every": 4}),
        (baselines.buy_and_hold, False, {}),
        (baselines.equal_weight, True, {"max_assets": 1}),
        (baselines.equal_weight, False, {"rebalance_every": 4}),
    ],
)
@pytest.mark.filterwarnings("ignore:with rebalance_every")
def test_it_is_the_backtests_decision_on_that_row(policy, gaps, options):
    data = history(gaps)
    result = backtest(policy, data, lookback=4, **options)
    for row in (4, 5, 16, 25):
        holdings = held_on_arrival(result, data, row) if row > 4 else None
        decided = decide(policy, data[: row + 1], holdings, lookback=4, **options)
        assert decided.name == data.timestamps[row] and decided.index.tolist() == NAMES
        np.testing.assert_allclose(decided, result.weights.loc[decided.name], atol=1e-10)


def test_a_policy_with_a_memory_has_seen_the_earlier_rows():
    def counting():
        calls = []
        return lambda observation: calls.append(0) or torch.tensor([[len(calls), 0, 0, 100 - len(calls)]])

    assert decide(counting(), history(), lookback=4)["a"] == pytest.approx(0.36)


@pytest.mark.parametrize("wrappers", [[], STACKED[:1]])
def test_the_policy_is_shown_the_holdings_and_by_default_cash(wrappers):
    def doubles(observation):
        weights = observation["weights"].reshape(-1, 4)[-1:, :3] * 2
        return torch.cat([weights, 1 - weights.sum(1, keepdim=True)], 1)

    def decided(holdings):
        return decide(doubles, history(), holdings, wrappers=wrappers).tolist()

    assert decided(None) == decided({}) == [0, 0, 0]
    for holdings in ({"c": 0.3, "a": 0.1, "cash": 0.6}, pd.Series({"c": 0.3, "a": 0.1}), [0.1, 0, 0.3]):
        assert decided(holdings) == pytest.approx([0.2, 0, 0.6])


def test_one_asset_and_a_short_position():
    assert decide(baselines.always_short, history().select("b"), -0.5).to_dict() == {"b": -1}


@pytest.mark.parametrize(
    ("holdings", "message"),
    [
        ({"z": 0.5}, "names 'z', which is not one of the assets"),
        ([0.5, 0.5], "a weight for each of 3 assets"),
        ({"a": np.nan}, "holdings must be finite"),
        ({"a": 5000.0}, "fractions of equity.*sum to 5000"),
        ({"a": -0.1}, "the least is -0.1"),
        ({"b": 0.5}, "'b', which has no price or no slot on the last row"),
    ],
)
def test_impossible_holdings_are_refused(holdings, message):
    with pytest.raises(ValueError, match=message):
        decide(baselines.equal_weight, history(gaps=True), holdings, gaps="delist")


def test_an_asset_that_is_held_without_a_price_is_halted():
    weights = decide(baselines.equal_weight, history(gaps=True), {"b": 0.4})
    assert weights.tolist() == pytest.approx([0.3, 0.4, 0.3])


def test_too_few_rows_are_counted_as_they_were_given():
    with pytest.raises(ValueError, match="the data has 4 rows.*needs 5"):
        decide(baselines.equal_weight, history()[:4], lookback=4)


def test_ruin_on_the_way_is_named():
    with pytest.raises(ValueError, match="lost all equity at 2"):
        decide(lambda _: torch.tensor([0]), [1.0, 1, 3, 3, 3], lookback=1)


def test_a_row_without_trading_is_pointed_out():
    with pytest.warns(UserWarning, match="the next trade is in 3 rows"):
        weights = decide(baselines.equal_weight, history(), {"a": 0.5}, lookback=2, rebalance_every=5)
    assert weights.tolist() == [0.5, 0, 0]


def test_percent_is_refused_where_the_market_can_borrow_too():
    with pytest.raises(ValueError, match="at most 1 times equity, but their sizes sum to 100"):
        decide(baselines.buy_and_hold, history(), {"a": 30, "b": 70}, allow_short=True)


def test_a_normaliser_without_statistics_is_pointed_out():
    with pytest.warns(UserWarning, match="has no statistics"):
        decide(reads_everything(4), history(), wrappers=[sekai.tensor.NormalizeObservation, *FLAT])


@pytest.mark.parametrize("policy", [baselines.equal_weight, lambda observation: [[1.0, 1.0, 0.0]]])
def test_capital_is_the_equity_on_the_last_row(policy):
    table = np.linspace([10, 20], [30, 70], 60)
    weights = sekai.decide(policy, table, constraints=[finance.WholeShares()], capital=1000)
    assert (weights * 1000 / table[-1]).tolist() == pytest.approx([16, 7])


def test_a_constraint_has_the_memory_that_it_would_have_in_a_backtest():
    class PhasedIn(finance.TensorConstraint):
        def start(self, zeros):
            return zeros

        def step(self, memory, target, held, inputs):
            return memory + 0.01, target * memory

    table = np.linspace([10, 20], [30, 70], 60)
    later = sekai.backtest(baselines.equal_weight, table, constraints=[PhasedIn()]).weights.loc[50]
    decided = sekai.decide(baselines.equal_weight, table[:51], constraints=[PhasedIn()])
    assert later.sum() > 0.1 and decided.tolist() == pytest.approx(later.tolist())


def test_an_error_in_a_policy_names_the_market_that_was_chosen():
    table = np.linspace([10, 20], [30, 70], 60)
    table[-1, 0] = np.nan
    with pytest.raises(KeyError, match="acting in Market-v0"):
        sekai.backtest(lambda observation: observation["returns"], table)
